"""A study's directory: `study.json` lists the cells of the last sweep, and `runs/` their files."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from os.path import isfile
from pathlib import Path
from typing import Any

from flowsim.experiments.dispatch import get_experiment, load
from flowsim.runs.identity import RESOURCE_SETTINGS, matches_identity
from flowsim.storage.migration import migrate_manifest
from flowsim.studies.study import Study, StudySpec, parse_study
from flowsim.support.errors import InputError, InvalidFileError
from flowsim.support.inputs import read_text
from flowsim.support.outputs import write_atomically

MANIFEST = "study.json"
RUNS_DIRECTORY = "runs"
_MANIFEST_FORMAT = "flowsim study 1"
_LABEL_TEMPLATES = {
    "group": "{}",
    "activation": "{}",
    "dynamics": "{}",
    "optimizer": "{}",
    "width": "m = {}",
    "tau": "τ = {}",
    "weight_decay": "λ = {}",
}


@dataclass(frozen=True, eq=False)
class Cell:
    """The runs of a study that differ only in their seed."""

    directory: Path  # its name is the identity of the settings
    settings: dict[str, Any]  # as JSON values, without the seed
    seeds: list[int]

    def path(self, seed: int) -> Path:
        """Return the path of the run file of `seed`."""
        return self.directory / f"seed-{seed}.h5"

    def load(self, seed: int, weights: bool = False) -> Any:
        """Read the run of `seed`. Raise UnusableFile if its file is damaged or another run's."""
        run = load(self.path(seed), weights)
        if not matches_identity(run, self.directory.name, seed):
            raise InvalidFileError(
                f"{self.path(seed)} no longer has the study's settings, or was edited; sweep again "
                "to repeat it"
            )
        return run

    def runs(self, weights: bool = False) -> Iterator[Any]:
        """Yield the runs that have a file, with their weights if `weights` is set."""
        return (self.load(seed, weights) for seed in self.seeds if self.path(seed).exists())


@dataclass(frozen=True)
class Results:
    kind: str
    cells: list[Cell]
    defaults_version: int  # at the first sweep into the directory


def read_results(directory: str | PathLike[str]) -> Results:
    """Read the manifest of the last sweep into `directory`. No run file is opened."""
    directory = Path(directory).expanduser()
    path = directory / MANIFEST
    if not path.is_file():
        raise InputError(f"{directory} holds no study; give the --out directory of `flowsim sweep`")
    # Outside the try block, so that an I/O error is not reported as damage.
    text = read_text(path, "study manifest", max_bytes=10**9)
    try:
        manifest = json.loads(text)
        if manifest["format"] != _MANIFEST_FORMAT:
            raise ValueError
        defaults = get_experiment(manifest["kind"]).RECORD.SETTINGS.get_defaults()
        manifest = migrate_manifest(manifest, defaults)
        cells = [_create_cell(directory, **entry) for entry in manifest["cells"]]
        return Results(manifest["kind"], cells, int(manifest["defaults_version"]))
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise InputError(
            f"{path} is damaged or was not written by this flowsim; remove it and sweep again"
        ) from None


def _create_cell(directory: Path, key: str, settings: Any, seeds: list[int]) -> Cell:
    if not re.fullmatch(r"[0-9a-f]{16}", key):
        raise ValueError
    return Cell(directory / RUNS_DIRECTORY / key, _drop_seed(settings), list(map(int, seeds)))


def read_runs(directory: str | PathLike[str]) -> Iterator[Any]:
    """Yield each run of the study in `directory` that has a file, without its weights."""
    return (run for cell in read_results(directory).cells for run in cell.runs())


def parse_study_for_directory(spec: StudySpec, directory: str | PathLike[str] | None) -> Study:
    """Parse `spec` with the defaults of the first sweep into `directory`, if there was one."""
    if directory is not None and isfile(Path(directory, MANIFEST).expanduser()):  # noqa: PTH113
        return parse_study(spec, read_results(directory).defaults_version)
    return parse_study(spec)


def write_manifest(directory: Path, study: Study) -> Results:
    """Write the manifest of `study` into `directory`, and return it as `read_results` does."""
    if (directory / MANIFEST).exists():
        read_results(directory)  # refuses to replace another program's file of that name
    cells = [
        {"key": key, "settings": _drop_seed(settings.to_dict()), "seeds": seeds}
        for key, (settings, seeds) in study.cells.items()
    ]
    manifest = {
        "format": _MANIFEST_FORMAT,
        "kind": study.kind,
        "defaults_version": study.defaults_version,
        "cells": cells,
    }
    write_atomically(directory / MANIFEST, json.dumps(manifest).encode())
    return read_results(directory)


def _drop_seed(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name != "seed"}


def find_varying_settings(cells: Sequence[Any]) -> list[str]:
    """Return the names of the settings that differ among `cells`, except the resource settings."""
    first = cells[0].settings
    return [
        name
        for name in first
        if name not in RESOURCE_SETTINGS
        and any(cell.settings.get(name) != first[name] for cell in cells)
    ]


def format_label(settings: Mapping[str, Any], names: Sequence[str]) -> str:
    """Format the `settings` with these `names`, as in "S3, m = 64, τ = 0.1"."""

    def format_setting(name: str) -> str:
        value = settings[name]
        text = f"{value:.4g}" if isinstance(value, float) else str(value)
        return _LABEL_TEMPLATES.get(name, name + " {}").format(text)

    return ", ".join(format_setting(name) for name in names if settings[name] is not None)
