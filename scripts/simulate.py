"""A script to copy: train one network to t = ∞, save the run, and print and plot the result."""

import numpy as np

import flowsim

run = flowsim.simulate("S3", width=256, tau=0.1, seed=0, until="limit", out="simulation.h5")
print(run.status, "-", run.message)

multiplicities = run.multiplicity(delta=0.05)  # (frames, classes)
early_frame = np.searchsorted(run.log_time, np.log(1e12))
low, high = run.multiplicity_bounds(delta=0.05)
for index, name in enumerate(run.class_names):
    print(
        f"{name}: {multiplicities[early_frame, index]:.3f} at t = 1e12; "
        f"{multiplicities[-1, index]:.3f} in the limit, "
        f"within [{low[index]:.3f}, {high[index]:.3f}]"
    )
print(f"{run.growing.sum()} neurons grow without bound, and the others are frozen")

flowsim.plots.plot(run, "simulation.png")
