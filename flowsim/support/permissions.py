"""Give a new file the permissions of the file that it replaces."""

import os
import stat
from contextlib import suppress
from pathlib import Path

_ACCESS_ACL = "system.posix_acl_access"


def copy_permissions(source: Path, descriptor: int) -> None:
    """Copy the group, owner, extended attributes and mode of `source`, as far as is permitted.

    The file at `descriptor` must start with mode 600. No step gives access to another user who has
    none to `source`, so a step that the process or the file system cannot do is skipped.
    """
    status = source.stat()
    mode = stat.S_IMODE(status.st_mode)
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):  # only root may set the owner
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    has_same_group = os.fstat(descriptor).st_gid == status.st_gid
    if not (has_same_group and _copy_extended_attributes(source, descriptor)):
        # The group's bits would apply to other users than before.
        common_bits = mode & mode >> 3 & stat.S_IRWXO
        mode = mode & stat.S_IRWXU | common_bits << 3 | common_bits
    with suppress(OSError):
        os.fchmod(descriptor, mode)


def _copy_extended_attributes(source: Path, descriptor: int) -> bool:
    """Return False if `source` has an access control list that could not be copied."""
    if not hasattr(os, "listxattr"):  # only Linux has it
        return True
    names = []
    with suppress(OSError):
        names = os.listxattr(source)
    with suppress(OSError):
        os.removexattr(descriptor, _ACCESS_ACL)  # inherited from the directory
    for name in names:
        try:
            os.setxattr(descriptor, name, os.getxattr(source, name))
        except OSError:
            if name == _ACCESS_ACL:
                return False
    return True
