"""Every setting of a run of the transformer."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flowsim.runs.options import parse_group
from flowsim.storage.migration import VERSION_1_SETTINGS
from flowsim.support.errors import InputError
from flowsim.support.options import (
    Options,
    Parser,
    declare_option,
    make_choice_parser,
    make_integer_parser,
    make_real_parser,
    parse_device,
)

if TYPE_CHECKING:
    from flowsim.groups import Group

TASKS = ("division", "addition", "subtraction", "multiplication")
OPTIMIZERS = ("adamw", "muon")
STOP_ACCURACY = 0.99
_DEFAULT_RATES = {"adamw": 0.003, "muon": 0.01}  # at 0.01 AdamW is unstable
_NANDA_DEFAULT_RATE = 0.001


def _make_count_parser(keyword: str) -> Parser:
    def parse(value: Any) -> int | str:
        if str(value).strip().lower() == keyword:
            return keyword
        try:
            return make_integer_parser(1)(value)
        except ValueError as expected:
            raise ValueError(f"{keyword} or {expected}") from None

    return parse


@dataclass(frozen=True, kw_only=True)
class GrokSettings(Options):
    """The task, the model, the optimizer and the schedule of a transformer run."""

    VERSION_1 = VERSION_1_SETTINGS["transformer"]

    task: str | None = declare_option(
        None, make_choice_parser(*TASKS), ", ".join(TASKS) + " (default: division)"
    )
    modulus: int | None = declare_option(
        None, make_integer_parser(2, 5040), "modulus of the task (default: 41)"
    )
    group: "Group | None" = declare_option(
        None, parse_group, "learn this group's table instead: a name such as S5, or a table file"
    )
    train_fraction: float = declare_option(
        0.5, make_real_parser(0, 1, "()"), "fraction of the pairs to train on"
    )
    architecture: str = declare_option(
        "standard",
        make_choice_parser("standard", "nanda"),
        "standard (a / b =, LayerNorm, no biases) or nanda (a b =, no LayerNorm, MLP biases)",
    )
    embedding: int = declare_option(128, make_integer_parser(2, 2**20), "embedding dimension")
    heads: int = declare_option(4, make_integer_parser(1), "attention heads")
    mlp_width: int | None = declare_option(
        None, make_integer_parser(1, 2**30), "neurons in the MLP (default: 4 times the embedding)"
    )
    optimizer: str = declare_option(
        "adamw", make_choice_parser(*OPTIMIZERS), "adamw, or muon on the hidden matrices"
    )
    learning_rate: float | None = declare_option(
        None,
        make_real_parser(0, 1e6, "(]"),
        "step of the optimizer (default: 0.003 for adamw, 0.01 for muon; 0.001 for nanda)",
    )
    weight_decay: float = declare_option(1.0, make_real_parser(0, 1e6), "decoupled weight decay")
    rank_cap: int | str = declare_option(
        "full", _make_count_parser("full"), "greatest rank of a muon update, or full"
    )
    batch_size: int | str = declare_option(
        512, _make_count_parser("full"), "pairs in a step, or full"
    )
    warmup: int = declare_option(
        10, make_integer_parser(0), "steps over which the learning rate rises"
    )
    seed: int = declare_option(
        0, make_integer_parser(0), "seed of the weights, the split and the batches"
    )
    until: int | str = declare_option(
        "grokked", _make_count_parser("grokked"), "grokked, or a number of steps"
    )
    patience: int = declare_option(
        200,
        make_integer_parser(0),
        f"until grokked ends this many steps after validation accuracy reaches {STOP_ACCURACY}",
    )
    max_evaluations: int | None = declare_option(
        None,
        make_integer_parser(1),
        "budget of steps, one gradient each (default: 10,000, or `until` if that is a number)",
    )
    max_seconds: float | None = declare_option(
        None, make_real_parser(0, ends="(]"), "wall-clock budget"
    )
    measure_every: int = declare_option(
        20, make_integer_parser(1), "steps between measurements of accuracy"
    )
    probe_every: int = declare_option(
        100, make_integer_parser(1), "steps between measurements of ranks and neurons"
    )
    threads: int = declare_option(
        1, make_integer_parser(1, 1024), "CPU threads; raise it only if the cores are idle"
    )
    device: str = declare_option("cpu", parse_device, "cpu, cuda or cuda:N")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._resolve_task()
        if self.learning_rate is None:
            is_nanda = self.architecture == "nanda"
            self._set(
                "learning_rate", _NANDA_DEFAULT_RATE if is_nanda else _DEFAULT_RATES[self.optimizer]
            )
        if self.embedding % self.heads:
            raise InputError(
                f"embedding {self.embedding} is not divisible by {self.heads} heads; "
                "choose a multiple of heads"
            )
        if self.rank_cap != "full" and self.optimizer != "muon":
            raise InputError("rank_cap limits the update of muon; set optimizer to muon")
        if not 0 < self.train_size < self.pairs:
            raise InputError(
                f"train_fraction {self.train_fraction:g} puts {self.train_size} of {self.pairs} "
                "pairs in training; both the training and the validation set must be non-empty"
            )

    def _resolve_task(self) -> None:
        if self.group is not None:
            if self.task is not None or self.modulus is not None:
                raise InputError("group replaces task and modulus; give one or the other")
            return
        self._set("task", self.task or "division")
        # With half of a larger table, generalisation follows the fit too soon for a plateau.
        self._set("modulus", self.modulus or 41)
        n = self.elements
        if self.task == "division" and any(n % k == 0 for k in range(2, math.isqrt(n) + 1)):
            raise InputError(
                f"division needs a prime modulus, and {n} is not prime; "
                "choose a prime such as 97, or another task"
            )
        if self.task in ("division", "multiplication") and n < 3:
            raise InputError(f"{self.task} mod 2 has one invertible element; use a modulus from 3")

    def caption(self) -> str:
        cap = "" if self.rank_cap == "full" else f", rank cap {self.rank_cap}"
        return (
            f"{self.task_name}, embedding {self.embedding}, {self.optimizer} at "
            f"{self.learning_rate:g}{cap}, batch {self.batch}, seed {self.seed}"
        )

    @property
    def task_name(self) -> str:
        return f"{self.task} mod {self.modulus}" if self.group is None else self.group.name

    @property
    def elements(self) -> int:
        return int(self.modulus or 0) if self.group is None else self.group.order

    @property
    def pairs(self) -> int:
        return self.elements * (self.elements - (self.task == "division"))

    @property
    def train_size(self) -> int:
        return int(round(self.train_fraction * self.pairs, 6))

    @property
    def batch(self) -> int:
        """The number of pairs in a step, which is at most the number of training pairs."""
        return (
            self.train_size
            if self.batch_size == "full"
            else min(int(self.batch_size), self.train_size)
        )

    @property
    def neurons(self) -> int:
        return self.mlp_width or 4 * self.embedding

    @property
    def sequence_length(self) -> int:
        return 3 if self.architecture == "nanda" else 4

    @property
    def last_step(self) -> float:
        return math.inf if self.until == "grokked" else int(self.until)

    @property
    def evaluation_budget(self) -> int:
        return self.max_evaluations or (10_000 if self.until == "grokked" else int(self.until))
