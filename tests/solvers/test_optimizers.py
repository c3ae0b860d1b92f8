"""The optimizers against torch's, on numpy arrays and on tensors."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from flowsim.solvers.optimizers import Adam, GradientDescent, Muon, orthogonalise

LIBRARIES = pytest.mark.parametrize("convert", [np.array, torch.tensor], ids=["numpy", "torch"])
SHAPES = pytest.mark.parametrize("shape", [(6, 15), (15, 6), (8, 8)])


def draw_problem(shape):
    rng = np.random.default_rng(0)
    return rng.normal(size=shape), rng.normal(size=(12, *shape))


def run_optimizer(optimizer, initial, gradients, convert=np.array):
    weights = convert(initial)
    state = optimizer.create_state(weights)
    for step, gradient in enumerate(gradients, 1):
        optimizer.update(weights, convert(gradient), state, step, rate_scale=min(1, step / 4))
    return np.asarray(weights)


def run_torch_optimizer(torch_type, initial, gradients, **options):
    weights = torch.tensor(initial)
    optimizer = torch_type([weights], **options)
    for step, gradient in enumerate(gradients, 1):
        optimizer.param_groups[0]["lr"] = options["lr"] * min(1, step / 4)
        weights.grad = torch.tensor(gradient)
        optimizer.step()
    return weights.numpy()


@LIBRARIES
@pytest.mark.parametrize(
    ("optimizer", "torch_type", "options"),
    [
        (GradientDescent(0.1), torch.optim.SGD, {}),
        (Adam(0.1), torch.optim.Adam, {}),
        (
            Adam(0.1, (0.8, 0.98), 1e-3, 0.5),
            torch.optim.AdamW,
            {"betas": (0.8, 0.98), "eps": 1e-3, "weight_decay": 0.5},
        ),
    ],
)
def test_elementwise_optimizers_match_torch(optimizer, torch_type, options, convert):
    problem = draw_problem((2, 3, 5))
    expected = run_torch_optimizer(torch_type, *problem, lr=0.1, **options)
    np.testing.assert_allclose(
        run_optimizer(optimizer, *problem, convert), expected, atol=1e-13, rtol=0
    )


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
@LIBRARIES
@SHAPES
def test_muon_matches_torch_up_to_bfloat16_rounding(shape, convert, monkeypatch):
    problem = draw_problem(shape)
    options = {"lr": 0.1, "weight_decay": 0.5, "adjust_lr_fn": "match_rms_adamw"}
    actual = run_optimizer(Muon(0.1, 0.5), *problem, convert)
    assert abs(actual - run_torch_optimizer(torch.optim.Muon, *problem, **options)).max() < 0.01
    monkeypatch.setattr(torch, "bfloat16", torch.float64)  # the dtype that torch's Muon casts to
    assert abs(actual - run_torch_optimizer(torch.optim.Muon, *problem, **options)).max() < 1e-13


@LIBRARIES
@pytest.mark.parametrize("rank_cap", [None, 2])
def test_rows_of_a_batch_are_independent(rank_cap, convert):
    initial, gradients = draw_problem((3, 5, 7))
    gradients[:, 1] *= 1e4
    gradients[:, 2] = 0
    batched = run_optimizer(Muon(0.1, 0.5, rank_cap), initial, gradients, convert)
    for row in range(3):
        single = run_optimizer(Muon(0.1, 0.5, rank_cap), initial[row], gradients[:, row])
        np.testing.assert_allclose(batched[row], single, atol=1e-11, rtol=0)


@LIBRARIES
@SHAPES
@pytest.mark.parametrize("rank_cap", [None, 1, 3, 100])
def test_orthogonalise_maps_the_leading_singular_values(shape, rank_cap, convert):
    for matrix in draw_problem(shape)[1]:
        left, singular_values, right = np.linalg.svd(matrix, full_matrices=False)
        singular_values /= np.linalg.norm(singular_values)
        for _ in range(5):
            singular_values = (
                3.4445 * singular_values - 4.7750 * singular_values**3 + 2.0315 * singular_values**5
            )
        expected = (left * singular_values)[:, :rank_cap] @ right[:rank_cap]
        actual = np.asarray(orthogonalise(convert(matrix), rank_cap=rank_cap))
        np.testing.assert_allclose(actual, expected, atol=1e-11, rtol=0)


@LIBRARIES
def test_rounding_errors_do_not_increase_the_rank(convert):
    rng = np.random.default_rng(0)
    matrix = np.outer(rng.normal(size=128), rng.normal(size=512)).astype(np.float32)
    update = np.asarray(orthogonalise(convert(matrix)))
    assert update.dtype == np.float32
    singular_values = np.linalg.svd(update.astype(float), compute_uv=False)
    assert singular_values[0] > 0.6
    assert singular_values[1] < 1e-4


@LIBRARIES
def test_a_capped_update_propagates_nan(convert):
    update = orthogonalise(convert(np.full((4, 5), np.nan)), rank_cap=2)
    assert np.isnan(np.asarray(update)).all()


@pytest.mark.parametrize("optimizer", [GradientDescent(0.1), Adam(0.1), Muon(0.1)])
def test_update_returns_the_change_and_does_not_modify_the_gradient(optimizer):
    initial, gradients = draw_problem((4, 5))
    weights = initial.copy()
    gradient = gradients[0].copy()
    change = optimizer.update(weights, gradient, optimizer.create_state(weights), 1)
    assert np.array_equal(weights, initial - change)
    assert np.array_equal(gradient, gradients[0])


def test_importing_does_not_load_torch():
    code = "import sys, flowsim.solvers.optimizers; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@LIBRARIES
def test_a_rank_cap_handles_rows_whose_squares_underflow(convert):
    """The gradient of a decayed attention head has such rows."""
    rng = np.random.default_rng(0)
    matrices = rng.normal(size=(600, 64, 2)) @ rng.normal(size=(600, 2, 64))
    matrices *= np.repeat(rng.choice([1, 1e-20, 1e-21], (600, 4, 1)), 16, axis=1)
    update = orthogonalise(convert(matrices.astype(np.float32)), rank_cap=1)
    assert np.isfinite(np.asarray(update)).all()
