"""Deferring SIGINT and SIGTERM until the runs have been checkpointed."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def defer_signals(enabled: bool = True) -> Iterator[list[int]]:
    """Yield a list that collects the first SIGINT or SIGTERM, if `enabled`.

    A second signal goes to the previous handler.
    """
    received: list[int] = []
    previous_handlers: dict[int, Any] = {}

    def restore_handlers() -> None:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)

    def record_signal(signal_number: int, _: object) -> None:
        received.append(signal_number)
        restore_handlers()

    if enabled and threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(signal_number) is not None:  # a handler of None cannot be restored
                previous_handlers[signal_number] = signal.signal(signal_number, record_signal)
    try:
        yield received
    finally:
        restore_handlers()
