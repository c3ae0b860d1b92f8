"""The public functions that train the two-layer network."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from flowsim.network.experiment import NetworkExperiment
from flowsim.network.init_setting import create_settings
from flowsim.network.keywords import Keywords
from flowsim.network.resources import require_resources
from flowsim.network.run import Run
from flowsim.network.settings import Settings
from flowsim.runs.estimates import Estimate, estimate_run
from flowsim.runs.identity import compute_identity
from flowsim.runs.launching import PathLike, launch_runs
from flowsim.runs.options import expose_settings
from flowsim.support.errors import InputError
from flowsim.support.inputs import parse_seeds
from flowsim.support.options import make_integer_parser, parse_setting


@expose_settings(Settings)
def simulate(
    group: Any = None,
    *,
    init: Any = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Unpack[Keywords],
) -> Run:
    """Train one network on the table of `group`. `settings` are the fields of `Settings`.

    `init` is the initial weights (3, width, order), or a file with them. The run is checkpointed
    to the file `out`, which must be new unless `overwrite` is set. `progress` shows a progress bar.
    """
    parsed = _parse_arguments(group, init, settings)
    require_resources(parsed)
    return launch_runs(
        NetworkExperiment, [parsed], [] if out is None else [out], overwrite, progress
    )[0]


@expose_settings(Settings)
def estimate(group: Any = None, *, init: Any = None, **settings: Unpack[Keywords]) -> Estimate:
    """Estimate the time, memory and disk space of `simulate(group, init=init, **settings)`."""
    return estimate_run(NetworkExperiment, _parse_arguments(group, init, settings))


@expose_settings(Settings, without="seed")
def ensemble(
    group: Any = None,
    *,
    seeds: int | str | Iterable[int],
    init: Any = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Unpack[Keywords],
) -> list[Run]:
    """Train one network for each of `seeds`, in one batch. `seeds=32` means seeds 0 to 31.

    Each run has its own steps, error control and status. `out` is a directory, which gets a file
    `seed-N.h5` for each. Runs with these settings that are already there are continued, unless
    `overwrite` is set. `init` is one set of initial weights for all seeds, or a list with one for
    each. `group`, `progress` and `settings` are as for `simulate`.
    """
    if "seed" in settings:
        raise InputError("an ensemble takes seeds, not seed")
    seeds = _list_seeds(seeds)
    templates = [_parse_arguments(group, one, settings) for one in _list_inits(init, len(seeds))]
    require_resources(templates[0], len(seeds))
    if len({compute_identity(template.replace(init=None)) for template in templates}) > 1:
        raise InputError("the starts in init differ in width or group; use a sweep for those")
    run_settings = [
        templates[index % len(templates)].replace(seed=seed) for index, seed in enumerate(seeds)
    ]
    paths = [] if out is None else [f"{out}/seed-{one.seed}.h5" for one in run_settings]
    if len(set(paths)) < len(paths):
        raise InputError("seeds has a repeat, so two runs would share a file; remove it")
    return launch_runs(
        NetworkExperiment, run_settings, paths, overwrite, progress, reuse_existing=not overwrite
    )


def _parse_arguments(group: Any, init: Any, settings: Mapping[str, Any]) -> Settings:
    return create_settings({**settings, "init": init} | ({} if group is None else {"group": group}))


def _list_seeds(seeds: int | str | Iterable[int]) -> Sequence[int]:
    if isinstance(seeds, str):
        seeds = parse_seeds(seeds)
    elif not isinstance(seeds, Iterable):
        seeds = range(parse_setting("seeds", seeds, make_integer_parser(1)))
    seeds = seeds if isinstance(seeds, range) else list(seeds)
    if not seeds:
        raise InputError("seeds is empty; give at least one")
    return seeds


def _list_inits(init: Any, seed_count: int) -> list[Any]:
    """Return `init` as a list of one source of weights for all seeds, or of one for each seed."""
    first: Any = init[0] if isinstance(init, list | tuple) and init else None
    is_source_list = isinstance(first, str | os.PathLike | Run | Mapping) or np.ndim(first) == 3
    if not (is_source_list or getattr(init, "ndim", 0) == 4):
        return [init]
    if len(init) != seed_count:
        raise InputError(
            f"init has {len(init)} starts for {seed_count} seeds; give one, or one for each"
        )
    return list(init)
