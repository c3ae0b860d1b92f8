"""Console output, tables without a header, and curves in binary files."""

import json
import pickle
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
import torch

from flowsim import InputError
from flowsim.cli import main
from flowsim.grokking import read_curve
from flowsim.importers import log_columns

STEPS = [0, 500, 1000]
TRAIN = [0.25, 1.0, 1.0]
VALIDATION = [0.125, 0.5, 0.75]
ROWS = list(zip(STEPS, TRAIN, VALIDATION, strict=True))
HISTORY = {"steps": STEPS, "train_acc": TRAIN, "val_acc": VALIDATION}
BY_NUMBER = {"step_column": 1, "train_column": 2, "validation_column": 3}


def format_lines(template):
    return "".join(template.format(s=s, t=t, v=v, k=int(8 * v)) + "\n" for s, t, v in ROWS)


def assert_expected_curve(curve):
    assert [array.tolist() for array in curve] == [STEPS, VALIDATION, TRAIN]


@pytest.fixture
def read(tmp_path):
    def read_text(text, **options):
        (tmp_path / "train.log").write_text(text, encoding="utf-8")
        return read_curve(tmp_path / "train.log", **options)

    return read_text


@pytest.mark.parametrize(
    "template",
    [
        "step {s} | train acc: {t} | val acc: {v}",
        "step={s} train_acc={t} val_acc={v} lr=1e-03",
        "step={s},train_acc={t},val_acc={v}",
        "step {s} train_acc {t} val_acc {v}",
        "Epoch {s:>6,}/1,000, Train Loss: 1.2e-3, Train Acc: {t:.2%}, Test Acc: {v:.2%}",
        "Epoch [{s}/1000]\tTrain Accuracy (%): {t:.2%}\tValidation Accuracy (%): {v:.2%}",
        "2025-03-01 12:00:07,123 - INFO - Step {s}: train/acc = {t}, val/acc = {v} (12.5s)",
        "INFO:root:iter {s} (3.1 ms/step) train acc {t} test acc {v} best test acc 0.9",
        "[ep {s:05d}] train: loss 0.1 acc {t} | val: loss nan acc {v}",
        "step {s} | loss train=0.1 test=3 | acc train={t} test={v}",
        "step {s} | train loss 0.1, acc {t}; test loss 2.0, acc {v}",
        "step {s} train/val acc {t}/{v}",
        "step {s} loss 1 val_loss 2 acc {t} val_acc {v}",
        "[train] step {s} acc {t}\n[val] step {s} acc {v}",
        "Epoch {s}/1000\n9/9 [====] - 0s 2ms/step - loss: 4.5 - accuracy: {t} - val_accuracy: {v}",
        "=== Epoch {s} ===\n  Train accuracy: {t}\n  Test set: Average loss: 0.3, Accuracy: {k}/8",
        "train acc {t}, val acc {v} at step {s}",
        "{{'step': {s}, 'train_acc': tensor({t}, device='cuda:0'), 'val_acc': np.float64({v})}}",
        'metrics: {{"step": {s}, "train_acc": {t}, "val_acc": {v}}}',
        "\x1b[32mstep {s}\x1b[0m train acc@1 {t} val acc@1 \x1b[1m{v}\x1b[0m val acc@5 1.0",
        "step {s}; train acc {t}; val top-1 acc {v}; time per step 3; max steps 1000",
        "{s:>5}  step={s}  train_acc={t}  val_acc={v}",
    ],
)
@pytest.mark.parametrize("preamble", ["", '{"p": 97}\nTraining for 1000 steps, epochs: 1000\n'])
def test_console_lines_give_the_same_curve(read, template, preamble):
    text = preamble + format_lines(template) + "Final test accuracy: 0.99\nDone in 12.5 s\n"
    assert_expected_curve(read(text))


def test_runs_in_one_console_log_are_not_mixed(read):
    other_run = format_lines("step {s} train acc 0.1 val acc 0.1")
    text = "seed 1\n" + format_lines("step {s} train acc {t} val acc {v}") + "seed 2\n" + other_run
    with pytest.raises(InputError, match="--where 'seed=1'"):
        read(text)
    assert_expected_curve(read(text, where={"seed": 1}))


def test_an_unnamed_step_is_selected_by_number(read):
    text = format_lines("[{s}/1000] train acc {t} val acc {v}")
    with pytest.raises(InputError, match="--step-column"):
        read(text)
    assert_expected_curve(read(text, step_column=1))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("step {s} loss 0.1 acc {t}", "--validation-column"),
        ("step {s} train loss 0.1 test loss 0.2", "--validation-column"),
        ("step {s}k val acc {v}", "'0k' where a number belongs"),
        ("step {s} val acc {t}/{v}", "where a number belongs"),
        ("step {s} val acc {t} val acc {v}", "could mean the same"),
    ],
)
def test_ambiguous_console_lines_are_refused(read, template, message):
    with pytest.raises(InputError, match=message):
        read(format_lines(template))


@pytest.mark.parametrize(
    "text",
    [
        format_lines("{s} {t} {v}"),
        format_lines("  {s:.6e}   {t:.6e}   {v:.6e}"),
        "# run 7\n" + format_lines("{s},{t},{v},adamw"),
        "x\ty\tz\n" + format_lines("{s}\t{t}\t{v}"),
        format_lines("{s};{t};{v}").replace(".", ","),
        json.dumps(ROWS),
    ],
)
def test_columns_without_a_header_are_selected_by_number(read, text):
    with pytest.raises(InputError, match="--validation-column"):
        read(text)
    assert_expected_curve(read(text, **BY_NUMBER))


@pytest.mark.parametrize(
    "write",
    [
        lambda file: torch.save(HISTORY, file),
        lambda file: torch.save(HISTORY, file, _use_new_zipfile_serialization=False),
        lambda file: torch.save({k: torch.tensor(v) for k, v in HISTORY.items()}, file),
        lambda file: torch.save({k: list(torch.tensor(v)) for k, v in HISTORY.items()}, file),
        lambda file: torch.save({k: list(np.array(v)) for k, v in HISTORY.items()}, file),
        lambda file: torch.save(HISTORY | {"steps": range(0, 1001, 500)}, file),
        lambda file: torch.save(pd.DataFrame(HISTORY).to_dict("records"), file),
        lambda file: torch.save(
            {
                "model": torch.nn.Linear(40, 3).state_dict(),
                "epoch": 1000,
                "log": defaultdict(list, its=STEPS, train_accs=TRAIN, test_accs=VALIDATION),
            },
            file,
        ),
        lambda file: torch.save(
            {"train_acc": [row[:2] for row in ROWS], "val_acc": [row[::2] for row in ROWS]}, file
        ),
        lambda file: pickle.dump({k: np.array(v) for k, v in HISTORY.items()}, file, protocol=5),
        lambda file: np.savez(file, **HISTORY),
        lambda file: np.save(file, HISTORY),
    ],
)
def test_curves_in_binary_files(write, tmp_path):
    with (tmp_path / "results").open("wb") as file:
        write(file)
    assert_expected_curve(read_curve(tmp_path / "results"))


def test_a_matrix_in_a_numpy_file_has_numbered_columns(tmp_path):
    np.save(tmp_path / "log.npy", ROWS)
    assert_expected_curve(read_curve(tmp_path / "log.npy", **BY_NUMBER))


def test_accuracies_by_step_in_a_mapping(tmp_path):
    path = tmp_path / "log.pt"
    torch.save({k: dict(zip(STEPS, HISTORY[k], strict=True)) for k in list(HISTORY)[1:]}, path)
    with pytest.raises(InputError, match=r"'key'.*--step-column"):
        read_curve(path)
    assert_expected_curve(read_curve(path, step_column="key"))


def test_the_curves_of_several_seeds_are_not_mixed(tmp_path):
    path = tmp_path / "log.npz"
    steps = np.arange(20)
    np.savez(path, steps=steps, val_acc=[steps / 20, steps / 40])
    with pytest.raises(InputError, match="--validation-column"):
        read_curve(path)
    curve = read_curve(path, validation_column="val_acc.column2")
    np.testing.assert_array_equal(curve.validation_accuracy, steps / 40)


def test_the_command_line_reads_a_torch_file_as_a_log(tmp_path, capsys):
    torch.save(HISTORY, tmp_path / "curves.pt")
    assert main(["inspect", str(tmp_path / "curves.pt"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["memorised"] == 500


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("step,train_acc,val_acc\n", "{s},{t},{v}\nsaved"),
        ("", "step {s}\ntrain acc {t} val acc {v}"),
    ],
)
def test_block_boundaries_change_nothing(read, monkeypatch, header, template):
    monkeypatch.setattr(log_columns, "_BLOCK_CHARACTERS", 5)
    text = header + format_lines(template)
    assert_expected_curve(read(text))
    line_number = text[: text.index("0.75")].count("\n") + 1
    with pytest.raises(InputError, match=f"line {line_number} has '7k'"):
        read(text.replace("0.75", "7k"))


def test_an_unclosed_quotation_mark_drops_no_rows(read):
    with pytest.raises(InputError, match="line 3 has an unclosed quotation mark"):
        read('step,val_acc,note\n0,0,a\n1,0,"b\n2,1,c\n3,1,d\n')


def test_text_without_repeating_lines_is_refused(read):
    with pytest.raises(InputError, match="keep only the lines"):
        read("".join(f"the value x{index} is 3\n" for index in range(2000)))


def test_a_quoted_cell_can_span_lines(read):
    assert_expected_curve(
        read("step,note,train_acc,val_acc\n" + format_lines('{s},"a\n7,b",{t},{v}'))
    )


def test_a_step_out_of_a_total(read):
    assert_expected_curve(read("epoch,train_acc,val_acc\n" + format_lines("{s}/1000,{t},{v}")))


def test_the_final_accuracy_in_a_checkpoint_is_no_curve(tmp_path):
    torch.save({"epoch": 350, "test_accuracy": 1.0}, tmp_path / "model.pt")
    with pytest.raises(InputError, match="has one value"):
        read_curve(tmp_path / "model.pt")
