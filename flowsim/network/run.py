"""A run of the two-layer network: its arrays, and the quantities derived from them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self
from urllib.parse import unquote

import numpy as np

from flowsim.groups import Group
from flowsim.measures import fourier, purity, sampling, weighting
from flowsim.measures.commitment import Commitments, compute_commitments
from flowsim.measures.outcomes import Outcomes
from flowsim.measures.spectrum import compute_spectral_count, find_key_set
from flowsim.models.assembly import assemble_network
from flowsim.network import outcomes, outputs
from flowsim.network.description import describe_run, format_caption
from flowsim.network.frames import require_same_functions
from flowsim.network.replay import recompute_weights
from flowsim.network.settings import Settings
from flowsim.network.summary import summarise_run
from flowsim.network.variables import LIMIT_VARIABLES, OBSERVED_PREFIX
from flowsim.runs.record import Record, to_long_table
from flowsim.storage.variables import Variable
from flowsim.support.errors import InputError
from flowsim.support.options import DEFAULT_DELTA, DEFAULT_EPSILON, parse_setting
from flowsim.support.times import format_time, parse_time, to_log_time
from flowsim.support.user_values import UserValue, to_list

if TYPE_CHECKING:
    import pandas

_FRAME = ("frame",)
_WEIGHTS = ("checkpoint", "vector", "neuron", "element")
_STANDARD_ERROR_COUNT = 3  # in the bounds of a sample


def _append_max_share(shares: np.ndarray) -> np.ndarray:
    """Append to `shares` (..., classes) a column that is pure if any class is."""
    return np.concatenate([shares, shares.max(axis=-1, keepdims=True)], axis=-1)


class Run(Record):
    """What `simulate` and `load` return. `VARIABLES` gives the shape and meaning of each array."""

    KIND = "network"
    SETTINGS = Settings
    TIME_VARIABLES: ClassVar = {"frame": "log_time", "checkpoint": "checkpoint_log_time"}
    RESUMABLE = (
        *("until", "tolerance", "solver", "max_evaluations", "max_seconds", "device"),
        *("save_at", "observe"),
    )
    REQUIRED = ("log_time", "log_loss", "margin", "norms", "shares", "weights", "share_error")
    VARIABLES: ClassVar = {
        "table": Variable(("element", "right_element"), "the product ab, 0-based"),
        "element_name": Variable(("element",), "label of each element"),
        "class": Variable(("class",), "name of each class of irreducible representations"),
        "characters": Variable(("class", "element"), "real character of each class"),
        "vector": Variable(("vector",), "the three weight vectors of a neuron"),
        "train_pairs": Variable(("element", "right_element"), "whether the pair is trained on"),
        "log_time": Variable(_FRAME, "ln(1 + t); for an optimizer t counts updates"),
        "log_loss": Variable(_FRAME, "ln of the training loss, with its penalty"),
        "margin": Variable(_FRAME, "min of correct minus wrong logit over the training pairs"),
        "accuracy": Variable(_FRAME, "fraction of training pairs that are answered correctly"),
        "test_log_loss": Variable(_FRAME, "ln of the loss on the test pairs"),
        "test_accuracy": Variable(_FRAME, "fraction of test pairs answered correctly"),
        "spectral_weights": Variable(("frame", "class"), "weight b of each class in the logits"),
        "norms": Variable(("frame", "neuron"), "Euclidean norm of (u, v, w)"),
        "shares": Variable(("frame", "neuron", "class"), "share of the centred squared norm"),
        "checkpoint_log_time": Variable(("checkpoint",), "ln(1 + t) of each set of weights"),
        "weights": Variable(_WEIGHTS, "u, v, w; from the initial to the latest weights", True),
        "edit_log_time": Variable(("edit",), "ln(1 + t) of each edit of the weights"),
        "edited": Variable(("edit", "neuron"), "whether the edit changed the neuron"),
        "growing": Variable(("neuron",), "whether the neuron is not known to have converged"),
        "decayed": Variable(("neuron",), "whether weight decay drives the neuron to zero"),
        "final_log_norms": Variable(("neuron",), "ln of the last norm, without underflow"),
        "share_error": Variable(("neuron",), "error bound of the neuron's last shares"),
        **LIMIT_VARIABLES,
        "counts": Variable(("neuron",), "how many equal neurons a weighted one stands for"),
        "sample_imbalance": Variable(("class",), "logit noise that balancing left, as a fraction"),
        "alignment": Variable(("neuron",), "rank-one alignment of its Fourier blocks at the end"),
        "layer_alignment": Variable(("neuron",), "alignment between those of u, v and w"),
    }

    settings: Settings

    @property
    def group(self) -> Group:
        return self.settings.group

    @property
    def class_names(self) -> list[str]:
        return self.group.class_names

    @property
    def initial_weights(self) -> np.ndarray:
        """A writable copy (3, m, n)."""
        return self.weights[0].copy()

    @property
    def final_weights(self) -> np.ndarray:
        """A writable copy (3, m, n)."""
        return self.weights[-1].copy()

    @property
    def counts(self) -> np.ndarray:
        """The number (neurons,) of neurons that each one represents. They sum to the width."""
        stored = self.arrays.get("counts")
        return np.ones(self.norms.shape[1], np.int64) if stored is None else stored

    @property
    def observed(self) -> dict[str, np.ndarray]:
        """The values (frames, ...) that `observe` has recorded, by name."""
        keys = [name for name in self.arrays if name.startswith(OBSERVED_PREFIX)]
        return {unquote(key.removeprefix(OBSERVED_PREFIX)): self.arrays[key] for key in keys}

    @property
    def edit_log_time(self) -> np.ndarray:
        return self.arrays.get("edit_log_time", np.zeros(0))

    def weights_at(self, t: float | str | None = None, **functions: Any) -> np.ndarray:
        """Return a copy (3, m, n) of the weights at time `t`; by default the last.

        Between checkpoints they are recomputed. That needs the user-defined `functions`, of which a
        file stores only the names. At the time of an edit, they are the weights before it.
        """
        self.require_weights()
        if t is None or str(t) == "limit":
            return self.final_weights
        times = self.checkpoint_log_time
        log_time = to_log_time(parse_setting("t", t, parse_time))
        # The tolerance covers only rounding, since the weights change fast after a late edit.
        if len(matches := np.flatnonzero(np.isclose(times, log_time, rtol=1e-15, atol=0))):
            return self.weights[matches[0]].copy()
        if times[-1] < log_time <= times[-1] * (1 + 1e-13):
            return self.final_weights
        if log_time > times[-1]:
            raise InputError(f"t = {t} is after this run's end, at t = {format_time(times[-1])}")
        return recompute_weights(self._with_functions(functions), log_time)

    def _with_functions(self, functions: dict[str, Any]) -> Self:
        self.require_weights()
        if unknown := functions.keys() - self.settings.get_user_function_names():
            raise InputError(
                f"this run's {min(unknown)} is not a user-defined function; leave it out"
            )
        settings = self.settings.replace(**functions)
        require_same_functions(self, settings)
        return replace(self, settings=settings)

    def fourier_blocks(self, t: float | str | None = None, **functions: Any) -> list[np.ndarray]:
        """Return Σₓ u(x) ρ(x), and likewise for v and w, as (3, m, d, d) for each class.

        `t` and `functions` are as for `weights_at`.
        """
        return fourier.compute_fourier_blocks(self.weights_at(t, **functions), self.group)

    def logits(self, t: float | str | None = None, **functions: Any) -> np.ndarray:
        """Return f(a, b, c) (n, n, n). `t` and `functions` are as for `weights_at`."""
        run = self._with_functions(functions)
        return outputs.compute_logits(
            assemble_network(run.settings, may_compile=False),
            run.weights_at(t),
            run.arrays.get("counts"),
        )

    @property
    def normalised_margin(self) -> np.ndarray:
        """margin / ‖θ‖ᵖ, for logits of degree p: (frames,)."""
        return outputs.compute_normalised_margin(
            self.settings.training.network, self.margin, self.norms, self.counts
        )

    @property
    def limit_margin(self) -> float:
        """The limit of the normalised margin; NaN unless the growing neurons converged."""
        return (self.status == "limit" and self.statistics.get("limit_margin")) or math.nan

    def __getattr__(self, name: str) -> np.ndarray:
        """Return the array `name`. Alignments that a run has not stored are computed."""
        if name in fourier.ALIGNMENT_NAMES and name not in self.arrays:
            return fourier.compute_alignments(self.weights_at(), self.group)[name]
        return super().__getattr__(name)

    def multiplicity(
        self, delta: float = DEFAULT_DELTA, live: bool = False, weight: str = "count"
    ) -> np.ndarray:
        """Return the fraction (frames, classes) of neurons with a share of at least 1 − `delta`.

        With `live`, those that have decayed by the end are not counted in any frame. `weight` is
        "count", "energy" for the squared norm, or "logit" for the norm to the degree of the logits.
        """
        shares = self.shares * ~self.decayed[:, None] if live else self.shares
        if weight == "count":
            return purity.compute_multiplicity(shares, delta, self.arrays.get("counts"))
        exponent = weighting.get_norm_exponent(weight, self.settings.training.network.degree)
        return weighting.compute_weighted_multiplicities(
            shares, self.norms, self.counts, [delta], [exponent]
        )[0, 0]

    def share_range(self, settled: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return lower and upper bounds (m, classes) on the last shares.

        With status `limit` they hold up to t = ∞. Without `settled`, the estimates for growing
        neurons are not used, so their shares are unbounded.
        """
        if settled and "share_low" in self.arrays:
            return self.share_low, self.share_high
        error = np.where(self.growing & (self.status == "limit"), 1, self.share_error)[:, None]
        return self.shares[-1] - error, self.shares[-1] + error

    def multiplicity_bounds(
        self, delta: float = DEFAULT_DELTA, settled: bool = True, any_class: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Lower and upper bounds (classes,) on the last multiplicities, by `share_range`.

        With status `limit` they hold from the last frame to t = ∞. With `sample` they are instead
        an estimate: three times `sampling_error` each way, and `sampling_bias` more upwards.
        `any_class` appends the bounds on the sum over the classes.
        """
        counts = self.arrays.get("counts")
        if self.settings.sample:
            shares = self._get_end_shares(any_class)
            value = purity.compute_multiplicity(shares[-1], delta, counts)
            error = _STANDARD_ERROR_COUNT * self.sampling_error(delta, any_class)
            bias = self.sampling_bias(delta, any_class)
            return np.maximum(value - error, 0), np.minimum(value + error + bias, 1)
        low, high = (
            purity.compute_multiplicity(_append_max_share(end) if any_class else end, delta, counts)
            for end in self.share_range(settled)
        )
        return low, high

    def sampling_error(self, delta: float = DEFAULT_DELTA, any_class: bool = False) -> np.ndarray:
        """Estimate the standard error (classes,) of the last ν at `delta`; 0 without `sample`.

        `any_class` appends that of the sum over the classes.
        """
        if not self.settings.sample:
            return np.zeros(len(self.class_names) + any_class)
        return sampling.estimate_standard_error(self._get_end_shares(any_class), delta, self.counts)

    def sampling_bias(self, delta: float = DEFAULT_DELTA, any_class: bool = False) -> np.ndarray:
        """Estimate how far (classes,) `sample` may lower the last ν at `delta`; 0 without it.

        `any_class` appends the same for the sum over the classes.
        """
        if not self.settings.sample:
            return np.zeros(len(self.class_names) + any_class)
        # A stored run without this variable was not balanced.
        imbalances = self.arrays.get("sample_imbalance", np.ones(len(self.class_names)))
        imbalance = float(np.average(imbalances, weights=self.group.ranks))
        shares = self._get_end_shares(any_class)
        return sampling.estimate_bias(shares, delta, self.counts, self.group.order, imbalance)

    def _get_end_shares(self, any_class: bool) -> np.ndarray:
        """Return the shares (2, m, classes) of the first and the last frame."""
        shares = self.shares[[0, -1]]
        return _append_max_share(shares) if any_class else shares

    def growing_by_class(self, delta: float = DEFAULT_DELTA) -> tuple[np.ndarray, np.ndarray]:
        """Count (classes,) the neurons that keep growing: by their shares, and pure at `delta`."""
        is_growing = self.arrays.get("keeps_growing", self.growing)
        shares = self.arrays.get("limit_shares", self.shares[-1])[is_growing]
        counts = self.counts[is_growing]
        return counts @ shares, counts @ purity.is_pure(shares, delta)

    def commitments(self, delta: float = DEFAULT_DELTA) -> Commitments:
        """Return each neuron's class, commitment time and losses of purity, at `delta`."""
        return compute_commitments(self.log_time, self.shares, delta, self.class_names, self.counts)

    def inactive(self, t: float | str | None = None, **functions: Any) -> np.ndarray:
        """Return the mask (m,) of ReLU neurons that are 0 on every pair; see `weights_at`."""
        return outcomes.find_inactive_neurons(self, t, **functions)

    def outcomes(self, delta: float = DEFAULT_DELTA) -> Outcomes:
        """Estimate whether each neuron dies, aligns (within `delta`) or memorises as t → ∞."""
        return outcomes.classify_neurons(self, delta)

    def key_set(self, epsilon: float = DEFAULT_EPSILON, frame: int = -1) -> list[int]:
        """Return the indices of the classes with spectral weight ≥ `epsilon` in `frame`."""
        return find_key_set(self.spectral_weights[frame], epsilon)

    def spectral_count(self, delta: float = DEFAULT_DELTA) -> np.ndarray:
        """Count (frames,) the fewest classes with 1 − `delta` of the squared spectral weights."""
        return compute_spectral_count(self.spectral_weights, delta)

    def to_pandas(self, delta: float = DEFAULT_DELTA) -> "pandas.DataFrame":
        """Return a table with a row for each frame and class, and multiplicities at `delta`."""
        data = self.to_xarray()
        dimensions = ["log_time", "class"]
        data["multiplicity"] = dimensions, self.multiplicity(delta)
        data["normalised_margin"] = "log_time", self.normalised_margin
        return to_long_table(data, dimensions)

    def caption(self) -> str:
        return format_caption(self.settings)

    def summary(self, **options: Any) -> dict[str, Any]:
        return summarise_run(self, **options)

    def describe(self, **options: Any) -> str:
        return describe_run(self, **options)

    @classmethod
    def restore_settings(cls, values: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> Settings:
        group = Group.from_characters(
            values["group"],
            arrays["table"],
            arrays["class"].tolist(),
            arrays["characters"],
            list(arrays.get("element_name", ())),
        )
        return Settings.from_file(values | {"group": group}, arrays)

    def merge_settings(self, changes: dict[str, Any]) -> Settings:
        """Apply `changes`. New observers and `save_at` times are added to the existing ones."""
        settings = self.settings.replace(**changes)
        if (old := self.settings.observe) and (new := settings.observe) and new is not old:
            names = dict.fromkeys([*old.split(","), *new.split(",")])
            settings = settings.replace(observe=UserValue(",".join(names), old.value | new.value))
        if "save_at" not in changes:
            return settings
        added = set(settings.save_times) - {*self.settings.save_times, *self.checkpoint_log_time}
        if (first := min(added, default=np.inf)) < self.log_time[-1]:
            raise InputError(
                f"save_at has t = {format_time(first)}, which has passed; use weights_at"
            )
        return settings.replace(
            save_at=to_list(f"{self.settings.save_at or ''},{settings.save_at or ''}")
        )

    def is_done(self, settings: Settings) -> bool:
        last_time = self.log_time[-1]
        end = settings.log_horizon
        if end < last_time * (1 - 1e-9):
            raise InputError(
                f"until {settings.until} is earlier than this run's t = {format_time(last_time)}; "
                "give a later time"
            )
        has_ended = self.status in ("limit", "stationary", "horizon")
        is_complete = has_ended and settings.until == self.settings.until
        if is_complete and settings.tolerance != self.settings.tolerance:
            raise InputError("this run has ended, so another tolerance needs a new run")
        return is_complete
