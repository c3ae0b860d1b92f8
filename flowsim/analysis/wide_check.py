"""Compare the wide model with one finished run, neuron by neuron."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from flowsim.groups import Group
from flowsim.measures.purity import compute_multiplicity
from flowsim.network.run import Run
from flowsim.network.summary import to_json_value
from flowsim.support.errors import InputError
from flowsim.support.options import DEFAULT_DELTA
from flowsim.support.tables import align_columns
from flowsim.wide import clocks
from flowsim.wide.blocks import compute_blocks, compute_norms, get_kinds, integrate_blocks
from flowsim.wide.scope import SMALL_GROWING_FRACTION, require_modelled

_BATCH_WEIGHT_COUNT = 400_000  # limits the memory; the clocks are fitted on the first batch
_OUTLIER_THRESHOLD = 0.02  # the fit's loss is linear, not quadratic, in larger share errors
_MIN_INVERSE_NORM = 1e-3  # 1/‖x‖ of a block after its blow-up, so that its share is nearly 1


@dataclass(frozen=True, eq=False, repr=False)
class Check:
    """What `check_wide_model` returns. Errors and multiplicities are over the frozen neurons.

    Attributes:
        clocks: (classes,): the fitted T, for weights in units of their initial RMS.
        blow_ups: (classes,): how many of m random blocks blow up by that clock, on average.
        predicted: (m, classes): the shares that the blocks' flow gives from each neuron's start.
    """

    run: Run
    clocks: np.ndarray
    blow_ups: np.ndarray
    predicted: np.ndarray

    def summary(self, delta: float = DEFAULT_DELTA) -> dict[str, Any]:
        """Return the key `wide_model` of `flowsim inspect --wide-model --json`, for `delta`."""
        run = self.run
        frozen = ~run.growing
        first = run.shares[0, frozen]
        last = run.shares[-1, frozen]
        counts = run.counts[frozen]
        by_class = {
            "clock": self.clocks,
            "blow_ups": self.blow_ups,
            "growing": run.shares[-1, run.growing].sum(axis=0),
            "predicted_multiplicity": compute_multiplicity(self.predicted[frozen], delta, counts),
            "multiplicity": compute_multiplicity(last, delta, counts),
        }
        return to_json_value(
            {key: dict(zip(run.class_names, row, strict=True)) for key, row in by_class.items()}
            | {
                "share_error": np.average(
                    abs(self.predicted[frozen] - last).mean(axis=1), weights=counts
                ),
                "share_change": np.average(abs(first - last).mean(axis=1), weights=counts),
                "growing_fraction": np.average(run.growing, weights=run.counts),
            }
        )

    def describe(self, delta: float = DEFAULT_DELTA) -> str:
        """Format the summary for `delta` as a table."""
        summary = self.summary(delta)
        column_formats = {
            "clock": ("clock T", ".3f"),
            "blow_ups": ("blow-ups by T", ".1f"),
            "growing": ("growing", ".1f"),
            "predicted_multiplicity": ("ν, model", ".4f"),
            "multiplicity": ("ν, run", ".4f"),
        }
        columns = [
            [title, *(format(value, format_spec) for value in summary[key].values())]
            for key, (title, format_spec) in column_formats.items()
        ]
        lines = [
            f"The wide model with one fitted clock a class; ν among the frozen, at δ = {delta}:",
            *align_columns([["class", *self.run.class_names], *columns]),
            f"mean error of a frozen neuron's share: {summary['share_error']:.3f} "
            f"({summary['share_change']:.3f} if it had not moved at all)",
        ]
        if summary["growing_fraction"] > SMALL_GROWING_FRACTION:
            lines.append(
                f"{summary['growing_fraction']:.0%} of the neurons grow, and the model needs "
                "few; expect it to overstate purity"
            )
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.describe()


def check_wide_model(run: Run) -> Check:
    """Fit each class's clock to the last shares of `run`, which must have reached the limit."""
    _require_checkable(run)
    width = run.settings.width
    counts = run.counts
    weights = run.initial_weights
    weights /= np.sqrt(np.average(np.square(weights).mean(axis=(0, 2)), weights=counts))
    is_weighted = "counts" in run.arrays
    size = len(counts) if is_weighted else max(256, _BATCH_WEIGHT_COUNT // (3 * run.group.order))
    batches = (_Batch(weights[:, i : i + size], run.group) for i in range(0, len(counts), size))
    first_batch = next(batches)
    kinds = get_kinds(run.group)
    is_fitted = (~run.growing & (counts > counts.max() / 4))[:size]  # no rare neurons of a sample
    final_shares = run.shares[-1, :size]
    fit = least_squares(
        lambda trial: (first_batch.predict_shares(trial) - final_shares)[is_fitted].ravel(),
        [clocks.compute_clock(kind, min(0.1, 5 / width)) for kind in kinds],
        bounds=(0, np.inf),
        loss="soft_l1",
        f_scale=_OUTLIER_THRESHOLD,
        ftol=1e-5,
    )
    predicted = [batch.predict_shares(fit.x) for batch in chain([first_batch], batches)]
    fractions = list(map(clocks.compute_blow_up_fraction, kinds, fit.x[:, None]))
    return Check(run, fit.x, width * np.concatenate(fractions), np.concatenate(predicted))


def _require_checkable(run: Run) -> None:
    if run.KIND != "network":
        raise InputError(f"the wide model is of the two-layer network, not of a {run.KIND}")
    require_modelled(run.settings.to_dict() | {"until": "limit", "tau": 1})
    if len(run.edit_log_time):
        raise InputError("the wide model follows neurons from their start, and this run was edited")
    if run.status != "limit":
        raise InputError(
            f"the wide model gives shares at t = ∞, and this run's status is {run.status}; "
            "resume it with --until limit"
        )
    run.require_weights()
    if len(run.class_names) == 1:
        raise InputError(f"{run.group.name} has one class, so every share is 1 at any clock")
    if run.growing.all():
        raise InputError("no neuron of this run froze, so the wide model says nothing; go wider")


class _Batch:
    """The blocks of some neurons, integrated once and then interpolated at any clocks."""

    def __init__(self, weights: np.ndarray, group: Group) -> None:
        self._classes = [
            (compute_norms(blocks), integrate_blocks(blocks))
            for blocks in compute_blocks(weights, group)
        ]

    def predict_shares(self, class_clocks: np.ndarray) -> np.ndarray:
        """Return the shares (neurons, classes) at `class_clocks` (classes,)."""
        norms = [
            radius / trajectories.interpolate_inverse_norm(radius * clock).clip(_MIN_INVERSE_NORM)
            for (radius, trajectories), clock in zip(self._classes, class_clocks, strict=True)
        ]
        energies = np.square(norms)
        return (energies / (energies.sum(axis=0) + 1e-300)).T
