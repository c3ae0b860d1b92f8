import pytest

from flowsim.support.registry import EXPERIMENTS


@pytest.fixture
def control_directory(tmp_path, monkeypatch):
    """Register `stub.StubExperiment` as the network, and return the directory that controls it."""
    monkeypatch.setitem(EXPERIMENTS, "network", "studies.stub:StubExperiment")
    directory = tmp_path / "control"
    directory.mkdir()
    monkeypatch.setenv("STUB_CONTROL", str(directory))
    return directory
