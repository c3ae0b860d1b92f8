"""Training logs in the layouts that other programs write."""

import json

import pandas as pd
import pytest

from flowsim import InputError
from flowsim.grokking import read_curve

WIDE = pd.DataFrame({"step": [0, 1000], "train_acc": [0.25, 1], "val_acc": [0.005, 0.975]})
LONG = WIDE.melt("step")
SPLITS = LONG.assign(variable=LONG.variable.str.removesuffix("_acc"))
SPLITS.columns = ["step", "phase", "acc"]


@pytest.fixture
def read(tmp_path):
    def read(text, name="curve.csv", **options):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return read_curve(tmp_path / name, **options)

    return read


def headed(header, **more):
    return WIDE.set_axis(header.split(","), axis=1).assign(**more).to_csv(index=False)


def records(frame):
    return frame.to_dict("records")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffStep,Validation accuracy\r\n0,0.005\r\n1000,0.975\r\n",
        "Steps and val accuracy\n\nstep;val_acc;\n0;0,005;\n;;\n1.000;0,975;\n",
        'step,val_acc\n0,0.5%\n"1,000",97.5 %\n',
        "iteration\ttest accuracy (%)\n1 000\t97.5\n0\t0.5\n",
        "# step val_acc\n0.0e+00 5.0e-03\n1.0e+03 9.75e-01\n",
        "Wall time,Step,Value\n17,0,0.005\n18,1000,0.975\n",
        "[[1730000000.5, 0, 0.005], [1730000001.5, 1000, 0.975]]",
        "epoch,step,val_loss,val/acc,test/acc\n0,0,4,,1\n0,0,,0.005,\n1,1000,1,0.975,1\n",
        "epoch,train_loss,valid_loss,accuracy\n0,4,4,0.005\n1000,0,0,0.975\n",
        "lr,0.001\nsteps,1000\n\nstep,accuracy\n0,0.005\n1000,0.975\nSource: my run\n",
        '{"log_history": [{"step": 0, "eval_accuracy": 0.005}, {"step": 5, "loss": 1},\n'
        '{"step": 1000, "eval_accuracy": 0.975, "eval_steps_per_second": 3}], "global_step": 9}',
        '{"step": [0, 1000], "val_acc": [0.005, 0.975], "train_acc": [0.1, 0.2, 0.3]}',
    ],
)
def test_a_validation_accuracy_alone(read, text):
    steps, validation, train = read(text)
    assert (steps.tolist(), validation.tolist(), train) == ([0, 1000], [0.005, 0.975], None)


LAYOUTS = {
    "similar steps": headed("step,train_acc,val_acc", local_step=[0, 3], _step=[0, 1]),
    "global step": headed("trainer/global_step,acc/train,acc/val", _step=[0, 1], epoch=[0, 9]),
    "durations": headed("epoch,trainAcc,testAcc", sec_per_step=[1, 2], steps_per_epoch=5),
    "setting": headed("iter,tr_acc,dev_acc", train_steps=1000, mode="train"),
    "keras": headed("epoch,accuracy,val_accuracy", loss=[4, 0], val_loss=[4, 0]),
    "prose": headed("Training step,Accuracy - training,Accuracy - validation"),
    "run's counter": headed("Step,a - train/acc,a - val/acc", **{"a - _step": [0, 1]}),
    "switch": headed("epoch,train_top1,eval_top1", optimizer=["adamw", "muon"]),
    "pandas index": WIDE.to_json(orient="index"),
    "run name": headed("Step,test-acc-7 - train_acc,test-acc-7 - val_acc"),
    "derived": headed("step,train_acc,test_acc", best_val_acc=[0, 1], val_top5_acc=[0, 1]),
    "percent": (WIDE * [1, 100, 100]).to_csv(sep="\t"),
    "tensors": 'step,train_acc,val_acc\n0,tensor(0.25),"tensor([0.005], grad_fn=<A>)"\n'
    "1000,np.float64(1.0),tensor(0.975)\n",
    "markdown": "|step|train_acc|val_acc|\n|-|-|-|\n|0|.25|.005|\n|1000|1|.975|\n",
    "metric column": pd.concat([LONG, LONG.assign(variable="lr", value=7)]).to_csv(),
    "metric value": LONG.set_axis(["step", "metric_name", "metric_value"], axis=1).to_csv(),
    "commented": "// run 3\n" + WIDE.to_json(orient="records", indent=1),
    "split column": SPLITS.assign(loss=4.0).to_csv(index=False),
    "split and metric": SPLITS.assign(loss=4.0).melt(["step", "phase"]).to_csv(index=False),
    "resumed": "step,val_acc,train_acc\n0,.005,.25\n1000,.1,.1\n2000,1,1\n"
    "step,lr,train_acc,val_acc\n1000,3,1,.975\n",
    "restarted": (WIDE * [1, 0.5, 0.5]).to_csv(index=False) + WIDE.to_csv(index=False),
    "records": WIDE.to_json(orient="records"),
    "pandas columns": WIDE.to_json(),
    "lists": json.dumps({"config": {"steps": 9}, "val_acc": 1, "log": WIDE.to_dict("list")}),
    "lines": '{"max_steps": 9, "betas": [0.9, 0.98]}\n'
    + WIDE.to_json(orient="records", lines=True)
    + '{"event": "done", "val_acc": 1}',
    "long lines": SPLITS.to_json(orient="records", lines=True),
    "nested lines": '{"step": 0, "train": {"acc": 0.25}, "val": {"acc": 0.005}}\n'
    '{"step": 1000, "train": {"acc": 1}, "val": {"acc": 0.975, "loss": NaN}}',
    "by split": json.dumps({k: records(v[["step", "acc"]]) for k, v in SPLITS.groupby("phase")}),
    "pairs": json.dumps({k: WIDE[["step", k]].to_numpy().tolist() for k in WIDE.columns[1:]}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_same_curve(read, layout):
    steps, validation, train = read(LAYOUTS[layout])
    assert [steps.tolist(), train.tolist(), validation.tolist()] == WIDE.T.to_numpy().tolist()


def test_percent_is_decided_from_every_accuracy(read):
    curve = read("step,val_acc,test_acc\n0,0.9,1.1\n1,0.97,2.4\n")
    assert curve.source["scale"] == "percent"
    assert not curve.metrics().grokked


RUNS = [WIDE.assign(wd=0, val_acc=0), WIDE.assign(wd=1)]
TWO = {"adamw": RUNS[0], "muon": WIDE}


@pytest.mark.parametrize(
    ("text", "words", "options"),
    [
        (
            headed("step,x,accuracy", loss=1),
            "--validation-column",
            {"validation_column": "accuracy"},
        ),
        (headed("step,a val_acc,b val_acc"), "the same", {"validation_column": "b val_acc"}),
        (headed("t,train_acc,val_acc", step_time=[1, 2]), "--step-column", {"step_column": "t"}),
        (pd.concat(RUNS).to_csv(index=False), "--where 'wd=0'", {"where": {"wd": 1}}),
        (headed("step,train_acc,val_acc", train_acc=[25, 100]), "--scale", {"scale": "fraction"}),
        (
            json.dumps({name: records(run) for name, run in TWO.items()}),
            "--where 'section=adamw'",
            {"where": {"section": "muon"}},
        ),
        (
            json.dumps({name: run.to_dict("list") for name, run in TWO.items()}),
            "--validation-column",
            {"validation_column": "muon.val_acc"},
        ),
    ],
)
def test_an_option_settles_what_is_ambiguous(read, text, words, options):
    with pytest.raises(InputError, match=words):
        read(text)
    curve = read(text, **options)
    assert (curve.steps.tolist(), curve.validation_accuracy.tolist()) == ([0, 1000], [0.005, 0.975])


def test_rows_can_be_counted(read):
    assert read('{"val_accuracy": [0, 0, 1]}', step_column="row").metrics().point == 2


@pytest.mark.parametrize(
    ("name", "is_read"),
    [
        ("run-train_frac_0.3-tag-eval_accuracy.csv", True),
        ("run-mod97_validation-tag-epoch_accuracy.csv", True),
        ("run-mod97_train-tag-epoch_accuracy.csv", False),
        ("run-val_acc-tag-lr.csv", False),
        ("run-a-tag-Loss_test.csv", False),
        ("val_loss.csv", False),
        ("train.csv", False),
    ],
)
def test_tensorboard_names_its_series_in_the_file_name(read, name, is_read):
    text = "Wall time,Step,Value\n17,0,0.005\n18,1000,0.975\n"
    if is_read:
        assert read(text, name).metrics().point == 1000
    else:
        with pytest.raises(InputError, match="--validation-column"):
            read(text, name)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("0,0.1\n1,0.9\n", "head the columns"),
        ("step,train_acc\n0,1\n", "no column is known"),
        ("step,val_loss\n0,1\n", "no column is known"),
        ("step,eval_train_acc\n0,1\n", "no column is known"),
        ("step,val-acc-3 - loss\n0,1\n", "no column is known"),
        ("step,split,accuracy\n0,train,1\n", "no column is known"),
        ("Wall time,Step,Value\n1,0,0.9\n2,1,0.1\n", "no column is known"),
        ("step,is_train,acc\n0,1,0\n1,0,0\n2,1,1\n3,0,0\n", "no column is known"),
        ("step,split,acc\n0,seen,0\n1,unseen,0\n", "'split=unseen acc'"),
        ("step,loader,acc\n0,1,0\n0,0,0\n1,1,1\n1,0,0\n", "--where"),
        ("step,seed,val_acc\n0,1,0\n5,1,1\n1,2,0\n6,2,0\n", "--where"),
        ("step,name,value\n0,lr,0.1\n1,lr,0.99\n", "no column is known"),
        ("step,val_acc\n", "no rows"),
        ("step,val_acc\n0,0.1\n1,high\n", "line 3 has 'high'"),
        ("step,val_acc\n0,0,1\n", "3 cells under 2 headings"),
        ("step,val_acc\n0,0\n,0.1\n2,1\n", "line 3 has no step"),
        ("step,val_acc,val_acc\n0,0,1\n", "could mean the same"),
        ('{"step": 0, "val_acc": 0}\n{"step": 1, "val', "line 2 is not JSON"),
        pytest.param("[" * 10**5, "recursion", id="deep"),
    ],
)
def test_bad_files_are_refused(read, text, words):
    with pytest.raises(InputError, match=words):
        read(text)
