"""Errors of reading a run file, apart from those in `flowsim.support.errors`."""

from flowsim.support.errors import InvalidFileError


class WrongKind(InvalidFileError):
    """The file holds a run of another experiment than the expected one."""
