"""The record of a transformer run: its arrays, and the quantities derived from them."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from flowsim.grokking.milestones import Metrics, metrics
from flowsim.grokking.settings import GrokSettings
from flowsim.grokking.weights import HIDDEN_MATRICES, WEIGHTS
from flowsim.groups import Group
from flowsim.runs.record import Record
from flowsim.storage.variables import Variable
from flowsim.support.errors import InputError
from flowsim.support.options import make_real_parser, parse_setting

SINGLE_FREQUENCY_THRESHOLD = 0.85  # the threshold of Nanda et al.

_FRAME = ("frame",)
_PAIR = ("element", "right_element")


class GrokRun(Record):
    """What `grok` and `load` return. Each array in `VARIABLES` is also an attribute."""

    KIND = "transformer"
    SETTINGS = GrokSettings
    TIME_VARIABLES: ClassVar = {"frame": "step", "probe": "probe_step"}
    RESUMABLE = ("until", "patience", "max_evaluations", "max_seconds", "threads", "device")
    VARIABLES: ClassVar = {
        "answers": Variable(_PAIR, "the answer for a and b, or −1 if there is none"),
        "train_pairs": Variable(_PAIR, "whether the pair is trained on"),
        "class": Variable(("class",), "name of each class (frequency) of the task's group"),
        "characters": Variable(("class", "element"), "real characters, if the task is a group"),
        "matrix": Variable(("matrix",), "names of the hidden matrices"),
        "step": Variable(_FRAME, "number of optimizer steps"),
        "seconds": Variable(_FRAME, "wall time of training, without the measurements"),
        "train_loss": Variable(_FRAME, "cross-entropy on all training pairs"),
        "train_accuracy": Variable(_FRAME, "fraction of training pairs answered correctly"),
        "validation_loss": Variable(_FRAME, "cross-entropy on all validation pairs"),
        "validation_accuracy": Variable(_FRAME, "fraction of validation pairs answered correctly"),
        "probe_step": Variable(("probe",), "number of optimizer steps"),
        "neuron_class": Variable(("probe", "neuron"), "class with the largest activation share"),
        "neuron_share": Variable(("probe", "neuron"), "largest activation share"),
        "gradient_rank": Variable(("probe", "matrix"), "effective rank of the step's gradient"),
        "update_rank": Variable(("probe", "matrix"), "effective rank of the update, without decay"),
        **WEIGHTS,
    }

    settings: GrokSettings

    @property
    def class_names(self) -> list[str]:
        return self.arrays["class"].tolist()

    @property
    def last_step(self) -> int:
        """The step of the stored weights."""
        return self.statistics.get("evaluations", 0)

    def metrics(self) -> Metrics:
        """Compute the grokking metrics of the run."""
        return metrics(
            self.step,
            self.validation_accuracy,
            self.train_accuracy,
            tokens_per_step=self.settings.batch * self.settings.sequence_length,
            seconds=self.seconds,
        )

    def single_frequency(self, threshold: float = SINGLE_FREQUENCY_THRESHOLD) -> np.ndarray:
        """Count the neurons (probes, classes) whose share in a class exceeds `threshold`."""
        bins = len(self.class_names) + 1
        return np.array(
            [np.bincount(k + 1, minlength=bins)[1:] for k in self._classify_neurons(threshold)]
        )

    def committed(self, threshold: float = SINGLE_FREQUENCY_THRESHOLD) -> np.ndarray:
        """Return (probes, neurons): whether one class stays above `threshold` until the end."""
        classes = self._classify_neurons(threshold)
        has_final_class = (classes == classes[-1]) & (classes >= 0)
        return np.logical_and.accumulate(has_final_class[::-1])[::-1]

    def _classify_neurons(self, threshold: float) -> np.ndarray:
        is_single = self.neuron_share > parse_setting(
            "threshold", threshold, make_real_parser(0.5, 1, "[]")
        )
        return np.where(is_single, self.neuron_class, -1)

    def caption(self) -> str:
        return self.settings.caption()

    def summary(self, **options: Any) -> dict[str, Any]:
        counts = self.single_frequency()[-1].tolist()
        ranks = {
            name: {
                matrix: rank if math.isfinite(rank) else None
                for matrix, rank in zip(
                    HIDDEN_MATRICES, self.arrays[name][-1].tolist(), strict=True
                )
            }
            for name in ("gradient_rank", "update_rank")
        }
        return {
            "kind": self.KIND,
            "status": self.status,
            "message": self.message,
            "settings": self.settings.to_dict(),
            **self.metrics().summary(),
            "train_accuracy": float(self.train_accuracy[-1]),
            "validation_accuracy": float(self.validation_accuracy[-1]),
            "single_frequency_fraction": sum(counts) / self.settings.neurons,
            "single_frequency_neurons": {
                name: count for name, count in zip(self.class_names, counts, strict=True) if count
            },
            **ranks,
            "statistics": self.statistics,
        }

    def describe(self, **options: Any) -> str:
        settings = self.settings
        counts = self.single_frequency()[-1]
        return "\n".join(
            [
                f"Transformer: {settings.caption()}",
                f"Status: {self.status} ({self.message})",
                f"Accuracy at step {self.step[-1]:,}: {self.train_accuracy[-1]:.1%} in training, "
                f"{self.validation_accuracy[-1]:.1%} in validation",
                f"Single-frequency neurons: {counts.sum()} of {settings.neurons} "
                f"({counts.sum() / settings.neurons:.1%}), in {np.count_nonzero(counts)} of "
                f"{len(counts)} classes",
                self.metrics().describe(),
            ]
        )

    @classmethod
    def restore_settings(
        cls, values: dict[str, Any], arrays: Mapping[str, np.ndarray]
    ) -> GrokSettings:
        if values["group"] is not None:
            stored = arrays["answers"], arrays["class"].tolist(), arrays["characters"]
            values = values | {"group": Group.from_characters(values["group"], *stored)}
        return GrokSettings.from_dict(values)

    def is_done(self, settings: GrokSettings) -> bool:
        if settings.last_step < self.last_step:
            raise InputError(
                f"until {settings.until} is earlier than this run's step {self.last_step}; "
                "give a later step"
            )
        same_end = (
            settings.until == self.settings.until and settings.patience == self.settings.patience
        )
        return self.status == "failed" or (self.status == "horizon" and same_end)
