"""Every setting of a run of the two-layer network."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from flowsim.network.observe_setting import parse_observers, restore_observers
from flowsim.runs.options import parse_group
from flowsim.storage.migration import VERSION_1_SETTINGS
from flowsim.support.errors import InputError
from flowsim.support.options import (
    Options,
    declare_option,
    make_integer_parser,
    make_name_parser,
    make_real_parser,
    parse_device,
    parse_setting,
)
from flowsim.support.registry import (
    ACTIVATIONS,
    ARCHITECTURES,
    DYNAMICS,
    LOSSES,
    OBSERVABLES,
    SOLVERS,
)
from flowsim.support.times import parse_horizon, parse_time, to_log_time
from flowsim.support.user_values import UserValue, make_component_parser, to_list

if TYPE_CHECKING:
    from flowsim.groups import Group

# Every dynamics takes these. Each of the others must be left out unless the dynamics lists it.
_COMMON_SETTINGS = (
    *("group", "width", "seed", "init", "until", "dynamics", "save_at", "observe"),
    *("max_evaluations", "max_seconds", "device"),
)
_COMPONENTS = {"architecture": ARCHITECTURES, "activation": ACTIVATIONS, "loss": LOSSES}
# Setting → the component that must list it in its `SETTINGS`.
_OWNERS = {"activation": "architecture", "beta": "activation"}
_WIDTH_POWERS = {"1/m": -1, "1/sqrt(m)": -0.5}
_MAX_SAVE_TIMES = 100_000
_MIN_SAMPLE = 200


def _parse_tau(value: Any) -> float | None:
    """None means that the initial weights are given instead of drawn."""
    return None if value is None else make_real_parser(0, 1e6)(value)


def _parse_output_scale(value: Any) -> float | str:
    if (name := str(value).lower().replace(" ", "")) in _WIDTH_POWERS:
        return name
    try:
        return make_real_parser(1e-12, 1e12)(value)
    except ValueError as expected:
        raise ValueError(f"1/m, 1/sqrt(m) or {expected}") from None


def _parse_save_times(value: Any) -> str | None:
    """Return the distinct times in `value`, sorted and comma-separated."""
    if (
        getattr(value, "size", 0) > _MAX_SAVE_TIMES
        or len(times := to_list(value)) > _MAX_SAVE_TIMES
    ):
        raise InputError(f"save_at has over {_MAX_SAVE_TIMES:,} times; give fewer")
    canonical = {parse_setting("each time of save_at", time, parse_time) for time in times}
    return ",".join(sorted(canonical, key=to_log_time)) or None


def _parse_train_pairs(value: Any) -> UserValue:
    from flowsim.network.array_settings import parse_pair_mask

    return value if isinstance(value, UserValue) else parse_pair_mask(value)


def _parse_counts(value: Any) -> UserValue:
    from flowsim.network.array_settings import parse_counts

    return value if isinstance(value, UserValue) else parse_counts(value)


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    VERSION_1 = VERSION_1_SETTINGS["network"]

    group: "Group" = declare_option(
        "S3", parse_group, "a name (S3, D4, C3xS3), permutation generators, or a table file"
    )
    width: int = declare_option(256, make_integer_parser(1), "number of neurons")
    sample: int | None = declare_option(
        None,
        make_integer_parser(_MIN_SAMPLE),
        "simulate only this many weighted neurons, which stand for all",
    )
    tau: float | None = declare_option(0.1, _parse_tau, "standard deviation of the initial weights")
    tau_out: float | None = declare_option(
        None, make_real_parser(0, 1e6), "the same for w alone (default: tau)"
    )
    init: Any = declare_option(
        None, lambda given: given, "start from the weights in this file, or a run's last"
    )
    counts: Any = declare_option(
        None, _parse_counts, "how many equal neurons each one of init stands for, as in 1,1,500"
    )
    seed: int = declare_option(
        0, make_integer_parser(0), "seed of the initial weights, training pairs and batches"
    )
    until: str = declare_option(
        "limit",
        parse_horizon,
        "limit, or a time such as 1e12 or 1e5000; an optimizer counts updates",
    )
    architecture: str = declare_option(
        "additive", make_component_parser(ARCHITECTURES), ", ".join(ARCHITECTURES)
    )
    activation: str = declare_option(
        "quadratic", make_component_parser(ACTIVATIONS), ", ".join(ACTIVATIONS)
    )
    beta: float = declare_option(1.0, make_real_parser(1e-3, 1e6), "sharpness of softplus")
    output_scale: float | str = declare_option(
        1.0, _parse_output_scale, "factor of the logits: a number, 1/m or 1/sqrt(m)"
    )
    loss: str = declare_option("cross_entropy", make_component_parser(LOSSES), ", ".join(LOSSES))
    dynamics: str = declare_option("flow", make_name_parser(DYNAMICS), ", ".join(DYNAMICS))
    weight_decay: float = declare_option(
        0.0,
        make_real_parser(0, 1e6),
        "λ of the penalty λ‖θ‖²; for adamw and muon, the decoupled decay",
    )
    train_fraction: float = declare_option(
        1.0, make_real_parser(0, 1, "(]"), "share of the table to train on"
    )
    train_pairs: Any = declare_option(
        None, _parse_train_pairs, "file with a table of 0 and 1: the pairs to train on"
    )
    batch_size: int | None = declare_option(
        None, make_integer_parser(1), "pairs in an optimizer's update (default: all)"
    )
    learning_rate: float | None = declare_option(
        None,
        make_real_parser(0, 1e6, "(]"),
        "step of an optimizer (default: 0.1 for gd, otherwise 0.001)",
    )
    solver: str = declare_option(
        "auto",
        make_name_parser(SOLVERS),
        "method while the flow is not stiff: auto is flowsim's multistep method, and most "
        "others are torchdiffeq's: " + ", ".join(SOLVERS),
    )
    tolerance: float = declare_option(
        1e-6,
        make_real_parser(1e-10, 1e-3),
        "relative error of the weights up to t = 1e12; every other error scales with it",
    )
    save_at: str | None = declare_option(
        None, _parse_save_times, "times at which to keep the weights, as in 37.5,1e6"
    )
    observe: Any = declare_option(
        None, parse_observers, "more to record in each frame: " + ", ".join(OBSERVABLES)
    )
    max_evaluations: int | None = declare_option(
        None,
        make_integer_parser(1),
        "budget of gradient evaluations (default: 500,000; for an optimizer 20,000 or `until`)",
    )
    max_seconds: float | None = declare_option(
        None, make_real_parser(0, ends="(]"), "wall-clock budget"
    )
    device: str = declare_option("cpu", parse_device, "cpu, cuda or cuda:N")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.init is not None and not isinstance(self.init, UserValue):
            raise InputError("give init to simulate, ensemble or sweep, which read its weights")
        if self.sample:  # it has pairs, and gains nothing unless it is narrower than the network
            size = self.sample + self.sample % 2
            self._set("sample", size if size < self.width else None)
        training = self.training
        for name, value in vars(self).items():
            is_given = value is not None and value != getattr(Settings, name)
            if is_given and name not in (*_COMMON_SETTINGS, *training.SETTINGS):
                raise InputError(
                    f"{name} has no meaning with dynamics {self.dynamics}; leave it out"
                )
        for name, role in _OWNERS.items():
            owner = getattr(self, role)
            is_accepted = (
                not isinstance(owner, UserValue) and name in _COMPONENTS[role][owner].SETTINGS
            )
            if not is_accepted and getattr(self, name) != getattr(Settings, name):
                raise InputError(f"{name} has no meaning with {role} {owner}; leave it out")
        self._check_arrays()
        if self.train_fraction < 1 and not 0 < self.training_pairs < self.group.order**2:
            raise InputError(
                f"train_fraction {self.train_fraction:g} of {self.group.order**2} pairs leaves "
                "none to train on or none to test on; choose a value nearer 0.5"
            )
        if self.sample or self.counts:
            from flowsim.network.weighted import require_weighted_support

            require_weighted_support(self, training.has_frozen_limit)
        for name, value in training.resolve_settings().items():
            self._set(name, value)

    def _check_arrays(self) -> None:
        n = self.group.order
        if self.counts and not self.init:
            raise InputError("counts has no meaning without init; use sample, or leave it out")
        if self.init and self.init.value:
            size = self.init.value[0].shape[1]
            counts = self.counts and self.counts.value[0]
            if self.counts and len(counts) != size:
                raise InputError(f"counts has {len(counts)} numbers for {size} neurons in init")
            if (width := counts.sum() if self.counts else size) != self.width:
                raise InputError(f"init has width {width}, not {self.width}; leave width out")
        if not self.train_pairs:
            return
        if self.train_fraction < 1:
            raise InputError("train_fraction has no meaning with train_pairs; leave it out")
        if (mask := self.train_pairs.value[0]).shape != (n, n) or not mask.any():
            raise InputError(
                f"train_pairs must have shape ({n}, {n}) and at least one pair, and has shape "
                f"{mask.shape} with {mask.sum()} pairs"
            )
        if mask.all():
            self._set("train_pairs", None)

    @classmethod
    def from_file(cls, values: dict[str, Any], arrays: Mapping[str, Any]) -> Self:
        """Return the settings that a file stores as `values` and `arrays`.

        User-defined functions and `init` are restored as names without a value.
        """
        for name in ("init", *_COMPONENTS):
            if (value := values.get(name)) and value not in _COMPONENTS.get(name, ()):
                values[name] = UserValue(value)
        for name in ("train_pairs", "counts"):
            if values.get(name):
                values[name] = UserValue(values[name], (arrays[name],))
        if names := values.get("observe"):
            values["observe"] = restore_observers(names)
        return cls.from_dict(values)

    def get_user_function_names(self) -> list[str]:
        names = [name for name in _COMPONENTS if isinstance(getattr(self, name), UserValue)]
        return names + ["observe"] * ("=" in (self.observe or ""))

    @property
    def training(self) -> Any:
        """The `flow.dynamics.Dynamics` that these settings name. It lists the settings it uses."""
        return DYNAMICS[self.dynamics](self)

    @property
    def neurons(self) -> int:
        """The number of simulated neurons, which is below the width if they are weighted."""
        return len(self.counts.value[0]) if self.counts else self.sample or self.width

    @property
    def training_pairs(self) -> int:
        if self.train_pairs:
            return int(self.train_pairs.value[0].sum())
        return round(self.train_fraction * self.group.order**2)

    @property
    def logit_scale(self) -> float:
        scale = self.output_scale
        return self.width ** _WIDTH_POWERS[scale] if isinstance(scale, str) else scale

    @property
    def save_times(self) -> list[float]:
        """ln(1 + t) of `save_at`."""
        return [to_log_time(time) for time in to_list(self.save_at or "")]

    @property
    def log_horizon(self) -> float:
        return to_log_time(self.until)

    @property
    def evaluation_budget(self) -> float:
        return self.max_evaluations or self.training.default_budget
