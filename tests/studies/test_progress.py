"""A sweep's estimate of its time, with simulated workers on a simulated clock."""

from collections import deque
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from flowsim.studies.batches import Batch, balance_batches, prioritize_unpredictable_cells
from flowsim.studies.progress import SweepProgress
from flowsim.studies.results import Cell
from flowsim.support import clock
from flowsim.support.progress import ProgressState

EXPERIMENT = SimpleNamespace(is_predictable=lambda settings: settings.is_predictable)
TICK_SECONDS = 0.5


@dataclass
class SimulatedCell:
    run_seconds: list[float]  # by seed
    cost: float
    is_predictable: bool = True
    stall_seconds: float = 0  # for which the reported fraction stays near 0
    load_seconds: float = 0  # added to the first run of each worker
    max_seconds: float | None = None

    def make_record(self, seed, seconds):
        if seconds >= min(self.run_seconds[seed], self.max_seconds or float("inf")):
            return SimpleNamespace(statistics={"seconds": seconds}, arrays={})
        fraction = seconds / (self.run_seconds[seed] if self.is_predictable else self.cost)
        fraction = 1e-4 if seconds < self.stall_seconds else fraction
        return SimpleNamespace(statistics={"seconds": seconds, "progress": fraction}, arrays={})


def simulate_sweep(monkeypatch, cells, worker_count):
    """Return the sweep's duration, and the time and the total of each estimate that it shows."""
    now = 0.0
    monkeypatch.setattr(clock, "get_time", lambda: now)
    batches = [
        Batch(cell, settings, [seed], settings.cost)
        for settings in cells
        for cell in [Cell(Path(), {}, [])]
        for seed in range(len(settings.run_seconds))
    ]
    progress_state = ProgressState("")
    progress = SweepProgress(EXPERIMENT, batches, progress_state)
    queue = deque(
        prioritize_unpredictable_cells(EXPERIMENT, balance_batches(batches, worker_count))
    )
    running = {}
    estimates = []
    while queue or running:
        while queue and len(running) < worker_count:
            batch = queue.popleft()
            (seed,) = batch.seeds
            spent = batch.paused[seed].statistics["seconds"] if batch.paused else 0
            limit = min(batch.settings.run_seconds[seed], batch.settings.max_seconds or 1e9)
            seconds = min(spent + batch.slice_seconds, limit)
            record = batch.settings.make_record(seed, seconds)
            record.statistics["seconds"] += batch.settings.load_seconds if now == 0 else 0
            running[batch] = (now + record.statistics["seconds"] - spent, record)
        now += TICK_SECONDS
        for batch in [key for key, (end_time, _) in running.items() if end_time <= now]:
            (seed,) = batch.seeds
            _, record = running.pop(batch)
            progress.record_slice(batch, seed, record)
            if "progress" in record.statistics:
                paused = {seed: record}
                queue.appendleft(Batch(batch.cell, batch.settings, [seed], batch.run_cost, paused))
            else:
                progress.record_end(batch, seed, has_failed=False)
        progress.update_meter(worker_count)
        if progress_state.remaining_seconds:
            estimates.append((now, now + progress_state.remaining_seconds))
    return now, estimates


SWEEPS = {
    "equal runs": [SimulatedCell([100] * 16, 100)],
    "a tiny run ends first": [SimulatedCell([400], 1e6), SimulatedCell([0.5], 1)],
    "one run dominates": [SimulatedCell([2000], 2000), SimulatedCell([5] * 20, 5)],
    "the fraction stalls": [SimulatedCell([500] * 2, 500, stall_seconds=45)],
    "the first runs load libraries": [SimulatedCell([0.5] * 2000, 1, load_seconds=10)],
    "max_seconds ends the runs": [SimulatedCell([1e5] * 8, 1e5, max_seconds=100)],
    "runs grok long before their budget": [SimulatedCell([20, 30, 15, 25] * 8, 1e4, False)],
    "one cell never groks": [
        SimulatedCell([10] * 16, 201, False),
        SimulatedCell([200] * 16, 200, False),
    ],
}


@pytest.mark.parametrize("name", SWEEPS)
@pytest.mark.parametrize("worker_count", [1, 2, 8])
def test_every_estimate_is_within_a_factor_of_3(monkeypatch, name, worker_count):
    duration, estimates = simulate_sweep(monkeypatch, SWEEPS[name], worker_count)
    assert estimates
    assert all(duration / 3 < total < 3 * duration for _, total in estimates)


def test_a_predictable_sweep_has_an_estimate_within_half_a_minute(monkeypatch):
    _, estimates = simulate_sweep(monkeypatch, SWEEPS["equal runs"], 2)
    assert estimates[0][0] < 30
