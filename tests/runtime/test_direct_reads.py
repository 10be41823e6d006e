"""Inputs that are not cached are read past the page cache, and come out the same."""

import errno
import io
import os
import subprocess
import sys

import numpy as np
import pytest

import blockmm
from blockmm.util import system
from tests.support.helpers import integers

A, B = integers((3001, 701), 1), integers((701, 5), 2)


@pytest.fixture
def direct_reads(monkeypatch):
    """The length of each. Every file counts as uncached, which on a real one would be a matter of timing."""
    fcntl = pytest.importorskip("fcntl")
    try:
        system.open_direct("probe", "w").close()
    except OSError:
        pytest.skip("this file system has no direct I/O")
    preadv, lengths = os.preadv, []

    def spy(descriptor, buffers, offset):
        count = preadv(descriptor, buffers, offset)
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            lengths.append(count)
        return count

    monkeypatch.setattr(os, "preadv", spy)
    monkeypatch.setattr(system, "is_cached", lambda file, offset: False)
    return lengths


def headerless(offset):
    with open("a.bin", "wb") as file:
        file.write(bytes(offset) + A.tobytes())
    return blockmm.open_matrix("a.bin", shape=A.shape, dtype=A.dtype, offset=offset)


@pytest.mark.parametrize(("offset", "is_direct"), [(0, True), (128, True), (4092, True), (3, False)])
def test_long_runs_are_read_directly_if_entries_line_up_with_pages(direct_reads, offset, is_direct):
    assert np.array_equal(blockmm.matmul(headerless(offset), B), A @ B)
    assert (sum(direct_reads) > 0.8 * A.nbytes) == is_direct


def test_a_refused_direct_read_is_made_plainly(direct_reads, monkeypatch):
    refusals = []

    def refuse(path, mode):
        refusals.append(path)
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(system, "open_direct", refuse)
    assert np.array_equal(blockmm.matmul(headerless(128), B), A @ B)
    assert refusals


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux")
@pytest.mark.parametrize("is_disk_instant", [False, True])
def test_an_uncached_page_is_told_from_a_cached_one(is_disk_instant, monkeypatch):
    if is_disk_instant:
        monkeypatch.setattr(system, "_RWF_NOWAIT", 0)  # The call waits, so the page always comes in time.
    headerless(0)
    with io.FileIO("a.bin") as file:
        assert system.is_cached(file, 1 << 20) is not False
        os.fsync(file.fileno())
        answers = []
        # The kernel may decline to drop a page.
        while len(answers) < 200 and not any(answers):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            answers.append(system.is_cached(file, (1 + len(answers) % 7) << 20) is False)
    assert any(answers) or subprocess.check_output(["stat", "-f", "-c", "%T", "."]).strip() in (
        b"tmpfs",
        b"overlayfs",
    )


def test_a_cached_file_is_not_read_from_the_disk(monkeypatch):
    opened = []
    monkeypatch.setattr(system, "open_direct", lambda path, mode: opened.append(path))
    assert np.array_equal(blockmm.matmul(headerless(128), B), A @ B)
    assert not opened
