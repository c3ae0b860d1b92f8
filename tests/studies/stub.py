"""An experiment that only counts its steps, with fault injection. Workers import it too.

Its `until` is a number of steps. Each slice is logged in the directory STUB_CONTROL. There, the
files `raise-SEED`, `die-SEED` and `hold` make runs raise, kill their worker, or block.
"""

import dataclasses
import os
import signal
import time
from collections import Counter
from pathlib import Path

import numpy as np

from flowsim.network.experiment import NetworkExperiment
from flowsim.network.run import Run


class StubExperiment(NetworkExperiment):
    @staticmethod
    def start(settings):
        group = settings.group
        arrays = {"table": group.table, "class": np.array(group.class_names)}
        arrays |= {k: np.zeros([1] * len(Run.VARIABLES[k].dimensions)) for k in Run.REQUIRED}
        return Run(settings, arrays | {"characters": group.characters})

    @staticmethod
    def job(records):
        return StubJob(records)

    @staticmethod
    def check(settings, runs=1):
        pass

    @staticmethod
    def memory(settings, runs=1):
        return Counter(cpu=runs * int(os.environ.get("STUB_BYTES", 0)))

    @staticmethod
    def batch_size(settings):
        return 4


class StubJob:
    def __init__(self, records):
        self.runs = list(records)
        self.control_directory = Path(os.environ["STUB_CONTROL"])
        with (self.control_directory / "log").open("a") as log:
            for run in records:
                log.write(f"{os.getpid()} {run.settings.seed} {len(run.log_time) - 1}\n")

    def advance(self):
        for run in self.runs:
            if (self.control_directory / f"raise-{run.settings.seed}").exists():
                raise ZeroDivisionError("as requested")
            if (self.control_directory / f"die-{run.settings.seed}").exists():
                os.kill(os.getpid(), signal.SIGKILL)
        if len(self.runs[0].log_time) > 2 and (self.control_directory / "hold").exists():
            (self.control_directory / f"holding-{os.getpid()}").touch()
            time.sleep(0.01)
            return True
        self.runs = [take_step(run) if run.status == "unfinished" else run for run in self.runs]
        return any(run.status == "unfinished" for run in self.runs)

    def records(self):
        return self.runs

    def progress(self):
        return 0.0, ""


def take_step(run):
    steps = len(run.log_time)
    status = "unfinished"
    if steps >= float(run.settings.until):
        status = "horizon"
    elif run.get_spent("evaluations") + 1 >= run.settings.evaluation_budget:
        status = "budget"
    return dataclasses.replace(
        run,
        arrays=run.arrays | {"log_time": np.append(run.log_time, np.log1p(steps))},
        statistics=run.statistics | {"evaluations": steps, "threads": os.getenv("OMP_NUM_THREADS")},
        status=status,
    )
