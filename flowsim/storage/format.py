"""The HDF5 layout of a record, as docs/file-format.md describes it."""

from __future__ import annotations

import errno
import io
import json
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import h5py
import numpy as np

from flowsim.storage import layout
from flowsim.storage.annotations import Annotations, copy_annotations, find_annotations
from flowsim.storage.errors import WrongKind
from flowsim.storage.migration import migrate_state
from flowsim.storage.variables import Variable, describe_variable
from flowsim.support.errors import FlowsimError, InvalidFileError, MissingFileError, StoreError

if TYPE_CHECKING:
    from flowsim.runs.record import Record

FORMAT_NAME = "flowsim"
FORMAT_VERSION = 2
_STATE_GROUP = "resume"  # holds the resume state
_TEXT_GROUP = "checked"  # holds a checksummed copy of all text
_JSON_ATTRIBUTES = ("statistics", "versions")
_ATTRIBUTES = (
    *("format", "format_version", "kind", "status", "message", "seed", "settings", "coordinates"),
    *_JSON_ATTRIBUTES,
)


class _TextIndex(NamedTuple):
    """All the text of a file. flowsim reads it from the JSON copy in `_TEXT_GROUP`.

    Other programs expect text as variable-length strings. Those have no checksum, and damage to
    them can hang libhdf5. Before version 2.0 it can also crash when it lists a damaged group.
    """

    attributes: dict[str, Any]
    labels: dict[str, list[str]]  # the variables that are text
    state: list[str]  # the names in the group `_STATE_GROUP`
    extra: Sequence[str] = ()  # the variables that the user defined


def encode_record(record: Record, annotations: Annotations | None = None) -> bytes:
    """Return the bytes of the file of `record`, with the user's `annotations`.

    The file is built in memory, because libhdf5 can crash on a full disk.
    """
    attributes = {
        "format": FORMAT_NAME,
        "format_version": FORMAT_VERSION,
        "kind": record.KIND,
        "status": record.status,
        "message": record.message,
        "seed": record.settings.seed,
        "settings": json.dumps(record.settings.to_dict()),
        "coordinates": " ".join(record.coordinates),  # as netCDF readers expect
    } | {name: json.dumps(getattr(record, name)) for name in _JSON_ATTRIBUTES}
    labels = {name: a.tolist() for name, a in record.arrays.items() if a.dtype.kind == "U"}
    extra = [name for name in record.arrays if name not in record.VARIABLES]
    index = _TextIndex(attributes, labels, list(record.state), extra)
    text = json.dumps(index._asdict()).encode()
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", libver=layout.HDF5_FORMAT) as file:
        for name, value in attributes.items():
            layout.write_attribute(file.id, name, value)
        layout.write_array(file.create_group(_TEXT_GROUP), "text", np.frombuffer(text, np.uint8))
        layout.write_variables(file, record.variables, record.arrays)
        state = file.create_group(_STATE_GROUP)
        for name, values in record.state.items():
            layout.write_array(state, name, values)
    if annotations:
        # The user's objects may need a later version of HDF5's format than flowsim's own.
        with h5py.File(buffer, "r+", libver=(layout.HDF5_FORMAT[0], "latest")) as file:
            copy_annotations(annotations, file)
    return buffer.getvalue()


def read_record[R: Record](
    path: str | os.PathLike[str], get_record_type: Callable[[str], type[R]], weights: bool = True
) -> R:
    """Read the run at `path`, as the type that `get_record_type` returns for the file's `kind`.

    The run may still be running. `weights=False` skips the weights and the resume state.
    """
    path = Path(path).expanduser()
    with _open_file(path) as (file, _):
        return _decode_record(file, path, get_record_type, weights)


def read_annotations(path: Path, record_type: type[Record]) -> Annotations | None:
    """Return what the user has added to the file of a `record_type` at `path`, or None."""
    with _open_file(path) as (file, stream):
        index = _read_index(file)
        _require_type(record_type, _read_kind(file, index, path), path)
        variables = _find_variables(file, record_type)
        variables |= {name: describe_variable(name, file[name].ndim) for name in index.extra}
        own_paths = layout.list_datasets(variables) | {
            _TEXT_GROUP,
            f"{_TEXT_GROUP}/text",
            _STATE_GROUP,
        }
        own_paths |= {f"{_STATE_GROUP}/{name}" for name in index.state}
        links, attributes = find_annotations(file, own_paths, _ATTRIBUTES)
        if not (links or attributes):
            return None
        stream.seek(0)
        return Annotations(stream.read(), links, attributes)


@contextmanager
def _open_file(path: Path) -> Iterator[tuple[h5py.File, BinaryIO]]:
    """Open `path` for reading. Any failure inside the block is raised as a `StoreError`."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise FileNotFoundError
        # The writer replaces the file and never changes it, so a reader needs no lock. For a
        # stream, libhdf5 takes no lock, and ignores other handles of the same file.
        with path.open("rb") as stream, h5py.File(stream, "r") as file:
            yield file, stream
    except FlowsimError:
        raise
    except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        raise _classify_error(error, path) from None


def _classify_error(error: Exception, path: Path) -> StoreError:
    """Distinguish I/O errors from damage. Only the former have an errno, apart from EINVAL.

    EINVAL results from a damaged address.
    """
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return MissingFileError(f"there is no run file {path}; check the path")
    if isinstance(error, PermissionError):
        return StoreError(f"cannot read {path}: permission denied")
    if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
        return StoreError(f"cannot read {path}: {error.strerror}; check the disk and try again")
    if "file signature not found" in str(error):
        return InvalidFileError(f"{path} is not a flowsim run: it is not an HDF5 file")
    cause = "truncated" if "truncated" in str(error) else f"damaged ({error})"
    return InvalidFileError(f"{path} is {cause}; copy it again or repeat the run")


def _read_kind(file: h5py.File, index: _TextIndex, path: Path) -> str:
    if str(index.attributes.get("format")) != FORMAT_NAME:
        raise InvalidFileError(f"{path} is an HDF5 file, but not a flowsim run")
    if (version := file.attrs["format_version"]) > FORMAT_VERSION:
        raise StoreError(
            f"{path} has format version {version}, and this flowsim reads "
            f"up to {FORMAT_VERSION}; upgrade flowsim"
        )
    return index.attributes["kind"]


def _require_type(record_type: type[Record], kind: str, path: Path) -> None:
    if kind != record_type.KIND:
        raise WrongKind(f"{path} holds a run of a {kind}, not of a {record_type.KIND}")


def _decode_record[R: Record](
    file: h5py.File, path: Path, get_record_type: Callable[[str], type[R]], weights: bool
) -> R:
    index = _read_index(file)
    kind = _read_kind(file, index, path)
    record_type = get_record_type(kind)
    _require_type(record_type, kind, path)
    attributes, labels, state, extra = index
    version = file.attrs["format_version"]
    if missing := [name for name in record_type.REQUIRED if name not in file]:
        raise KeyError(f"it has no {missing[0]}")
    arrays = {
        name: np.array(labels[name]) if name in labels else layout.read_variable(file, name)
        for name, variable in _find_variables(file, record_type).items()
        if weights or not variable.weights
    } | {name: layout.read_variable(file, name) for name in extra}
    return record_type(
        settings=record_type.restore_settings(json.loads(attributes["settings"]), arrays),
        arrays=arrays,
        status=attributes["status"],
        message=attributes["message"],
        state=migrate_state(
            {name: file[f"{_STATE_GROUP}/{name}"][...] for name in state if weights}, version
        ),
        **{name: json.loads(attributes[name]) for name in _JSON_ATTRIBUTES},
    )


def _find_variables(file: h5py.File, record_type: type[Record]) -> dict[str, Variable]:
    """Return the variables that flowsim wrote. A user's dataset may have the name of another."""
    return {
        name: variable
        for name, variable in record_type.VARIABLES.items()
        if name in record_type.REQUIRED or layout.has_variable(file, name)
    }


def _read_index(file: h5py.File) -> _TextIndex:
    if _TEXT_GROUP in file:
        return _TextIndex(**json.loads(file[_TEXT_GROUP]["text"][...].tobytes()))
    attributes = dict(file.attrs)  # a file of format version 1, or of another program
    return _TextIndex(
        attributes, {}, list(file[_STATE_GROUP]) if "format_version" in attributes else []
    )
