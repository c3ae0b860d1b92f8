"""Other losses, architectures, scales, splits and initial weights, and user functions."""

import json

import numpy as np
import oracles
import pytest
import torch
from torch.nn import functional

import flowsim
from flowsim import InputError
from flowsim.cli import main
from flowsim.models.assembly import assemble_network
from flowsim.models.hessian import compute_hessian

SMALL_RUN = {"group": "S3", "width": 12, "tau": 0.4}
TABLE = flowsim.group("S3").table
MASK = np.random.default_rng(0).random((6, 6)) < 0.7
MODELS = [
    {"loss": "squared"},
    {"architecture": "bilinear"},
    {"output_scale": 0.3},
    {"activation": "softplus", "beta": 4},
    {"architecture": "bilinear", "loss": "squared", "output_scale": 2},
]


def compute_bilinear_logits(u, v, w):
    return torch.einsum("ia,ib,ic->abc", u, v, w)


def compute_squared_loss(logits, answers):
    return (logits - functional.one_hot(answers, logits.shape[1])).square().sum(1).mean()


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
@pytest.mark.parametrize(
    ("settings", "model"),
    [(model, model) for model in MODELS]
    + [
        ({"activation": torch.tanh},) * 2,
        (
            {"architecture": compute_bilinear_logits, "output_scale": 2},
            {**MODELS[1], "output_scale": 2},
        ),
        ({"loss": compute_squared_loss}, MODELS[0]),
        (
            {
                "loss": compute_squared_loss,
                "architecture": compute_bilinear_logits,
                "output_scale": 2,
            },
            MODELS[4],
        ),
    ],
)
def test_the_flow_matches_scipy_with_autograd(settings, model, device):
    run = flowsim.simulate(until=12, train_pairs=MASK, device=device, **SMALL_RUN, **settings)
    expected = oracles.integrate_flow(run.initial_weights, TABLE, 12, pairs=MASK, **model)
    assert oracles.compute_neuron_error(run.final_weights, expected) < 1e-6
    for name, pairs in (("log_loss", MASK), ("test_log_loss", ~MASK)):
        loss = oracles.compute_loss(torch.tensor(expected), TABLE, pairs=pairs, **model)
        assert np.exp(run.arrays[name][-1]) == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("model", MODELS)
def test_the_hessian_matches_autograd(model):
    weights = np.random.default_rng(1).normal(size=(1, 3, 6, 3))
    log_mask = np.where(MASK.reshape(1, -1), 0, -np.inf)
    blocks, factor, lift = compute_hessian(
        assemble_network(flowsim.Settings(**model)), weights, log_mask
    )
    actual = np.einsum("iak,jbk->iajb", factor, factor)
    actual[range(3), :, range(3)] += blocks
    expected = torch.autograd.functional.hessian(
        lambda theta: oracles.compute_loss(theta, TABLE, pairs=MASK, **model),
        torch.tensor(weights[0].mT),
    ).permute(1, 0, 2, 4, 3, 5)
    actual *= np.exp(-lift) / MASK.sum()
    np.testing.assert_allclose(actual, expected.reshape(actual.shape), atol=1e-7)


def test_the_bilinear_limit_holds_at_a_tighter_tolerance():
    run, reference = (
        flowsim.simulate("C5", width=40, architecture="bilinear", tolerance=tolerance)
        for tolerance in (1e-6, 1e-8)
    )
    assert run.status == "limit" and 0 < run.growing.sum() < 30
    assert (abs(run.shares[-1] - reference.shares[-1]).max(axis=1) <= run.share_error).all()
    assert np.median(run.share_error) < 0.01


def test_an_output_scale_rescales_the_weights_and_the_time():
    scaled = flowsim.simulate("C4", width=64, tau=0.4, output_scale="1/m")
    unscaled = flowsim.simulate("C4", width=64, tau=0.1)
    assert scaled.status == "limit" and (scaled.growing == unscaled.growing).all()
    assert abs(scaled.shares[-1] - unscaled.shares[-1]).max() < 1e-3
    np.testing.assert_allclose(scaled.weights_at(1600), 4 * unscaled.weights_at(100), atol=1e-5)


@pytest.mark.parametrize("width", [4, 64])
def test_squared_error_ends_where_its_gradient_vanishes(width):
    run = flowsim.simulate("C3", width=width, loss="squared")
    assert run.status == "stationary"
    gradient = oracles.compute_gradient(run.final_weights, run.group.table, loss="squared")
    assert abs(gradient).max() < 1e-7 and run.log_loss[-1] < run.log_loss[0] - 0.3


def test_tau_out_scales_only_w():
    unscaled, scaled = (flowsim.simulate(until=1, **SMALL_RUN, tau_out=tau) for tau in (None, 2))
    np.testing.assert_allclose(scaled.weights[0], unscaled.weights[0] * [[[1]], [[1]], [[5]]])


def test_an_epoch_of_batches_visits_each_training_pair_once():
    recorded_answers = []

    def record_loss(logits, answers):
        recorded_answers.append(answers.tolist())
        return functional.cross_entropy(logits, answers)

    settings = {
        "dynamics": "gd",
        "batch_size": 8,
        "train_pairs": MASK,
        "learning_rate": 1e-6,
        **SMALL_RUN,
    }
    update_count = -(-MASK.sum() // 8)
    run = flowsim.simulate(until=2 * update_count, loss=record_loss, **settings)
    batches = [answers for answers in recorded_answers if len(answers) <= 8]
    first, second = (sum(epoch, []) for epoch in (batches[:update_count], batches[update_count:]))  # noqa: RUF017
    assert first != second and sorted(first) == sorted(second) == sorted(TABLE[MASK])
    built_in = flowsim.simulate(until=2 * update_count, **settings)
    changes = [result.final_weights - result.initial_weights for result in (run, built_in)]
    np.testing.assert_allclose(*changes, atol=1e-15)


def test_batches_do_not_depend_on_resumes_or_on_other_seeds():
    settings = {"dynamics": "adam", "batch_size": 5, **SMALL_RUN}
    uninterrupted = flowsim.ensemble(seeds=2, until=90, **settings)[1]
    resumed = flowsim.resume(flowsim.simulate(seed=1, until=37, **settings), until=90)
    np.testing.assert_allclose(resumed.final_weights, uninterrupted.final_weights, atol=1e-13)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"activation": lambda x: x.sum(-1)}, "shape"),
        ({"architecture": lambda u, v, w: u.T @ v}, r"shape \(6, 6, 6\), not shape \(6, 6\)"),
        ({"loss": lambda f, y: f.sum(1)}, r"shape \(\)"),
        ({"activation": torch.log}, "value that is NaN"),
        ({"activation": lambda x: (x - x).sqrt()}, "gradient that is NaN"),
        ({"activation": lambda x: x.detach()}, "no gradient"),
        ({"activation": np.tanh}, "gradient"),
        ({"loss": lambda f, y: (f.argmax(1) != y).double().mean()}, "no gradient"),
        ({"activation": lambda x: x.float()}, "float64"),
        ({"activation": torch.nn.Softmax(-1)}, "not elementwise"),
        ({"beta": 2}, "beta has no meaning with activation quadratic"),
        ({"architecture": "bilinear", "activation": "relu"}, "activation has no meaning"),
        ({"batch_size": 4}, "batch_size has no meaning with dynamics flow"),
        ({"train_pairs": MASK[:5, :5]}, r"shape \(6, 6\)"),
        ({"train_pairs": TABLE}, "0 and 1"),
        ({"train_pairs": MASK, "train_fraction": 0.5}, "train_fraction has no meaning"),
        ({"output_scale": "1/n"}, "1/m"),
    ],
)
def test_the_error_names_an_invalid_model_setting(settings, message):
    with pytest.raises(InputError, match=message):
        flowsim.simulate(until=1, **SMALL_RUN, **settings)


def test_a_later_nan_fails_the_run_and_names_the_function():
    run = flowsim.simulate(until=1e4, activation=lambda x: x**2 + 0 * (2.5 - x).sqrt(), **SMALL_RUN)
    assert run.status == "failed" and "NaN" in run.message and run.log_time[-1] > 1


def test_a_user_loss_stops_before_rounding_dominates_the_flow():
    run = flowsim.simulate("C3", width=8, loss=functional.cross_entropy, until=1e20)
    assert run.status == "budget" and "precision" in run.message
    reference = flowsim.simulate("C3", width=8, until=np.expm1(run.log_time[-1]))
    assert oracles.compute_neuron_error(run.final_weights, reference.final_weights) < 1e-4


def test_a_file_names_a_function_and_resume_requires_it(tmp_path, capsys):
    path = tmp_path / "run.h5"
    flowsim.simulate(activation=torch.tanh, until=10, out=path, **SMALL_RUN)
    assert main(["inspect", str(path)]) == 0 and "torch.tanh" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"torch\.tanh is not stored.*activation="):
        flowsim.resume(path, until=20)
    with pytest.raises(InputError, match="the function that it was trained with"):
        flowsim.resume(path, until=20, activation=torch.sin)
    resumed = flowsim.resume(path, until=20, activation=torch.tanh)
    uninterrupted = flowsim.simulate(activation=torch.tanh, until=20, **SMALL_RUN)
    assert oracles.compute_neuron_error(resumed.final_weights, uninterrupted.final_weights) < 1e-6
    logits = flowsim.load(path).logits(15, activation=torch.tanh)
    np.testing.assert_allclose(logits, uninterrupted.logits(15), atol=1e-6)
    assert flowsim.analyze(path, activation=torch.tanh).log_loss == pytest.approx(
        uninterrupted.log_loss[-1]
    )


def test_an_ensemble_rejects_another_function_with_the_same_name(tmp_path):
    flowsim.ensemble(seeds=2, activation=lambda x: x**3, until=1, out=tmp_path, **SMALL_RUN)
    with pytest.raises(InputError, match="trained with"):
        flowsim.ensemble(seeds=2, activation=lambda x: x**4, until=1, out=tmp_path, **SMALL_RUN)


def test_an_ensemble_takes_one_init_or_one_per_seed():
    initial_weights = np.random.default_rng(2).normal(size=(2, 3, 5, 6))
    for init, expected in (
        (initial_weights, initial_weights),
        (list(initial_weights), initial_weights),
        (initial_weights[0], initial_weights[[0, 0]]),
    ):
        runs = flowsim.ensemble("S3", seeds=2, init=init, until=1)
        np.testing.assert_array_equal([run.initial_weights for run in runs], expected)


def test_a_study_file_and_the_command_line_take_the_same_settings(tmp_path, capsys):
    initial_weights = np.random.default_rng(3).normal(size=(2, 3, 5, 6))
    for name, weights in zip("ab", initial_weights, strict=True):
        np.save(tmp_path / name, weights)
    np.savetxt(tmp_path / "pairs.csv", MASK, delimiter=",")
    (study := tmp_path / "study.toml").write_text(
        'group = "S3"\ninit = ["a.npy", "b.npy"]\ntrain_pairs = "pairs.csv"\nloss = "squared"\n'
        'output_scale = "1/m"\nsave_at = [0.5, 1]\nobserve = ["layer_norms"]\nuntil = 2\n'
    )
    out = tmp_path / "out"
    assert main(["sweep", str(study), "--out", str(out), "--workers", "1"]) == 0
    assert main(["report", str(out)]) == 0
    runs = {run.settings.init[0]: run for run in map(flowsim.load, out.glob("runs/*/*.h5"))}
    np.testing.assert_array_equal([runs[name].initial_weights for name in "ab"], initial_weights)
    options = (
        f"--group S3 --init {tmp_path}/b.npy --train-pairs {tmp_path}/pairs.csv --loss squared"
    )
    options += (
        f" --output-scale 1/m --save-at 0.5,1 --observe layer_norms --until 2 --out {out}/b.h5"
    )
    assert main(["run", *options.split()]) == 0
    single = flowsim.load(out / "b.h5")
    assert json.dumps(single.settings.to_dict()) == json.dumps(runs["b"].settings.to_dict())
    np.testing.assert_array_equal(single.train_pairs, MASK)
    np.testing.assert_allclose(single.observed["layer_norms"], runs["b"].observed["layer_norms"])

    modification_times = {path: path.stat().st_mtime_ns for path in out.glob("runs/*/*.h5")}
    (tmp_path / "b.npy").rename(tmp_path / "c.npy")
    np.save(tmp_path / "a.npy", 2 * initial_weights[0])
    study.write_text(study.read_text().replace("b.npy", "c.npy"))
    flowsim.sweep(study, out, workers=1)
    assert len(list(out.glob("runs/*/*.h5"))) == 3
    assert all(
        path.stat().st_mtime_ns == modification_time
        for path, modification_time in modification_times.items()
    )


def test_an_activation_whose_gradient_needs_its_input_works_on_tensors():
    user_defined = flowsim.simulate(until=3, activation=torch.square, device="cpu:0", **SMALL_RUN)
    built_in = flowsim.simulate(until=3, **SMALL_RUN)
    assert oracles.compute_neuron_error(user_defined.final_weights, built_in.final_weights) < 1e-9


def test_passing_the_runs_activation_keeps_its_beta():
    run = flowsim.simulate(until=1, activation="softplus", beta=4, **SMALL_RUN)
    assert flowsim.analyze(run, activation="softplus").log_loss == pytest.approx(run.log_loss[-1])
    assert flowsim.analyze(run, activation="relu").activation == "relu"


def test_weights_are_rejected_by_settings_and_by_predict(capsys):
    with pytest.raises(InputError, match="give init to simulate"):
        flowsim.Settings(init=np.ones((3, 2, 6)))
    assert main(["predict", "--weights", "a.npy"]) and "unrecognized" in capsys.readouterr().err


@pytest.mark.parametrize("factor", [0.1, 10])
def test_the_bound_on_frozen_neurons_takes_the_output_scale_into_account(factor):
    settings = {"group": "C4", "width": 64, "until": "10^1e14"}
    unscaled = flowsim.simulate(tau=0.1, **settings)
    scaled = flowsim.simulate(tau=0.1 / factor, output_scale=factor**3, **settings)
    assert 0 < unscaled.growing.sum() < 64
    np.testing.assert_array_equal(scaled.growing, unscaled.growing)
