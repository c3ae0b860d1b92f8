"""Corruption is always detected, and an I/O error is never reported as corruption."""

import errno
import io
import os
from pathlib import Path

import h5py
import numpy as np
import pytest

import flowsim
from flowsim.storage.format import encode_record
from flowsim.support.errors import InvalidFileError, StoreError


@pytest.fixture(scope="module")
def run():
    """A run with chunked weights, and with small arrays in their object headers."""
    return flowsim.simulate("S3", width=100, tau=0.3, until=1e4, train_fraction=0.8)


def get_contents(run):
    text = run.status, run.message, run.statistics, run.versions, run.settings.to_dict()
    return run.arrays, run.state, text


def is_refused(run, damaged, path):
    """Return whether `load` refuses the bytes `damaged`. If not, they must still give `run`."""
    path.write_bytes(damaged)
    try:
        loaded = flowsim.load(path)
    except InvalidFileError:
        return True
    np.testing.assert_equal(get_contents(loaded), get_contents(run))
    return False


def test_zeroed_blocks_and_flipped_bits_never_change_a_run(run, tmp_path):
    intact = bytes(encode_record(run))
    random = np.random.default_rng(0)
    refused_count = 0
    # Half of the offsets lie near the start, among the metadata.
    for offset in [*random.integers(len(intact), size=25), *random.integers(20_000, size=25)]:
        flipped = np.frombuffer(intact, np.uint8).copy()
        zeroed = flipped.copy()
        flipped[offset] ^= 1 << random.integers(8)
        zeroed[offset : offset + 4096] = 0
        refused_count += sum(
            is_refused(run, image, tmp_path / "run.h5") for image in (flipped, zeroed)
        )
    assert refused_count > 75


def test_a_chunk_that_is_zeroed_along_with_its_checksum_is_refused(run, tmp_path):
    image = bytearray(encode_record(run))
    with h5py.File(io.BytesIO(image)) as file:
        chunk = file["weights"].id.get_chunk_info(0)
    image[chunk.byte_offset : chunk.byte_offset + chunk.size] = bytes(chunk.size)
    assert is_refused(run, image, tmp_path / "run.h5")


def test_text_does_not_come_from_the_heap_that_has_no_checksum(run, tmp_path):
    image = bytearray(encode_record(run))
    heap = image.index(b"GCOL")
    image[heap + 16 : heap + 4096] = bytes(4080)
    assert not is_refused(run, image, tmp_path / "run.h5")


@pytest.mark.parametrize("error_number", [errno.ESTALE, errno.EIO])
def test_an_error_in_any_read_is_not_reported_as_damage(run, tmp_path, monkeypatch, error_number):
    class FailingStream(io.BytesIO):
        read_count = 0
        failing_read = None

        def readinto(self, buffer):
            FailingStream.read_count += 1
            if FailingStream.read_count == FailingStream.failing_read:
                raise OSError(error_number, os.strerror(error_number))
            return super().readinto(buffer)

    path = tmp_path / "run.h5"
    image = encode_record(run)
    path.touch()
    monkeypatch.setattr(Path, "open", lambda *_: FailingStream(image))
    flowsim.load(path)
    for failing_read in range(1, FailingStream.read_count + 1):
        FailingStream.read_count = 0
        FailingStream.failing_read = failing_read
        with pytest.raises(StoreError, match=os.strerror(error_number)) as caught:
            flowsim.load(path)
        assert "damaged" not in str(caught.value)
        assert not isinstance(caught.value, InvalidFileError)
