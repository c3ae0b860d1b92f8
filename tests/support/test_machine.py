"""Limits that are set above the process's own control group, as SLURM and systemd set them."""

import os
from types import SimpleNamespace

import proclimits
import pytest
import torch

import flowsim
from flowsim.grokking import GrokSettings
from flowsim.grokking.experiment import GrokExperiment
from flowsim.network.experiment import NetworkExperiment
from flowsim.studies.local import LocalPool
from flowsim.support import machine

CGROUP_V1_FILES = {
    "memory.limit_in_bytes": (10**9, 2**63 - 4096),
    "memory.usage_in_bytes": (0, 0),
    "memory.stat": ("total_inactive_file 0",) * 2,
    "cpu.cfs_quota_us": (150_000, -1),
    "cpu.cfs_period_us": (100_000, 100_000),
}
CGROUP_V2_FILES = {
    "memory.max": (10**9, "max"),
    "memory.current": (0, 0),
    "memory.stat": ("inactive_file 0",) * 2,
    "cpu.max": ("150000 100000", "max 100000"),
}


@pytest.fixture(autouse=True)
def clear_limit_caches():
    def clear_caches():
        proclimits.clear_cache()
        machine.get_memory_limit.cache_clear()
        machine._get_cpu_quota.cache_clear()

    clear_caches()
    yield
    clear_caches()


@pytest.mark.parametrize(
    ("files", "membership", "mount"),
    [
        (CGROUP_V1_FILES, "1:cpu,memory", "cgroup cgroup rw,cpu,memory"),
        (CGROUP_V2_FILES, "0:", "cgroup2 c rw"),
    ],
)
def test_limits_of_a_parent_cgroup_apply(tmp_path, monkeypatch, files, membership, mount):
    (step := tmp_path / "root" / "job" / "step").mkdir(parents=True)
    for name, values in files.items():
        for directory, value in zip((step.parent, step), values, strict=True):
            (directory / name).write_text(f"{value}\n")
    for name, text in {
        "_PROC_SELF_CGROUP": f"{membership}:/job/step",
        "_PROC_SELF_MOUNTINFO": f"1 0 0:1 / {tmp_path}/root rw - {mount}",
        "_SYS_CPU_ONLINE": "0-63",
    }.items():
        (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(f"proclimits._cgroup.{name}", tmp_path / name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert machine.count_cores() == 2
    with pytest.raises(flowsim.InputError, match=r"job has 1\.0 GB"):
        NetworkExperiment.check(flowsim.Settings(width=200_000))
    required = NetworkExperiment.memory(flowsim.Settings(width=10_000))
    assert LocalPool(2).has_memory_for([required]) and not LocalPool(2).has_memory_for(
        [required, required]
    )


def test_gpu_memory_is_checked_separately(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    properties = SimpleNamespace(total_memory=10**8)
    monkeypatch.setattr(torch.cuda, "get_device_properties", {"cuda:0": properties}.get)
    NetworkExperiment.check(flowsim.Settings(device="cuda"))
    for experiment, settings in [
        (NetworkExperiment, flowsim.Settings(width=30_000, device="cuda")),
        (GrokExperiment, GrokSettings(modulus=211, device="cuda:0")),
    ]:
        experiment.check(settings.replace(device="cpu"))
        with pytest.raises(flowsim.InputError, match=r"GPU cuda:0 has 0\.1 GB"):
            experiment.check(settings)
