"""The cache of compiled kernels is never stale, never fatal, and does not accumulate files."""

import importlib
import os
import resource
import shutil
import subprocess
import sys

import pytest
from numba.core import config

SOURCES = {
    "__init__": "",
    "constants": "OFFSET = 1\n",
    "options": "FACTOR = 10\n",
    "unrelated": "",
    "helpers": """
from flowsim.backends.cpu.compiler import helper
from toy import options

@helper
def scale(x):
    return options.FACTOR * x
""",
    "loops": """
from flowsim.backends.cpu.compiler import compiled
from toy.constants import OFFSET
from toy.helpers import scale

@compiled
def kernel(x):
    return scale(x) + OFFSET
""",
}


@pytest.fixture
def package(tmp_path, monkeypatch):
    directory = tmp_path / "toy"
    directory.mkdir()
    for name, text in SOURCES.items():
        (directory / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(config, "CACHE_DIR", "")
    return directory


def import_kernel(module_name="loops"):
    """Import the kernel again, as a new process would."""
    importlib.invalidate_caches()
    with pytest.MonkeyPatch.context() as patch:
        for name in ["toy", *(f"toy.{name}" for name in [*SOURCES, module_name])]:
            patch.setitem(sys.modules, name, None)  # so that the context restores it
            del sys.modules[name]
        return importlib.import_module(f"toy.{module_name}").kernel


def call_kernel(module_name="loops"):
    """Return the kernel's result for 2, and whether it came from the cache."""
    kernel = import_kernel(module_name)
    return kernel(2), bool(kernel.stats.cache_hits)


def list_cache_files(package):
    return sorted((package / "__pycache__").glob("*.nb*"))


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_each_signature_is_cached_and_an_unrelated_edit_keeps_it(package):
    kernel = import_kernel()
    assert (kernel(2), kernel(0.25)) == (21, 3.5)
    (package / "unrelated.py").write_text("VALUE = 3")
    kernel = import_kernel()
    assert (kernel(0.25), kernel(2)) == (3.5, 21)
    assert len(kernel.stats.cache_hits) == 2


@pytest.mark.parametrize(
    ("module_name", "old", "new", "expected"),
    [
        ("constants", "1", "2", 22),
        ("options", "10", "20", 41),
        ("helpers", "* x", "+ x", 13),
        ("loops", "+ OFFSET", "- OFFSET", 19),
    ],
)
def test_a_changed_dependency_replaces_the_cache_file(package, module_name, old, new, expected):
    assert call_kernel() == (21, False)
    replace_text(package / f"{module_name}.py", old, new)
    assert call_kernel() == (expected, False)
    assert call_kernel() == (expected, True)
    assert len(list_cache_files(package)) == 1


def test_the_files_of_a_renamed_module_are_removed(package):
    call_kernel()
    (package / "__pycache__" / "helpers.scale_1a2b-5.py314.nbi").touch()
    (package / "loops.py").rename(package / "renamed.py")
    assert call_kernel("renamed") == (21, False)
    assert [path.name.partition(".")[0] for path in list_cache_files(package)] == ["renamed"]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:1000] + bytes([data[1000] ^ 1]) + data[1001:],
    ],
    ids=["empty", "truncated", "flipped_bit"],
)
def test_a_corrupt_file_is_replaced(package, corrupt):
    call_kernel()
    for path in list_cache_files(package):
        path.write_bytes(corrupt(path.read_bytes()))
    assert call_kernel() == (21, False)
    assert call_kernel() == (21, True)


def test_a_full_disk_does_not_stop_the_kernel(package):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        result = call_kernel()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result == (21, False)
    assert call_kernel() == (21, False)
    assert call_kernel() == (21, True)


def test_a_directory_that_disappears_does_not_stop_the_kernel(package):
    kernel = import_kernel()
    shutil.rmtree(package / "__pycache__")
    (package / "__pycache__").touch()
    assert kernel(2) == 21


def test_kernels_work_without_any_cache_directory(package, monkeypatch):
    monkeypatch.setattr(config, "CACHE_LOCATOR_CLASSES", "IPythonCacheLocator")
    assert call_kernel() == (21, False)
    assert not list_cache_files(package)


def test_the_real_kernels_have_the_same_digest_in_every_process():
    script = """
import sys
for name in sys.argv[1:]:
    __import__(name)
from flowsim.backends.cpu import flow_kernels
print(flow_kernels.evaluate_field._cache._cache_file._dependency_digest.hex())
"""
    digests = {
        subprocess.check_output(
            [sys.executable, "-c", script, *imported], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed, imported in [("1", []), ("2", ["flowsim.network.api", "flowsim.support.tables"])]
    }
    assert len(digests) == 1
