"""Whether a job should load the kernels, which takes longer than a short job does in numpy."""

_LOADING_WORK = 1.5e7  # hidden-layer values that numpy computes in a fraction of the loading time
# Jobs that are each too short load the kernels once they add up to this.
_TOTAL_WORK = 2 * _LOADING_WORK


class _Process:
    total_work = 0.0  # of the jobs so far


def is_worth_compiling(work: float) -> bool:
    """Return whether a job that computes `work` hidden-layer values should use the kernels."""
    return work > _LOADING_WORK or _Process.total_work > _TOTAL_WORK


def count_work(work: float) -> None:
    """Record that a job which could use the kernels has started, and computes `work` values."""
    _Process.total_work += _TOTAL_WORK + 1 if work > _LOADING_WORK else work
