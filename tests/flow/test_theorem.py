"""The inequalities of docs/theorem.md, along runs."""

from typing import NamedTuple

import numpy as np
import pytest
from scipy.integrate import cumulative_simpson

import flowsim

SPEED_CONSTANT = np.sqrt(32 / 3)
TIMES = np.geomspace(1e-3, 1e8, 1200)
QUADRATURE_ERROR = 1e-4  # relative


class Path(NamedTuple):
    """The proof's quantities at each time."""

    weights: np.ndarray  # (times, 3, m, n)
    clock: np.ndarray  # s
    squared_norm: np.ndarray  # Q
    smooth_margin: np.ndarray  # γ
    mean_gap: np.ndarray  # Σ μⱼgⱼ


@pytest.fixture(scope="module", params=[("S3", 48, 0.3), ("C5", 64, 0.1), ("Q8", 96, 0.5)], ids=str)
def path(request):
    group, width, tau = request.param
    run = flowsim.simulate(group, width=width, tau=tau, until=TIMES[-1], save_at=TIMES)
    weights = np.array([run.initial_weights, *map(run.weights_at, TIMES)])
    u, v, w = weights.swapaxes(0, 1)
    logits = np.einsum("tiab,tic->tabc", (u[..., None] + v[..., None, :]) ** 2, w)
    is_correct = run.group.table[..., None] == np.arange(run.group.order)
    gaps = (logits * is_correct).sum(axis=3, keepdims=True) - logits
    odds = np.where(is_correct, 0, np.exp(-gaps))
    probabilities = odds / (1 + odds.sum(axis=3, keepdims=True))
    wrong_probability = probabilities.sum(axis=3).mean(axis=(1, 2))
    total_loss = np.log1p(odds.sum(axis=3)).sum(axis=(1, 2))
    times = np.append(0, TIMES)
    return Path(
        weights,
        cumulative_simpson(wrong_probability * (1 + times), x=np.log1p(times), initial=0),
        np.square(weights).sum(axis=(1, 2, 3)),
        -np.log(np.expm1(total_loss)),
        (probabilities * gaps).sum(axis=(1, 2, 3)) / probabilities.sum(axis=(1, 2, 3)),
    )


def test_a_neuron_obeys_the_speed_limit(path):
    initial_norms = np.linalg.norm(path.weights[0], axis=(0, 2))
    distances = np.sqrt(np.square(path.weights - path.weights[0]).sum(axis=(1, 3)))
    x = SPEED_CONSTANT * initial_norms * path.clock[:, None]
    assert (x < 1).all(axis=1).sum() > 100
    assert (distances * (1 - x) <= initial_norms * x).all()


def test_the_smooth_margin_grows_at_least_by_the_squared_speed(path):
    squared_steps = np.square(np.diff(path.weights, axis=0)).sum(axis=(1, 2, 3))
    products = np.diff(path.smooth_margin) * np.diff(path.clock)
    assert (squared_steps <= (1 + QUADRATURE_ERROR) * products).all()


def test_the_squared_norm_grows_by_six_mean_gaps(path):
    growth = cumulative_simpson(6 * path.mean_gap, x=path.clock, initial=0)
    expected = path.squared_norm[0] + growth
    np.testing.assert_allclose(path.squared_norm, expected, QUADRATURE_ERROR)
    assert (path.mean_gap >= path.smooth_margin).all()


def test_the_bound_on_the_final_clock_only_falls(path):
    is_fitted = path.smooth_margin > 0
    bounds = (path.clock + path.squared_norm / (3 * path.smooth_margin))[is_fitted]
    assert len(bounds) > 100
    assert (np.diff(bounds) < 0).all()


def test_the_squared_norm_is_bounded_by_the_margin_gained(path):
    gain = path.smooth_margin - path.smooth_margin[0]
    assert (path.squared_norm <= 2 * path.squared_norm[0] + 2 * path.clock * gain).all()
