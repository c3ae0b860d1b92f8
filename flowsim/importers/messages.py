"""Formatting that the importers' error messages share."""

from collections.abc import Iterable

_MAX_NAMES = 10
_MAX_NAME_LENGTH = 60


def format_names(names: Iterable[str]) -> str:
    """Return `names` quoted and joined. A long list loses its middle."""
    quoted = [repr(name[:_MAX_NAME_LENGTH]) for name in names]
    if len(quoted) > _MAX_NAMES:
        quoted[_MAX_NAMES - 1 : -1] = ["..."]
    return ", ".join(quoted)
