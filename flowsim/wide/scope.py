"""Which runs the conjecture and the wide model speak of."""

from collections.abc import Mapping
from typing import Any

from flowsim.support.errors import InputError

SMALL_GROWING_FRACTION = 0.05  # up to it, the model's error is below about 0.03
MAX_GROWING_FRACTION = 0.4  # above it, too few frozen neurons remain for the model
_ASSUMED = {
    "dynamics": ("flow", "it follows the gradient flow"),
    "architecture": ("additive", "its equations are those of (u + v)² w"),
    "loss": ("cross_entropy", "it needs weights that diverge"),
    "output_scale": (
        1,
        "it is calibrated for that; a scale c is the same as τ times the cube root of c",
    ),
    "tau_out": (None, "it is calibrated for one scale of all weights"),
    "train_pairs": (None, "a part of the table is not invariant under the group"),
    "activation": ("quadratic", "only cubic logits make neurons freeze"),
    "weight_decay": (0, "under decay no neuron freezes"),
    "train_fraction": (1, "a part of the table is not invariant under the group"),
    "until": ("limit", "it gives the shares at t = ∞"),
}


def explain_unsupported_settings(settings: Mapping[str, Any]) -> str | None:
    """Why the model does not apply to these settings, or None if it does."""
    for name, (value, reason) in _ASSUMED.items():
        if settings[name] != value:
            return f"the wide model needs {name} {value}, not {settings[name]}: {reason}"
    return None if settings["tau"] else "the wide model needs a random start, with tau above 0"


def list_unmet_assumptions(settings: Mapping[str, Any]) -> list[str]:
    """Name each setting that is outside the conjecture, with its value and the assumed one."""
    unmet = [
        f"{name} is {settings[name]}, not {'unset' if value is None else value}"
        for name, (value, _) in _ASSUMED.items()
        if settings[name] != value
    ]
    if settings["dynamics"] == "flow" and not settings["tau"]:
        unmet.append("the initial weights are not random with tau above 0")
    return unmet


def require_modelled(settings: Mapping[str, Any]) -> None:
    """Raise InputError unless the wide model covers `settings`."""
    if reason := explain_unsupported_settings(settings):
        raise InputError(reason)
