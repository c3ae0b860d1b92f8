"""Fit the constants of flowsim.estimate, or test it on groups that it was not fitted on.

OMP_NUM_THREADS=1 python scripts/calibrate_estimate.py {fit,check}

`fit` prints values for `Constants` in flowsim/network/cost_model.py. Each takes a few minutes.
"""

import argparse
import dataclasses
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import flowsim
from flowsim.network.cost_model import FITTED, Constants, CostModel
from flowsim.network.experiment import NetworkExperiment

# Each job is a group, a width and further settings.
# fmt: off
FIT_JOBS = [
    ("Q8", 16384, {}), ("C7", 32768, {}), ("D6", 2048, {"tau": 1}),
    ("S3", 16384, {}), ("S3", 4096, {"tau": 1}), ("S3", 4096, {"tau": 0.001}),
    ("S3", 64, {}), ("C5", 256, {}), ("D4", 64, {"tau": 1}),
    ("D4", 256, {}), ("D4", 4096, {"tau": 0.01}), ("D4", 16384, {"until": 1e12}),
    ("A4", 64, {}), ("A4", 4096, {}), ("A4", 1024, {"tau": 1}), ("C11", 1024, {"tau": 0.01}),
    ("C23", 256, {}), ("C31", 1024, {"until": 1e4}), ("C47", 256, {"until": 1e12}),
    ("S4", 128, {}), ("S4", 1024, {}), ("S4", 256, {"tau": 1, "until": "1e100"}),
    ("S4", 512, {"tau": 0.01, "until": 1e9}),
    ("A4", 256, {"weight_decay": 1e-3}), ("S3", 1024, {"weight_decay": 1e-4}),
    ("A4", 256, {"activation": "relu"}), ("S3", 512, {"activation": "relu"}),
    ("A4", 512, {"activation": "softplus"}), ("A4", 4096, {"dynamics": "surrogate"}),
    ("S4", 128, {"activation": "relu", "weight_decay": 1e-4, "until": 300}),
    ("D6", 256, {"activation": "relu", "until": 1e4}),
    ("C11", 512, {"weight_decay": 1e-3, "until": 30}),
    ("A4", 2048, {"until": "10^1e9"}), ("S4", 256, {"until": "10^1e9"}), ("Dic4", 256, {}),
    ("D9", 256, {}), ("F20", 128, {}), ("S3", 1e8, {"sample": 2000}),
    ("C7", 512, {"until": 1e12}), ("Q8", 256, {"until": 1e9}), ("A4", 512, {"until": 1e12}),
    ("S3", 2048, {"until": 1e12}), ("D4", 1024, {"until": 1e6}),
]
CHECK_JOBS = [
    ("C9", 16384, {}), ("C4", 131072, {}), ("Dic3", 2048, {"tau": 1}), ("D5", 8192, {"tau": 0.01}),
    ("F21", 512, {}), ("SL(2,3)", 256, {}), ("C17", 4096, {}), ("Heis27", 256, {}),
    ("A5", 512, {"until": 1e9}), ("S5", 256, {"until": 1e4}),
    ("Dic3", 512, {"weight_decay": 1e-3}), ("D5", 512, {"activation": "relu"}),
    ("F20", 8192, {"dynamics": "surrogate"}), ("C13", 1024, {"dynamics": "adam", "until": 10000}),
]
# fmt: on
PRIOR_WEIGHT = 0.3  # of a constant's change from its present value, relative to one job's error
PROBE_SECONDS = 0.15  # for which a job's first evaluations are timed
# It prints a run's seconds and peak bytes. ru_maxrss would include the parent's peak.
MEASURING_PROGRAM = """
import flowsim, json, re, sys
run = flowsim.simulate(**json.loads(sys.argv[1]), out=sys.argv[2], progress=False)
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())
print(run.statistics["seconds"], 1024 * int(peak[1]))
"""


def measure_work(settings: flowsim.Settings) -> float:
    """Return the CPU time of a run with `settings`, in units of one of its first evaluations."""
    job = NetworkExperiment.job([NetworkExperiment.start(settings)])
    is_running = job.advance()  # loads the kernels
    model = CostModel(settings)
    max_probe_progress = 0.5 * model.early / model.evaluations  # before any asymptotic phase
    initial_evaluations = job.records()[0].statistics["evaluations"]
    start_time = time.process_time()
    while is_running:
        is_running = job.advance()
        is_late = time.process_time() > start_time + PROBE_SECONDS
        if is_late or job.progress()[0] >= max_probe_progress:
            break
    probe_seconds = time.process_time() - start_time
    probe_evaluations = job.records()[0].statistics["evaluations"] - initial_evaluations
    start_time = time.process_time()
    while is_running:
        is_running = job.advance()
    total_seconds = probe_seconds + time.process_time() - start_time
    return initial_evaluations + probe_evaluations * total_seconds / probe_seconds


def fit_constants() -> None:
    """Fit the constants to `FIT_JOBS`. Print each job's estimate / actual, then the constants."""
    flowsim.simulate(progress=False)  # compiles the kernels
    jobs = [flowsim.Settings(group=group, width=width, **more) for group, width, more in FIT_JOBS]
    log_measured = np.log([measure_work(job) for job in jobs])
    log_prior = np.log(dataclasses.astuple(FITTED))

    def compute_log_errors(log_constants: np.ndarray) -> np.ndarray:
        constants = Constants(*np.exp(log_constants))
        return np.log([CostModel(job, constants).evaluations for job in jobs]) - log_measured

    log_fitted = least_squares(
        lambda x: np.append(compute_log_errors(x), PRIOR_WEIGHT * (x - log_prior)), log_prior
    ).x
    for job, log_error in zip(FIT_JOBS, compute_log_errors(log_fitted), strict=True):
        print(f"{np.exp(log_error):5.2f}", *job)
    for field, value in zip(dataclasses.fields(Constants), np.exp(log_fitted), strict=True):
        print(f"{field.name}: float = {float(f'{value:.2g}'):g}")


def check_estimates() -> None:
    """Print estimate / actual for each of `CHECK_JOBS`, which runs in a new process."""
    print("estimate / actual for time, memory and file; actual seconds")
    for group, width, more in CHECK_JOBS:
        settings = {"group": group, "width": width, **more}
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "run.h5")
            command = [sys.executable, "-c", MEASURING_PROGRAM, json.dumps(settings), path]
            seconds, peak_bytes = map(float, subprocess.check_output(command).split())
            actual = (seconds, peak_bytes, path.stat().st_size)
        ratios = np.divide(dataclasses.astuple(flowsim.estimate(**settings)), actual)
        print(*(f"{ratio:5.2f}" for ratio in ratios), f"{seconds:6.1f}", settings, flush=True)


if __name__ == "__main__":
    actions = {"fit": fit_constants, "check": check_estimates}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=actions)
    actions[parser.parse_args().action]()
