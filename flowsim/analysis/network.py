"""The analysis of one set of weights, wherever they were trained."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from flowsim.analysis import fit_check
from flowsim.flow.metrics import MetricsEvaluator
from flowsim.groups import Group
from flowsim.measures import activity, fourier, purity, spectrum
from flowsim.models import network
from flowsim.models.assembly import assemble_network
from flowsim.network import outputs
from flowsim.network.description import format_class_table, format_output_lines
from flowsim.network.outcomes import allows_inactive_neurons
from flowsim.network.run import Run
from flowsim.network.settings import Settings
from flowsim.network.summary import compute_median_alignments, summarise_network, to_json_value
from flowsim.network.weights import open_weights, read_network
from flowsim.support.options import (
    DEFAULT_DELTA,
    DEFAULT_EPSILON,
    make_choice_parser,
    parse_setting,
    require_known_keys,
)
from flowsim.support.registry import MODEL_SETTINGS


@dataclass(frozen=True, eq=False, repr=False)
class Network:
    """The result of `analyze`. The loss, margin and accuracy are those on the whole table."""

    group: Group
    activation: str
    weights: np.ndarray  # (3, m, n)
    model: network.Network
    shares: np.ndarray  # (m, classes)
    norms: np.ndarray  # (m,)
    spectral_weights: np.ndarray  # (classes,)
    log_loss: float
    margin: float
    accuracy: float
    counts: np.ndarray  # (m,): how many neurons each one represents; 1 unless a run weights them
    entries: list[str]  # the keys in the source that hold the weights, input first
    notes: list[str]  # on the snapshot and settings that were read, and on a poor fit

    @property
    def class_names(self) -> list[str]:
        return self.group.class_names

    @property
    def normalised_margin(self) -> float:
        """margin / ‖θ‖ᵖ, for logits of degree p."""
        return float(
            outputs.compute_normalised_margin(self.model, self.margin, self.norms, self.counts)
        )

    @property
    def alignment(self) -> np.ndarray:
        """(m,): 1 where the blocks of a neuron's largest class have rank one."""
        return self._alignments["alignment"]

    @property
    def layer_alignment(self) -> np.ndarray:
        """(m,): 1 where each of those blocks is a positive multiple of the others' product."""
        return self._alignments["layer_alignment"]

    @cached_property
    def _alignments(self) -> dict[str, np.ndarray]:
        return fourier.compute_alignments(self.weights, self.group)

    def fourier_blocks(self) -> list[np.ndarray]:
        """Return Σₓ u(x) ρ(x) and the same for v and w, as (3, m, d, d) for each class."""
        return fourier.compute_fourier_blocks(self.weights, self.group)

    def logits(self) -> np.ndarray:
        """Return f(a, b, c), of shape (n, n, n)."""
        return outputs.compute_logits(self.model, self.weights, self.counts)

    def multiplicity(self, delta: float = DEFAULT_DELTA) -> np.ndarray:
        """Return the fraction (classes,) of neurons with a share of at least 1 − `delta`."""
        return purity.compute_multiplicity(self.shares, delta, self.counts)

    def inactive(self) -> np.ndarray:
        """Return the mask (m,) of the ReLU neurons that are inactive on every pair."""
        return activity.find_inactive(self.weights) & allows_inactive_neurons(self.activation)

    def key_set(self, epsilon: float = DEFAULT_EPSILON) -> list[int]:
        """Return the indices of the classes whose spectral weight is at least `epsilon`."""
        return spectrum.find_key_set(self.spectral_weights, epsilon)

    def spectral_count(self, delta: float = DEFAULT_DELTA) -> int:
        """Return the least number of classes with 1 − `delta` of the squared spectral weights."""
        return int(spectrum.compute_spectral_count(self.spectral_weights, delta))

    def summary(
        self, delta: float = DEFAULT_DELTA, epsilon: float = DEFAULT_EPSILON
    ) -> dict[str, Any]:
        """Return what `flowsim analyze --json` prints, for the thresholds `delta` and `epsilon`."""
        summary = summarise_network(
            self.group, self.shares, self.spectral_weights, delta, epsilon, self.counts
        )
        summary |= compute_median_alignments(
            self._alignments, purity.is_pure(self.shares.max(axis=1), delta), self.counts
        )
        can_be_inactive = allows_inactive_neurons(self.activation)
        summary["inactive_neurons"] = self.inactive().sum() if can_be_inactive else None
        names = ("activation", "log_loss", "margin", "normalised_margin", "accuracy", "entries")
        return to_json_value(summary | {name: getattr(self, name) for name in (*names, "notes")})

    def describe(self, delta: float = DEFAULT_DELTA, epsilon: float = DEFAULT_EPSILON) -> str:
        """Return what `flowsim analyze` prints, for the thresholds `delta` and `epsilon`."""
        summary = self.summary(delta, epsilon)
        pure_count = sum(summary["pure_neurons"].values())
        inactive_text = (
            f", {summary['inactive_neurons']:,} inactive" if summary["inactive_neurons"] else ""
        )
        lines = [
            f"{self.group.name} (order {self.group.order}), width {summary['width']:,}, "
            f"{self.activation}",
            "",
            *format_class_table(summary, {}),
            "",
            f"neurons: {pure_count:,} pure, {summary['dead_neurons']:,} dead{inactive_text}",
            *format_output_lines(summary),
        ]
        if self.entries:
            lines.append(f"Read {', '.join(map(repr, self.entries))}")
        return "\n".join(lines + self.notes)

    def __repr__(self) -> str:
        return f"<Network on {self.group.name}: width {self.counts.sum()}, {self.activation}>"


def analyze(
    weights: Any,
    group: Any = None,
    activation: Any = None,
    *,
    snapshot: str | int | None = None,
    product: str | None = None,
    **model: Any,
) -> Network:
    """Measure the shares, the spectral weights and the fit of a network.

    Args:
        weights: An array (3, width, order), a checkpoint, a run, or the path of a file with one.
        group: Anything that `flowsim.group` takes. It can be None if the source has a table.
        activation: A name or a function. By default the source's own, or else quadratic.
        snapshot: Among several networks in the source: a name, a number or a negative index.
            By default the last.
        product: "ba" if the network answers ba for the input (a, b). By default it answers ab,
            and weights that fit ba are rejected.
        **model: The other settings in `MODEL_SETTINGS`. By default those that the source states.
    """
    require_known_keys(model, MODEL_SETTINGS)
    overrides = model if activation is None else model | {"activation": activation}
    source = open_weights(weights)
    imported = read_network(source, group, weights, overrides, snapshot)
    theta = imported.weights
    group = imported.group
    if (
        product is not None
        and parse_setting("product", product, make_choice_parser("ab", "ba")) == "ba"
    ):
        group = replace(group, table=group.table.T.copy())  # it has the same characters
    source_settings = imported.settings
    counts = np.ones(theta.shape[1], np.int64)
    if isinstance(source, Run):
        source_settings = {name: getattr(source.settings, name) for name in MODEL_SETTINGS}
        counts = source.counts
        if activation not in (None, source_settings["activation"]):
            del source_settings["beta"]
    settings = Settings(group=group, width=int(counts.sum()), **source_settings | overrides)
    assembled = assemble_network(settings, may_compile=False)
    metrics = MetricsEvaluator(group, assembled)(np.ascontiguousarray(theta.mT)[None], None, counts)
    notes = imported.notes
    if metrics["accuracy"][0] < fit_check.FITTED_ACCURACY and not isinstance(source, Run):
        if product is None and "architecture" not in assembled.functions:
            fit_check.require_product_order(theta, group.table, assembled.architecture)
        notes = [*notes, fit_check.suggest_options(theta, group.table)]
    return Network(
        group,
        settings.activation if settings.architecture == "additive" else settings.architecture,
        theta,
        assembled,
        counts=counts,
        entries=imported.entries,
        notes=notes,
        **{name: metrics[name][0] for name in ("shares", "norms", "spectral_weights")},
        **{name: metrics[name][0].item() for name in ("log_loss", "margin", "accuracy")},
    )
