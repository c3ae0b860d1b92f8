"""The figure of one neuron through time, and names that the font cannot draw."""

import warnings

import numpy as np
from analysis.synthetic import make_five_neuron_run

import flowsim
from flowsim import plots


def test_trajectory_shows_the_shares_the_norm_and_the_commitment():
    run = make_five_neuron_run(arrays={"norms": np.arange(25.0).reshape(5, 5)})
    share_ax, norm_ax = plots.plot(run, kind="trajectory", neuron=1, delta=0.2).axes
    *shares, threshold, commitment = share_ax.lines
    np.testing.assert_array_equal([line.get_ydata() for line in shares], run.shares[:, 1].T)
    np.testing.assert_array_equal(norm_ax.lines[0].get_ydata(), run.norms[:, 1])
    assert threshold.get_ydata()[0] == 0.8
    assert commitment.get_xdata()[0] == run.commitments(0.2).log_time[1]


def test_missing_glyphs_give_no_warning(tmp_path, capfd, caplog):
    (tmp_path / "群.csv").write_text("0,1\n1,0\n")
    run = flowsim.simulate(str(tmp_path / "群.csv"), width=2, until=1)
    assert "群" in run.caption()
    with warnings.catch_warnings(action="error"):
        plots.plot(run, tmp_path / "figure.png", kind="trajectory")
    assert not capfd.readouterr().err
    assert not caplog.records
