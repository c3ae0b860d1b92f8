"""The exceptions of flowsim. Each message is one line: the cause, then the remedy."""


class FlowsimError(Exception):
    """An error that the user can correct. The command line prints it without a traceback."""


class InputError(FlowsimError, ValueError):
    """A setting, an array or an input file is invalid."""


class StoreError(FlowsimError, OSError):
    """A run file cannot be read or written."""


class SaveError(StoreError):
    """A checkpoint could not be written, as on a full disk."""


class MissingFileError(StoreError):
    """There is no file at a path."""


class InvalidFileError(StoreError):
    """A file is readable, but is corrupt or in another format. A retry cannot succeed."""


class UnknownStateKeyError(StoreError):
    """A resume state has a key that this version does not know. The argument is that key."""

    def __str__(self) -> str:
        return (
            f"this run's resume state has the key {self.args[0]!r}, which this flowsim does not "
            "know; resume it with the version that wrote it, or start a new run with init"
        )
