"""Staged copies of expensive views: when they are chosen, and that they change no result."""

import errno
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse.linalg

import blockmm
from blockmm.formats.raw import RawSource
from blockmm.runtime.hardware import disks
from blockmm.util import system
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
    monkeypatch.setattr(disks, "_IN_MEMORY", ())  # wherever this machine has its temporary folder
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


@pytest.mark.parametrize("order", ["C", "F"])
def test_an_operator_decodes_once_and_keeps_its_bits(values, view_rate, entries_read, order):
    np.save("x.npy", np.asarray(values, np.float32, order))
    v = np.linspace(-1, 1, 400, dtype=np.float32)
    products = {}
    for view_rate[0] in (1e5, 1e12):
        z = blockmm.open_matrix("x.npy")[ROWS].map(np.log1p).standardize()
        with blockmm.operator(z, host_memory="1MB", devices="cpu") as operator:
            first = operator.gram(v)
            entries_read.clear()
            products[view_rate[0]] = operator.gram(v)
            # Bands of a file in Fortran order are slow to read however quick the view is.
            assert (sum(entries_read) == 0) == (view_rate[0] == 1e5 or order == "F")
            np.testing.assert_array_equal(products[view_rate[0]], first)
    np.testing.assert_array_equal(*products.values())
    expected = standardized(np.log1p(values[ROWS]))
    assert relative_error(first, expected.T @ (expected @ v)) < 1e-5


def test_a_full_disk_leaves_an_operator_decoding(values, view_rate, monkeypatch, notices):
    write_at = system.write_at

    def write_one_band(file, offset, data):
        if offset:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_at(file, offset, data)

    monkeypatch.setattr(system, "write_at", write_one_band)
    y = blockmm.open_matrix("x.npy").map(np.log1p)
    with blockmm.operator(y, host_memory="1MB", devices="cpu") as operator:
        for _ in range(2):
            assert relative_error(operator @ np.ones(400, np.float32), np.log1p(values).sum(1)) < 1e-6
    assert notices().count("No space left") == 1


def test_an_svd_in_memory_says_that_it_stages(view_rate, entries_read):
    random = np.random.default_rng(2)
    values = np.exp(random.standard_normal((2500, 3)) @ random.standard_normal((3, 1500)), dtype=np.float32)
    np.save("x.npy", values)
    factors = blockmm.svd(blockmm.open_matrix("x.npy").map(np.log), k=2, host_memory="12MB", devices="cpu")
    assert "decoded once" in repr(factors.plan)
    assert factors.passes > 2
    assert sum(entries_read) == values.size
    expected = scipy.sparse.linalg.svds(np.log(values), 2, return_singular_vectors=False)
    np.testing.assert_allclose(factors.s, np.sort(expected)[::-1], rtol=1e-4)
