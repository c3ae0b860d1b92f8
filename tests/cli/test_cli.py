"""The commands, their exit codes and their error messages."""

import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from analysis.synthetic import make_five_neuron_run

import flowsim
from flowsim.cli import commands, main, parser
from flowsim.grokking import GrokRun, GrokSettings
from flowsim.plots import KINDS
from flowsim.runs.execution import Interrupted
from flowsim.storage.writer import RunFile


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with RunFile("old.h5") as file:
        file.save(make_five_neuron_run())
    return tmp_path


@pytest.fixture
def run_cli(capsys):
    def call(line, exit_code=0):
        assert main(line.split()) == exit_code
        out, err = capsys.readouterr()
        assert err.count("\n") == (exit_code != 0)
        return err if exit_code else out

    return call


def run_python(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.run([sys.executable, *arguments], check=False, **options)


def test_run_resume_inspect_plot_export_analyze(run_cli, working_directory):
    assert "horizon" in run_cli(
        "run --group S3 --width 12 --tau 0.5 --seed 3 --until 10 --out a.h5"
    )
    run_cli("resume a.h5 --until 1e4")
    expected = flowsim.simulate("S3", width=12, tau=0.5, seed=3, until=1e4)
    np.testing.assert_allclose(flowsim.load("a.h5").shares[-1], expected.shares[-1], atol=1e-5)
    summary = json.loads(run_cli("inspect a.h5 --delta 0.3 --json"))
    assert summary["status"] == "horizon"
    assert list(summary["multiplicity"].values()) == expected.multiplicity(0.3)[-1].tolist()
    assert json.loads(run_cli("analyze a.h5 --delta 0.3 --json"))["key_set"] == summary["key_set"]
    run_cli("plot a.h5 --out a.svg --kind loss")
    run_cli("export a.h5 --out a.csv --delta 0.3")
    assert pd.read_csv("a.csv")["class"].count() == sum(summary["pure_neurons"].values())
    assert {path.name for path in working_directory.iterdir()} == {
        "old.h5",
        "a.h5",
        "a.svg",
        "a.csv",
    }


def test_init_sets_the_group_and_the_width(run_cli):
    u, v, w = theta = np.random.default_rng(0).normal(size=(3, 2, 5))
    np.savez("start.npz", u=u, v=v, w=w, table=flowsim.group("C5").table)
    run_cli("run --init start.npz --until 0.1 --out a.h5")
    np.testing.assert_array_equal(flowsim.load("a.h5").initial_weights, theta)


@pytest.mark.parametrize(("seeds", "expected"), [("2", [0, 1]), ("7,3-4", [3, 4, 7]), ("7,", [7])])
def test_ensemble(run_cli, working_directory, seeds, expected):
    assert "horizon" in run_cli(f"ensemble --width 3 --until 1 --seeds {seeds} --out runs")
    assert (
        sorted(flowsim.load(p).settings.seed for p in (working_directory / "runs").iterdir())
        == expected
    )


def test_sweep_and_report(run_cli, working_directory):
    (working_directory / "study.toml").write_text(
        'group = "C3"\nwidth = 4\nseeds = 2\nuntil = 10\n'
    )
    assert "2 horizon" in run_cli("sweep study.toml --out study --workers 1")
    assert "C3" in run_cli("report study")
    assert (working_directory / "study" / "multiplicities.csv").exists()


def test_transformer(run_cli):
    run_cli("grok --modulus 5 --embedding 8 --until 2 --out a.h5")
    run_cli("resume a.h5 --until 4")
    assert json.loads(run_cli("inspect a.h5 --json"))["grokking_point"] is None
    run_cli("plot a.h5 --out a.png")
    assert "transformer" in run_cli("export a.h5 --out a.csv", 2)


def test_accuracy_curve(run_cli, working_directory):
    rows = "".join(f"{step},{float(step >= 500)}\n" for step in range(0, 1000, 10))
    (working_directory / "curve.csv").write_text("step,validation_accuracy\n" + rows)
    assert json.loads(run_cli("inspect curve.csv --json"))["grokking_point"] == 500
    assert "step from 'step', validation from 'validation_accuracy'" in run_cli("inspect curve.csv")
    (working_directory / "log.tsv").write_text("t\tseed\t$a$\n0\t1\t0\n9\t1\t1\n0\t2\t0\n9\t2\t0\n")
    options = "log.tsv --step-column t --validation-column $a$"
    assert "--where 'seed=1'" in run_cli(f"inspect {options}", 2)
    assert json.loads(run_cli(f"inspect {options} --where seed=1 --json"))["grokking_point"] == 9
    run_cli(f"plot {options} --where seed=1 --out a.svg")
    assert "grokking point: 9" in (working_directory / "a.svg").read_text()


def test_group(run_cli, working_directory):
    (working_directory / "g.json").write_text(run_cli("group S4 --json"))
    reloaded = json.loads(run_cli("group g.json --json"))
    assert (reloaded["table"], reloaded["dimensions"]) == (
        flowsim.group("S4").table.tolist(),
        [1, 2, 3, 3],
    )
    assert run_cli("group S4") == flowsim.group("S4").describe() + "\n"


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("", "COMMAND"),
        ("rn", "invalid choice"),
        ("run --widht 3", "--widht 3; see `flowsim run --help`"),
        ("run --width 0 --out a.h5", "width must be"),
        ("run --tau nan --out a.h5", "tau must be"),
        ("run --tau -1e-3 --out a.h5", "tau must be"),
        ("run --group X9 --out a.h5", "unknown group"),
        ("run --width 1000000000000 --out a.h5", "GB"),
        ("run --out nowhere/a.h5", "nowhere"),
        ("run --out old.h5", "--overwrite"),
        ("run --init old.h5 --out ./old.h5 --overwrite", "an input"),
        ("resume old.h5 --width 9", "cannot change"),
        ("inspect old.h5 --delta 0.7", "delta must be"),
        ("plot old.h5", "--out"),
        ("plot old.h5 --out a.png --kind pie", "kind must be"),
        ("plot old.h5 --out old.h5 --overwrite", "an input"),
        ("export old.h5 --out old.h5 --overwrite", "an input"),
        ("analyze missing.npz", "cannot read"),
        ("ensemble --seeds 5-2 --out runs", "seeds must be"),
        ("ensemble --seeds 0-99999999999 --out runs", "seeds must be"),
        ("ensemble --seeds 2 --width 0 --out runs", "width must be"),
        ("ensemble --seeds 2 --out old.h5", "cannot make the directory"),
        ("grok --optimizer sgd", "optimizer must be"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(
    run_cli, working_directory, line, expected_text
):
    original_bytes = (working_directory / "old.h5").read_bytes()
    assert expected_text in run_cli(line, 2)
    assert [path.read_bytes() for path in working_directory.iterdir()] == [original_bytes]


def test_a_symlink_to_the_input_is_rejected_as_output(run_cli, working_directory):
    (working_directory / "link.csv").symlink_to("old.h5")
    assert "an input" in run_cli("export old.h5 --out link.csv --overwrite", 2)


def test_an_existing_output_needs_overwrite(run_cli):
    run_cli("export old.h5 --out a.csv")
    assert "exists" in run_cli("export old.h5 --out a.csv", 2)
    run_cli("export old.h5 --out a.csv --overwrite")


@pytest.mark.parametrize(
    ("result", "exit_code", "expected_text"),
    [
        (MemoryError(), 1, "out of memory"),
        (KeyboardInterrupt(), 130, "interrupted"),
        (torch.OutOfMemoryError("CUDA out of memory"), 1, "use a smaller width"),
        (Interrupted(15, "resume it"), 143, "resume it"),
        (PermissionError(13, "Permission denied", "x"), 1, "x: Permission denied"),
        (make_five_neuron_run(status="failed"), 1, "failed: synthetic"),
    ],
)
def test_exceptions_and_failed_runs_set_the_exit_code(
    run_cli, monkeypatch, result, exit_code, expected_text
):
    def simulate():
        if isinstance(result, BaseException):
            raise result
        return result

    monkeypatch.setattr("flowsim.simulate", simulate)
    assert expected_text in run_cli("run", exit_code)


def test_a_closed_pipe_exits_with_141():
    read_end, write_end = os.pipe()
    os.close(read_end)
    result = run_python("-m", "flowsim", "group", "S3", stdout=write_end)
    os.close(write_end)
    assert (result.returncode, result.stderr) == (141, "flowsim: the output pipe was closed\n")


def test_help_prints_in_an_ascii_terminal():
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert run_python("-m", "flowsim", "run", "--help", env=ascii_only).returncode == 0


@pytest.mark.parametrize(
    ("lines", "forbidden_modules"),
    [
        (["--help", "--version", *(f"{name} --help" for name in parser.COMMANDS)], {"numpy"}),
        (
            ["inspect old.h5", "export old.h5 --out a.csv"],
            {"torch", "matplotlib", "pandas", "scipy"},
        ),
        (["plot old.h5 --out a.png"], {"torch", "matplotlib.pyplot", "pandas", "scipy"}),
    ],
)
def test_commands_import_only_what_they_need(lines, forbidden_modules):
    script = f"""
import sys
from flowsim.cli import main
for line in {lines}:
    try:
        assert main(line.split()) == 0
    except SystemExit as system_exit:
        assert system_exit.code == 0
assert not {forbidden_modules} & set(sys.modules), {forbidden_modules} & set(sys.modules)
"""
    result = run_python("-c", script)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("command", "settings_class"), [("run", flowsim.Settings), ("grok", GrokSettings)]
)
def test_every_setting_is_an_option_and_is_passed_only_when_given(command, settings_class):
    for field in dataclasses.fields(settings_class):
        arguments = [command, "--" + field.name.replace("_", "-"), "x"]
        assert parser.parse_arguments(arguments) == (command, {field.name: "x"})


def test_the_help_agrees_with_the_library():
    assert set(parser.RESUMABLE_SETTINGS) == {*flowsim.Run.RESUMABLE, *GrokRun.RESUMABLE}
    assert tuple(KINDS) == parser.PLOT_KINDS
    assert commands.HANDLERS.keys() == parser.COMMANDS.keys()


@pytest.mark.parametrize(
    ("name", "text", "line", "expected_text"),
    [
        ("s.toml", "width = " + "[" * 10**5 + "]" * 10**5, "sweep s.toml --out o", "too deeply"),
        ("s.toml", "width = " + "{a = " * 10**5, "sweep s.toml --out o", "too deeply"),
        ("s.toml", "width" + ".a" * 10**5 + " = 1", "sweep s.toml --out o", "too deeply"),
        ("study.json", "[" * 10**5 + "]" * 10**5, "report .", "damaged"),
    ],
    ids=["lists", "tables", "keys", "json"],
)
def test_deep_nesting_gets_one_line(run_cli, working_directory, name, text, line, expected_text):
    (working_directory / name).write_text(text)
    assert expected_text in run_cli(line, 2)
