"""The tutorial in a real kernel, and the signature that editors use for completion."""

import inspect
from pathlib import Path

import nbformat
from nbclient import NotebookClient

import flowsim
from flowsim.network.keywords import Keywords

TUTORIAL = Path(__file__).parents[1] / "docs" / "tutorial.ipynb"
CHECK_CELL = """
from IPython.core.completer import provisionalcompleter

with provisionalcompleter():
    for line in ("flowsim.pl", "flowsim.simulate(wi"):
        print([item.text for item in get_ipython().Completer.completions(line, len(line))])
flowsim.support.progress._BAR_DELAY, flowsim.support.progress._BAR_SECONDS = 0, 0.001
flowsim.simulate(width=16);
"""


def test_the_tutorial_runs_and_shows_figures_progress_and_completions(tmp_path):
    notebook = nbformat.read(TUTORIAL, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CHECK_CELL))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    displayed = [output["data"] for output in outputs if "data" in output]
    assert sum("image/png" in data for data in displayed) == 3
    assert displayed[0]["text/plain"] == "<Run of S3 (order 6), width 128, τ = 0.1, seed 0: limit>"
    printed = "".join(output.get("text", "") for output in notebook.cells[-1].outputs)
    for expected_text in ("plots'", "'width='", "%|", "t = ", ", loss "):
        assert expected_text in printed
    assert (tmp_path / "tutorial-results" / "figure.pdf").read_bytes().startswith(b"%PDF")


def test_the_typed_signature_of_simulate_has_every_setting():
    code = flowsim.simulate.__code__
    explicit_names = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    settings = set(flowsim.Settings.get_names())
    assert settings - explicit_names == Keywords.__annotations__.keys() - explicit_names, (
        "update runs/keywords.py"
    )
    assert settings <= inspect.signature(flowsim.simulate).parameters.keys()
