"""The blocks' flow and its statistics, against exact solutions and direct sampling."""

import numpy as np
import pytest
from scipy import integrate, stats

import flowsim
from flowsim.wide import clocks, energies
from flowsim.wide.blocks import (
    Kind,
    compute_blocks,
    compute_norms,
    draw_blocks,
    get_kinds,
    integrate_blocks,
)

GROUPS = ["S3", "Q8", "C5", "A4", "Dic3", "F21", "SL(2,3)"]


def build_scalar_blocks(*starts):
    return np.array(starts, float).T.reshape(3, 1, 1, -1)


def test_scalar_blocks_blow_up_when_their_exact_solutions_do():
    """x′ = x² from 1/√3; and with w = 0, where u = v = sec(T/√2)/√2."""
    trajectories = integrate_blocks(build_scalar_blocks((1, 1, 1), (1, 1, 0)))
    np.testing.assert_allclose(trajectories.blow_up_times, [3**0.5, np.pi / 2**0.5], rtol=1e-3)
    clock = np.linspace(0, 2, 21)[:, None] * [1, 1]
    actual = trajectories.interpolate_inverse_norm(clock)
    np.testing.assert_allclose(actual[:, 0], np.maximum(1 - clock[:, 0] / 3**0.5, 0), atol=1e-3)
    angle = clock[:, 1] / 2**0.5
    exact = (1 / np.cos(angle) ** 2 + np.tan(angle) ** 2 / 2) ** -0.5
    np.testing.assert_allclose(actual[:, 1], exact, atol=1e-3)


@pytest.mark.parametrize("name", [*GROUPS, "S5"])
def test_irreducible_matrices_are_unitary_representations_with_the_right_characters(name):
    group = flowsim.group(name)
    for k, rho in enumerate(group.irreps):
        assert np.isrealobj(rho) == (group.frobenius_schur[k] == 1)
        np.testing.assert_allclose(rho[:, None] @ rho, rho[group.table], atol=1e-10)
        np.testing.assert_allclose(rho.conj().mT, rho[group.inverses], atol=1e-10)
        members = 2 if group.frobenius_schur[k] == 0 else 1
        traces = members * np.trace(rho, axis1=1, axis2=2).real
        np.testing.assert_allclose(traces, group.characters[k], atol=1e-10)


@pytest.mark.parametrize("name", GROUPS)
def test_the_matrix_flow_is_the_gradient_flow_of_the_cubic_on_the_table(name):
    group = flowsim.group(name)
    table = group.table
    start = np.random.default_rng(0).normal(size=(3, group.order))

    def compute_gradient(_, y):
        u, v, w = y.reshape(3, -1)
        return np.concatenate(
            [w[table] @ v, u @ w[table], np.bincount(table.flat, np.outer(u, v).flat)]
        )

    classes = zip(
        group.projectors, compute_blocks(start[:, None], group), group.irreps, strict=True
    )
    for (projector, block, rho), rank in zip(classes, group.ranks, strict=True):
        component = start @ projector
        trajectories = integrate_blocks(block)
        assert compute_norms(block) == pytest.approx(np.linalg.norm(component))
        clock = 0.8 * trajectories.blow_up_times
        speed = np.linalg.norm(component) * np.sqrt(group.order * rho.shape[1] / rank)
        end = integrate.solve_ivp(
            compute_gradient, (0, clock[0] / speed), component.ravel(), rtol=1e-9
        ).y[:, -1]
        growth = np.linalg.norm(end) / np.linalg.norm(component)
        assert 1 / trajectories.interpolate_inverse_norm(clock) == pytest.approx(growth, rel=5e-3)


@pytest.mark.parametrize("name", ["Q8", "F21"])
def test_random_blocks_have_the_law_of_random_weights(name):
    group = flowsim.group(name)
    random = np.random.RandomState(0)
    weights = random.standard_normal((3, 600, group.order))
    for kind, real in zip(get_kinds(group), compute_blocks(weights, group), strict=True):
        times = [
            integrate_blocks(b).blow_up_times / compute_norms(b)
            for b in (real, draw_blocks(kind, 600, random))
        ]
        assert stats.ks_2samp(*times).pvalue > 1e-3


@pytest.mark.parametrize("fraction", [1e-2, 1e-9, 1e-40, 1e-100])
def test_the_clock_of_a_scalar_class_matches_quadrature_over_the_sphere(fraction):
    height, angle = np.meshgrid((np.arange(150) + 0.5) / 150, (np.arange(300) + 0.5) * np.pi / 300)
    ring = np.sqrt(1 - height**2)
    points = np.array([height, ring * np.cos(angle), ring * np.sin(angle)]).reshape(3, 1, 1, -1)
    blow_ups = integrate_blocks(points, step_count=12).blow_up_times
    actual = clocks.compute_clock(Kind(1, 1), fraction)
    earlier, later = (stats.chi.sf(blow_ups / (actual * f), 3).mean() for f in (0.99, 1.01))
    assert earlier < fraction < later


def test_rare_fast_blocks_of_a_large_class_are_found():
    """In the tail, ln P = −μ²/2 + (orbit − 1) ln μ + const, with μ = √3/T, by Laplace's method.

    The fastest blocks form an orbit of dimension 3(d − 1). Uniform directions miss it.
    """
    kind = Kind(3, 1)
    fractions = np.array([1e-40, 1e-70, 1e-100])
    sizes = 3**0.5 / np.array([clocks.compute_clock(kind, fraction) for fraction in fractions])
    assert np.ptp(np.log(fractions) + sizes**2 / 2 - 5 * np.log(sizes)) < 1.5
    uniform = integrate_blocks(draw_blocks(kind, 4000, np.random.RandomState(3))).blow_up_times
    assert stats.chi.sf(uniform * sizes[-1] / 3**0.5, 27).mean() < 1e-103
    common = stats.chi.sf(uniform / clocks.compute_clock(kind, 1e-3), 27).mean()
    assert common == pytest.approx(1e-3, rel=0.25)


@pytest.mark.parametrize("name", ["S3", "Q8", "A4", "C7"])
def test_the_law_of_the_energies_matches_direct_sampling(name):
    kinds = get_kinds(flowsim.group(name))
    random = np.random.RandomState(4)
    final_clocks = {kind: clocks.compute_clock(kind, 3e-3) for kind in kinds}
    deltas = np.array([0.05, 0.3])
    sampled = []
    for kind in kinds:
        blocks = draw_blocks(kind, 8000, random)
        inverse_norms = integrate_blocks(blocks, step_count=12).interpolate_inverse_norm(
            compute_norms(blocks) * final_clocks[kind]
        )
        sampled.append((compute_norms(blocks) / (inverse_norms + 1e-9)) ** 2)
    shares = np.transpose(sampled / np.sum(sampled, axis=0))
    expected = (shares >= 1 - deltas[:, None, None]).mean(axis=1)
    noise = np.sqrt(expected * (1 - expected) / 8000)
    assert (
        abs(energies.compute_multiplicity(kinds, final_clocks, deltas) - expected)
        < 3 * noise + 2e-3
    ).all()
