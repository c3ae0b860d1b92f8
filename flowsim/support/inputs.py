"""Read and parse user input: text files and lists of seeds."""

import re
from os import PathLike
from pathlib import Path

from flowsim.support.errors import InputError
from flowsim.support.options import make_integer_parser, parse_setting

_MAX_LISTED_SEEDS = 1_000_000


def read_text(path: str | PathLike[str], description: str, max_bytes: int) -> str:
    """Return the contents of the UTF-8 file `path`, which may have at most `max_bytes`.

    `description` names the file in error messages, as in "table file".
    """
    try:
        size = Path(path).stat().st_size
        if size > max_bytes:
            raise InputError(
                f"{description} {path} has {size / 1e6:,.0f} MB; "
                f"the limit is {max_bytes / 1e6:,.0f} MB"
            )
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {description} {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{description} {path} is not UTF-8 text; save it as UTF-8") from None


def parse_seeds(text: str) -> range | list[int]:
    """Parse `text` as a count such as "32", or a list such as "3,7,10-19". "7," is seed 7."""
    if not re.search(r",|\d\s*[-–]", text):
        return range(parse_setting("seeds", text, make_integer_parser(1)))
    seeds: list[int] = []
    for item in text.strip(", ").split(","):
        bounds = re.fullmatch(r"(\d{1,19})(?:\s*[-–]\s*(\d{1,19}))?", item.strip())
        first, last = (int(bounds[1]), int(bounds[2] or bounds[1])) if bounds else (1, 0)
        if not 0 <= last - first < _MAX_LISTED_SEEDS - len(seeds):
            raise InputError(
                f"seeds must be a count, or a list such as 3,7,10-19 of at most "
                f"{_MAX_LISTED_SEEDS:,} seeds, not {text!r}"
            )
        seeds += range(first, last + 1)
    return seeds
