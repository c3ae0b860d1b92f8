"""The accuracy curve in another program's training log."""

import dataclasses
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from flowsim.grokking.milestones import Metrics, metrics, to_fractions
from flowsim.support.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """Accuracies as fractions, NaN where a step lacks one. It unpacks into those three arrays."""

    steps: np.ndarray
    validation_accuracy: np.ndarray
    train_accuracy: np.ndarray | None
    name: str  # of the file
    source: dict[str, Any]  # the columns that were read, their scale, and the superseded rows

    def __iter__(self) -> Iterator[Any]:
        return iter((self.steps, self.validation_accuracy, self.train_accuracy))

    def metrics(self, tokens_per_step: float | None = None) -> Metrics:
        """Compute the grokking metrics, also in tokens if `tokens_per_step` is given."""
        result = metrics(*self, tokens_per_step=tokens_per_step)
        return dataclasses.replace(result, source=self.source)


def curve_metrics(
    path: str | PathLike[str], tokens_per_step: float | None = None, **options: Any
) -> Metrics:
    """Compute `read_curve(path, **options).metrics(tokens_per_step)`."""
    return read_curve(path, **options).metrics(tokens_per_step)


def read_curve(
    path: str | PathLike[str],
    *,
    step_column: str | int | None = None,
    validation_column: str | int | None = None,
    train_column: str | int | None = None,
    scale: str | None = None,
    where: Mapping[str, Any] | None = None,
) -> Curve:
    """Read the accuracy curve in a training log, sorted by step.

    Args:
        path: Delimited text, console output, JSON, JSON lines, or a torch, pickle or numpy file.
        step_column: The heading of the steps, or "row" to count the evaluations from 0.
        validation_column: The heading of the validation accuracy.
        train_column: The heading of the training accuracy. A heading that is None is inferred.
            Without a header, the headings are the columns' numbers from 1.
        scale: "fraction" or "percent". By default it is inferred.
        where: The cells that a row must have to be kept, as in {"seed": 0}.
    """
    from flowsim.importers.accuracy_series import read_accuracy_series  # pandas is slow to import

    step, validation, train = (
        None if heading is None else str(heading)
        for heading in (step_column, validation_column, train_column)
    )
    series = read_accuracy_series(Path(path), step, validation, train, where or {})
    try:
        accuracies, scale = to_fractions(series.accuracies, scale, series.percent_flags)
    except InputError as error:
        raise InputError(f"curve file {path}: {error}") from None
    source = {"columns": series.columns, "scale": scale, "superseded_rows": series.superseded_rows}
    train_accuracy = accuracies[1] if len(accuracies) > 1 else None
    return Curve(series.steps, accuracies[0], train_accuracy, Path(path).name, source)
