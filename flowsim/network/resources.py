"""How much a run records, how much memory it needs, and how many runs share a batch."""

import math
from typing import NamedTuple

import numpy as np

from flowsim.flow.asymptotic.optimality import MAX_WEIGHTS
from flowsim.flow.tolerances import SHORT_RANGE_END
from flowsim.measures.sampling import compute_min_sample_size
from flowsim.network.settings import Settings
from flowsim.network.weighted import explain_unsupported_sample
from flowsim.support.arrays import require_device
from flowsim.support.errors import InputError
from flowsim.support.machine import MemoryByDevice, assign_memory, require_memory

MAX_FILE_BYTES = 16e9
_SUGGESTED_SAMPLE = 4000  # gives ν to about 0.005
# The target sizes of a file's frames and checkpoints, within the following counts.
_FRAME_BYTES = 250e6
_CHECKPOINT_BYTES = 100e6
_MIN_FRAMES = 100
_MAX_FRAMES = 600
_MIN_CHECKPOINTS = 6
_MAX_CHECKPOINTS = 24
_STATE_COPIES = 12  # of a run's weights, between steps
_WORKING_COPIES = 30  # additional ones during a step
_DEVICE_BLOCK_BYTES = 6 * 8 * 2**27  # on a GPU, a full block's hidden layer and logits


class Capacity(NamedTuple):
    frame_count: int
    checkpoint_count: int
    dtype: type  # of the frames' shares
    file_bytes: float
    frame_bytes: float


def count_weight_bytes(settings: Settings) -> int:
    """Return the bytes of one set of weights for `settings`."""
    return 24 * settings.group.order * settings.neurons


def get_capacity(settings: Settings) -> Capacity:
    """Return how many frames and checkpoints a run with `settings` keeps, and their bytes."""
    classes = len(settings.group.class_names)
    dtype = np.float64 if settings.neurons * classes <= 2**16 else np.float32
    frame = settings.neurons * (classes * np.dtype(dtype).itemsize + 8)
    frames = min(_MAX_FRAMES, max(_MIN_FRAMES, int(_FRAME_BYTES // frame)))
    checkpoints = min(
        _MAX_CHECKPOINTS,
        max(_MIN_CHECKPOINTS, int(_CHECKPOINT_BYTES // count_weight_bytes(settings))),
    )
    saved = len(settings.save_times)
    total = (frames + saved) * frame + (checkpoints + saved + 2) * count_weight_bytes(settings)
    return Capacity(frames, checkpoints, dtype, total, frame)


def get_max_batch_rows(settings: Settings, width: int) -> int:
    """Return how many runs of `width` neurons fit the CPU's cache, or fill the GPU."""
    n = settings.group.order
    if settings.device.startswith("cuda"):  # below order 16 the solver outweighs the hidden layer
        return max(1, 2**26 // (n * max(n, 16) * max(width, n)))
    return max(1, 300_000 // (n * n * max(width, n)))


def get_job_size(settings: Settings) -> int:
    """Return the number of seeds for one job with `settings`.

    The asymptotic phase steps only the fast partition, so wide runs also gain from batching.
    """
    by_memory = int(5e8 // get_capacity(settings).file_bytes)
    width = min(settings.neurons, 64) if settings.training.has_frozen_limit else settings.neurons
    return max(1, min(128, by_memory, get_max_batch_rows(settings, width)))


def estimate_memory(settings: Settings, runs: int = 1) -> MemoryByDevice:
    """Return the bytes, by device, that a job of `runs` runs with `settings` requires."""
    stored = get_capacity(settings).file_bytes
    n = settings.group.order
    row_count = min(runs, get_max_batch_rows(settings, settings.neurons))
    working = count_weight_bytes(settings) * (_STATE_COPIES * runs + _WORKING_COPIES * row_count)
    if settings.device != "cpu":  # a CPU's blocks fit its cache
        working += runs * count_weight_bytes(settings) * get_capacity(settings).checkpoint_count
        working += min(_DEVICE_BLOCK_BYTES, 6 * 8 * row_count * n * n * max(settings.neurons, n))
    has_limit_phase = settings.log_horizon == math.inf and settings.training.has_frozen_limit
    growing = min(settings.neurons, settings.group.ranks @ settings.group.dimensions)
    hessians = 16 * min(MAX_WEIGHTS, 3 * n * growing) ** 2 * has_limit_phase
    # Each run exists in the recorder and as arrays, and one at a time as the bytes of its file.
    has_few_frames = settings.log_horizon <= SHORT_RANGE_END and not settings.save_at
    typical = stored / 4 if has_few_frames else stored
    return assign_memory((2 * runs + 1) * typical + runs * 2e4 + hessians, settings.device, working)


def require_resources(settings: Settings, runs: int = 1) -> None:
    """Raise InputError if `runs` runs with `settings` exceed the memory or the file size limit."""
    require_device(settings.device)
    stored = get_capacity(settings).file_bytes
    what = f"width {settings.width:,} on {settings.group.name}"
    fix = "choose a smaller width"
    if settings.sample:
        what = f"a sample of {settings.sample:,} neurons"
        fix = "choose a smaller one"
    elif not explain_unsupported_sample(settings):
        sample = max(_SUGGESTED_SAMPLE, compute_min_sample_size(settings.group.order))
        if sample < settings.width:
            fix += f", or let weighted neurons represent it with sample {sample}"
    fix += ", or fewer times in save_at" * bool(settings.save_at)
    batch = (
        (what, fix) if runs == 1 else (f"{what} with {runs:,} seeds", "use fewer seeds, or a sweep")
    )
    for device, required in estimate_memory(settings, runs).items():
        require_memory(required, *batch, device)
    if stored > MAX_FILE_BYTES:
        raise InputError(
            f"{what} needs a file of about {stored / 1e9:,.0f} GB, and the limit is "
            f"{MAX_FILE_BYTES / 1e9:.0f} GB; {fix}"
        )
