"""The style that all figures share. This module neither uses pyplot nor changes rcParams."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure

from flowsim.support.errors import InputError
from flowsim.support.outputs import resolve_output_path, write_output

FOREGROUND = "#222222"
GREY = "#999999"  # for data that belong to no class
# Okabe and Ito's palette without its yellow and black, then four of Paul Tol's muted colours.
_PALETTE = (
    *("#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9"),
    *("#332288", "#882255", "#999933", "#44aa99"),
)
PALETTE_SIZE = len(_PALETTE)
# The metadata of each format omits the date, so that equal figures give identical files.
_FORMAT_METADATA: dict[str, dict[str, None]] = {
    "png": {},
    "pdf": {"CreationDate": None},
    "svg": {"Date": None},
}


@contextmanager
def _ignore_missing_glyphs() -> Iterator[None]:
    """Suppress the warning for each character that the font lacks, as in a CJK group name."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ .* missing from", UserWarning)
        yield


class NotebookFigure(Figure):
    """A figure that a notebook can display, although it is not registered with pyplot."""

    @_ignore_missing_glyphs()
    def draw(self, renderer: Any) -> None:
        super().draw(renderer)

    @_ignore_missing_glyphs()
    def savefig(self, *arguments: Any, **options: Any) -> None:
        super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=110)
        return buffer.getvalue()


def get_class_colours(class_count: int) -> list[str]:
    """Return `class_count` colours. The first ten are safe for colour-blind readers.

    Each further ten repeat those, alternately darker and lighter, so that adjacent classes differ.
    """
    cycles, hues = np.divmod(np.arange(class_count)[:, None], PALETTE_SIZE)
    blend = 0.45 * ((cycles + 1) // 2) / max((cycles.max(initial=0) + 1) // 2, 1)
    base = np.array([to_rgb(colour) for colour in _PALETTE])[hues[:, 0]]
    return [to_hex(tuple(rgb)) for rgb in base + blend * (1 - cycles % 2 - base)]


def figure(rows: int = 1, columns: int = 1, **options: Any) -> tuple[Figure, Any]:
    """Create a figure with `rows` × `columns` Axes, and return both.

    `options` are `figsize` and the keywords of `Figure.subplots`.
    """
    is_single = rows == columns == 1
    size = options.pop("figsize", (7, 4) if is_single else (1 + 4.4 * columns, 0.8 + 2.8 * rows))
    new_figure = NotebookFigure(figsize=size, layout="constrained")
    axes = new_figure.subplots(rows, columns, **options)
    for ax in new_figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(color="#e8e8e8", linewidth=0.6)
        ax.set_axisbelow(True)
    return new_figure, axes


def check_figure_path(path: str | os.PathLike[str], overwrite: bool = False) -> Path:
    """Return `path` if it has a figure's suffix and is writable, given `overwrite`."""
    if _get_file_format(path) not in _FORMAT_METADATA:
        raise InputError(f"cannot tell the format of {path}; end its name in .png, .pdf or .svg")
    return resolve_output_path(path, overwrite)


def save(figure: Figure, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
    """Write `figure` to `path` as PNG, PDF or SVG, according to the suffix.

    An existing file is replaced only with `overwrite`.
    """
    check_figure_path(path, overwrite)
    file_format = _get_file_format(path)
    buffer = io.BytesIO()
    # Publishers refuse the default Type 3 fonts.
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "flowsim"}):
        figure.savefig(buffer, format=file_format, dpi=200, metadata=_FORMAT_METADATA[file_format])
    return write_output(path, buffer.getbuffer(), overwrite)


def extend_y_limits(ax: Axes, low: float, high: float) -> None:
    """Make the y axis of `ax` cover `low` to `high`, and any limits that were set before."""
    if not ax.get_autoscaley_on():
        low = min(low, ax.get_ylim()[0])
        high = max(high, ax.get_ylim()[1])
    ax.set_ylim(low, high)


def escape_label(text: str) -> str:
    """Escape `text` so that "$" starts no formula and a leading "_" hides no legend entry."""
    escaped = "".join(char if char.isprintable() else " " for char in text).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + escaped if escaped.startswith("_") else escaped


def _get_file_format(path: str | os.PathLike[str]) -> str:
    return Path(path).suffix[1:].lower()
