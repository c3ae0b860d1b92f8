"""Checkpoints as training scripts save them, checked against the torch modules' own logits."""

import datetime
import enum
import json
import os
import pickle
import shutil
from collections import defaultdict, deque, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import flowsim
from flowsim import InputError
from flowsim.cli import main
from flowsim.importers.checkpoint_files import load_checkpoint

ORDER = 6
LEFT, RIGHT = torch.cartesian_prod(torch.arange(ORDER), torch.arange(ORDER)).T
ONE_HOT = torch.cat([torch.eye(ORDER)[LEFT], torch.eye(ORDER)[RIGHT]], dim=1)


class Square(nn.Module):
    def forward(self, x):
        return x**2


class Activation(enum.Enum):
    RELU = "relu"


@dataclass(slots=True)
class Config:
    act_fn: object = None
    lr: float = 0.001


TupleConfig = namedtuple("TupleConfig", ["activation", "lr"])


def make_mlp(activation=None, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(2 * ORDER, 7, False), activation or Square(), nn.Linear(7, ORDER, False)
    return nn.Sequential(*layers)


def assert_same_logits(network, logits):
    np.testing.assert_allclose(network.logits().reshape(-1, ORDER), logits.detach(), atol=1e-5)


MLP = make_mlp()
STATE = MLP.state_dict()
EARLIER = make_mlp(seed=1).state_dict()


@pytest.fixture
def analyze_saved(tmp_path):
    def save_and_analyze(contents, **options):
        torch.save(contents, tmp_path / "model.pt")
        return flowsim.analyze(tmp_path / "model.pt", "S3", **options)

    return save_and_analyze


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_tensors_keep_their_values_in_every_torch_format(tmp_path, is_zip, protocol):
    base = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    tensors = {str(kind): (9 * base).to(kind) for kind in (torch.half, torch.bfloat16, torch.int16)}
    tensors |= {"view": base[1:, ::2].T, "scalar": base[2, 3], "empty": base[:0], "flags": base > 0}
    tensors |= {"parameter": nn.Parameter(base.double()), "expanded": base[0].expand(3, 6)}
    path = tmp_path / "a.pt"
    torch.save(tensors, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    loaded = load_checkpoint(path)
    for key, tensor in tensors.items():
        np.testing.assert_array_equal(np.asarray(loaded[key], float), tensor.detach().double())


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_truncated_torch_file_is_refused(tmp_path, is_zip):
    path = tmp_path / "a.pt"
    torch.save(STATE, path, _use_new_zipfile_serialization=is_zip)
    content = path.read_bytes()
    for length in range(10, len(content), 37):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match="truncated or damaged"):
            load_checkpoint(path)


class SavedCall:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_functions_named_in_a_file_are_not_called(tmp_path, analyze_saved):
    marker = tmp_path / "marker"
    network = analyze_saved({"model": STATE, "extra": SavedCall(shutil.copy, __file__, marker)})
    assert_same_logits(network, MLP(ONE_HOT))
    with pytest.raises(InputError, match="mkdir, and flowsim runs no code"):
        analyze_saved({"model": STATE, "extra": SavedCall(os.mkdir, str(marker))})
    assert not marker.exists()


def make_optimizer_state():
    model = make_mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    model(ONE_HOT).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


RECORDS = {
    "torch": torch.__version__,
    "device": torch.device("cpu"),
    "dtype": torch.float32,
    "saved": datetime.datetime(2025, 1, 1),
    "history": defaultdict(list, loss=[1.0]),
    "recent": deque([1.0]),
    "tags": {"a"},
    "config": Config(),
    "args": {"init_scale": 8.0, "alpha": 0.98, "weight_scale": 2, "use_ln": False, "beta": 0.9},
    "optimizer_state_dict": make_optimizer_state(),
    "cfg": {"init": {"scale": 8.0, "nonlinearity": "linear"}},
    "scaler": {"scale": 65536.0},
    "rng_state": torch.get_rng_state(),
    "numpy_generator": np.random.default_rng(0),
    "train_mask": torch.ones(36),
    "test_losses": list(torch.ones(7)),
    "weight_norms": torch.ones(7),
    "l2_norm": torch.tensor(3.0),
    "weight_decay": torch.tensor(0.1),
    "fourier_basis": torch.eye(6),
}


@pytest.mark.parametrize(
    "weights", [{"model": STATE}, STATE, {"model": MLP}, {"best_val_model": STATE}]
)
def test_records_beside_the_weights_are_ignored(analyze_saved, weights):
    assert_same_logits(analyze_saved(weights | RECORDS), MLP(ONE_HOT))


def test_an_unknown_tensor_counts_only_in_the_container_of_the_weights(analyze_saved):
    assert_same_logits(analyze_saved({"model": STATE, "probe": torch.ones(7)}), MLP(ONE_HOT))
    for extra in (torch.ones(7), torch.eye(7).to_sparse()):
        with pytest.raises(InputError, match="'probe' would change the function"):
            analyze_saved(STATE | {"probe": extra})


def test_a_plain_pickle_of_arrays(tmp_path):
    layers = [STATE["0.weight"].numpy().T, STATE["2.weight"].numpy().T]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"params": layers}))
    assert_same_logits(flowsim.analyze(tmp_path / "a.pkl", "S3"), MLP(ONE_HOT))


@pytest.mark.parametrize(
    "contents",
    [
        STATE | {"activation": "relu"},
        {"model": STATE, "args": {"use_relu": True, "use_gelu": False, "final_act": "softmax"}},
        {"state_dict": STATE, "hyper_parameters": {"actType": "ReLU"}},
        {"model": STATE, "cfg": Config(nn.ReLU())},
        {"model": STATE, "cfg": Config(nn.ReLU)},
        {"model": STATE, "cfg": TupleConfig("relu", 0.1)},
        {"model": STATE, "cfg": Config(torch.relu)},
        {"model": STATE, "cfg": Config(nn.functional.relu)},
        {"model": STATE, "cfg": Config(Activation.RELU)},
        {"model": STATE, "config": '{"model": {"nonlinearity": "relu"}}'},
        make_mlp(nn.ReLU()),
    ],
)
def test_a_stated_activation_applies_unless_one_is_given(analyze_saved, contents):
    assert_same_logits(analyze_saved(contents), make_mlp(nn.ReLU())(ONE_HOT))
    assert_same_logits(analyze_saved(contents, activation="quadratic"), MLP(ONE_HOT))


def test_softplus_brings_its_beta(analyze_saved):
    model = make_mlp(nn.Softplus(beta=3))
    assert_same_logits(analyze_saved(model), model(ONE_HOT))


def test_settings_in_numpy_and_safetensors_files(tmp_path):
    expected = 0.5 * make_mlp(nn.ReLU())(ONE_HOT)
    np.savez(tmp_path / "a.npz", **STATE, act="relu", config={"output_scale": 0.5})
    save_file(STATE, tmp_path / "b.safetensors", {"activation": "relu", "output_scale": "0.5"})
    for name in ("a.npz", "b.safetensors"):
        assert_same_logits(flowsim.analyze(tmp_path / name, "S3"), expected)


@pytest.mark.parametrize("scale", [0.25, np.float32(0.25), torch.tensor(0.25), torch.ones(1) / 4])
def test_an_output_scale_applies_once(analyze_saved, scale):
    contents = {"model": STATE | {"output_scale": scale}, "config": {"output_scale": 0.25}}
    assert_same_logits(analyze_saved(contents), 0.25 * MLP(ONE_HOT))
    assert_same_logits(analyze_saved(contents, output_scale=3), 3 * MLP(ONE_HOT))


@pytest.mark.parametrize(
    ("extra", "message", "options"),
    [
        ({"scale": 0.5}, "--output-scale", {"output_scale": 1}),
        ({"w_scale": 0.5}, "--output-scale", {"output_scale": 1}),
        ({"alpha": torch.tensor(0.5)}, "--output-scale", {"output_scale": 1}),
        ({"config": {"temperature": 2}}, "--output-scale", {"output_scale": 1}),
        ({"out_scale": 2, "logit_scale": 3}, "--output-scale", {"output_scale": 1}),
        ({"config": {"act_type": "GeLU"}}, "'GeLU'.*--activation", {"activation": "quadratic"}),
        ({"act": "relu", "cfg": {"act": "x^2"}}, "--activation", {"activation": "quadratic"}),
        ({"config": {"power": 3}}, r"x\^3.*--activation", {"activation": "quadratic"}),
        ({"config": {"use_ln": True}}, "--architecture", {"architecture": "additive"}),
    ],
)
def test_an_option_settles_an_ambiguous_setting(analyze_saved, extra, message, options):
    with pytest.raises(InputError, match=message):
        analyze_saved(STATE | extra)
    assert_same_logits(analyze_saved(STATE | extra, **options), MLP(ONE_HOT))


@pytest.mark.parametrize(
    ("layer", "message"), [(nn.Tanh(), "Tanh"), (nn.LayerNorm(7, 1e-5, False), "normalisation")]
)
def test_a_saved_module_with_another_layer_is_refused(analyze_saved, layer, message):
    with pytest.raises(InputError, match=message):
        analyze_saved(make_mlp(layer))


def test_a_run_starts_with_the_function_of_its_checkpoint():
    contents = STATE | {"activation": "relu", "output_scale": 0.5}
    run = flowsim.simulate("S3", init=contents, dynamics="adam", until=1)
    expected = 0.5 * make_mlp(nn.ReLU())(ONE_HOT).detach()
    np.testing.assert_allclose(run.logits(0).reshape(-1, ORDER), expected, atol=1e-6)


def pack_weights(state):
    return torch.stack([*state["0.weight"].split(ORDER, dim=1), state["2.weight"].T])


@pytest.mark.parametrize(
    ("contents", "earlier"),
    [
        ({1000: STATE, 200: EARLIER}, 200),
        ({"epoch_90": EARLIER, "epoch_100": STATE}, 90),
        ([EARLIER, STATE], 0),
        ([(0, EARLIER), (100, STATE)], 0),
        (
            {
                f"{name}_{step}": vectors
                for step, state in ((100, STATE), (20, EARLIER))
                for name, vectors in zip("uvw", pack_weights(state), strict=True)
            },
            20,
        ),
        ({"snapshots": [pack_weights(EARLIER), pack_weights(STATE)]}, 0),
        ([EARLIER] * 11 + [STATE], -2),
        ({"history": [{"step": 0, "state": EARLIER}, {"step": 9, "state": STATE}]}, "history.0"),
        ({"model": STATE, "checkpoints": [EARLIER, EARLIER], "checkpoint_epochs": [0, 9]}, 1),
        ({"final": STATE, "init": EARLIER}, "init"),
        ({"model_state_dict": STATE, "best_model": EARLIER}, "best_model"),
        (STATE | {"ema": EARLIER}, "ema"),
        ({5: {"net": EARLIER, "output_scale": 1}, 7: {"net": STATE, "output_scale": 1}}, 5),
        ({key: torch.stack([EARLIER[key], STATE[key]]) for key in STATE}, 0),
        ({key: [EARLIER[key], EARLIER[key], STATE[key]] for key in STATE}, 1),
        (torch.stack([pack_weights(EARLIER), pack_weights(STATE)]), 0),
        ({"theta": {0: pack_weights(EARLIER), 50: pack_weights(STATE)}}, 0),
        (
            dict(
                zip(
                    "uvw",
                    torch.stack([*map(pack_weights, [EARLIER] * 2 + [STATE])], 1),
                    strict=True,
                )
            ),
            0,
        ),
    ],
)
def test_the_last_snapshot_is_the_default(analyze_saved, contents, earlier):
    network = analyze_saved(contents)
    assert_same_logits(network, MLP(ONE_HOT))
    assert "--snapshot" in network.describe()
    assert_same_logits(analyze_saved(contents, snapshot=earlier), make_mlp(seed=1)(ONE_HOT))
    with pytest.raises(InputError, match="no snapshot 77; choose from"):
        analyze_saved(contents, snapshot=77)


def test_each_snapshot_has_its_own_settings(analyze_saved):
    contents = {step: {"net": STATE, "output_scale": step} for step in (2, 3)}
    assert_same_logits(analyze_saved(contents, snapshot=2), 2 * MLP(ONE_HOT))


@pytest.mark.parametrize("names", [("seed_0", "seed_1"), ("adamw", "muon"), (0.1, 0.3)])
def test_separate_runs_have_no_last(analyze_saved, names):
    contents = dict(zip(names, (STATE, EARLIER), strict=True))
    with pytest.raises(InputError, match="--snapshot"):
        analyze_saved(contents)
    assert_same_logits(analyze_saved(contents, snapshot=names[0]), MLP(ONE_HOT))


@pytest.mark.parametrize(("dimension", "width"), [(4, 7), (4, 8), (4, 4), (3, 7), (4, 6), (9, 12)])
@pytest.mark.parametrize(
    "names",
    [
        ("lembed", "rembed"),
        ("embed_left", "embed_right"),
        ("emb1", "emb2"),
        ("embedding_a", "embedding_b"),
        ("token_embedding", "token_embedding"),
    ],
)
@pytest.mark.parametrize("is_sum", [False, True])
def test_linear_embeddings_are_multiplied_in(analyze_saved, dimension, width, names, is_sum):
    torch.manual_seed(0)
    model = nn.ModuleDict({"unembed": nn.Linear(width, ORDER, False)})
    model["linear"] = nn.Linear(dimension if is_sum else 2 * dimension, width, False)
    model.update({name: nn.Embedding(ORDER, dimension) for name in reversed(names)})
    a = model[names[0]](LEFT)
    b = model[names[1]](RIGHT)
    logits = model["unembed"](model["linear"](a + b if is_sum else torch.cat([a, b], 1)) ** 2)
    assert_same_logits(analyze_saved(model.state_dict()), logits)


def draw_matrices(**shapes):
    generator = torch.Generator().manual_seed(0)
    return {key: torch.randn(shape, generator=generator) / 2 for key, shape in shapes.items()}


@pytest.mark.parametrize("width", [7, 8])
def test_embeddings_as_bare_parameters(analyze_saved, width):
    p = draw_matrices(W_x=(6, 4), W_y=(6, 4), W=(8, width), W_U=(width, 6))
    hidden = torch.cat([p["W_x"][LEFT], p["W_y"][RIGHT]], 1) @ p["W"]
    assert_same_logits(analyze_saved(p, activation="relu"), hidden.relu() @ p["W_U"])


def test_an_embedding_for_each_operand_without_a_hidden_matrix(analyze_saved):
    p = draw_matrices(W_y=(6, 7), W_x=(6, 7), W_U=(7, 6))
    a = p["W_x"][LEFT]
    b = p["W_y"][RIGHT]
    assert_same_logits(analyze_saved(p), (a + b) ** 2 @ p["W_U"])
    assert_same_logits(analyze_saved(p | {"model": "BilinearNet"}), a * b @ p["W_U"])


def test_a_shared_embedding_with_a_hidden_matrix_for_each_operand(analyze_saved):
    p = draw_matrices(W_E=(6, 4), W_L=(4, 7), W_R=(4, 7), W_U=(7, 6))
    hidden = p["W_E"][LEFT] @ p["W_L"] + p["W_E"][RIGHT] @ p["W_R"]
    assert_same_logits(analyze_saved(p), hidden**2 @ p["W_U"])


def test_two_embeddings_and_two_hidden_matrices_with_an_instance_axis(analyze_saved):
    shapes = {"embedding_left": (1, 6, 4), "embedding_right": (1, 6, 4), "unembedding": (1, 7, 6)}
    p = draw_matrices(**shapes, linear_left=(1, 4, 7), linear_right=(1, 4, 7))
    hidden = p["embedding_left"][:, LEFT] @ p["linear_left"]
    hidden += p["embedding_right"][:, RIGHT] @ p["linear_right"]
    assert_same_logits(analyze_saved(p), (hidden**2 @ p["unembedding"])[0])


def test_an_embedding_in_a_sequential(analyze_saved):
    torch.manual_seed(0)
    layers = nn.Linear(8, 7, False), nn.ReLU(), nn.Linear(7, ORDER, False)
    model = nn.Sequential(nn.Embedding(ORDER, 4), nn.Flatten(), *layers)
    assert_same_logits(analyze_saved(model), model(torch.stack([LEFT, RIGHT], 1)))


@pytest.mark.parametrize(
    "shapes",
    [
        {"W1": (7, 12), "W2": (8, 7), "W3": (6, 8)},
        {"W1": (7, 6), "W2": (8, 7), "W3": (6, 8)},
        {"W_x": (6, 4), "W_y": (6, 4), "W": (4, 7), "W_U": (7, 6)},
        {"W_E": (6, 4), "W_1": (7, 8), "W_2": (7, 7), "W_U": (7, 6)},
        {"W_E": (6, 4), "W_1": (4, 4), "W_2": (4, 4), "W_U": (4, 6)},
        {"W_E": (6, 4), "W_in": (7, 4), "W_out": (4, 7), "W_U": (4, 6)},
        {"W_E": (7, 4), "W_in": (9, 12), "W_U": (9, 6)},
    ],
)
def test_deeper_networks_are_refused(analyze_saved, shapes):
    with pytest.raises(InputError, match=r"more than two layers|one hidden layer"):
        analyze_saved(draw_matrices(**shapes))


def make_lookup_weights(table):
    """One neuron for each pair. With ReLU, its activity is 1 on that pair and 0 on the others."""
    identity = np.eye(len(table))
    a, b = np.indices(table.shape).reshape(2, -1)
    return np.stack([identity[a] - 1, identity[b], identity[table[a, b]]])


@pytest.mark.parametrize("name", ["S3", "Q8", "S4", "C5xS3"])
def test_weights_for_the_opposite_product(name):
    table = flowsim.group(name).table
    weights = make_lookup_weights(table.T)
    with pytest.raises(InputError, match=r"transposed table.*--product ba"):
        flowsim.analyze(weights, name, "relu")
    opposite = flowsim.analyze(weights, name, "relu", product="ba")
    direct = flowsim.analyze(make_lookup_weights(table), name, "relu")
    assert (opposite.accuracy, opposite.margin) == (1, 1)
    np.testing.assert_allclose(opposite.spectral_weights, direct.spectral_weights)
    assert flowsim.analyze(weights, name, "relu", product="ab").accuracy == np.mean(
        table == table.T
    )


def test_a_poor_fit_names_the_activation_that_fits():
    inactive_neuron = np.array([[-np.ones(6)], [-np.ones(6)], [9 * np.eye(6)[0]]])
    weights = np.hstack([make_lookup_weights(flowsim.group("S3").table), inactive_neuron])
    assert "With --activation relu" in flowsim.analyze(weights, "S3").describe()


def test_the_command_line_selects_a_snapshot_and_the_product(tmp_path, capsys):
    weights = make_lookup_weights(flowsim.group("S3").table.T)
    np.save(tmp_path / "a.npy", [2 * weights, weights])
    options = "--group S3 --activation relu --snapshot -2 --product ba --json"
    assert main(["analyze", str(tmp_path / "a.npy"), *options.split()]) == 0
    assert json.loads(capsys.readouterr().out)["margin"] == 4
