"""The pages in Chromium: the controls are driven, and the numbers compared with the Python API's.

Loading plotly.js takes a second, so each test does everything that it can with one page.
"""

import os
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from explorer.pages import SAMPLE, make_grokked_run, make_large_run, write_small_study
from playwright.sync_api import sync_playwright

import flowsim
from flowsim.explorer import neurons
from flowsim.plots.style import get_class_colours
from flowsim.studies.results import read_results
from flowsim.support.times import format_time

DISPLAY_TOLERANCE = 7e-5  # four decimals, of a value that was rounded to 16 bits
# plotly.js 4.4 logs this for any pixel of an image under the mouse. The label is not affected.
HOVER_WARNING = "WARN: Invalid color specifier: Uint8ClampedArray"
# Optimising the scripts would cost more time than it saves in such short sessions.
BROWSER_ARGUMENTS = ["--disable-gpu", "--js-flags=--no-opt --no-maglev"]
MARKUP = "<b></script>%{x}"


class Explorer:
    """A browser tab that records every error, and every request for anything but the page."""

    def __init__(self, tab, path):
        self.tab = tab
        self.frame = tab
        self.path = path
        self.problems = []
        tab.on("pageerror", lambda error: self.problems.append(error.stack))
        tab.on("console", lambda message: self.problems.append(message.text))
        tab.on("request", self._record_request)

    def _record_request(self, request):
        if not request.url.startswith((self.path.as_uri(), "data:", "blob:")):
            self.problems.append(request.url)

    def open(self, page, fragment="", in_notebook=False):
        document = f"<meta charset=utf-8>{page._repr_html_()}" if in_notebook else page.html
        self.path.write_text(document, "utf-8")
        self.tab.goto("about:blank")
        self.tab.goto(self.path.as_uri() + fragment)
        self.frame = self.tab.frames[-1]
        self.frame.wait_for_selector("body[aria-busy=false]")

    def read_text(self, identifier):
        return self.frame.text_content(f"#{identifier}")

    def read_table(self, identifier):
        script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
        headings, *rows = self.frame.eval_on_selector_all(f"#{identifier} tr", script)
        return pd.DataFrame(rows, columns=headings)

    def read_traces(self, identifier):
        return self.frame.eval_on_selector(
            f"#{identifier}",
            """plot => plot.data.map(({ name, meta, x, y, z, line }) =>
                ({ name, meta, x: [...x ?? []], y: [...y ?? []], z, colour: line?.color }))""",
        )

    def locate_point(self, identifier, x, y):
        """Return the pixel of the data point (`x`, `y`) in the plot `identifier`."""
        return self.frame.eval_on_selector(
            f"#{identifier}",
            """(plot, [x, y]) => {
                plot.scrollIntoView({ block: "center" });
                const { xaxis, yaxis } = plot._fullLayout;
                const { left, top } = plot.getBoundingClientRect();
                return [left + xaxis._offset + xaxis.d2p(x), top + yaxis._offset + yaxis.d2p(y)];
            }""",
            [x, y],
        )

    def click_point(self, identifier, x, y):
        """Click the data point (`x`, `y`), and return the text that hovering over it showed."""
        pixel = self.locate_point(identifier, x, y)
        self.tab.mouse.move(*pixel)
        text = self.frame.text_content(f"#{identifier} .hovertext")
        self.tab.mouse.click(*pixel)
        return text


@pytest.fixture(scope="module")
def shared_explorer(tmp_path_factory):
    executable = shutil.which(os.environ.get("FLOWSIM_CHROMIUM", "chromium"))
    if executable is None:
        reason = "chromium is not on the PATH, and FLOWSIM_CHROMIUM names no other browser"
        (pytest.fail if os.environ.get("FLOWSIM_REQUIRE_BROWSER") else pytest.skip)(reason)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=BROWSER_ARGUMENTS)
        tab = browser.new_page(viewport={"width": 1366, "height": 768}, offline=True)
        yield Explorer(tab, tmp_path_factory.mktemp("browser") / "page.html")
        browser.close()


@pytest.fixture
def explorer(shared_explorer):
    shared_explorer.problems.clear()
    yield shared_explorer
    assert not [text for text in shared_explorer.problems if not text.startswith(HOVER_WARNING)]


def assert_displayed(texts, expected):
    numbers = [[float(part) for part in text.split(" to ")] for text in texts]
    np.testing.assert_allclose(np.squeeze(numbers), expected, rtol=0, atol=DISPLAY_TOLERANCE)


def test_controls_of_a_run(explorer):
    run = flowsim.load(SAMPLE)
    tab = explorer.tab
    explorer.open(run.view(), "#delta=0.1&neuron=4&frame=no-such-frame")
    table = explorer.read_table("class-table")
    assert list(table["class"]) == ["any class", *run.class_names]
    assert_displayed(table["ν"][1:], run.multiplicity(0.1)[-1])
    assert_displayed(table["bounds, t → ∞"][1:], np.transpose(run.multiplicity_bounds(0.1)))
    assert explorer.read_text("facts").startswith(f"Committed to {run.commitments(0.1)[4]};")
    assert f"at most {run.share_error[4]:.2g}" in explorer.read_text("facts")

    # The keyboard moves the cursor, and changes δ and the weighting.
    tab.press("#frame", "Home")
    for key in ("PageUp", "PageUp", "PageUp", "ArrowRight"):
        tab.keyboard.press(key)
    frame = int(tab.input_value("#frame"))
    assert 0 < frame < len(run.log_time) - 1
    for _ in range(2):
        tab.keyboard.press("Tab")
        tab.keyboard.press("ArrowDown")
    assert explorer.read_text("time") == f"t = {format_time(run.log_time[frame])}"
    by_energy = run.multiplicity(0.2, weight="energy")
    assert_displayed(explorer.read_table("class-table")["ν"][1:], by_energy[frame])
    curves = explorer.read_traces("curves")[:2]
    np.testing.assert_allclose([curve["y"] for curve in curves], by_energy.T, atol=1e-7)
    assert [curve["colour"] for curve in curves] == get_class_colours(2)

    # Sorting and selecting in the table.
    for _ in range(2):
        tab.press("#neuron-table th:nth-child(4) button", "Enter")
    order = np.argsort(-run.norms[frame])[:10]
    table = explorer.read_table("neuron-table")
    assert list(table["neuron"].astype(int)) == list(order)
    assert_displayed(table["its share"], run.shares[frame, order].max(axis=1))
    tab.press("#neuron-table tbody tr:nth-child(3) button", "Enter")
    neuron = order[2]
    *shares, norms = (trace["y"] for trace in explorer.read_traces("trajectory"))
    np.testing.assert_allclose(shares, run.shares[:, neuron].T, atol=2e-5)
    np.testing.assert_allclose(norms, run.norms[:, neuron], rtol=1e-5)

    # The weights are those of the stored time that the page names.
    times = [f"at t = {format_time(time)}" for time in run.checkpoint_log_time]
    checkpoint = times.index(explorer.read_text("weights-title").split("weights ")[1])
    assert abs(checkpoint - run.checkpoint_log_time.searchsorted(run.log_time[frame]) + 0.5) < 1
    weights = run.weights[checkpoint][:, [neuron]]
    *vectors, blocks = explorer.read_traces("weights")
    tolerance = 2e-5 * abs(weights).max()
    np.testing.assert_allclose([vector["y"] for vector in vectors], weights[:, 0], atol=tolerance)
    squares = np.nan_to_num(np.array(blocks["z"], float)) ** 2
    expected = flowsim.analyze(weights, run.group).shares[0]
    np.testing.assert_allclose([squares[:, 0].sum(), squares[:, 1:].sum()], expected, atol=1e-4)

    # Hovering names a neuron, and a click selects it.
    purity = run.shares[frame].max(axis=1)
    neuron = purity.argmin()  # the largest neurons overlap
    norm = run.norms[frame, neuron]
    text = explorer.click_point("scatter", purity[neuron], np.arcsinh(np.log10(norm)))
    assert text.startswith(f"neuron {neuron}norm {norm:.4f}")
    assert tab.input_value("#neuron") == str(neuron)
    neuron = int(explorer.click_point("heatmap", 0.5, 0).removeprefix("neuron "))
    assert explorer.read_text("trajectory-title").startswith(f"Neuron {neuron}:")
    assert run.commitments(0.2)[neuron].class_index == 0  # the top row
    tab.wait_for_url(f"**#delta=0.2&frame={frame}&weight=energy&neuron={neuron}")

    tab.uncheck("#class-1")
    assert [trace["name"] for trace in explorer.read_traces("curves")] == ["sign", "any class"]
    assert set(explorer.read_table("neuron-table")["largest class"]) == {"sign"}
    tab.check("#toggle-accuracy")
    np.testing.assert_array_equal(explorer.read_traces("accuracy")[0]["y"], run.accuracy)

    with tab.expect_download() as download:
        tab.press("#save-heatmap", "Enter")
    assert download.value.path().read_bytes().startswith(b"\x89PNG")

    tab.press("#play", "Enter")
    tab.wait_for_function("frame => document.getElementById('frame').value > frame", arg=frame + 1)
    tab.press("#play", "Enter")
    assert explorer.read_text("play") == "Play"


def test_names_stay_text_in_a_notebook(explorer, tmp_path):
    table = tmp_path / "<img src=x>&lt;.csv"
    table.write_text(f",e,{MARKUP}\ne,e,{MARKUP}\n{MARKUP},{MARKUP},e\n")
    observe = {MARKUP: lambda *_: 1.0}
    run = flowsim.simulate(str(table), width=3, until=1, observe=observe)
    run = flowsim.resume(run, weights=2 * run.final_weights, until=2, observe=observe)
    explorer.open(run.view(), in_notebook=True)
    frame = explorer.frame
    assert "<img src=x>&lt;" in run.caption()
    assert frame.text_content("h1") == run.caption()
    frame.check("#toggle-observers")
    assert explorer.read_text("observer-2-title") == f"Observer {MARKUP}"
    assert frame.locator("#weights .xtick").all_text_contents() == ["e", MARKUP[:8] + "…"]
    assert MARKUP in " ".join(explorer.read_table("settings")["value"])
    assert frame.locator("b, img").count() == 0
    assert "edit" in explorer.read_text("curves")
    frame.uncheck("#toggle-edits")
    assert "edit" not in explorer.read_text("curves")


def test_sample_of_weighted_neurons_in_56_classes(explorer, monkeypatch):
    monkeypatch.setattr(neurons, "_MAX_NEURONS", 20)
    run = make_large_run("C113", 200, 3)
    counts = np.arange(1, 201)
    run = replace(run, arrays=run.arrays | {"counts": counts}, status="unfinished")
    explorer.open(run.view(neuron=199))
    assert "unfinished" in explorer.read_text("status")
    assert "of the 200 neurons" in explorer.read_text("notes")
    assert_displayed(explorer.read_table("class-table")["ν"][1:], run.multiplicity()[-1])
    colours = [trace["colour"] for trace in explorer.read_traces("curves")]
    assert colours[:-1] == get_class_colours(56)
    assert explorer.read_text("facts").endswith("represents 200.")
    explorer.tab.fill("#neuron", "1")
    explorer.tab.keyboard.press("Enter")
    assert "--neuron 1." in explorer.read_text("neuron-notice")
    assert explorer.tab.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_study_agrees_with_its_report(explorer, tmp_path):
    tab = explorer.tab
    flowsim.report(write_small_study(tmp_path), figures=False)
    explorer.open(flowsim.view(tmp_path), "#delta=0.1")
    assert explorer.read_text("status").endswith("10 limit, 1 unfinished, 1 missing.")
    verdicts = pd.read_csv(tmp_path / "verdicts.csv")
    table = explorer.read_table("verdict-table")
    assert list(table.iloc[:, 2]) == list(
        verdicts.measured_verdict + ": " + verdicts.measured_evidence
    )
    assert list(table.iloc[:, 3]) == list(verdicts.verdict + ": " + verdicts.evidence)

    tab.select_option("#x", "tau")
    tab.select_option("#class", "standard")
    rows = pd.read_csv(tmp_path / "multiplicities.csv")
    rows = rows.query("delta == 0.1 and width == 80 and `class` == 'standard'")
    table = explorer.read_table("mean-table")
    assert list(table["runs"]) == ["3 of 3", "1 of 3"]
    assert_displayed(table["mean"], rows["mean"])
    assert_displayed(table["95% interval"], rows[["ci_low", "ci_high"]])
    traces = {trace["meta"]: trace for trace in explorer.read_traces("study")}
    assert traces["mean"]["x"] == [0.1, 0.2]
    np.testing.assert_allclose(traces["mean"]["y"], rows["mean"], atol=1e-7)
    assert_displayed(table["wide model"], traces["model"]["y"])

    tab.select_option("#where-width", "320")
    tab.select_option("#weight", "logit")
    (cell,) = [
        cell
        for cell in read_results(tmp_path).cells
        if (cell.settings["width"], cell.settings["tau"]) == (320, 0.1)
    ]
    expected = np.array([run.multiplicity(0.1, weight="logit")[-1] for run in cell.runs()])
    assert_displayed(explorer.read_table("mean-table")["mean"][:1], expected[:, 1].mean())
    points = explorer.read_traces("study")[0]
    seed = abs(expected[:, 1] - expected[:, 1].mean()).argmax()  # the other two may overlap
    assert f"seed {seed}" in explorer.click_point("study", points["x"][seed], expected[seed, 1])
    assert explorer.read_text("run-title") == f"Curves of seed {seed}, m = 320, τ = 0.1"
    last_values = [trace["y"][-1] for trace in explorer.read_traces("run")[:2]]
    np.testing.assert_allclose(last_values, expected[seed], atol=2e-5)


def test_transformer(explorer):
    run = make_grokked_run()
    explorer.open(run.view())
    assert f"grokking point: {run.metrics().point}" in explorer.read_text("accuracy")
    np.testing.assert_array_equal(explorer.read_traces("accuracy")[1]["y"], run.validation_accuracy)
    np.testing.assert_array_equal(explorer.read_traces("ranks")[0]["y"], run.update_rank[:, 0])
    assert explorer.read_traces("frequencies")[0]["y"] == list(run.single_frequency()[-1])
    explorer.tab.select_option("#delta", "0.2")
    explorer.click_point("accuracy", 600, run.validation_accuracy[6])
    assert explorer.read_text("time") == "step 600"
    assert explorer.read_traces("frequencies")[0]["y"] == list(run.single_frequency(0.8)[6])
