"""A replaced file keeps its permissions, and a read-only file is never replaced."""

import errno
import os
import stat
import struct

import pytest

import flowsim
from flowsim.analysis.export import export_neurons
from flowsim.network.experiment import NetworkExperiment
from flowsim.support.outputs import write_atomically

SETTINGS = {"width": 2, "until": 1}
WRITERS = {
    "resume": lambda run, path: flowsim.resume(path, until=2),
    "simulate": lambda run, path: flowsim.simulate(out=path, overwrite=True, **SETTINGS),
    "save": lambda run, path: run.save(path, overwrite=True),
    "export": lambda run, path: export_neurons(run, path, overwrite=True),
    "plot": lambda run, path: flowsim.plots.plot(run, path, overwrite=True),
}
ACCESS_ACL = "system.posix_acl_access"
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")


@pytest.fixture(scope="module")
def run():
    return flowsim.simulate(**SETTINGS)


@pytest.fixture
def path(run, tmp_path):
    return run.save(tmp_path / "run.png")


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)  # noqa: PTH116, since `path` may be a descriptor


@pytest.mark.parametrize("mode", [0o600, 0o664], ids=oct)
@pytest.mark.parametrize("writer", WRITERS)
def test_the_mode_is_kept(run, path, writer, mode):
    path.chmod(mode)
    inode = path.stat().st_ino
    with path.open("rb"):  # so that the inode is not reused
        WRITERS[writer](run, path)
        assert path.stat().st_ino != inode
    assert get_mode(path) == mode


def test_a_new_file_gets_the_default_mode(path):
    (reference := path.with_name("reference")).touch()
    assert get_mode(path) == get_mode(reference)


def test_private_contents_are_never_in_a_more_readable_file(path, monkeypatch):
    path.chmod(0o600)
    leftover = path.with_name(f".{path.name}.partial")
    leftover.touch(0o666)
    modes = []
    for name in ("fchown", "fsync"):  # the first and the last call on the new file
        monkeypatch.setattr(os, name, lambda descriptor, *_: modes.append(get_mode(descriptor)))
    with leftover.open("rb") as reader:
        write_atomically(path, b"private")
        assert reader.read() == b""
    assert set(modes[:-1]) == {0o600}  # the last sync is the directory's


@requires_root
def test_the_owner_and_group_are_kept(path):
    os.chown(path, 1234, 5678)
    flowsim.resume(path, until=2)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


@requires_root
@pytest.mark.parametrize(("mode", "expected"), [(0o660, 0o600), (0o664, 0o644), (0o604, 0o600)])
def test_another_group_does_not_inherit_the_group_bits(path, monkeypatch, mode, expected):
    def refuse(*_):
        raise OSError(errno.EPERM, "")

    os.chown(path, -1, 5678)
    path.chmod(mode)
    monkeypatch.setattr(os, "fchown", refuse)
    write_atomically(path, b"new")
    assert get_mode(path) == expected


def test_an_access_control_list_is_kept_and_none_is_inherited(path):
    # Version 2; then (tag, permissions, id) for the owner, one user, the group, the mask, others.
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path.parent, "system.posix_acl_default", acl)
    except (OSError, AttributeError):
        pytest.skip("this file system has no access control lists")
    write_atomically(path, b"new")
    assert ACCESS_ACL not in os.listxattr(path)
    os.setxattr(path, ACCESS_ACL, acl)
    write_atomically(path, b"newer")
    assert os.getxattr(path, ACCESS_ACL) == acl


@pytest.mark.parametrize("writer", WRITERS)
def test_a_read_only_file_is_refused_before_any_work(run, path, monkeypatch, writer):
    path.chmod(0o444)
    contents = path.read_bytes()
    monkeypatch.setattr(NetworkExperiment, "job", None)
    with pytest.raises(flowsim.StoreError, match="read-only"):
        WRITERS[writer](run, path)
    assert path.read_bytes() == contents
    assert list(path.parent.iterdir()) == [path]


def test_a_read_only_run_is_refused_only_if_it_must_continue(tmp_path):
    settings = {"width": 2, "until": 1e6, "out": tmp_path}
    flowsim.ensemble(seeds=[0], **settings)
    flowsim.ensemble(seeds=[1], max_evaluations=20, **settings)
    for path in tmp_path.iterdir():
        path.chmod(0o444)
    assert flowsim.resume(tmp_path / "seed-0.h5").status == "horizon"
    assert len(flowsim.ensemble(seeds=[0, 2], **settings)) == 2
    with pytest.raises(flowsim.StoreError, match=r"seed-1\.h5 is read-only"):
        flowsim.ensemble(seeds=4, **settings)
    assert not (tmp_path / "seed-3.h5").exists()
