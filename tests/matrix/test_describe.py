"""`describe` against pandas and exact arithmetic, and the reads that it saves `standardize`."""

import statistics
import tracemalloc

import ml_dtypes
import numpy as np
import pandas
import pytest

import blockmm
from blockmm.errors import BudgetError, InputError, StorageError
from blockmm.formats.raw import RawSource

COLUMNS = ["count", "nonzero", "sum", "mean", "var", "min", "max"]


def reference(values, axis):
    frame = pandas.DataFrame(values.astype(np.float64) if axis == 0 else values.astype(np.float64).T)
    nonzero = (frame.fillna(0) != 0).sum()
    columns = frame.count(), nonzero, frame.sum(), frame.mean(), frame.var(ddof=0), frame.min(), frame.max()
    return pandas.DataFrame(dict(zip(COLUMNS, columns, strict=True)))


def stored(values):
    np.save("x.npy", values)
    return blockmm.open_matrix("x.npy")


@pytest.fixture
def entries_read(monkeypatch):
    """A list that gets the size of each read from a plain file."""
    sizes, read = [], RawSource.read
    monkeypatch.setattr(
        RawSource, "read", lambda self, box, into: sizes.append(box.area) or read(self, box, into)
    )
    return sizes


@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", ml_dtypes.bfloat16, "f4", "f8"])
@pytest.mark.parametrize(("shape", "budget"), [((700, 600), None), ((700, 90), "300kB"), ((900, 3), None)])
def test_it_agrees_with_pandas(dtype, shape, budget):
    random = np.random.default_rng(0)
    values = random.poisson(1.5, shape).astype(dtype)
    if values.dtype.kind not in "biu":
        values[random.random(shape) < 0.1] = values[:, 1] = values[2] = np.nan
    x = blockmm.open_matrix(values) if dtype is ml_dtypes.bfloat16 else stored(values)
    for axis in (0, 1):
        found = x.describe(axis, host_memory=budget)
        pandas.testing.assert_frame_equal(found, reference(values, axis), rtol=1e-12)
        pandas.testing.assert_frame_equal(x.T.describe(axis - 1, host_memory=budget), found)


@pytest.mark.parametrize(("mean", "spread"), [(1e9, 1e-3), (1e150, 1e145), (1e-150, 1e-152)])
def test_a_large_mean_does_not_cancel_the_variance(mean, spread):
    values = mean + spread * np.random.default_rng(1).standard_normal((3000, 40))
    values[:, 1] = 0.1
    found = stored(values).describe(host_memory="200kB")
    assert found["var"][0] == pytest.approx(statistics.pvariance(values[:, 0].tolist()), rel=1e-5, abs=0)
    assert (found["mean"][1], found["var"][1]) == (0.1, 0)


def test_infinities_and_overflowing_sums():
    values = np.array([[np.inf, 1e308, np.inf], [1, 1e308, -np.inf], [2, 1e308, 0]])
    found = stored(values).describe()
    np.testing.assert_array_equal(found["sum"], [np.inf, np.inf, np.nan])
    np.testing.assert_array_equal(found["mean"], [np.inf, 1e308, np.nan])
    np.testing.assert_array_equal(found["var"], [np.nan, 0, np.nan])


def test_labels_text_vectors_and_empty_matrices():
    frame = pandas.DataFrame([[1.0, 2], [3, 6], [5, 1]], list("abc"), ["p", "q"])
    frame.to_csv("x.csv")
    x = blockmm.open_matrix("x.csv")
    assert x.describe()["sum"].to_dict() == {"p": 9, "q": 9}
    assert x[1:].describe(1)["max"].to_dict() == {"b": 6, "c": 5}
    assert blockmm.open_matrix(np.arange(4)).describe().to_numpy().tolist() == [[4, 3, 6, 1.5, 1.25, 0, 3]]
    assert x[:0].describe()["count"].tolist() == [0, 0]
    assert x[:0].describe(1).shape == (0, 7)


def test_the_budget_holds_and_progress_is_told():
    x = stored(np.ones((4000, 1000), np.float32))
    x[:2].describe()  # imports
    told = []
    tracemalloc.start()
    x.describe(host_memory="3MB", progress=told.append)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e6
    assert len(told) > 3
    assert told == sorted(told)
    assert told[-1] == (4_000_000, 4_000_000)
    with pytest.raises(BudgetError, match="the least that works") as refusal:
        x.describe(1, host_memory="100kB")
    assert len(x.describe(1, host_memory=str(refusal.value).rpartition(" is ")[2])) == 4000


def test_what_cannot_be_described_is_refused():
    with pytest.raises(InputError, match="only real matrices can be described"):
        blockmm.open_matrix(np.ones((2, 2), complex)).describe()
    with pytest.raises(InputError, match="axis is 2"):
        blockmm.open_matrix(np.ones((2, 2))).describe(2)


@pytest.mark.parametrize("chosen", [slice(None), slice(3, 9), [7, 2, 2, 11]])
@pytest.mark.parametrize("missing", [None, np.nan])
def test_standardizing_described_columns_reads_nothing(entries_read, chosen, missing):
    values = np.random.default_rng(2).normal(5, 2, (50, 12))
    values[4, 7] = np.nan
    y = stored(values)[1:]
    values = values[1:, chosen]
    table = y.describe()
    table.iloc[:] = 0  # The table shares nothing with the cache.
    assert sum(entries_read) == y.shape[0] * 12
    entries_read.clear()
    z = y[:, chosen].standardize(missing=missing)
    mean, deviation = (np.mean, np.std) if missing is None else (np.nanmean, np.nanstd)
    np.testing.assert_allclose(z.mean, mean(values, 0), rtol=1e-13)
    np.testing.assert_allclose(z.scale, deviation(values, 0), rtol=1e-13)
    pandas.testing.assert_frame_equal(y[:, chosen].describe(), reference(values, 0))
    assert not entries_read


def test_the_cache_serves_no_other_entries():
    values = np.random.default_rng(3).integers(0, 4, (30, 8)).astype(float)
    x = stored(values)
    x[:, :6].describe()
    np.testing.assert_allclose(x[1:, :6].standardize().mean, values[1:, :6].mean(0))
    np.testing.assert_allclose(x[:, 4:].standardize().mean, values[:, 4:].mean(0))
    np.testing.assert_allclose(x[:, :6].standardize(1).mean, values[:, :6].mean(1))
    without_threes = np.nanmean(np.where(values == 3, np.nan, values), 0)
    np.testing.assert_allclose(x[:, :6].standardize(missing=3).mean, without_threes[:6])
    np.testing.assert_allclose(x[:, :6].standardize().describe()["mean"], 0, atol=1e-12)
    np.save("x.npy", values + 1)
    with pytest.raises(StorageError, match="was changed"):
        x[:, :6].describe()
    in_memory = blockmm.open_matrix(values)
    in_memory.describe()
    values += 1
    np.testing.assert_allclose(in_memory.standardize().mean, values.mean(0))
