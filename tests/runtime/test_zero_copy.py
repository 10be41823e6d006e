"""Cached files that CPU lanes multiply where they lie."""

import os
import subprocess
import sys
import time
from io import FileIO
from pathlib import Path

import numpy as np
import pytest

import blockmm
from blockmm.formats.raw import RawSource
from blockmm.kernels.calibration import calibrate
from blockmm.kernels.engine import Engine
from blockmm.runtime.hardware import discovery
from blockmm.util import page_cache
from blockmm.util.tuning import TUNING
from tests.support.helpers import integers, run_python, saved

X, V = integers((3000, 256)), integers(256, 1)
# The search for a short job's plan is short too, and whether it reaches a mapped one depends on the rates.
RATES = {"float32": 1e11, "float64": 5e10}


@pytest.fixture(autouse=True)
def path(monkeypatch):
    monkeypatch.setattr(TUNING, "min_bytes_to_measure", 1 << 20)
    monkeypatch.setattr(discovery, "calibrate", lambda cores: calibrate(cores)._replace(rates=RATES))
    path = Path(saved("x", X))
    with FileIO(path) as file, page_cache.window(file, 0, 1) as pages:
        if pages is None or not page_cache.is_mostly_cached(path):
            pytest.skip("this file system gives no leases, or does not say what is cached")
    return path


def is_mapped(result):
    return any(blocks.shape.is_mapped for blocks in result.plan.reading.blocks.values())


@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu"])
def test_a_cached_file_is_multiplied_without_a_read(path, monkeypatch, devices):
    monkeypatch.setattr(RawSource, "read", None)
    x, u = blockmm.open_matrix(path), integers(3000, 2)
    for a, b, tile, expected in (
        (x, V, (700, 256, 1), X @ V),
        (u, x, (1, 700, 256), u @ X),
        (x.T, x, (256, 700, 256), X.T @ X),
    ):
        result = blockmm.matmul(a, b, devices=devices, tile=tile)
        assert is_mapped(result)
        assert np.array_equal(result, expected)
        assert result.stats.bytes_read == pytest.approx(result.plan.bytes_read, rel=0.01)
    assert str(path.resolve()) not in Path("/proc/self/maps").read_text()


def test_parts_of_rows_are_mapped_unless_most_of_each_row_would_be_wasted(path):
    u = integers((5, 3000), 2)
    for width, is_worthwhile in ((100, True), (16, False)):
        for a, b, tile, expected in ((path, V, (700, width, 1), X @ V), (u, path, (5, 700, width), u @ X)):
            result = blockmm.matmul(a, b, devices="cpu", tile=tile)
            assert is_mapped(result) == is_worthwhile
            assert np.array_equal(result, expected)
            assert result.stats.bytes_read == pytest.approx(result.plan.bytes_read, rel=0.01)


def test_a_file_that_is_open_for_writing_is_read(path):
    with path.open("r+b"):
        result = blockmm.matmul(path, V)
    assert not is_mapped(result)
    assert np.array_equal(result, X @ V)


def test_a_file_that_is_opened_for_writing_during_the_run_is_read_from_then_on(path):
    writers = []
    result = blockmm.matmul(path, V, progress=lambda _: writers.append(path.open("r+b")))
    for writer in writers:
        writer.close()
    assert is_mapped(result)
    assert np.array_equal(result, X @ V)


def test_a_file_that_is_shortened_while_it_is_mapped_gives_an_error(path, monkeypatch):
    multiply, cutters = Engine.multiply, []

    def multiply_while_someone_cuts(*arguments):
        if not cutters:
            cutters.append(subprocess.Popen([sys.executable, "-c", "import os; os.truncate('x.npy', 200)"]))
            deadline = time.monotonic() + 30
            while "BREAKING" not in Path("/proc/locks").read_text() and time.monotonic() < deadline:
                time.sleep(0.01)
            assert path.stat().st_size > X.nbytes
        multiply(*arguments)

    def then_wait(*arguments):
        if cutters:
            cutters[0].wait()
        return zero_copy_view(*arguments)

    zero_copy_view = RawSource.zero_copy_view
    monkeypatch.setattr(Engine, "multiply", multiply_while_someone_cuts)
    monkeypatch.setattr(RawSource, "zero_copy_view", then_wait)
    with pytest.raises(blockmm.BlockmmError, match="changed or shortened"):
        blockmm.matmul(path, V, tile=(1000, 256, 1))
    assert cutters[0].wait() == 0


def test_files_are_not_mapped_for_gpus(path, virtual):
    virtual(1)
    assert not is_mapped(blockmm.matmul(path, V))


def test_a_file_that_is_not_cached_is_read(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    result = blockmm.matmul(path, V)
    assert not is_mapped(result)
    assert np.array_equal(result, X @ V)


WINDOWS = f"""
import re, numpy as np, blockmm
from pathlib import Path
from blockmm.runtime.hardware import rate_updates
from blockmm.runtime.hardware import discovery
rate_updates.correct_rate = lambda *given: None
discovery.calibrate = lambda cores, real=discovery.calibrate: real(cores)._replace(rates={RATES})
def resident(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024
np.save("large.npy", np.ones((50_000, 1024), np.float32))
for name in ("x.npy", "large.npy", "large.npy"):
    Path("/proc/self/clear_refs").write_text("5")
    before, x = resident("VmRSS"), blockmm.open_matrix(name)
    result = blockmm.matmul(x, np.ones(x.shape[1], np.float32), host_memory="40MB")
assert result.plan.reading.blocks["a"].shape.is_mapped
print(resident("VmHWM") - before)
"""


def test_mapped_pages_count_against_the_budget():
    finished = run_python("-c", WINDOWS)
    assert finished.returncode == 0, finished.stderr
    assert int(finished.stdout) <= 40_000_000
