"""The command line: parse, call the library, print."""

import io
import os
import sys
from collections.abc import Sequence

from flowsim.cli import commands
from flowsim.cli.parser import parse_arguments
from flowsim.support.errors import FlowsimError, InputError

_BROKEN_PIPE = 141  # the exit code that a shell reports for SIGPIPE
_INTERRUPTED = 130  # and for SIGINT


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` and return its exit code. A user error prints one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does; not every locale has δ
    try:
        try:
            command, options = parse_arguments(sys.argv[1:] if arguments is None else arguments)
            commands.HANDLERS[command](**options)
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()
    except FlowsimError as error:
        return _report_error(str(error), 2 if isinstance(error, InputError) else 1)
    except (MemoryError, getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)):
        return _report_error("out of memory; use a smaller width or group, or fewer seeds", 1)
    except KeyboardInterrupt as interrupt:
        return _report_error(
            str(interrupt) or "interrupted", getattr(interrupt, "exit_code", _INTERRUPTED)
        )
    except UnicodeEncodeError as error:  # for example a file name in a study
        return _report_error(
            f"{error.encoding} cannot encode {error.object!r}; set PYTHONUTF8=1", 2
        )
    except OSError as error:
        if error.filename is None:
            _discard_unwritable_output()
        if isinstance(error, BrokenPipeError):
            return _report_error("the output pipe was closed", _BROKEN_PIPE)
        prefix = "" if error.filename is None else f"{error.filename}: "
        return _report_error(prefix + (error.strerror or str(error)), 1)
    return 0


def _report_error(message: str, exit_code: int) -> int:
    try:
        print("flowsim:", " ".join(message.splitlines()), file=sys.stderr, flush=True)
    except OSError:
        sys.stderr = None
    return exit_code


def _discard_unwritable_output() -> None:
    """Discard buffered output that cannot be written, which would raise again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
