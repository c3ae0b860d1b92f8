"""The disk cache of compiled kernels, which replaces Numba's own files.

Numba's cache has no checksum, raises on a damaged or unwritable file, and notices a change only in
the kernel's own source file. Here each signature of a kernel has one file,

    MODULE.SOURCE_DIGEST.KEY_DIGEST.nbc = SHA-256(dependency digest + payload) + payload,

so one comparison rejects a file that is stale, damaged or still being written.
"""

import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from numbers import Number
from pathlib import Path
from types import ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, config, serialize

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_CONSTANT_TYPES = (Number, str, bytes, tuple, list, dict, Enum, np.ndarray, np.generic, np.dtype)


class KernelCache(caching.FunctionCache):
    """A cache in the directory that Numba selects. Raises RuntimeError if none is writable."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _CacheFiles(function, Path(self.cache_path))

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):  # the kernel is already compiled, so the run can continue
            super().save_overload(signature, result)


class _CacheFiles:
    """The files of one kernel, with the interface of Numba's `IndexDataCacheFile`."""

    def __init__(self, function: Callable[..., Any], directory: Path) -> None:
        self._directory = directory
        self._source = Path(inspect.getfile(function))
        self._prefix = _compute_prefix(self._source)
        self._name = function.__qualname__
        self._dependency_digest = hash_dependencies(sys.modules[function.__module__])

    def load(self, key: Any) -> Any:
        """Return the data saved under `key`, or None if the kernel must be compiled."""
        try:
            contents = self._get_path(key).read_bytes()
        except OSError:
            return None
        payload = contents[_CHECKSUM_BYTES:]
        is_valid = contents[:_CHECKSUM_BYTES] == self._compute_checksum(payload)
        return pickle.loads(payload) if is_valid else None

    def save(self, key: Any, data: Any) -> None:
        self._remove_stale_files()
        payload = serialize.dumps(data)
        path = self._get_path(key)
        path.unlink(missing_ok=True)  # it may be read-only, or belong to another user
        path.write_bytes(self._compute_checksum(payload) + payload)

    def _compute_checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._dependency_digest + payload).digest()

    def _get_path(self, key: Any) -> Path:
        """`key` holds the signature and the CPU, so the nodes of a cluster can share a cache."""
        text = repr((self._name, key, sys.implementation.cache_tag))
        return self._directory / f"{self._prefix}{_hash_briefly(text.encode())}.nbc"

    def _remove_stale_files(self) -> None:
        """Delete the files of every source in this directory that has changed or been removed."""
        prefixes = tuple(map(_compute_prefix, self._source.parent.glob("*.py")))
        for path in self._directory.glob("*.nb[ci]"):
            if not path.name.startswith(prefixes):
                with suppress(OSError):
                    path.unlink()


def hash_dependencies(root: ModuleType) -> bytes:
    """Hash the compiler's version and options, and everything that the module `root` imports.

    That is the source and the constants of `root`, and recursively of each module of its top-level
    package that it imports, or from which it imports a function or class. Constants count by value,
    wherever they were defined.
    """
    versions = (numba.__version__, llvmlite.__version__, np.__version__)
    options = (int(config.OPT), config.BOUNDSCHECK)  # type: ignore[attr-defined]
    digest = hashlib.sha256(repr((versions, options)).encode())
    package = root.__name__.partition(".")[0]
    modules = [root]
    for module in modules:  # grows during the loop
        digest.update(module.__name__.encode() + Path(inspect.getfile(module)).read_bytes())
        for name, value in vars(module).items():
            if name.startswith("__"):
                continue
            if isinstance(value, _CONSTANT_TYPES):
                digest.update(pickle.dumps((name, value)))
                continue
            owner = inspect.getmodule(value)
            if owner and owner.__name__.partition(".")[0] == package and owner not in modules:
                modules.append(owner)
    return digest.digest()


def _compute_prefix(source: Path) -> str:
    return f"{source.stem}.{_hash_briefly(source.read_bytes())}."


def _hash_briefly(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:16]
