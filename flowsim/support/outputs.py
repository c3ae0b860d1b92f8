"""Write output files atomically, with one writer at a time, and overwrite only on request."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, SoftFileLock, Timeout

from flowsim.support.errors import InputError, StoreError
from flowsim.support.permissions import copy_permissions

# The errors of network file systems that cannot lock or sync. 524 is the kernel's ENOTSUPP.
_UNSUPPORTED_ERRNOS = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, 524}


def resolve_output_path(
    path: str | os.PathLike[str], overwrite: bool, allow_read_only: bool = False
) -> Path:
    """Return `path` with symbolic links resolved, after checking that it can be written.

    An existing file needs `overwrite`, and must be writable unless `allow_read_only`.
    """
    requested = Path(path)
    target = Path(os.path.realpath(requested.expanduser()))
    try:
        if not target.parent.is_dir():
            raise InputError(f"the directory {requested.parent} does not exist; create it first")
        if target.exists() and not target.is_file():
            raise InputError(f"{requested} is not a regular file; give the name of a file to write")
        if target.exists() and not overwrite:
            raise InputError(f"{requested} exists; choose another name, or pass --overwrite")
    except OSError as error:
        raise InputError(f"cannot write {requested}: {error.strerror}") from None
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"the directory {requested.parent} is not writable; choose another")
    if not allow_read_only:
        require_writable(target)
    return target


def require_writable(path: Path) -> None:
    """Raise `StoreError` if `path` is read-only, even for root. A rename would replace it."""
    with suppress(FileNotFoundError):
        if not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
            raise StoreError(f"{path} is read-only; make it writable with chmod, or use a copy")


def write_output(
    path: str | os.PathLike[str], contents: bytes | memoryview, overwrite: bool
) -> Path:
    """Write `contents` to `path` atomically and under its lock, and return the resolved path.

    An existing file needs `overwrite`.
    """
    target = resolve_output_path(path, overwrite)
    with lock_for_writing(target):
        write_atomically(
            resolve_output_path(path, overwrite), contents
        )  # check again under the lock
    return target


def write_atomically(path: Path, contents: bytes | memoryview) -> None:
    """Write `contents` so that, after any interruption, `path` is entirely old or entirely new.

    A replaced file keeps its permissions. The caller must hold the lock of `lock_for_writing`.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        require_writable(path)
        # A file left by a killed writer may have wider permissions, and be open in a reader.
        temporary_path.unlink(missing_ok=True)
        is_replacement = path.exists()
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with os.fdopen(
            os.open(temporary_path, flags, 0o600 if is_replacement else 0o666), "wb"
        ) as file:
            if is_replacement:
                copy_permissions(path, file.fileno())
            file.write(contents)
            file.flush()
            _sync_descriptor(file.fileno())
        temporary_path.replace(path)
        _sync_directory(path.parent)
    except StoreError:
        raise
    except OSError as error:
        _remove_if_possible(temporary_path)
        raise StoreError(f"cannot write {path}: {error.strerror}") from None


def _sync_descriptor(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise


def _sync_directory(directory: Path) -> None:
    """Make a rename in `directory` durable. An unreadable directory cannot be synced."""
    with suppress(PermissionError), ExitStack() as stack:
        descriptor = os.open(directory, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        _sync_descriptor(descriptor)


@contextmanager
def lock_for_writing(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on a file next to `path`. It is released if the process dies."""
    with ExitStack() as stack:
        try:
            _acquire_lock(path, stack)
        except StoreError:
            raise
        except OSError as error:
            raise StoreError(f"cannot write {path}: {error.strerror}") from None
        yield


def _acquire_lock(path: Path, stack: ExitStack) -> None:
    """Take an OS lock or, where that is unsupported, create a file naming this host and process."""
    lock_path, owner_path = (
        path.with_name(f".{path.name}.{suffix}") for suffix in ("lock", "owner")
    )
    message = f"another process is writing {path}; wait for it or stop it"
    try:
        stack.enter_context(FileLock(lock_path, timeout=0, fallback_to_soft=False))
    except Timeout:
        raise StoreError(message) from None
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        try:
            stack.enter_context(SoftFileLock(owner_path, timeout=0))
        except Timeout:
            raise StoreError(
                f"{message}, or delete {owner_path} if it died on another host"
            ) from None
    # Unlink while the lock is held: filelock rejects a lock on a file that has been unlinked.
    stack.callback(_remove_if_possible, lock_path)


def _remove_if_possible(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
