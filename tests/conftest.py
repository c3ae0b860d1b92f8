"""Fixtures that decide which jobs use the compiled kernels."""

import math

import pytest

from flowsim.flow.cpu import loading


@pytest.fixture(autouse=True, scope="session")
def isolate_jobs():
    """Decide by each job's own size, so that no result depends on the order of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "_TOTAL_WORK", math.inf)
        yield


@pytest.fixture
def use_kernels(monkeypatch):
    """Use the kernels for short jobs too."""
    monkeypatch.setattr(loading, "_LOADING_WORK", -1)
