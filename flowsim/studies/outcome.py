"""The result of a sweep."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

_MAX_LISTED_FAILURES = 5


@dataclass(repr=False)
class SweepOutcome:
    """The state of every run of a study after `sweep`."""

    directory: Path
    statuses: Counter[str] = field(default_factory=Counter)
    skipped: int = 0  # had ended in an earlier sweep
    resumed: int = 0
    failed: list[str] = field(default_factory=list)  # a message for each failed run
    notes: list[str] = field(default_factory=list)

    def add_run(self, status: str, path: Path, message: str) -> None:
        """Count the run at `path` under `status`, and keep its `message` if it failed."""
        self.statuses[status] += 1
        if status == "failed":
            self.failed.append(f"{path}: {message}")

    def describe(self) -> str:
        """Return the text that `flowsim sweep` prints."""
        total = self.statuses.total()
        lines = [
            f"{total:,} runs in {self.directory}: {format_status_counts(self.statuses)}",
            f"{total - self.skipped - self.resumed:,} new, {self.resumed:,} resumed, "
            f"{self.skipped:,} already done",
            *self.notes,
            *(f"failed: {line}" for line in self.failed[:_MAX_LISTED_FAILURES]),
        ]
        if (unlisted_count := len(self.failed) - _MAX_LISTED_FAILURES) > 0:
            lines.append(f"and {unlisted_count:,} more; the report lists them")
        if self.statuses["budget"]:
            lines.append("runs that ran out of budget continue if the study raises it")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.describe()


def format_status_counts(statuses: Mapping[str, int]) -> str:
    """Format the run counts `statuses`, as in "12 limit, 1 budget"."""
    return ", ".join(f"{count:,} {status}" for status, count in Counter(statuses).most_common())
