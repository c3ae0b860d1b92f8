"""Load a torch, pickle, numpy or safetensors file as plain data. No code in the file is run."""

import io
import pickle
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from flowsim.importers.pickles import InertUnpickler, convert_pickled, get_item_size
from flowsim.support.errors import InputError
from flowsim.support.machine import require_memory

MAX_BYTES = 4_000_000_000  # of a file once unpacked, and of the weights as float64

_TORCH_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C  # the first pickle in torch's format before 1.6
_SIGNATURES = {
    b"\x89HDF": "hdf5",
    b"\x93NUMPY": "npy",
    b"PK\x03\x04": "zip",
    b"PK\x05\x06": "zip",
    b"\x80": "pickle",
    b"version https://git-lfs": "git-lfs",
}


def detect_format(path: Path) -> str | None:
    """Return the binary format of the file at `path`, by its first bytes. None if it has none."""
    with suppress(OSError), path.open("rb") as file:
        if path.is_file():  # reading from a pipe would consume its data
            start = file.read(32)
            if start[6:9] == b"\0\0{":  # the header's length comes first, and can be any signature
                return "safetensors"
            return next((name for key, name in _SIGNATURES.items() if start.startswith(key)), None)
    return None


def load_checkpoint(path: Path) -> Any:
    """Return the dictionaries, lists, arrays and scalars in the file at `path`."""
    try:
        require_size(path.stat().st_size, "the file")
        with path.open("rb") as file:
            return _load_format(path, file)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except RecursionError:
        raise InputError(f"{path} is nested beyond the recursion limit; save less of it") from None
    except Exception as error:  # pickle, zipfile, zlib, numpy and safetensors each have their own
        cause = " ".join(str(error).split())[:100] or type(error).__name__
        raise InputError(f"{path} is truncated or damaged ({cause}); save it again") from None


def require_size(byte_count: float, name: str) -> None:
    """Reject `byte_count` bytes if they exceed `MAX_BYTES` or the memory. `name` is their owner."""
    if byte_count > MAX_BYTES:
        raise InputError(
            f"{name} would take {byte_count / 1e9:,.1f} GB, and the limit for weights is "
            f"{MAX_BYTES / 1e9:g} GB; keep only u, v and w, or fewer neurons"
        )
    if byte_count > 1e6:  # the query is slow, and a checkpoint can have many small arrays
        require_memory(3 * byte_count, f"reading {name}", "use fewer neurons")


def _load_format(path: Path, file: IO[bytes]) -> Any:
    match detect_format(path):
        case "npy":
            return _load_array(file)
        case "zip":
            return _load_archive(file)
        case "pickle":
            return _load_pickle(file)
        case "safetensors":
            return _load_safetensors(path)
        case "git-lfs":
            raise InputError("this is a Git LFS pointer, not the data; run `git lfs pull`")
    raise InputError("this is not a .npz, .npy, safetensors, torch, pickle or run file")


def _load_array(file: IO[bytes]) -> Any:
    try:
        return np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
    return convert_pickled(InertUnpickler(file).load())  # the pickle follows the array's header


def _load_archive(file: IO[bytes]) -> Any:
    with zipfile.ZipFile(file) as archive:
        require_size(sum(member.file_size for member in archive.infolist()), "the unpacked file")
        names = archive.namelist()
        for name in names:
            if name.endswith("/data.pkl"):
                return _load_torch_archive(archive, name.removesuffix("data.pkl"))
        arrays = [name for name in names if name.endswith(".npy")]
        return {name.removesuffix(".npy"): _load_array(archive.open(name)) for name in arrays}


def _load_torch_archive(archive: zipfile.ZipFile, directory: str) -> Any:
    def read_member(name: str) -> bytes:
        member = archive.getinfo(directory + name)
        if not member.CRC:  # torch can be told to write no checksums
            del member.CRC
        return archive.read(member)

    has_byte_order = f"{directory}byteorder" in archive.namelist()
    byte_order = ">" if has_byte_order and read_member("byteorder") == b"big" else "<"
    root = InertUnpickler(io.BytesIO(read_member("data.pkl"))).load()
    return convert_pickled(root, cache(lambda key: read_member(f"data/{key}")), byte_order)


def _load_pickle(file: IO[bytes]) -> Any:
    """Load a plain pickle, or torch's format before 1.6, which `weights_only=True` does not read.

    That format is five pickles: a magic number, a version, the system, the object and the keys of
    its storages. Each storage follows, little-endian, as an element count and the elements.
    """
    if (root := InertUnpickler(file).load()) != _TORCH_MAGIC_NUMBER:
        return convert_pickled(root)
    InertUnpickler(file).load()
    InertUnpickler(file).load()
    unpickler = InertUnpickler(file)
    root = unpickler.load()
    storages = {}
    for key in InertUnpickler(file).load():
        element_count = int.from_bytes(file.read(8), "little")
        byte_count = element_count * get_item_size(unpickler.storage_types[key])
        storages[key] = file.read(min(byte_count, MAX_BYTES))
        if len(storages[key]) < byte_count:
            raise pickle.UnpicklingError("a storage ends early")
    return convert_pickled(root, storages.__getitem__)


def _load_safetensors(path: Path) -> dict[str, Any]:
    from safetensors import safe_open

    with safe_open(path, "pt") as file:  # as torch tensors, because numpy has no bfloat16
        return {"metadata": file.metadata() or {}} | {k: file.get_tensor(k) for k in file.keys()}  # noqa: SIM118
