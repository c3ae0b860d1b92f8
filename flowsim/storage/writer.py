"""Checkpointing one run to one file."""

from __future__ import annotations

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

from flowsim.storage.annotations import Annotations
from flowsim.storage.format import encode_record, read_annotations
from flowsim.support.errors import InvalidFileError, MissingFileError, SaveError, StoreError
from flowsim.support.outputs import lock_for_writing, resolve_output_path, write_atomically

if TYPE_CHECKING:
    from flowsim.runs.record import Record


class RunFile:
    """Exclusive write access to a run's file, for the duration of a `with` block.

    Each save keeps what the user has added to the file. With `is_new_run`, a file that exists
    holds another run, and its annotations are replaced along with it.
    """

    def __init__(
        self, path: str | os.PathLike[str], overwrite: bool = False, is_new_run: bool = False
    ) -> None:
        self.path = resolve_output_path(path, overwrite=True, allow_read_only=not is_new_run)
        self.has_saved = False
        self._given_path = path
        self._overwrite = overwrite
        self._is_new_run = is_new_run
        self._final_record: Record | None = None
        self._annotations: Annotations | None = None
        self._fingerprint: tuple[int, ...] | None = None  # of the file after the last save
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(lock_for_writing(self.path))
            # Check under the lock, so that no other writer can create the file meanwhile.
            resolve_output_path(self._given_path, self._overwrite, allow_read_only=True)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def save(self, record: Record) -> None:
        """Replace the file atomically by `record`. An ended run is written only once."""
        if record is self._final_record:
            return
        is_same_run = self.has_saved or not self._is_new_run
        if is_same_run and self._read_fingerprint() != self._fingerprint:
            with suppress(
                MissingFileError, InvalidFileError
            ):  # then the annotations read last still apply
                self._annotations = read_annotations(self.path, type(record))
        try:
            contents = encode_record(record, self._annotations)
        except (OSError, KeyError, RuntimeError, ValueError, TypeError) as error:
            if self._annotations is None:
                raise
            raise StoreError(
                f"cannot copy the objects that were added to {self.path} ({error}); "
                "remove the damaged one with h5py"
            ) from None
        try:
            write_atomically(self.path, contents)
        except StoreError as error:
            is_intact = is_same_run and self.path.exists()
            raise SaveError(f"{error}" + "; its last checkpoint is intact" * is_intact) from None
        self.has_saved = True
        self._fingerprint = self._read_fingerprint()
        self._final_record = None if record.status == "unfinished" else record

    def _read_fingerprint(self) -> tuple[int, ...] | None:
        """Return values that change when another program edits the file, or None without a file."""
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_ctime_ns


def save_record(record: Record, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
    """Write `record` to `path`, and return the resolved path. `overwrite` replaces a file."""
    record.require_weights()
    target = resolve_output_path(path, overwrite)
    is_new_run = not (overwrite and _has_annotations_of(target, record))
    with RunFile(path, overwrite, is_new_run) as file:
        file.save(record)
    return target


def _has_annotations_of(path: Path, record: Record) -> bool:
    """Return whether `path` is annotated, and differs from `record` only as a resume allows."""
    try:
        if read_annotations(path, type(record)) is None:
            return False
        stored = record.load(path, weights=False)
    except StoreError:
        return False
    old = stored.settings.to_dict()
    new = record.settings.to_dict()
    fixed_names = new.keys() - {*record.RESUMABLE, *record.settings.get_user_function_names()}
    return all(old[name] == new[name] for name in fixed_names)
