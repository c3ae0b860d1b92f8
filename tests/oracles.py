"""Reference implementations of the definitions, with autograd and SciPy."""

from pathlib import Path

import numpy as np
import torch
from scipy.integrate import solve_ivp
from torch.nn import functional

torch.set_num_threads(1)  # its threads spin, and stall when another test has the other core
DATA = Path(__file__).parent / "data"
ACTIVATIONS = {"quadratic": torch.square, "relu": torch.relu, "softplus": functional.softplus}


def compute_logits(theta, activation="quadratic", architecture="additive", beta=1, output_scale=1):
    """Return f(a, b, c) (n, n, n) for the tensor `theta` (3, m, n)."""
    u, v, w = theta
    if architecture == "bilinear":
        return output_scale * torch.einsum("ia,ib,ic->abc", u, v, w)
    sigma = ACTIVATIONS.get(activation, activation)
    hidden = sigma(beta * (u[:, :, None] + v[:, None])) / beta
    return output_scale * torch.einsum("iab,ic->abc", hidden, w)


def compute_loss(theta, table, activation="quadratic", decay=0.0, pairs=None, loss=None, **model):
    """Return the mean loss of `theta` (3, m, n) on the `pairs` of `table`, plus `decay` · ‖θ‖²."""
    pair_logits = compute_logits(theta, activation, **model).flatten(0, 1)
    targets = torch.tensor(table).flatten()
    pair_losses = functional.cross_entropy(pair_logits, targets, reduction="none")
    if loss == "squared":
        pair_losses = (pair_logits - functional.one_hot(targets)).square().sum(1)
    pair_losses = pair_losses if pairs is None else pair_losses[torch.tensor(pairs).flatten()]
    return pair_losses.mean() + decay * theta.square().sum()


def compute_gradient(theta, table, **options):
    """Return the gradient (3, m, n) of the loss on `table` at the array `theta` (3, m, n)."""
    theta = torch.tensor(theta, requires_grad=True)
    return torch.autograd.grad(compute_loss(theta, table, **options), theta)[0].numpy()


def integrate_flow(start, table, until, **options):
    """Return the weights of the gradient flow on `table` from `start` (3, m, n) at time `until`."""

    def evaluate_field(_, y):
        return -compute_gradient(y.reshape(start.shape), table, **options).ravel()

    solution = solve_ivp(
        evaluate_field, (0, until), start.ravel(), "DOP853", rtol=1e-10, atol=1e-13
    )
    return solution.y[:, -1].reshape(start.shape)


def compute_neuron_error(weights, reference):
    """Return the largest error of a neuron of `weights` (3, m, n), relative to its `reference`."""
    errors, norms = (np.linalg.norm(x, axis=(0, 2)) for x in (weights - reference, reference))
    return (errors / norms).max()
