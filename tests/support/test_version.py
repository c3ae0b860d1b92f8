"""The version of a build names its commit, for every kind of checkout and without a tag."""

import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.version import Version

import flowsim

ROOT = Path(__file__).parents[2]


def run_command(directory, *command):
    return subprocess.check_output(command, cwd=directory, text=True).strip()


def run_git(directory, *arguments):
    return run_command(
        directory, "git", "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments
    )


@pytest.mark.parametrize("source", ["origin", "shallow", "archive", "copy"])
def test_a_build_names_its_commit(tmp_path, source):
    (origin := tmp_path / "origin").mkdir()
    for name in ("pyproject.toml", "setup.cfg", ".gitattributes"):
        shutil.copy(ROOT / name, origin)
    archival = (ROOT / ".git_archival.txt").read_text()
    if source == "archive" and "$Format" not in archival:
        pytest.skip("this copy is an archive itself")
    (origin / ".git_archival.txt").write_text(archival)
    run_git(origin, "init", "-q")
    run_git(origin, "add", ".")
    for _ in range(2):
        run_git(origin, "commit", "-qm", "A commit", "--allow-empty")
    run_git(tmp_path, "clone", "-q", "--depth=1", origin.as_uri(), "shallow")
    run_git(origin, "archive", "--prefix=archive/", "-o", "../archive.zip", "HEAD")
    shutil.unpack_archive(tmp_path / "archive.zip", tmp_path)
    shutil.copytree(origin, tmp_path / "copy", ignore=shutil.ignore_patterns(".git"))
    build = "import setuptools; setuptools.setup()"
    version = Version(run_command(tmp_path / source, sys.executable, "-c", build, "--version"))
    assert version > Version("0.1.0")
    if source != "copy":  # a plain copy does not record its commit
        assert version.local.startswith("g" + run_git(origin, "rev-parse", "HEAD")[:7])


def test_a_run_records_the_installed_version():
    run = flowsim.simulate(width=2, until=1)
    assert run.versions["flowsim"] == flowsim.__version__ == metadata.version("flowsim")
