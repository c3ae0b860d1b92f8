"""Figures of runs. Each kind but `neuron` and `trajectory` draws on an Axes and returns it."""

from flowsim.plots.commitments import commitment, times
from flowsim.plots.kinds import KINDS, plot
from flowsim.plots.neurons import heatmap, norms, purity
from flowsim.plots.outputs import accuracy, loss, margin, spectrum
from flowsim.plots.simplex import shares
from flowsim.plots.single_neuron import neuron, trajectory
from flowsim.plots.wide_model import wide

__all__ = [
    "KINDS",
    "accuracy",
    "commitment",
    "heatmap",
    "loss",
    "margin",
    "neuron",
    "norms",
    "plot",
    "purity",
    "shares",
    "spectrum",
    "times",
    "trajectory",
    "wide",
]
