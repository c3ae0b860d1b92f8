import shutil
from pathlib import Path

import numpy as np
import pytest

import flowsim
from flowsim.grokking import GrokSettings, tasks
from flowsim.grokking.experiment import GrokExperiment

RELEASED = Path(__file__).parents[1] / "data" / "released"


def test_the_published_task_is_division_split_in_half():
    arrays = GrokExperiment.start(GrokSettings(modulus=97)).arrays
    a, b = np.nonzero(arrays["answers"] >= 0)
    assert len(a) == 9312
    assert b.all()
    assert np.array_equal(arrays["answers"][a, b] * b % 97, a)
    assert arrays["train_pairs"].sum() == arrays["train_pairs"][a, b].sum() == 4656


@pytest.mark.parametrize(
    ("task", "answer"), [("addition", 10), ("subtraction", 8), ("multiplication", 9)]
)
def test_other_operations(task, answer):
    assert tasks.build_answer_table(GrokSettings(task=task, modulus=12))[3, 7] == answer


def test_a_group_gives_its_table():
    assert np.array_equal(
        tasks.build_answer_table(GrokSettings(group="S4")), flowsim.group("S4").table
    )


@pytest.mark.parametrize("n", [3, 8, 9, 13, 15, 97])
def test_the_symmetry_of_multiplication_is_the_group_of_units(n):
    group, tokens = tasks.find_symmetry_group(GrokSettings(task="multiplication", modulus=n))
    assert sorted(tokens) == [x for x in range(n) if np.gcd(x, n) == 1]
    assert np.array_equal(tokens[group.table], np.outer(tokens, tokens) % n)


def test_the_split_depends_on_the_seed_and_not_on_the_model():
    def get_train_pairs(**settings):
        return GrokExperiment.start(GrokSettings(modulus=11, **settings)).arrays["train_pairs"]

    assert np.array_equal(get_train_pairs(), get_train_pairs(embedding=8, optimizer="muon"))
    assert not np.array_equal(get_train_pairs(), get_train_pairs(seed=1))


def test_an_epoch_visits_each_training_pair_once():
    settings = GrokSettings(modulus=11, batch_size=11)
    first, second = np.reshape(
        [tasks.select_batch_indices(settings, k) for k in range(1, 11)], (2, 55)
    )
    assert sorted(first) == sorted(second) == list(range(55))
    assert first.tolist() != second.tolist()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"modulus": 91}, "division needs a prime modulus"),
        ({"modulus": 2}, "one invertible element"),
        ({"group": "S3", "modulus": 7}, "group replaces task and modulus"),
        ({"embedding": 30}, "multiple of heads"),
        ({"rank_cap": 4}, "set optimizer to muon"),
        ({"batch_size": 0}, "batch_size must be full or an integer"),
        ({"until": "limit"}, "until must be grokked or"),
        ({"modulus": 5, "train_fraction": 0.01}, "0 of 20 pairs"),
        ({"optimiser": "muon"}, "did you mean 'optimizer'"),
        ({"embedding": 2**20}, "GB of memory"),
        ({"device": "cuda:99"}, "not available"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(flowsim.InputError, match=message):
        flowsim.grokking.grok(**settings)


def test_random_numbers_of_a_seed_are_stable():
    settings = GrokSettings(modulus=5, embedding=4, batch_size=4, seed=3)
    drawn = GrokExperiment.start(settings).arrays["w_embed"][0]
    np.testing.assert_allclose(drawn, [-0.145556, -0.229155, 0.361028, 1.32383], rtol=1e-5)
    assert tasks.select_batch_indices(settings, 3).tolist() == [6, 1, 2, 8]


def test_a_released_run_keeps_its_split_and_resumes(tmp_path):
    path = shutil.copy(RELEASED / "transformer.h5", tmp_path)
    old = flowsim.load(path)
    assert np.array_equal(tasks.select_train_pairs(old.answers, old.settings), old.train_pairs)
    new = flowsim.resume(path, until=old.last_step + 3)
    assert (new.status, new.last_step) == ("horizon", old.last_step + 3)
    assert new.train_loss[0] == old.train_loss[0]


def test_a_released_sweep_is_not_computed_again(tmp_path):
    directory = shutil.copytree(RELEASED / "transformer-sweep", tmp_path / "sweep")
    [path] = directory.rglob("*.h5")
    before = path.read_bytes()
    flowsim.sweep({"kind": "transformer", **flowsim.load(path).settings.to_dict()}, directory)
    assert [file.read_bytes() for file in directory.rglob("*.h5")] == [before]
