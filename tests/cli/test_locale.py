"""Every command works in an ASCII locale, and no failure to print loses a result."""

import json
import os
import subprocess
import sys

import pandas as pd

import flowsim
from flowsim.cli.parser import COMMANDS

ASCII_LOCALE = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
RUN_COMMAND = [sys.executable, "-m", "flowsim", "run", "--width", "2", "--until", "1"]
COMMAND_LINES = [
    "run --group é.csv --width 2 --until 1 --out é.h5",
    "resume é.h5 --until 2",
    "inspect é.h5",
    "plot é.h5 --out é.svg",
    "export é.h5 --out neurons.csv",
    "group é.csv",
    "analyze é.h5",
    "predict --group S3",
    "ensemble --seeds 2 --width 2 --until 1 --out ensemble-é",
    "sweep study.toml --out study-é --workers 1",
    "report study-é",
    "view é.h5 --out é.html",
    "grok --modulus 5 --until 1",
]


def test_every_command_works_in_an_ascii_locale(tmp_path):
    (tmp_path / "é.csv").write_text(",ε,σ\nε,ε,σ\nσ,σ,ε\n", "utf-8")
    (tmp_path / "study.toml").write_text("# τ\nwidth = 2\nuntil = 1\nseeds = 2", "utf-8")
    (tmp_path / "named.toml").write_text('group = "é.csv"', "utf-8")
    script = """
import json, sys
from flowsim.cli import main
print(json.dumps([main(line.split()) for line in sys.argv[1:]]))
"""
    # An EncodingWarning shows a text file that is opened in the locale's encoding.
    warning_options = ["-X", "warn_default_encoding", "-W", "always::EncodingWarning"]
    command_lines = [*COMMAND_LINES, "sweep named.toml --out named"]
    result = subprocess.run(
        [sys.executable, *warning_options, "-c", script, *command_lines],
        cwd=tmp_path,
        env=ASCII_LOCALE,
        capture_output=True,
        encoding="ascii",
    )
    assert {line.split()[0] for line in COMMAND_LINES} == COMMANDS.keys()
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == [0] * len(COMMAND_LINES) + [2]
    assert result.stderr.endswith("set PYTHONUTF8=1\n")
    assert flowsim.__path__[0] not in result.stderr
    assert "\\u03c4" in result.stdout
    assert "δ" in (tmp_path / "study-é" / "summary.txt").read_text("utf-8")
    assert list(flowsim.load(tmp_path / "é.h5").element_name) == ["ε", "σ"]
    assert len(pd.read_csv(tmp_path / "neurons.csv")) == 2


def test_a_run_is_saved_without_stderr_and_with_a_broken_stdout(tmp_path):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [*RUN_COMMAND, "--out", tmp_path / "run.h5"]
    subprocess.run(command, stdout=write_end, preexec_fn=lambda: os.close(2))
    os.close(write_end)
    assert flowsim.load(tmp_path / "run.h5").status == "horizon"
