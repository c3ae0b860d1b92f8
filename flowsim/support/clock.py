"""A monotonic clock that pauses while kernels compile, so that timings exclude compilation."""

import time


class _Pauses:
    depth = 0  # pauses may be nested
    start_time = 0.0  # of the outermost pause
    total = 0.0  # seconds in completed pauses


def pause() -> None:
    """Pause the clock. Calls may be nested."""
    if not _Pauses.depth:
        _Pauses.start_time = time.monotonic()
    _Pauses.depth += 1


def resume() -> None:
    """End the innermost pause."""
    if _Pauses.depth == 1:
        _Pauses.total += time.monotonic() - _Pauses.start_time
    _Pauses.depth -= 1


def is_paused() -> bool:
    """Return whether a pause is in progress."""
    return _Pauses.depth > 0


def get_time() -> float:
    """Return the monotonic time in seconds, minus all pauses."""
    return (_Pauses.start_time if _Pauses.depth else time.monotonic()) - _Pauses.total
