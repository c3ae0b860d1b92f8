"""Reading what earlier format versions wrote. Nothing else in flowsim knows of them."""

import numpy as np

_TAIL_METHOD, _OPTIMIZER_METHOD = 3, 4
_TAIL = {name: f"tail.{name}" for name in ("log_scale", "margin_pace", "core", "pace", "travel")}
_TAIL |= {"step": "tail.control.step"}
_UPDATES = {name: f"updates.moments.{name}" for name in ("mean", "square", "momentum")}
_UPDATES |= {"calm_updates": "updates.calm", "log_loss": "updates.log_loss"}
_UPDATES |= {"steepest": "updates.steepest"}


def migrate_state(state: dict[str, np.ndarray], version: int) -> dict[str, np.ndarray]:
    """Version 1 kept the state of every method of the network under one set of names.

    Before the tail, a flow needs none of it: its solver starts afresh from the weights.
    """
    if version > 1 or "method" not in state:
        return state
    names = {_TAIL_METHOD: _TAIL, _OPTIMIZER_METHOD: _UPDATES}.get(int(state["method"]), {})
    return {new: state[old] for old, new in names.items() if old in state}
