"""The limits on the size of a group, checked before any large allocation."""

import math

from flowsim.support.errors import InputError

MAX_ORDER = 5040
MAX_FILE_BYTES = 200_000_000
MAX_PROJECTOR_BYTES = 4_000_000_000
BYTES_PER_PAIR = 16  # one int64 in the table and one float64 in the basis


def check_order(description: str, log_order: float, is_lower_bound: bool = False) -> None:
    """Raise `InputError` if the group called `description` is trivial or too large.

    `log_order` is ln of its order, since that of S1000000000 cannot be represented.
    `is_lower_bound` says that the true order may be greater.
    """
    if log_order < math.log(1.5):
        raise InputError(
            f"{description} is the trivial group, which has nothing to learn; "
            "choose a group of order 2 or more"
        )
    if log_order > math.log(MAX_ORDER + 0.5):
        gigabytes = _format_exponential(2 * log_order + math.log(BYTES_PER_PAIR / 1e9), decimals=1)
        at_least = "at least " if is_lower_bound else ""
        raise InputError(
            f"{description} has order {at_least}{_format_exponential(log_order)} and needs "
            f"{at_least}{gigabytes} GB for its table and basis; "
            f"choose a group of order at most {MAX_ORDER:,}"
        )


def _format_exponential(logarithm: float, decimals: int = 0) -> str:
    """Format exp(`logarithm`), even if it overflows a float."""
    exponent, fraction = divmod(logarithm / math.log(10), 1)
    if exponent < 12:
        return f"{math.exp(logarithm):,.{decimals}f}"
    mantissa, carry = f"{10**fraction:.1e}".split("e")
    return f"{mantissa}e{exponent + int(carry):.0f}"
