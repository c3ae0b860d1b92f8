"""Read a training log into columns, whichever format it has."""

import csv
import json
import re
from collections.abc import Callable
from pathlib import Path

from flowsim.importers.checkpoint_files import detect_format, load_checkpoint
from flowsim.importers.console_logs import read_console_columns
from flowsim.importers.delimited_logs import find_table, iter_table_frames
from flowsim.importers.log_columns import Log, collect_columns
from flowsim.importers.nested_logs import iter_checkpoint_rows, iter_json_rows, iter_row_frames
from flowsim.support.errors import InputError
from flowsim.support.inputs import read_text

_MAX_TEXT_BYTES = 200_000_000
_COMMENT = re.compile(r"^[ \t]*(?:#|//|```).*", re.MULTILINE)
_JSON_START = re.compile(rf'(?:\s|{_COMMENT.pattern})*+(?:\{{\s*["}}]|\[\s*[\[{{])', re.MULTILINE)
_CONSOLE_LINE = re.compile(r"[^\W\d]|\[\w|\d+[-:/]\d")


def read_log(path: Path, is_heading: Callable[[str], bool]) -> Log:
    """Return the columns of the file at `path`. `is_heading` tells a header from a title."""
    is_binary = detect_format(path) not in (None, "hdf5")
    contents = (
        load_checkpoint(path) if is_binary else read_text(path, "curve file", _MAX_TEXT_BYTES)
    )
    try:
        if is_binary:
            columns = collect_columns(iter_row_frames(iter_checkpoint_rows(contents)))
            log = Log(columns, "record", has_summaries=True)
        else:
            log = _parse_json(contents) or _parse_lines(contents, is_heading)
        if not log.columns:
            raise InputError(
                "there are no rows of numbers under a step and a validation accuracy; head the "
                "columns step,train_acc,val_acc, and give a row for each evaluation"
            )
    except RecursionError:  # its own message depends on the version of Python
        raise InputError(
            f"curve file {path} is nested beyond the recursion limit; save the curve as CSV"
        ) from None
    except (InputError, csv.Error, OverflowError) as error:
        raise InputError(f"curve file {path}: {error}") from None
    return log


def _parse_json(text: str) -> Log | None:
    """Return None if `text` is not JSON, or is console output that begins with JSON."""
    if not _JSON_START.match(text):
        return None
    if any(marker in text for marker in ("#", "//", "```")):
        text = _COMMENT.sub("", text)
    try:
        return Log(collect_columns(iter_row_frames(iter_json_rows(text))), "record")
    except json.JSONDecodeError as error:
        if error.colno == 1 and _CONSOLE_LINE.match(text, error.pos):
            return None
        line_number = min(error.lineno, text.rstrip().count("\n") + 1)
        raise InputError(f"line {line_number} is not JSON ({error.msg}); correct it") from None


def _parse_lines(text: str, is_heading: Callable[[str], bool]) -> Log:
    if layout := find_table(text, is_heading):
        return Log(collect_columns(iter_table_frames(text, layout, is_heading)), "line")
    return Log(read_console_columns(text), "line", has_summaries=True)
