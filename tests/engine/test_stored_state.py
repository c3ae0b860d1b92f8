"""Resuming the files of format 2 that commit c5b1e08 wrote in the middle of each phase."""

import shutil
from dataclasses import replace

import numpy as np
import oracles
import pytest

import flowsim
from flowsim.flow.stored_state import STORED_KEYS
from flowsim.network.job import NetworkJob
from flowsim.storage.format import encode_record

DIRECTORY = oracles.DATA / "format-2"
# The largest difference of a share from that commit's result. The asymptotic phase amplifies the
# rounding errors of float32, and after the edit so does the refit.
MAX_SHARE_DIFFERENCES = {
    "early": 1e-6,
    "stiff": 1e-6,
    "tail": 1e-3,
    "settling": 1e-12,
    "decay": 1e-6,
    "softplus": 1e-6,
    "surrogate": 1e-6,
    "weighted": 1e-3,
    "edited": 1e-3,
    "adam": 1e-12,
    "muon": 1e-12,
    "gd": 1e-12,
}


@pytest.fixture(scope="module")
def expected():
    return np.load(DIRECTORY / "expected.npz")


@pytest.mark.parametrize("name", MAX_SHARE_DIFFERENCES)
def test_every_stored_value_is_restored(name):
    stored = flowsim.load(DIRECTORY / f"{name}.h5")
    (restored,) = NetworkJob([stored]).records()
    # That commit also stored the first phase's state in the asymptotic phase, which never reads it.
    unused = ("stepping.", "sensitivity.") if "tail.pace" in stored.state else ()
    for key in [key for key in stored.state if not key.startswith(unused)]:
        np.testing.assert_array_equal(restored.state[key], stored.state[key], key)
    np.testing.assert_allclose(restored.share_error, stored.share_error, 1e-9)


@pytest.mark.parametrize(("name", "max_difference"), MAX_SHARE_DIFFERENCES.items())
def test_a_run_resumes_with_its_error_history(name, max_difference, expected, tmp_path):
    path = shutil.copy(DIRECTORY / f"{name}.h5", tmp_path)
    stored = flowsim.load(path)
    flowsim.resume(path)
    run = flowsim.load(path)
    assert run.status == expected[f"{name}.status"]
    np.testing.assert_array_equal(run.shares[: len(stored.shares)], stored.shares)
    assert abs(run.shares[-1] - expected[f"{name}.shares"]).max() < max_difference
    ratios = (run.share_error + 1e-30) / (expected[f"{name}.share_error"] + 1e-30)
    assert np.median(ratios) == pytest.approx(1, 0.02)
    np.testing.assert_allclose(run.final_log_norms, expected[f"{name}.final_log_norms"], 0.02, 0.02)


def test_a_transformer_resumes_with_its_optimizer(expected):
    run = flowsim.resume(flowsim.load(DIRECTORY / "transformer.h5"))
    np.testing.assert_allclose(run.w_in, expected["transformer.w_in"], atol=1e-4)


@pytest.mark.parametrize("name", ["tail", "transformer"])
def test_an_unknown_key_is_refused_and_the_file_is_unchanged(name, tmp_path):
    run = flowsim.load(DIRECTORY / f"{name}.h5")
    path = tmp_path / "run.h5"
    path.write_bytes(encode_record(replace(run, state=run.state | {"leg.travel": np.zeros(3)})))
    contents = path.read_bytes()
    with pytest.raises(flowsim.StoreError, match=r"leg\.travel"):
        flowsim.resume(path)
    assert path.read_bytes() == contents


def test_the_fixtures_cover_the_table():
    stored_keys = set()
    for name in MAX_SHARE_DIFFERENCES:
        stored_keys |= flowsim.load(DIRECTORY / f"{name}.h5").state.keys()
    assert {key for key in STORED_KEYS if not key.endswith(".")} - stored_keys <= {
        "anchor.log_scales"
    }
