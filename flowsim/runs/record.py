"""The record of one run of any experiment."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from flowsim.storage.variables import Variable, describe_variable
from flowsim.support.errors import InputError
from flowsim.support.options import Options

if TYPE_CHECKING:
    import pandas
    import xarray

    from flowsim.explorer.page import Page

STATUSES = ("limit", "stationary", "horizon", "budget", "unfinished", "failed")


@dataclass(eq=False, repr=False)
class Record(ABC):
    """One run in memory, with exactly the contents of its file."""

    KIND: ClassVar[str]
    SETTINGS: ClassVar[type[Options]]  # has seed, device and max_seconds
    VARIABLES: ClassVar[Mapping[str, Variable]]
    REQUIRED: ClassVar[tuple[str, ...]] = ()  # a file without one of these variables is damaged
    TIME_VARIABLES: ClassVar[Mapping[str, str]]  # dimension → the variable with its times
    RESUMABLE: ClassVar[tuple[str, ...]]  # the settings that may change when a run is resumed

    settings: Any
    arrays: dict[str, np.ndarray]  # see `variables`; text as numpy str arrays
    status: str = "unfinished"
    message: str = "still running, or interrupted; `flowsim resume` continues it"
    statistics: dict[str, Any] = field(default_factory=dict)  # JSON values
    state: dict[str, np.ndarray] = field(default_factory=dict)  # used only for resuming
    versions: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Make the arrays read-only, so that a caller cannot corrupt the run."""
        self.arrays = _make_read_only(self.arrays)
        self.state = _make_read_only(self.state)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Restore the read-only flags, which pickling and copying clear."""
        vars(self).update(fields)
        self.__post_init__()

    @classmethod
    def load(cls, path: str | os.PathLike[str], weights: bool = True) -> Self:
        """Read a run of this type from `path`. `weights=False` skips the weights."""
        from flowsim.storage.format import read_record  # imported lazily, since it loads h5py

        return read_record(path, lambda kind: cls, weights)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write the run to `path`, for `load` and `resume`. `overwrite` replaces a file there."""
        from flowsim.storage.writer import save_record  # imported lazily, since it loads h5py

        return save_record(self, path, overwrite)

    @classmethod
    def restore_settings(cls, values: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> Any:
        """Return the settings stored as `values`. A group comes from `arrays`, not its name."""
        return cls.SETTINGS.from_dict(values)

    def merge_settings(self, changes: dict[str, Any]) -> Any:
        """Return the settings with which the run continues after `changes`."""
        return self.settings.replace(**changes)

    @abstractmethod
    def is_done(self, settings: Any) -> bool:
        """Return whether `settings` leave no work. Raise InputError if they end in the past."""

    @property
    def variables(self) -> dict[str, Variable]:
        """The descriptions of `arrays`. One that `VARIABLES` lacks is user-defined, per frame."""
        return {
            name: self.VARIABLES.get(name) or describe_variable(name, array.ndim)
            for name, array in self.arrays.items()
        }

    @property
    def coordinates(self) -> list[str]:
        """The names of the time variables."""
        return [name for name in self.TIME_VARIABLES.values() if name in self.arrays]

    def get_arrays_along(self, dimension: str) -> dict[str, np.ndarray]:
        """Return the arrays whose first dimension is `dimension`."""
        return {
            k: self.arrays[k] for k, v in self.variables.items() if v.dimensions[0] == dimension
        }

    def require_weights(self) -> None:
        """Raise InputError if the run was loaded without its weights."""
        if not any(variable.weights for variable in self.variables.values()):
            raise InputError("this run was loaded without its weights; load it with weights=True")

    def to_xarray(self) -> "xarray.Dataset":
        """Return all arrays, indexed by time instead of frame, so that runs align by time."""
        import xarray

        data = {
            name: (variable.dimensions, self.arrays[name], {"long_name": variable.description})
            for name, variable in self.variables.items()
        }
        metadata = {"status": self.status, "message": self.message, **self.settings.to_dict()}
        attributes = {name: value for name, value in metadata.items() if value is not None}
        time_dimensions = {
            old: new for old, new in self.TIME_VARIABLES.items() if new in self.arrays
        }
        return xarray.Dataset(data, attrs=attributes).swap_dims(time_dimensions)

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a table with a row for each frame."""
        return to_long_table(self.to_xarray(), [self.TIME_VARIABLES["frame"]])

    def view(self, out: str | os.PathLike[str] | None = None, **options: Any) -> "Page":
        """Return the interactive page of the run, as `flowsim.view(run, out, **options)` does."""
        from flowsim.explorer.api import view  # the one upward import; see pyproject.toml

        return view(self, out, **options)

    def get_spent(self, resource: str) -> float:
        """Return the `resource`, "seconds" or "evaluations", used since the budget was renewed."""
        baseline = self.statistics.get("budget_from", {}).get(resource, 0)
        return self.statistics.get(resource, 0) - baseline

    @abstractmethod
    def summary(self, **options: Any) -> dict[str, Any]:
        """Return the main results as strict JSON values, for `flowsim inspect --json`."""

    @abstractmethod
    def describe(self, **options: Any) -> str:
        """Return the main results as text, for `flowsim inspect`."""

    def __getattr__(self, name: str) -> np.ndarray:
        """Return the array `name`."""
        if name in vars(self).get("arrays", ()):
            return self.arrays[name]
        raise AttributeError(f"this run has no {name}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.arrays]

    @abstractmethod
    def caption(self) -> str:
        """Return the run's distinguishing settings as one line of text."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.caption()}: {self.status}>"


def to_long_table(data: "xarray.Dataset", dimensions: list[str]) -> "pandas.DataFrame":
    """Return the variables of `data` that have only `dimensions`, with a row for each point."""
    data = data[[name for name, variable in data.items() if dimensions[0] in variable.dims]]
    return data.drop_dims(set(data.dims) - set(dimensions)).to_dataframe(dimensions).reset_index()


def _make_read_only(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    views = {name: np.asarray(array).view() for name, array in arrays.items()}
    for view in views.values():
        view.flags.writeable = False
    return views
