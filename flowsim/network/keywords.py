"""The settings as keyword arguments, for type checkers and for completion."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict


class Keywords(TypedDict, total=False):
    """What users may pass for each field of `Settings` but `group` and `init`, as a test checks."""

    width: int
    sample: int | None
    tau: float | None
    tau_out: float | None
    counts: Any
    seed: int
    until: float | str
    architecture: str | Callable[..., Any]
    activation: str | Callable[..., Any]
    beta: float
    output_scale: float | str
    loss: str | Callable[..., Any]
    dynamics: str
    weight_decay: float
    train_fraction: float
    train_pairs: Any
    batch_size: int | None
    learning_rate: float | None
    solver: str
    tolerance: float
    save_at: Iterable[float | str] | float | None
    observe: Mapping[str, Any] | Iterable[str] | None
    max_evaluations: int | None
    max_seconds: float | None
    device: str
