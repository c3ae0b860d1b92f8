"""Show a page in the user's browser."""

import os
import sys
import tempfile
import webbrowser
from pathlib import Path

from flowsim.explorer.page import Page

_DESKTOP_VARIABLES = ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")


def write_temporary_page(page: Page) -> Path:
    """Write `page` to a new temporary file that only the user can read, and return its path."""
    descriptor, name = tempfile.mkstemp(prefix="flowsim-", suffix=".html")
    with os.fdopen(descriptor, "wb") as file:
        file.write(page.html.encode())
    return Path(name)


def open_in_browser(path: Path) -> None:
    """Open `path` in the default browser, if there is a graphical one."""
    # Without a desktop, `webbrowser` would start a text browser, which cannot run the page.
    if sys.platform != "linux" or any(map(os.environ.get, _DESKTOP_VARIABLES)):
        webbrowser.open(path.as_uri())
