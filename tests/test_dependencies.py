"""Each assumption that flowsim makes about the internals of a library, tested by name."""

import dataclasses
import inspect
import pickle
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
import proclimits
import pytest
import torch
from numba.core import caching, codegen, config, event
from scipy import integrate, sparse
from torchdiffeq import odeint
from torchdiffeq._impl.odeint import SOLVERS as TORCHDIFFEQ_SOLVERS

from flowsim.backends.cpu import simd
from flowsim.backends.cpu.helper_compiler import HelperCompiler
from flowsim.support.registry import SOLVERS

# SciPy's Radau, as flowsim/solvers/radau.py uses it


def make_radau(field=lambda t, y: -y, **options):
    return integrate.Radau(field, 0.0, np.ones(2), 10.0, **{"first_step": 0.1} | options)


class OpaqueJacobian:
    """Supports nothing but `shift - J`, which gives the scalar of the shifted matrix."""

    __array_ufunc__ = None

    def __init__(self, rate):
        self.rate = rate

    def __rsub__(self, shift):
        return shift - self.rate


def make_scalar_radau(field, get_rate):
    """Return a solver with replaced linear algebra, and the matrices that it has factorised."""
    solver = make_radau(field, jac=lambda *_: sparse.csc_array((2, 2)), rtol=1e-8, atol=1e-8)
    matrices = []
    solver.I = 1.0
    solver.J = OpaqueJacobian(get_rate(solver.y))
    solver.jac = lambda t, y, slope: OpaqueJacobian(get_rate(y))
    solver.lu = lambda matrix: matrices.append(matrix) or matrix
    solver.solve_lu = lambda matrix, right_side: right_side / matrix
    return solver, matrices


def test_radau_uses_the_jacobian_only_through_jac_j_i_lu_and_solve_lu():
    solver, _ = make_scalar_radau(lambda t, y: -(y**2), lambda y: -2 * y[0])
    first_jacobian = solver.J
    while solver.status == "running":
        solver.step()
    assert solver.J is not first_jacobian
    np.testing.assert_allclose(solver.y, 1 / 11, rtol=1e-7)


def test_radau_factorises_in_real_and_complex_pairs_and_leaves_nlu_to_lu():
    solver, matrices = make_scalar_radau(lambda t, y: -y, lambda y: -1.0)
    solver.step()
    assert [np.iscomplexobj(matrix) for matrix in matrices] == [False, True] * (len(matrices) // 2)
    assert matrices
    assert solver.nlu == 0


def test_radau_allocates_nothing_dense_for_a_sparse_jacobian():
    solver = make_radau(jac=lambda *_: sparse.csc_array((2, 2)))
    assert sparse.issparse(solver.J)
    assert sparse.issparse(solver.I)


def test_radau_reads_atol_at_each_step_and_keeps_rtol_1e_13():
    times = []
    for atol in (1.0, 1e-10):
        solver = make_radau(rtol=1e-13, atol=1.0)
        solver.atol = np.full(2, atol)
        solver.step()
        times.append(solver.t)
        assert solver.rtol == 1e-13
    assert times[1] < times[0] == 0.1


def test_radau_attempts_h_abs_and_drops_lu_real_when_it_changes_h():
    solver = make_radau(rtol=1e-3, atol=1.0)
    solver.step()
    assert solver.LU_real is None
    assert solver.h_abs > 0.1
    solver.h_abs = 0.05
    solver.step()
    assert solver.step_size == pytest.approx(0.05)


def test_radau_reads_newton_tol_and_adds_to_nfev():
    counts = []
    for tolerance in (0.1, 1e-9):
        solver = make_radau(lambda t, y: -(y**2))
        solver.newton_tol = tolerance
        solver.nfev = 0
        solver.step()
        counts.append(solver.nfev)
    assert 0 < counts[0] < counts[1]


def test_radau_stores_the_slope_in_f_and_reports_failure_in_status():
    solver = make_radau()
    solver.step()
    np.testing.assert_array_equal(solver.f, -solver.y)
    solver.fun = lambda t, y: y * np.nan
    solver.step()
    assert (solver.status, solver.t_bound) == ("failed", 10.0)


# Numba and llvmlite, as flowsim/backends/cpu uses them


class Ratio(NamedTuple):
    numerator: float
    denominator: float


def increment(x):
    return x + 1


def test_numba_caches_through_cache_and_its_cache_file(tmp_path, monkeypatch):
    class MemoryFiles(dict):
        load = dict.get
        save = dict.__setitem__

    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))
    files = MemoryFiles()
    for expected_hits in (0, 1):
        kernel = numba.njit(increment)
        kernel._cache = caching.FunctionCache(increment)
        kernel._cache._cache_file = files
        assert kernel(1) == 2
        assert len(kernel.stats.cache_hits) == expected_hits
    assert Path(kernel._cache.cache_path).parent == tmp_path
    assert not list(tmp_path.rglob("*.nb*"))


def test_numba_cache_key_shows_the_signature_and_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))
    generator = numba.njit(increment).targetctx.codegen()
    array = numba.float32[:, ::1]
    types = [array, array.copy(readonly=True), array.copy(layout="A"), numba.float64[:, ::1]]
    keys = {repr(caching.FunctionCache(increment)._index_key((t,), generator)) for t in types}
    assert len(keys) == len(types)
    assert all(repr(generator.magic_tuple()) in key for key in keys)


def test_numba_raises_runtime_error_without_a_cache_directory(monkeypatch):
    monkeypatch.setattr(config, "CACHE_LOCATOR_CLASSES", "IPythonCacheLocator")
    with pytest.raises(RuntimeError, match="no locator"):
        caching.FunctionCache(increment)


def test_numba_kernels_and_intrinsics_name_their_module():
    assert numba.njit(increment).__module__ == increment.__module__
    assert inspect.getmodule(simd.load) is simd


def test_numba_config_has_disable_jit(monkeypatch):
    monkeypatch.setattr(config, "DISABLE_JIT", 1)
    assert numba.njit(increment) is increment


def test_numba_announces_the_start_and_end_of_a_compilation():
    with event.install_recorder("numba:compile") as recorder:
        numba.njit(increment)(1)
    assert [entry.is_start for _, entry in recorder.buffer] == [True, False]


def test_numba_option_nrt_removes_reference_counting():
    def get_code(**options):
        function = numba.njit(lambda array: array, no_cpython_wrapper=True, **options)
        function.compile((numba.float64[::1],))
        return function.inspect_llvm(function.signatures[0])

    assert "NRT_incref" in get_code()
    assert "NRT_incref" not in get_code(_nrt=False)


def test_numba_builds_a_named_tuple_from_a_row_and_calls_a_registered_function():
    from numba.np.unsafe.ndarray import to_fixed_tuple

    @numba.extending.register_jitable(error_model="numpy")
    def divide(pair):
        return pair.numerator / pair.denominator

    kernel = numba.njit(lambda row: divide(Ratio(*to_fixed_tuple(row, 2))))
    assert kernel(np.array([1.0, 4.0])) == 0.25
    assert kernel(np.array([1.0, 0.0])) == np.inf


def test_numba_links_a_helper_without_machine_code_into_a_kernel():
    helper = numba.njit(increment, no_cpython_wrapper=True, pipeline_class=HelperCompiler)
    assert numba.njit(lambda x: 2 * helper(x))(1) == 4
    (result,) = helper.overloads.values()
    assert result.library.get_pointer_to_function(result.fndesc.llvm_func_name) == 0
    for name in ("_optimize_final_module", "_finalize_final_module"):
        assert name in codegen.JITCodeLibrary.finalize.__code__.co_names


def test_numba_options_omit_the_wrappers():
    function = numba.njit(increment, no_cpython_wrapper=True, no_cfunc_wrapper=True)
    function.compile((numba.int64,))
    code = function.inspect_llvm(function.signatures[0])
    assert "cpython" not in code
    assert "cfunc" not in code


def test_numba_lists_cpu_features_with_a_sign():
    assert {feature[0] for feature in codegen.get_host_cpu_features().split(",")} <= {"+", "-"}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_llvm_has_masked_loads_and_stores_with_an_alignment_argument(dtype):
    @numba.njit
    def copy_prefix(source, target):
        simd.store_masked(target, 0, 5, simd.load_masked(source, 0, 3))

    target = np.full(simd.LANES, -1, dtype)
    copy_prefix(np.arange(1, 17, dtype=dtype), target)
    assert target.tolist() == [1, 2, 3, 0, 0] + [-1] * 11


def test_numba_lowers_operators_for_a_registered_vector_type():
    @numba.njit
    def transform(array):
        values = simd.load(array, 0)
        values += 1
        simd.store(array, 0, max(values * values, 9.0))

    array = np.arange(16.0)
    transform(array)
    np.testing.assert_array_equal(array, np.maximum(np.arange(1, 17) ** 2, 9))


# proclimits, as flowsim/support/machine.py and its tests use it


def test_proclimits_gives_bytes_and_cores_or_none():
    assert proclimits.get_machine_memory_bytes() > 10**8
    assert "limit" in {field.name for field in dataclasses.fields(proclimits.MemoryBudget)}
    budget = proclimits.get_memory_budget()
    assert budget is None or budget.limit > 10**8
    cpu_limit = proclimits.get_cpu_limit()
    assert cpu_limit is None or 0 < cpu_limit < 10**4


def test_proclimits_reads_replaceable_paths_and_gives_none_without_cgroups(tmp_path, monkeypatch):
    for name in ("_PROC_SELF_CGROUP", "_PROC_SELF_MOUNTINFO", "_SYS_CPU_ONLINE"):
        monkeypatch.setattr(f"proclimits._cgroup.{name}", tmp_path / "missing")
    proclimits.clear_cache()
    try:
        assert proclimits.get_memory_budget() is None
        assert proclimits.get_cpu_limit() is None
    finally:
        proclimits.clear_cache()


# torchdiffeq, as flowsim/solvers/torchdiffeq.py uses it


class RecordedDecay:
    """dy/dt = −y, with a list of (callback, t, step size). It stops at a step size of zero."""

    def __init__(self):
        self.calls = []

    def __call__(self, t, y):
        return -y

    def callback_step(self, t, y, step_size):
        self.calls.append(("step", float(t), float(step_size)))
        if step_size == 0:
            raise FloatingPointError

    def callback_accept_step(self, t, y, step_size):
        self.calls.append(("accept", float(t), float(step_size)))

    def callback_reject_step(self, t, y, step_size):
        self.calls.append(("reject", float(t), float(step_size)))


def record_callbacks(error_ratios, first_step=0.75):
    """Integrate to t = 1 with a norm that returns `error_ratios` in turn."""
    equation = RecordedDecay()
    times = torch.tensor([0, 1], dtype=torch.float64)
    ratios = iter(error_ratios)
    options = {
        "norm": lambda error: times.new_tensor(next(ratios)),
        "first_step": first_step,
        "step_t": times[1:],
    }
    odeint(equation, times.new_ones(1), times, rtol=0, atol=1, method="dopri5", options=options)
    return equation.calls


@pytest.mark.parametrize("method", [name for name in SOLVERS if name != "auto"])
def test_torchdiffeq_has_the_order_that_flowsim_states(method):
    assert SOLVERS[method]().order == TORCHDIFFEQ_SOLVERS[method].order


def test_torchdiffeq_calls_back_for_each_attempt_and_accepts_a_norm_of_at_most_one():
    names = [call[0] for call in record_callbacks([1.001, 1, 1])]
    assert names == ["step", "reject", "step", "accept", "step", "accept"]


def test_torchdiffeq_starts_with_first_step_and_ends_on_step_t():
    accepted = [call[1:] for call in record_callbacks([0, 0]) if call[0] == "accept"]
    assert accepted == [(0, 0.75), (0.75, 0.25)]


def test_torchdiffeq_calls_back_with_step_size_zero_after_a_nan_and_before_it_asserts():
    with pytest.raises(FloatingPointError):
        record_callbacks([np.nan])


# The private names in pickles, which flowsim reads from torch files without calling them


@pytest.mark.parametrize(
    ("value", "name"), [(np.zeros(1), "_reconstruct"), (np.float32(1), "scalar")]
)
def test_numpy_pickles_through_its_private_multiarray_module(value, name):
    assert f"cnumpy._core.multiarray\n{name}\n".encode() in pickle.dumps(value, protocol=2)


def test_torch_muon_looks_up_bfloat16_at_each_step(monkeypatch):
    """The comparisons with flowsim's Muon replace that dtype."""

    def compute_update():
        weights = torch.zeros((2, 2), dtype=torch.float64)
        weights.grad = torch.tensor([[1.0, 0.3], [0.7, 2.0]], dtype=torch.float64)
        torch.optim.Muon([weights], lr=1, weight_decay=0).step()
        return weights

    assert torch.equal(compute_update(), compute_update().float().double())
    monkeypatch.setattr(torch, "bfloat16", torch.float64)
    assert not torch.equal(compute_update(), compute_update().float().double())
