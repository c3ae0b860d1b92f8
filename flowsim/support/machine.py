"""The resource limits of this process: memory, cores and open files."""

import math
import os
from collections import Counter
from functools import cache

import proclimits

from flowsim.support.errors import InputError

type MemoryByDevice = Counter[str]  # bytes for each device: "cpu", "cuda:0" and so on

_SAFE_FILE_COUNT = 100  # fits under every usual limit
_RESERVED_FILE_COUNT = 512  # for the interpreter and its libraries


def count_cores() -> int:
    """Return the number of cores that this process may use, at most OMP_NUM_THREADS."""
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    variable = os.environ.get("OMP_NUM_THREADS", "")
    requested = int(variable) if variable.isdecimal() else 0
    return min(filter(None, [available, _get_cpu_quota(), requested]), default=1)


@cache
def _get_cpu_quota() -> int:
    """Return the core quota of a container, a SLURM job or a systemd unit, or 0 for none."""
    return math.ceil(proclimits.get_cpu_limit() or 0)


def assign_memory(host_bytes: float, device: str, device_bytes: float) -> MemoryByDevice:
    """Return the memory of work with `host_bytes` on the host and `device_bytes` on `device`."""
    device_key = "cpu" if device.startswith("cpu") else "cuda:0" if device == "cuda" else device
    return Counter({"cpu": int(host_bytes)}) + Counter({device_key: int(device_bytes)})


@cache
def get_memory_limit(device: str) -> float:
    """Return the bytes of the GPU `device`, or for "cpu" the limit of the machine or its cgroup."""
    if device != "cpu":
        import torch

        return torch.cuda.get_device_properties(device).total_memory
    budget = proclimits.get_memory_budget()
    return budget.limit if budget else proclimits.get_machine_memory_bytes() or math.inf


def require_memory(
    required_bytes: float, description: str, remedy: str, device: str = "cpu"
) -> None:
    """Raise `InputError` if `required_bytes` exceeds the memory limit of `device`.

    The message starts with `description` of the work, and ends with `remedy`.
    """
    if required_bytes > (limit := get_memory_limit(device)):
        owner = "this machine or job" if device == "cpu" else f"the GPU {device}"
        raise InputError(
            f"{description} needs about {required_bytes / 1e9:,.1f} GB of memory, and {owner} has "
            f"{limit / 1e9:,.1f} GB; {remedy}"
        )


def raise_open_file_limit(count: int) -> None:
    """Raise the limit on open files, often only 1,024, to allow `count` more if permitted."""
    if count > _SAFE_FILE_COUNT:
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        required = count + _RESERVED_FILE_COUNT
        if 0 < soft_limit < required:
            new_limit = (
                required if hard_limit == resource.RLIM_INFINITY else min(required, hard_limit)
            )
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
