"""The model and its training, against a reference that computes the full sequence."""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import flowsim
from flowsim.grokking import GrokSettings, training
from flowsim.grokking.experiment import GrokExperiment
from flowsim.grokking.model import Transformer
from flowsim.grokking.probes import compute_activation_shares, compute_effective_rank
from flowsim.grokking.training import Trainer, use_torch_settings
from flowsim.grokking.weights import HIDDEN_MATRICES, get_weight_shapes

REFERENCE = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "plain_transformer.py"))
ARCHITECTURES = pytest.mark.parametrize("architecture", ["standard", "nanda"])


@pytest.fixture(autouse=True)
def one_thread():
    with use_torch_settings(1):
        yield


def make_float64_run(**settings):
    run = GrokExperiment.start(GrokSettings(modulus=11, embedding=8, batch_size=20, **settings))
    run.arrays |= {name: run.arrays[name].astype(float) for name in get_weight_shapes(run.settings)}
    return run


@ARCHITECTURES
@pytest.mark.parametrize("seed", range(6))
def test_logits_and_gradients_equal_the_reference(architecture, seed):
    rng = np.random.default_rng(seed)
    heads, size, neurons, n = rng.integers([1, 2, 1, 2], [5, 6, 20, 12]).tolist()
    settings = GrokSettings(
        task="addition",
        modulus=n,
        architecture=architecture,
        heads=heads,
        embedding=heads * size,
        mlp_width=neurons,
    )
    arrays = {
        name: rng.normal(size=shape) / 2 for name, shape in get_weight_shapes(settings).items()
    }
    weights = {name: torch.tensor(values, requires_grad=True) for name, values in arrays.items()}
    reference = REFERENCE["PlainTransformer"](arrays, heads, architecture == "standard")
    examples = torch.tensor(rng.integers(n, size=(30, 3)))

    actual = Transformer(weights, heads, architecture == "standard")(examples[:, :2])[0]
    expected = reference(examples[:, :2])
    torch.testing.assert_close(actual, expected, atol=1e-12, rtol=0)
    for logits in (actual, expected):
        cross_entropy(logits, examples[:, 2]).backward()
    for name in arrays:
        torch.testing.assert_close(
            weights[name].grad, reference.weights[name].grad, atol=1e-12, rtol=0
        )


@ARCHITECTURES
def test_training_in_chunks_equals_the_reference_adamw_loop(architecture, monkeypatch):
    monkeypatch.setattr(training, "CHUNK_SIZE", 7)
    run = make_float64_run(architecture=architecture)
    trainer = Trainer(run)
    reference = REFERENCE["PlainTrainer"](run)
    for _ in range(15):
        trainer.train()
        reference.train()
    for name, values in trainer.weights.items():
        torch.testing.assert_close(values, reference.model.weights[name], atol=1e-10, rtol=0)

    held_out = ~run.arrays["train_pairs"] & (run.arrays["answers"] >= 0)
    logits = reference.model(torch.tensor(np.argwhere(held_out))).detach()
    answers = torch.tensor(run.arrays["answers"][held_out])
    row = trainer.evaluate()
    assert row["validation_loss"] == pytest.approx(float(cross_entropy(logits, answers)), abs=1e-9)
    assert row["validation_accuracy"] == (logits.argmax(1) == answers).numpy().mean()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(monkeypatch):
    monkeypatch.setattr(torch, "bfloat16", torch.float64)  # the dtype that torch's Muon casts to
    run = make_float64_run(optimizer="muon", learning_rate=0.01, warmup=1)
    trainer = Trainer(run)
    reference = REFERENCE["PlainTrainer"](run)
    reference_weights = reference.model.weights
    reference.optimizer.param_groups[0]["params"] = [
        reference_weights[k] for k in reference_weights if k not in HIDDEN_MATRICES
    ]
    muon = torch.optim.Muon(
        [reference_weights[k] for k in HIDDEN_MATRICES],
        lr=0.01,
        weight_decay=1,
        adjust_lr_fn="match_rms_adamw",
    )
    for _ in range(8):
        trainer.train()
        muon.zero_grad()
        reference.train()
        muon.step()
    for name, values in trainer.weights.items():
        torch.testing.assert_close(values, reference_weights[name], atol=1e-10, rtol=0)


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize("n", [7, 8])
def test_activation_shares_equal_the_fourier_blocks(n, convert):
    activations = np.random.default_rng(n).normal(size=(n, n, 70)) + 3
    activations[..., 0] = 0.1
    group = flowsim.group(f"C{n}")
    shares = np.asarray(compute_activation_shares(convert(activations), group))
    assert not shares[0].any()
    power = abs(np.fft.fft2(activations[..., 1:], axes=(0, 1))) ** 2
    power[0, 0] = 0
    for index, character in enumerate(group.characters):
        k = abs(np.fft.rfft(character)).argmax()
        block = sorted({0, k, n - k})
        expected = power[np.ix_(block, block)].sum(axis=(0, 1)) / power.sum(axis=(0, 1))
        np.testing.assert_allclose(shares[1:, index], expected, atol=1e-13, rtol=0)


def test_a_neuron_that_computes_a_character_of_the_product_has_one_class():
    group = flowsim.group("S4")
    activations = np.moveaxis(group.characters[:, group.table], 0, -1)
    np.testing.assert_allclose(compute_activation_shares(activations, group), np.eye(4), atol=1e-13)


@pytest.mark.skipif("FLOWSIM_TRAINED" not in os.environ, reason="needs the published networks")
def test_a_published_transformer_has_its_known_neurons():
    stored = dict(np.load(Path(os.environ["FLOWSIM_TRAINED"]) / "C113_transformer.npz"))
    arrays = {
        "w_embed": stored["W_E"].T,
        "w_unembed": stored["W_U"].T[:113],
        **{
            f"w_{k}": stored[f"W_{k[0].upper()}"].reshape(128, 128)
            for k in ("query", "key", "value", "output")
        },
        "w_position": stored["W_pos"],
        "w_in": stored["W_in"],
        "w_out": stored["W_out"],
        "b_in": stored["b_in"],
        "b_out": stored["b_out"],
    }
    run = GrokExperiment.start(GrokSettings(task="addition", modulus=113, architecture="nanda"))
    run.arrays |= arrays
    run = GrokExperiment.job([run]).records()[0]
    assert run.train_accuracy[0] == run.validation_accuracy[0] == 1
    counts = run.single_frequency()[0]
    characters = flowsim.group("C113").characters
    frequencies = abs(np.fft.rfft(characters)).argmax(axis=1)
    actual = {k: count for k, count in zip(frequencies, counts, strict=True) if count}
    assert actual == {6: 47, 23: 31, 37: 65, 39: 11, 41: 31}


def test_effective_rank_has_its_closed_forms():
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6)))[0]
    assert compute_effective_rank(rotation * [3, 3, 3, 0, 0, 0]) == pytest.approx(3)
    assert compute_effective_rank(torch.tensor(rotation * [2, 1, 1, 0, 0, 0])) == pytest.approx(
        2**1.5
    )
    assert compute_effective_rank(0 * rotation) == 0
    assert np.isnan(compute_effective_rank(np.nan * rotation))
