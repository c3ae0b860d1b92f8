"""Parse and format times beyond the range of a float. flowsim represents t as ln(1 + t)."""

import math
import re
from decimal import Decimal
from typing import Any

LN10 = math.log(10)
_MAX_LOG10 = 1e100
_EXPECTED = "limit, or a time above 0 such as 1e12, 1e5000 or 10^1e20 (at most 10^1e100)"


def parse_horizon(value: Any) -> str:
    """Return the canonical text of `value`, which is a time above 0 or "limit"."""
    text = str(value if not isinstance(value, int) or value < 2 else Decimal(value))
    text = text.strip().lower()
    if text in ("limit", "inf"):
        return "limit"
    if power := re.fullmatch(r"10\^\(?(?:10\^)(\d{1,3})\)?", text):
        text = f"10^1e{power[1]}"
    try:
        if power := re.fullmatch(r"(?:10\^|1e)\(?\+?([\d.]+(?:e\+?\d+)?)\)?", text):
            exponent = float(power[1])
            if exponent > _MAX_LOG10:
                raise ValueError
            if exponent >= 1e15 or not exponent.is_integer():
                return f"10^{exponent!r}".replace("+", "")
            text = f"1e{int(exponent)}"
        time = Decimal(text)
        if time.is_finite() and time >= Decimal("1e-300"):
            return _format_decimal(time)
    except (ValueError, ArithmeticError):
        pass
    raise ValueError(_EXPECTED)


def parse_time(value: Any) -> str:
    """Return the canonical text of `value`, which is a finite time of at least 0."""
    if re.fullmatch(r"0+\.?0*", str(value).strip()):
        return "0"
    try:
        if (text := parse_horizon(value)) != "limit":
            return text
    except ValueError:
        pass
    raise ValueError("a time such as 0, 37.5, 1e12 or 1e5000")


def _format_decimal(time: Decimal) -> str:
    if -4 <= time.adjusted() < 6:
        return f"{float(time):.17g}" if time == int(time) else repr(float(time))
    mantissa, exponent = f"{time:.16e}".split("e")
    return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"


def to_log_time(until: str) -> float:
    """Return ln(1 + t) for the canonical text `until`. It is infinite for "limit"."""
    if until == "limit":
        return math.inf
    if until.startswith("10^"):
        log_t = float(until[3:]) * LN10
    elif float(until) < 1e300:
        return math.log1p(float(until))
    else:
        mantissa, exponent = until.split("e")
        log_t = math.log(float(mantissa)) + int(exponent) * LN10
    return log_t + math.log1p(math.exp(-log_t))


def format_time(log_time: float) -> str:
    """Format t, given `log_time` = ln(1 + t): 42, 3.1e+45, 1e+5000 or 10^(4.3e+19)."""
    if log_time < 700:
        return f"{math.expm1(log_time):.{5 if log_time < 11.5 else 3}g}"
    exponent = log_time / LN10
    if exponent >= 1e6:
        return f"10^({exponent:.3g})"
    integer_exponent = math.floor(exponent + 2e-4)  # a mantissa of 9.999 would print as 10
    return f"{10 ** (exponent - integer_exponent):.3g}e+{integer_exponent}"


def format_duration(seconds: float) -> str:
    """Format `seconds` to the low precision of an estimate: 40 s, 12 min, 3.5 h."""
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.{int(seconds < 10 * unit_seconds)}f} {unit}"
    return f"{seconds:.{int(seconds < 10)}f} s"
