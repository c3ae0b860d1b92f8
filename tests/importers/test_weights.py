import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from analysis.synthetic import make_five_neuron_run
from safetensors.torch import save

import flowsim
from flowsim import InputError
from flowsim.importers import checkpoint_files as reader
from flowsim.network.weights import read_weights
from flowsim.storage.writer import RunFile

THETA = np.random.default_rng(0).normal(size=(3, 4, 6))
UVW = dict(zip("uvw", THETA, strict=True))
TENSORS = {name: torch.tensor(values) for name, values in UVW.items()}
INPUT = torch.tensor(np.hstack(THETA[:2]))
OUTPUT = TENSORS["w"].T
LAYERS = {"fc1.weight": INPUT, "fc2.weight": OUTPUT}
ORDER = np.array([3, 0, 5, 1, 2, 4])
SHUFFLED = np.argsort(ORDER)[flowsim.group("S3").table[np.ix_(ORDER, ORDER)]]


@pytest.mark.parametrize(
    "write",
    [
        lambda file: np.save(file, THETA),
        lambda file: np.savez(file, **UVW),
        lambda file: np.savez_compressed(file, theta=THETA, losses=np.ones(9)),
        lambda file: np.savez(file, U=THETA[0], V=THETA[1], W=THETA[2], notes={"a": 1}),
        lambda file: torch.save(TENSORS, file),
        lambda file: torch.save(TENSORS, file, _use_new_zipfile_serialization=False),
        lambda file: torch.save({"epoch": 3, "model": TENSORS}, file),
        lambda file: torch.save(torch.nn.Parameter(torch.tensor(THETA)), file),
        lambda file: torch.save({f"net.{k}.weight": v.T for k, v in TENSORS.items()}, file),
        lambda file: np.savez(file, init=THETA, tau=0.1, weight_decay=0.5, b=np.arange(4)),
        lambda file: np.savez(file, **UVW, b_in=np.zeros(4), u_init=THETA[1]),
        lambda file: np.savez(file, W2=OUTPUT.T, W1=INPUT.T),
        lambda file: file.write(save(TENSORS)),
        lambda file: torch.save({k: np.asfortranarray(v, ">f8") for k, v in UVW.items()}, file),
        lambda file: torch.save(Namespace(**TENSORS, out=Path("x"), best=np.float32(1)), file),
        lambda file: torch.save(TENSORS | {"log": np.zeros(0), "notes": np.array([{}])}, file),
        lambda file: torch.save({"2.weight": OUTPUT, "0.weight": INPUT}, file),
        lambda file: torch.save({"net": LAYERS, "optimizer": {"state": {0: {"v": INPUT}}}}, file),
        lambda file: torch.save({"W_out": OUTPUT, "W_in": INPUT, "basis": torch.eye(6)}, file),
    ],
)
def test_files_are_read_whatever_their_name(write, tmp_path):
    with (tmp_path / "weights").open("wb") as file:
        write(file)
    np.testing.assert_array_equal(read_weights(tmp_path / "weights", "S3")[0], THETA)


@pytest.mark.parametrize("source", [THETA, THETA.tolist(), UVW, list(TENSORS.values())])
def test_values_in_memory_are_copied(source):
    weights, _ = read_weights(source, "S3")
    np.testing.assert_array_equal(weights, THETA)
    assert not np.shares_memory(weights, THETA)


def test_half_precision(tmp_path):
    half = torch.tensor(THETA).bfloat16()
    (tmp_path / "a.safetensors").write_bytes(save({"theta": half}))
    weights, _ = read_weights(tmp_path / "a.safetensors", "S3")
    assert weights.dtype == np.float64
    np.testing.assert_array_equal(weights, half.double())


@pytest.mark.parametrize(("inputs", "width"), [(12, 5), (12, 6), (12, 12), (6, 5), (6, 12)])
def test_two_layers_keep_their_function(inputs, width):
    first, second = (torch.nn.Linear(*sizes, False) for sizes in ((inputs, width), (width, 6)))
    (u, v, w), _ = read_weights(torch.nn.Sequential(first, second).state_dict(), "S3")
    a, b = torch.eye(6)[[1, 4]]
    logits = second(first(torch.cat([a, b]) if inputs == 12 else a + b) ** 2)
    np.testing.assert_allclose((u[:, 1] + v[:, 4]) ** 2 @ w, logits.detach(), atol=1e-6)


def test_a_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "a.pt").write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    with pytest.raises(InputError, match="git lfs pull"):
        read_weights(tmp_path / "a.pt", "S3")


def test_a_run_gives_its_last_weights_and_its_group(tmp_path):
    run = make_five_neuron_run(group=SHUFFLED)
    with RunFile(tmp_path / "run.h5") as file:
        file.save(run)
    weights, group = read_weights(tmp_path / "run.h5")
    np.testing.assert_array_equal(weights, run.final_weights)
    np.testing.assert_array_equal(group.table, SHUFFLED)


@pytest.mark.parametrize("given", [None, "s_3", SHUFFLED])
def test_the_included_table_fixes_the_element_order(given):
    _, group = read_weights(UVW | {"table": SHUFFLED + 1}, given)
    np.testing.assert_array_equal(group.table, SHUFFLED)


@pytest.mark.parametrize(
    ("source", "group", "words"),
    [
        (UVW | {"table": SHUFFLED}, "C6", "another group"),
        (UVW | {"table": SHUFFLED}, flowsim.group("S3"), "element order"),
        (UVW | {"table": SHUFFLED[[0, 0, 2, 3, 4, 5]]}, None, "not a group"),
        (UVW, None, "give the group"),
        (THETA, "Q8", r"needs \(3, width, 8\)"),
        (THETA.mT, "S3", "transpose"),
        (UVW | {"w": THETA[2].T}, "S3", "transpose"),
        (THETA[:, :0], "S3", "shape"),
        (np.where(THETA[1, 2, 3] == THETA, np.nan, THETA), "S3", r"v\[2, 3\] is nan"),
        (THETA * 1e200, "S3", "at most"),
        (THETA * 1j, "S3", "real numbers"),
        ([[1, 2], [3]], "S3", "rectangular"),
        ({"u": THETA[0], "x": 1}, "S3", "found 'u', 'x'"),
        ({"a": THETA, "b": THETA}, "S3", r"several networks \('a', 'b'\)"),
        ({"a": UVW, "b": UVW}, "S3", r"several networks \('a', 'b'\)"),
        ({f"{name}.weight": np.eye(6) for name in "uvw"}, "S3", "ambiguous"),
        ({f"{k}.weight": v for k, v in UVW.items()} | {"w.bias": np.ones(6)}, "S3", "bias"),
        (np.broadcast_to(0.0, (3, 10**12, 6)), "S3", "GB"),
        (torch.zeros(1).expand(3, 10**12, 6), "S3", "GB"),
        (UVW | {"b1": np.ones(4)}, "S3", "'b1' would change"),
        (UVW | {"hidden_bias": 0.5}, "S3", "'hidden_bias' would change"),
        (UVW | {"c": np.ones(6)}, "S3", "'c' would change"),
        (UVW | {"biases": [np.ones(4), np.ones(6)]}, "S3", "'biases.1' would change"),
        (UVW | {"scale": np.array(0.5)}, "S3", "'scale' is 0.5"),
        ({"theta": THETA, "b_out": np.ones(6)}, "S3", "'b_out' would change"),
        (LAYERS | {"fc1.bias": torch.ones(4)}, "S3", "'fc1.bias' would change"),
        (LAYERS | {"ln.weight": torch.ones(4)}, "S3", "'ln.weight' would change"),
        (LAYERS | {"act.k": torch.tensor(2.0)}, "S3", "'act.k' would change"),
        (LAYERS | {"embed.weight": torch.eye(6)}, "S3", "embed.weight is square"),
        (LAYERS, "Q8", "check the group"),
        ({"W_in": np.eye(12), "W_out": np.ones((6, 12))}, "S3", "ambiguous"),
        ({"W_x": THETA[0], "W_y": THETA[1]}, "S3", "could be the input"),
        ("missing.npz", "S3", "cannot read"),
    ],
)
def test_refusals(source, group, words):
    with pytest.raises(InputError, match=words):
        read_weights(source, group)


class Tripwire:
    """Makes a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(
    "write",
    [
        lambda file, wire: torch.save(TENSORS | {"extra": wire}, file),
        lambda file, wire: torch.save(wire, file, _use_new_zipfile_serialization=False),
        lambda file, wire: np.save(file, np.array([wire])),
        lambda file, wire: np.savez(file, **UVW | {"u": np.array([wire])}),
    ],
)
def test_nothing_is_unpickled(write, tmp_path):
    with (tmp_path / "weights").open("wb") as file:
        write(file, Tripwire(tmp_path / "tripped"))
    with pytest.raises(InputError):
        read_weights(tmp_path / "weights", "S3")
    assert not (tmp_path / "tripped").exists()


def test_size_is_checked_before_unpacking(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", theta=np.zeros((3, 10_000, 6)))
    monkeypatch.setattr(reader, "MAX_BYTES", 100_000)
    monkeypatch.setattr(zipfile.ZipFile, "open", None)
    with pytest.raises(InputError, match="limit"):
        read_weights(tmp_path / "a.npz", "S3")


def test_damaged_files_get_one_line(tmp_path):
    path = tmp_path / "a.npz"
    rng = np.random.default_rng(0)
    np.savez_compressed(path, **UVW)
    whole = path.read_bytes()
    for length in rng.integers(0, len(whole) - 1, 30):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"^[^\n]*a\.npz[^\n]*$"):
            read_weights(path, "S3")
