"""The variables of a `Run` that only some jobs write. `Run.VARIABLES` is the whole table."""

from urllib.parse import quote

from flowsim.storage.variables import Variable

OBSERVED_PREFIX = "observed_"
_SHARES = ("neuron", "class")
# Estimates that only a run with status `limit` has.
LIMIT_VARIABLES = {
    "settled": Variable(("neuron",), "whether a growing neuron's limit was computed"),
    "keeps_growing": Variable(("neuron",), "whether it still grew when the limit phase ended"),
    "limit_shares": Variable(_SHARES, "the shares at t = ∞, if the neuron is frozen or settled"),
    "share_low": Variable(_SHARES, "lower bound of the share from the last frame to t = ∞"),
    "share_high": Variable(_SHARES, "upper bound of the share from the last frame to t = ∞"),
}


def get_observed_name(name: str) -> str:
    """Return the name of the variable for the observer `name`, which may be any string."""
    return OBSERVED_PREFIX + quote(name, safe="")
