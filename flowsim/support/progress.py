"""Display progress from a background thread, so that it continues during a long step."""

import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from flowsim.support import clock
from flowsim.support.times import format_duration

LONG_WORK_SECONDS = 600.0  # a longer remaining time is announced, even without a bar
_BAR_DELAY = 0.5  # seconds before the bar appears, so that short work shows none
_BAR_SECONDS = 0.2  # between updates of the bar
_LOG_DELAY = 2.0  # seconds between checks for a new stage, so that short stages log nothing
_LOG_SECONDS = 60.0  # between regular log lines
_MIN_ELAPSED_SECONDS = 2.0  # before any estimate is shown
# A stable estimate changes by at most _MAX_DRIFT while the elapsed time grows by _MIN_SPAN. The
# span is the larger, since an estimate from a stalled fraction grows like the elapsed time.
_MAX_DRIFT = 1.5
_MIN_SPAN = 1.7
_SAMPLE_RATIO = 1.05  # of the elapsed times of consecutive estimates that are stored


class EstimateHistory:
    """Estimates of a total time. Early ones are distorted by loading and by uneven progress."""

    def __init__(self) -> None:
        self._estimates: deque[tuple[float, float]] = deque()  # elapsed and total seconds

    def confirm(self, elapsed: float, total: float) -> bool:
        """Store `total`, estimated after `elapsed` seconds, and return whether it is stable."""
        estimates = self._estimates
        if not estimates or elapsed > _SAMPLE_RATIO * estimates[-1][0]:
            estimates.append((elapsed, total))
        while len(estimates) > 1 and estimates[1][0] <= elapsed / _MIN_SPAN:
            estimates.popleft()
        earlier_elapsed, earlier_total = estimates[0]
        is_close = earlier_total / _MAX_DRIFT <= total <= earlier_total * _MAX_DRIFT
        return is_close and earlier_elapsed <= elapsed / _MIN_SPAN


class ProgressState:
    """The progress to display. Updating it is cheap, since another thread does the output."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.fraction: float | None = None  # None while the work is being prepared
        self.remaining_seconds: float | None = None  # None while there is no stable estimate
        self.is_predictable = True  # whether `fraction` is proportional to the time
        self._start_time = clock.get_time()
        self._first_report: tuple[float, float] | None = None  # its time and fraction
        self._history = EstimateHistory()
        self._has_warned = False

    def report(self, fraction: float, text: str, max_seconds: float = math.inf) -> None:
        """Set `fraction` and `text`, and extrapolate the remaining seconds from the first call.

        `max_seconds` is an upper bound on the remaining seconds.
        """
        now = clock.get_time()
        self._first_report = self._first_report or (now, fraction)
        first_time, first_fraction = self._first_report
        self.fraction = fraction
        self.text = text
        if self.is_predictable and fraction > first_fraction:
            seconds = (now - first_time) * (1 - fraction) / (fraction - first_fraction)
            self.set_end_time(now + min(seconds, max_seconds))

    def set_end_time(self, end_time: float | None, is_confirmed: bool = False) -> None:
        """Set `remaining_seconds` from `end_time` on `clock`, if it `is_confirmed` or is stable."""
        if end_time is None:
            self.remaining_seconds = None
            return
        now = clock.get_time()
        elapsed = now - self._start_time
        total = max(end_time, now) - self._start_time
        is_stable = self._history.confirm(elapsed, total) and elapsed >= _MIN_ELAPSED_SECONDS
        self.remaining_seconds = total - elapsed if is_confirmed or is_stable else None

    def format_line(self) -> str:
        """Return the line of text to display."""
        if clock.is_paused():
            return "compiling, on first use only"
        seconds = self.remaining_seconds  # another thread sets it
        return self.text + (f", about {format_duration(seconds)} left" if seconds else "")

    def warn_if_long(self, write: Callable[[str], None]) -> None:
        """Call `write` with a notice, once, if the remaining time exceeds `LONG_WORK_SECONDS`."""
        seconds = self.remaining_seconds
        if seconds and seconds > LONG_WORK_SECONDS and not self._has_warned:
            self._has_warned = True
            total = clock.get_time() - self._start_time + seconds
            write(f"flowsim: this will take about {format_duration(total)}")


@contextmanager
def show_progress(text: str, enabled: bool, log: bool = False) -> Iterator[ProgressState]:
    """Yield a state that starts with `text`, and display it on stderr if `enabled`.

    A terminal or a notebook gets a bar. Other streams get periodic lines if `log`.
    """
    state = ProgressState(text)
    stop_event = threading.Event()
    if not enabled or sys.stderr is None:  # None if the process was started without one
        yield state
        return
    # A notebook's stream is not a terminal, but redraws a line like one.
    is_interactive = sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
    display = _draw_bar if is_interactive else partial(_log_progress, is_regular=log)
    thread = threading.Thread(target=display, args=(state, stop_event), daemon=True)
    thread.start()
    try:
        yield state
    finally:
        stop_event.set()
        thread.join()


def _draw_bar(state: ProgressState, stop_event: threading.Event) -> None:
    from tqdm import tqdm

    bar_format = "{percentage:3.0f}%|{bar:10}| {elapsed} {desc}"
    with tqdm(
        total=1, delay=_BAR_DELAY, leave=False, miniters=0, mininterval=0, bar_format=bar_format
    ) as bar:
        while not stop_event.wait(_BAR_SECONDS):
            state.warn_if_long(lambda text: bar.write(text, sys.stderr))
            bar.set_description_str(state.format_line(), refresh=False)
            bar.update(max(0, min(state.fraction or 0, 1) - bar.n))


def _log_progress(state: ProgressState, stop_event: threading.Event, is_regular: bool) -> None:
    """Log a long remaining time and, if `is_regular`, each slow stage and a line per minute."""
    logged_text = ""
    next_log_time = time.monotonic() + _LOG_SECONDS
    while not stop_event.wait(_LOG_DELAY):
        state.warn_if_long(_print_to_stderr)
        is_new_stage = state.fraction is None and state.text != logged_text
        if is_regular and (is_new_stage or time.monotonic() > next_log_time):
            logged_text = state.text
            next_log_time = time.monotonic() + _LOG_SECONDS
            _print_to_stderr(state.format_line())


def _print_to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
