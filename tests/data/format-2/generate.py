"""Write the fixtures in this directory. It runs only on a checkout of commit c5b1e08.

Each run is paused in the middle of one phase. `expected.npz` holds the results of resuming it with
that commit. Few frames and checkpoints are kept, so that the files are small.
"""

from pathlib import Path

import numpy as np
from flowsim.flow.job import NetworkJob
from flowsim.flow.start import start

import flowsim
from flowsim import grokking
from flowsim.flow import journal, sizes
from flowsim.runs.execution import proceed
from flowsim.runs.launching import reopen

DIRECTORY = Path(__file__).parent
journal.capacity = lambda settings: sizes.capacity(settings)._replace(frames=8, checkpoints=3)


def write_paused(name, run, key, extra_steps):
    """Pause `extra_steps` after the resume state first has `key`."""
    job = NetworkJob([run])
    while key not in job.records()[0].state:
        assert job.advance(), name
    for _ in range(extra_steps):
        assert job.advance(), name
    (paused,) = proceed(job.records(), progress=False, pause_after=0)
    assert key in paused.state and paused.status == "unfinished", name
    paused.save(DIRECTORY / f"{name}.h5")


def write_network(name, key, extra_steps, **settings):
    write_paused(name, start(flowsim.Settings(**settings)), key, extra_steps)


write_network("early", "stepping.state.taylor", 15, group="S3", width=12, until=1e12)
write_network("stiff", "stepping.rung", 40, group="C3", width=8, tau=10, until=1e6)
write_network("tail", "tail.drift", 12, group="S3", width=110, until="10^1e15")
write_network("settling", "settling.doubt", 0, group="S3", width=24, seed=1)
write_network("decay", "scaling.both", 5, group="C3", width=12, weight_decay=0.01)
write_network(
    "softplus", "neglected.turn", 2, group="C3", width=6, activation="softplus", weight_decay=0.05
)
write_network("surrogate", "retired.moving", 0, group="C3", width=300, dynamics="surrogate")
write_network("weighted", "tail.drift", 12, group="C3", width=10**6, sample=200, until="10^1e12")
write_network("adam", "updates.calm", 60, group="C3", width=6, dynamics="adam", until=400)
write_network("muon", "updates.calm", 25, group="C3", width=6, dynamics="muon", until=60)
write_network(
    "gd", "scaling.both", 3, group="C3", width=6, dynamics="gd", weight_decay=2, until=999
)

run = flowsim.simulate("C3", width=12, until="10^1e5")
weights = run.final_weights
weights[:, run.norms[-1].argmax()] = 0
write_paused("edited", reopen(run, {"weights": weights, "until": "10^1e8"}), "recovery.start", 20)

expected = {}
for path in sorted(DIRECTORY.glob("*.h5")):
    resumed = flowsim.resume(flowsim.load(path))
    expected[f"{path.stem}.status"] = resumed.status
    expected[f"{path.stem}.shares"] = resumed.shares[-1]
    expected[f"{path.stem}.share_error"] = resumed.share_error
    expected[f"{path.stem}.final_log_norms"] = resumed.final_log_norms
    expected[f"{path.stem}.evaluations"] = resumed.statistics["evaluations"]

transformer = {"modulus": 5, "embedding": 4, "heads": 1, "until": 40, "optimizer": "muon"}
grokking.grok(**transformer, max_evaluations=20, out=DIRECTORY / "transformer.h5")
expected["transformer.w_in"] = flowsim.resume(flowsim.load(DIRECTORY / "transformer.h5")).w_in
np.savez_compressed(DIRECTORY / "expected.npz", **expected)

cases = [{"until": 1}, {"until": "10^1e4", "max_evaluations": 1200}]
flowsim.sweep({"group": "C3", "width": 6, "case": cases}, DIRECTORY / "sweep", 1)
