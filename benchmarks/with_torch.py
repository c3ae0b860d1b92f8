"""The plain PyTorch baselines: autograd with torchdiffeq, and a loop over torch's Adam."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchdiffeq import odeint


def compute_bilinear_logits(u: Tensor, v: Tensor, w: Tensor) -> Tensor:
    """Return the logits (..., n, n, n) for the weights `u`, `v` and `w`, each (..., m, n)."""
    return (u.mT[..., :, None, :] * v.mT[..., None, :, :]) @ w[..., None, :, :]


def compute_smoothed_loss(logits: Tensor, answers: Tensor) -> Tensor:
    """Return the cross-entropy of `logits` (pairs, n) with smoothed `answers` (pairs,)."""
    return functional.cross_entropy(logits, answers, label_smoothing=0.1)


def compute_squared_loss(logits: Tensor, answers: Tensor) -> Tensor:
    """Return the squared error of `logits` (pairs, n) to the one-hot `answers` (pairs,)."""
    return (logits - functional.one_hot(answers)).square().sum(1).mean()


def solve_flow(
    table: np.ndarray, initial: np.ndarray, until: float, rtol: float, **model: Any
) -> np.ndarray:
    """Return the weights at t = `until`, integrated in ln(1 + t) with all runs in one state.

    `table` (n, n) is the multiplication table, `initial` (runs, 3, m, n) the weights at t = 0,
    `rtol` torchdiffeq's tolerance, and `model` flowsim's architecture, activation and loss.
    """
    answers = torch.tensor(table).flatten().repeat(len(initial))
    activation = model.get("activation", torch.square)
    if activation == "softplus":
        activation = partial(functional.softplus, beta=model["beta"])
    compute_loss = model.get("loss", functional.cross_entropy)
    if compute_loss == "squared":
        compute_loss = compute_squared_loss

    def evaluate_field(log_time: Tensor, theta: Tensor) -> Tensor:
        theta = theta.detach().requires_grad_()
        u, v, w = theta.unbind(1)
        if "architecture" in model:
            logits = compute_bilinear_logits(u, v, w)
        else:
            logits = activation(u.mT[:, :, None] + v.mT[:, None]).flatten(1, 2) @ w
        total_loss = len(initial) * compute_loss(logits.reshape(-1, len(table)), answers)
        return -log_time.detach().exp() * torch.autograd.grad(total_loss, theta)[0]

    times = torch.tensor([0, math.log1p(until)], dtype=torch.float64)
    solution = odeint(evaluate_field, torch.tensor(initial), times, rtol=rtol, atol=rtol * 1e-2)
    return solution[-1].numpy()


def train_adam(
    table: np.ndarray, initial: np.ndarray, activation: str, decay: float, update_count: int
) -> np.ndarray:
    """Return the weights after `update_count` updates from `initial` (3, m, n), on `table` (n, n).

    `activation` is "quadratic" or "relu", and `decay` is the factor of ‖θ‖² in the loss.
    """
    theta = torch.tensor(initial, requires_grad=True)
    answers = torch.tensor(table).flatten()
    optimizer = torch.optim.Adam([theta], lr=1e-3)
    for _ in range(update_count):
        optimizer.zero_grad()
        u, v, w = theta
        inputs = u.T[:, None] + v.T[None]
        hidden = inputs.square() if activation == "quadratic" else inputs.relu()
        loss = functional.cross_entropy((hidden @ w).flatten(0, 1), answers)
        (loss + decay * theta.square().sum()).backward()
        optimizer.step()
    return theta.detach().numpy()
