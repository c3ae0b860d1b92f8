"""Grokking in a one-layer transformer, and metrics for any accuracy curve.

Names load on first use. Only training imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flowsim.grokking.curves import Curve, curve_metrics, read_curve
    from flowsim.grokking.experiment import grok
    from flowsim.grokking.milestones import Metrics, metrics
    from flowsim.grokking.run import GrokRun
    from flowsim.grokking.settings import GrokSettings

__all__ = [
    "Curve",
    "GrokRun",
    "GrokSettings",
    "Metrics",
    "curve_metrics",
    "grok",
    "metrics",
    "read_curve",
]

_HOMES = {"GrokRun": "run", "GrokSettings": "settings", "grok": "experiment"}
_HOMES |= dict.fromkeys(["Metrics", "metrics"], "milestones")
_HOMES |= dict.fromkeys(["Curve", "curve_metrics", "read_curve"], "curves")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
