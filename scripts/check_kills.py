"""Kill a run at random times, and check that its file always opens and never loses progress.

The run writes a checkpoint after every step, so that many kills interrupt a write.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

import flowsim

SETTINGS = {"width": 1500, "tau": 0.3, "until": "10^1e6"}
MAX_KILL_DELAY = 0.15  # seconds
# It prints a line once its imports are done.
WRITER_PROGRAM = f"""
import os, sys, flowsim, flowsim.network.experiment, flowsim.runs.execution, flowsim.storage.writer
flowsim.runs.execution.CHECKPOINT_SECONDS = 0
print(flush=True)
if os.path.exists(sys.argv[1]):
    flowsim.resume(sys.argv[1])
else:
    flowsim.simulate("S3", out=sys.argv[1], seed=int(sys.argv[2]), **{SETTINGS})
"""


def check_kills(kill_count: int, directory: Path, seed: int = 0) -> tuple[int, float]:
    """Kill a run in `directory` `kill_count` times. `seed` sets its weights and the delays.

    Return how many kills interrupted a write, and the largest difference of a final share from
    that of an uninterrupted run.
    """
    path = directory / "run.h5"
    partial_path = directory / ".run.h5.partial"
    command = [sys.executable, "-c", WRITER_PROGRAM, path, str(seed)]
    rng = random.Random(seed)
    interrupted_write_count = 0
    last_log_time = 0.0
    for _ in range(kill_count):
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            while not path.exists() and process.poll() is None:
                time.sleep(0.001)
            time.sleep(rng.uniform(0, MAX_KILL_DELAY))
            process.kill()
        interrupted_write_count += partial_path.exists()
        partial_path.unlink(missing_ok=True)
        with h5py.File(path) as file:
            assert file["log_time"][-1] >= last_log_time
            assert len(file["shares"]) == len(file["log_time"])
            assert np.isfinite(file["weights"][:]).all()
            last_log_time = file["log_time"][-1]
    resumed = flowsim.resume(path)
    uninterrupted = flowsim.simulate("S3", seed=seed, **SETTINGS)
    return interrupted_write_count, float(abs(resumed.shares[-1] - uninterrupted.shares[-1]).max())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seed", type=int, nargs="?", default=0)
    parser.add_argument("count", type=int, nargs="?", default=100, help="number of kills")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        write_count, difference = check_kills(arguments.count, Path(directory), arguments.seed)
    print(f"{arguments.count} kills, {write_count} during a write: the file opened each time")
    print(f"the resumed run's shares are within {difference:.1e} of an uninterrupted run's")
