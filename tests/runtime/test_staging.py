"""Staged copies of expensive views: when they are chosen, and that they change no result."""

from pathlib import Path

import numpy as np
import pytest

import blockmm
from blockmm.formats.raw import RawSource
from blockmm.runtime.hardware import disks
from blockmm.util.tuning import TUNING
from tests.support.helpers import interrupt, relative_error

ROWS = np.random.default_rng(0).permutation(700)[:600]


@pytest.fixture
def values():
    values = np.random.default_rng(1).poisson(3, (700, 400)).astype(np.float32)
    np.save("x.npy", values)
    return values.astype(np.float64)


@pytest.fixture
def view_rate(monkeypatch):
    """A list of the one rate that every view is measured to have. At first, that is very slow."""
    rate = [1e5]
    monkeypatch.setattr(disks, "view_rate", lambda view, machine: rate[0])
    monkeypatch.setattr(TUNING, "min_seconds_to_try_alternatives", 1e-4)
    return rate


@pytest.fixture
def entries_read(monkeypatch):
    """A list that gets the size of each read from x.npy."""
    sizes, read = [], RawSource.read

    def counting(self, box, into):
        sizes.append(box.area if "x.npy" in self.name else 0)
        read(self, box, into)

    monkeypatch.setattr(RawSource, "read", counting)
    return sizes


def standardized(values):
    return (values - values.mean(0)) / values.std(0)


VIEWS = {
    "subset": (lambda x: x[ROWS], lambda x: x[ROWS]),
    "map": (lambda x: x.map(np.log1p), np.log1p),
    "subset of standardized": (
        lambda x: x.map(np.sqrt)[ROWS].standardize()[::-1, 10:],
        lambda x: standardized(np.sqrt(x)[ROWS])[::-1, 10:],
    ),
    "map of standardized": (lambda x: x.standardize().map(np.tanh), lambda x: np.tanh(standardized(x))),
}
TIGHT = {"host_memory": "2MB", "tile": (100, 100, 100), "devices": "cpu"}


@pytest.mark.parametrize("name", VIEWS)
def test_a_slow_view_is_decoded_once_and_resumes(values, view_rate, name):
    lazy, eager = VIEWS[name]

    def run():
        y = lazy(blockmm.open_matrix("x.npy"))
        return blockmm.matmul(y, y.T, "c.zarr", **TIGHT)

    interrupt(run, after=2)
    result = run()
    assert "decoded once" in repr(result.plan)
    assert result.stats.tiles_resumed == 2
    assert relative_error(result, eager(values) @ eager(values).T) < 1e-5
    assert sorted(path.name for path in Path().iterdir()) == ["c.zarr", "x.npy"]


def test_the_file_is_read_once_for_the_statistics_and_the_product(values, view_rate, entries_read):
    z = blockmm.open_matrix("x.npy").map(np.log1p).standardize()
    blockmm.matmul(z, z.T, "c.zarr", **TIGHT)
    np.testing.assert_allclose(z.mean, np.log1p(values).mean(0), rtol=1e-6)
    assert sum(entries_read) == values.size


def test_a_view_that_is_quick_or_is_read_once_is_not_copied(values, view_rate):
    y = blockmm.open_matrix("x.npy").map(np.log1p)
    assert blockmm.plan(y, y.T, **TIGHT).decoded_bytes == 4 * values.size
    assert not blockmm.plan(y, np.ones(400, np.float32), devices="cpu").decoded_bytes
    view_rate[0] = 1e12
    assert not blockmm.plan(y, y.T, **TIGHT).decoded_bytes
