"""A page as one HTML document that contains its scripts and its data."""

import base64
import html
import json
import os
import zlib
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from flowsim.support.errors import FlowsimError
from flowsim.support.outputs import write_output

_ALIGNMENT = 8  # bytes; a JavaScript typed array must start at a multiple of its item size
_COMPRESSION_LEVEL = 1  # higher levels take several times as long, and gain under a tenth
_NOTEBOOK_HEIGHT = 820  # pixels, for the controls and the first two rows of panels


@dataclass(frozen=True, repr=False)
class Page:
    """What `view` returns. A notebook displays it."""

    title: str
    html: str

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write the page to `path`. An existing file is replaced only with `overwrite`."""
        return write_output(path, self.html.encode(), overwrite)

    def _repr_html_(self) -> str:
        """Return an inline frame, so that the page shares no style or script with the notebook."""
        document = self.html.replace("&", "&amp;").replace('"', "&quot;")
        return (
            f'<iframe title="{html.escape(self.title)}" sandbox="allow-scripts allow-downloads" '
            f'style="width:100%;height:{_NOTEBOOK_HEIGHT}px;border:0" srcdoc="{document}"></iframe>'
        )

    def __repr__(self) -> str:
        return f"<Page of {self.title}>"


def render_page(kind: str, data: dict[str, Any]) -> Page:
    """Return the page in which the assets `kind`.html and `kind`.js show `data`.

    `data` has JSON values and numpy arrays, and a "title".
    """
    # A file name that is not valid UTF-8 has surrogates, which cannot be encoded.
    title = data["title"].encode(errors="replace").decode()
    metadata, arrays = _encode_data(data)
    document = Template(_read_asset("page.html")).substitute(
        title=html.escape(title),
        style=_read_asset("page.css"),
        body=_read_asset(f"{kind}.html"),
        metadata=metadata,
        arrays=arrays,
        plotly=_read_plotly(),
        script=_read_asset("common.js") + _read_asset(f"{kind}.js"),
    )
    return Page(title, document)


def _encode_data(data: dict[str, Any]) -> tuple[str, str]:
    """Return `data` as JSON, and the buffer to which its arrays refer, both deflated in base 64.

    That alphabet has no character that could end the script element around it.
    """
    buffer = bytearray()

    def encode_array(array: np.ndarray | np.generic) -> Any:
        if isinstance(array, np.generic):
            return array.item()
        buffer.extend(bytes(-len(buffer) % _ALIGNMENT))
        reference = {"dtype": array.dtype.name, "shape": array.shape, "offset": len(buffer)}
        buffer.extend(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
        return reference

    text = json.dumps(data, default=encode_array, allow_nan=False, separators=(",", ":"))
    return _compress_contents(text.encode()), _compress_contents(buffer)


def _compress_contents(contents: bytes | bytearray) -> str:
    return base64.b64encode(zlib.compress(contents, _COMPRESSION_LEVEL)).decode()


def _read_asset(name: str) -> str:
    return (files("flowsim.explorer") / "assets" / name).read_text(encoding="utf-8")


def _read_plotly() -> str:
    try:
        from plotly.offline import get_plotlyjs  # imported lazily, since only pages need it
    except ImportError:
        raise FlowsimError("view needs the package plotly; install it with pip") from None
    return get_plotlyjs()
