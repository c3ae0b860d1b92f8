"""The Python examples of each page run in order, and every link has a target."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_SKIP_MARKERS = ("SLURMCluster", "grokking.grok(")  # examples with these take too long
# The files that the examples assume to exist.
_SETUP_SCRIPT = """
import pathlib, numpy, flowsim
from flowsim import grokking
flowsim.simulate(width=8, until=1e9, out="run.h5")
numpy.savez("weights.npz", **dict(zip("uvw", numpy.random.RandomState(0).randn(3, 4, 120))))
pathlib.Path("study.toml").write_text("width = [16, 32]\\nuntil = 1e3\\nseeds = 2")
"""


def extract_examples(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [block for block in blocks if not any(marker in block for marker in _SKIP_MARKERS)]


@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    (tmp_path / "data").symlink_to(ROOT / "data")
    (tmp_path / "page.py").write_text("\n".join([_SETUP_SCRIPT, *extract_examples(page)]))
    result = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings
            ]
