"""Expanding a study into its cells: the sets of runs that differ only in their seed."""

import itertools
import math
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from flowsim.experiments.dispatch import get_experiment
from flowsim.runs.experiment import Experiment
from flowsim.runs.identity import RESOURCE_SETTINGS, compute_identity
from flowsim.storage.migration import DEFAULTS_VERSION, get_former_defaults
from flowsim.studies.input_resolver import InputResolver
from flowsim.support.errors import InputError
from flowsim.support.inputs import parse_seeds, read_text
from flowsim.support.options import (
    make_choice_parser,
    make_integer_parser,
    parse_setting,
    require_known_keys,
)
from flowsim.support.registry import EXPERIMENTS

type StudySpec = str | PathLike[str] | Mapping[str, Any]
MAX_RUNS = 1_000_000
# The nesting depth of one value, for the settings whose values are themselves lists.
_VALUE_DEPTHS = {"save_at": 1, "observe": 1, "counts": 1, "train_pairs": 2, "init": 3}


@dataclass(frozen=True)
class Study:
    kind: str
    cells: dict[str, tuple[Any, list[int]]]  # identity → settings and seeds
    defaults_version: int = DEFAULTS_VERSION
    former_defaults: dict[str, Any] = field(default_factory=dict)  # those used that are not today's


def parse_study(spec: StudySpec, defaults_version: int = DEFAULTS_VERSION) -> Study:
    """Expand and check `spec`, which is a mapping or the path of a TOML file.

    Paths in a file are relative to it. Omitted settings get the defaults of `defaults_version`.
    """
    if isinstance(spec, Mapping):
        return _expand_study(dict(spec), Path(), defaults_version)
    if not isinstance(spec, str | PathLike):
        raise InputError(f"a study is the path of a TOML file or a dictionary, not {spec!r}")
    text = read_text(spec, "study file", max_bytes=10**7)
    try:
        top_level = tomllib.loads(text, parse_float=_parse_float)
        return _expand_study(top_level, Path(spec).parent, defaults_version)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"study file {spec} is not TOML: {error}; write one setting per line, with strings in "
            'straight quotes, as in group = ["S3", "Q8"]'
        ) from None
    except RecursionError:
        raise InputError(
            f"study file {spec} is nested too deeply; give each setting a value or a list of values"
        ) from None
    except InputError as error:
        raise InputError(f"study file {spec}: {error}") from None


def _parse_float(text: str) -> float | str:
    """Keep `text` as a string if it overflows: `until = 1e5000` must not mean the limit."""
    return float(text) if math.isfinite(float(text)) else text


def _expand_study(top_level: dict[str, Any], base_directory: Path, defaults_version: int) -> Study:
    if not top_level:
        raise InputError('there are no settings; start with a line such as group = ["S3", "Q8"]')
    kind = parse_setting("kind", top_level.pop("kind", "network"), make_choice_parser(*EXPERIMENTS))
    experiment = get_experiment(kind)
    setting_names = experiment.RECORD.SETTINGS.get_names()
    cases = top_level.pop("case", [{}])
    if not (isinstance(cases, list) and cases and all(isinstance(c, Mapping) for c in cases)):
        raise InputError("case must be a list of tables; head each with [[case]]")
    require_known_keys(top_level, [*setting_names, "seeds", "kind", "case"])
    study = Study(kind, {}, defaults_version)
    resolver = InputResolver(base_directory)
    run_count = 0
    for case in cases:
        require_known_keys(case, [*setting_names, "seeds"])
        seeds = _get_seeds(case if {"seed", "seeds"} & set(case) else top_level)
        axes = {
            name: _to_axis(name, value)
            for name, value in {**top_level, **case}.items()
            if name not in ("seed", "seeds")
        }
        run_count += len(seeds) * math.prod(map(len, axes.values()))
        if run_count > MAX_RUNS:
            raise InputError(f"the study has over {MAX_RUNS:,} runs; use fewer seeds or values")
        for values in _iterate_grid(axes, resolver):
            former = get_former_defaults(kind, values, defaults_version, experiment.create_settings)
            study.former_defaults.update(former)
            _add_cell(study, _create_cell_settings(experiment, values | former), seeds)
    return study


def _add_cell(study: Study, settings: Any, seeds: Sequence[int]) -> None:
    """Add the runs of `settings` to `study`, merging `seeds` into a cell of the same identity."""
    key = compute_identity(settings)
    cell_settings, cell_seeds = study.cells.get(key, (settings, []))
    for name in RESOURCE_SETTINGS:
        if getattr(cell_settings, name, None) != getattr(settings, name, None):
            raise InputError(
                f"the same runs are given two values of {name}, which does not change a "
                "trajectory; give one (to compare lengths, vary `until`)"
            )
    study.cells[key] = (cell_settings, sorted({*cell_seeds, *seeds}))


def _get_seeds(table: Mapping[str, Any]) -> Sequence[int]:
    if "seed" in table and "seeds" in table:
        raise InputError("seed and seeds are both given; keep seeds")
    seeds = table["seeds"] if "seeds" in table else _to_axis("seed", table.get("seed", 0))
    if isinstance(seeds, str):
        return parse_seeds(seeds)
    if not _is_list(seeds):
        return range(parse_setting("seeds", seeds, make_integer_parser(1)))
    return [
        parse_setting("each seed", seed, make_integer_parser(0))
        for seed in _to_axis("seeds", seeds)
    ]


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def _is_set(value: Any) -> bool:
    return not (value is None or (isinstance(value, str) and value == "default"))


def _get_nesting_depth(value: Any) -> int:
    if not _is_list(value):
        return 0
    return 1 + (_get_nesting_depth(value[0]) if len(value[:1]) else 0)


def _to_axis(name: str, value: Any) -> list[Any]:
    """Return the grid values of the setting `name`, whose `value` is one or a list of them."""
    if _get_nesting_depth(value) in (0, _VALUE_DEPTHS.get(name)):
        return [value]
    if not 0 < len(value[: MAX_RUNS + 1]) <= MAX_RUNS:
        raise InputError(f"{name} must list from 1 to {MAX_RUNS:,} values")
    first = value[0]
    is_table = _is_list(first) and len(first) > 0 and isinstance(first[0], int | np.integer)
    return [value] if name == "group" and is_table else list(value)


def _iterate_grid(axes: dict[str, list[Any]], resolver: InputResolver) -> Iterator[dict[str, Any]]:
    """Yield each point of the product of `axes`, without the settings left at their defaults."""

    def resolve_value(name: str, value: Any) -> Any:
        if name == "group" and _is_set(value):
            return resolver.resolve_group(value)
        is_path = name in ("init", "train_pairs") and isinstance(value, str) and _is_set(value)
        return resolver.resolve_path(value) if is_path else value

    resolved = [[resolve_value(name, value) for value in axis] for name, axis in axes.items()]
    for point in itertools.product(*resolved):
        yield {name: value for name, value in zip(axes, point, strict=True) if _is_set(value)}


def _create_cell_settings(experiment: type[Experiment], values: dict[str, Any]) -> Any:
    try:
        settings = experiment.create_settings(values)
    except InputError as error:
        if str(error).endswith("leave it out"):
            raise InputError(f'{error}, or make a [[case]] that sets it to "default"') from None
        raise
    if function_names := settings.get_user_function_names():
        raise InputError(
            f"a study's {function_names[0]} cannot be a function, since its runs are identified by "
            "their settings alone; use `ensemble`, or register it as docs/extending.md shows"
        )
    return settings
