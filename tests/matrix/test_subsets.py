"""Subsets by mask, position, step and label."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray
from bed_reader import to_bed

import blockmm
from blockmm import open_matrix
from blockmm.errors import BudgetError, InputError
from blockmm.formats.raw import RawSource
from blockmm.formats.zarr_source import ZarrSource
from blockmm.matrix import gather, queries
from blockmm.matrix.labels import PIECE_LENGTH
from tests.support.helpers import integers, interrupt, normal, product, saved
from tests.support.inputs import FORMS, write_zarr
from tests.support.reading import sample, standardised

X = sample((14, 9))


def random_key(chance, length):
    keys = [
        chance.random(length) < 0.6,
        chance.integers(-length, length, chance.integers(2 * length)) if length else [],
        np.sort(chance.permutation(length)[: length // 2 + 1]).astype(np.uint8),
        chance.permutation(length).tolist(),
        slice(None, None, chance.choice([-3, -1, 2])),
        slice(1, -1),
    ]
    return keys[chance.integers(len(keys))]


@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_numpys_subsets(form, tmp_path):
    whole = open_matrix(FORMS[form](X, tmp_path))
    chance = np.random.default_rng(0)
    for _ in range(4):
        matrix, expected = whole, X
        for _ in range(2):
            rows, columns = (random_key(chance, side) for side in expected.shape)
            matrix, expected = matrix[rows, columns].T, expected[rows][:, columns].T
            assert np.array_equal(matrix, expected)


@pytest.mark.parametrize("write", [saved, lambda _, x: x, lambda name, x: write_zarr(name, x, chunks=(7, 5))])
def test_runs_of_any_length_give_the_same_entries(write, monkeypatch):
    x = integers((60, 50))
    matrix = open_matrix(write("x", x))
    chance = np.random.default_rng(1)
    for _ in range(20):
        for name in (
            "_MAX_RECTANGLE_BYTES",
            "_MIN_RECTANGLE_BYTES",
            "_BYTES_PER_CALL",
            "_BYTES_PER_PARTIAL_ROW",
        ):
            monkeypatch.setattr(gather, name, 4 << int(chance.integers(9)))
        rows, columns = (random_key(chance, side) for side in x.shape)
        assert np.array_equal(matrix[rows, columns], x[rows][:, columns])


def test_vectors_conjugates_and_pandas_keys():
    assert np.array_equal(open_matrix(X[0])[[4, -1, 4]], X[0, [4, -1, 4]])
    complex_values = X + 1j * X[::-1]
    assert np.array_equal(open_matrix(complex_values).conj()[::-1].conj()[1::2], complex_values[::-1][1::2])
    for key in (pd.Series([5, 1]), pd.Index([5, 1]), pd.array([5, 1], "Int64"), range(5, 0, -4)):
        assert np.array_equal(open_matrix(X)[key], X[[5, 1]])
    assert np.array_equal(open_matrix(X)[pd.Series(X[:, 0] > 50, dtype="boolean")], X[X[:, 0] > 50])


def test_a_later_change_to_the_key_does_not_change_the_subset():
    key = np.array([3, 1])
    matrix = open_matrix(X)[key]
    key[0] = 0
    assert np.array_equal(matrix, X[[3, 1]])


def test_statistics_are_those_of_the_matrix_on_which_they_were_asked_for(device):
    x = normal((30, 8), dtype=float)
    matrix, rows = open_matrix(saved("x", x)), [4, 4, 29, 0, 7, 12]
    column = open_matrix(x[:, :1].copy())
    for subset, expected in [
        (matrix[rows].standardize(), standardised(x[rows])),
        (matrix.standardize()[rows, ::-1], standardised(x)[rows, ::-1]),
        (matrix[::-1].standardize(1)[rows], standardised(x[::-1].T).T[rows]),
        (
            matrix[rows].standardize(1, mean=np.arange(6), scale=False)[1::2],
            (x[rows].T - np.arange(6)).T[1::2],
        ),
        (column.standardize()[:, [0, 0, 0]], standardised(x)[:, [0, 0, 0]]),
    ]:
        assert np.allclose(blockmm.matmul(subset, subset.T, devices=device), expected @ expected.T)
        assert np.allclose(blockmm.matmul(subset.T, subset, devices=device), expected.T @ expected)
    assert not hasattr(matrix.standardize()[:, ::-1], "mean")


# Labels


def labelled():
    return open_matrix(pd.DataFrame(X, [f"r{row}" for row in range(14)], list("abcdefghi")))


def test_labels_select_and_are_kept():
    subset = labelled()[pd.Index(["r9", "r2", "r9"]), ["i", "a"]]
    assert np.array_equal(subset, X[[9, 2, 9]][:, [8, 0]])
    assert list(subset.T[["a"]].column_labels) == ["r9", "r2", "r9"]
    blockmm.matmul(subset.T, subset, "c.zarr")
    assert list(open_matrix("c.zarr").row_labels) == ["i", "a"]


@pytest.mark.parametrize("order", [1, -1])
def test_labels_of_many_pieces_are_found_and_stored(order):
    names = np.array([f"r{row}" for row in range(3 * PIECE_LENGTH)])
    wanted = names[5::2][::order]
    subset = open_matrix(pd.DataFrame({"a": np.arange(len(names), dtype=float)}, names))[wanted]
    result = blockmm.matmul(subset, np.ones((1, 1)), "c.zarr")
    assert np.array_equal(result[:, 0], np.arange(len(names))[5::2][::order])
    assert np.array_equal(open_matrix("c.zarr").row_labels, wanted)


def test_dates_and_numbered_labels_are_found():
    days = pd.date_range("2020-01-01", periods=14)
    matrix = open_matrix(xarray.DataArray(X, {"time": days, "level": np.arange(9) * 10}))
    for key in (["2020-01-04", "2020-01-02"], days[[3, 1]], list(days[[3, 1]])):
        assert np.array_equal(matrix[key, ["80"]], X[[3, 1], 8:])


def test_a_labelled_mask_must_be_in_the_matrixs_order(notices):
    mask = pd.Series(X[0] > 40, list("abcdefghi"))
    assert np.array_equal(labelled()[:, mask], X[:, mask])
    assert not notices()
    with pytest.raises(InputError, match="same labels in another order"):
        labelled()[:, mask[::-1]]
    with pytest.raises(InputError, match="same labels in another order"):
        open_matrix(X)[:, pd.Series(X[0]).sort_values() > 40]
    labelled()[:, mask.rename(str.upper)]
    assert "have different labels" in notices()


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (3, r"write \[3\]"),
        (np.s_[:, "a"], r"one of the columns .* write \['a'\]"),
        (np.s_[:, :, :], "one key for each side"),
        (np.s_["r1":], "give labels as a list"),
        (np.s_[::0], "cannot be 0"),
        (..., "not by Ellipsis"),
        ({1, 2}, "not by {1, 2}"),
        (X > 0, r"not by an array of shape \(14, 9\)"),
        ([[1, 2]], "list of lists"),
        ([True, False], "mask has 2 entries"),
        ([0, 14], "position 14 is out of range"),
        ([-15], "position -15 is out of range"),
        (np.array([2**64 - 1], np.uint64), "out of range"),
        ([2**70], "out of range"),
        (np.array([1.0]), "must be integers"),
        ([1, "r2"], "int, str"),
        (pd.array([True, None] * 7), "nothing missing"),
        (np.ma.masked_less(np.arange(3), 1), "masked entries"),
        (["r1", "x", "y"], "'x' is not among the labels of the rows .*, nor are 1 more"),
    ],
)
def test_bad_keys_are_refused(key, message):
    with pytest.raises(InputError, match=message):
        labelled()[key]


def test_labels_must_exist_and_be_unambiguous():
    with pytest.raises(InputError, match="have no labels"):
        open_matrix(X)[["a"]]
    with pytest.raises(InputError, match="more than one"):
        labelled()[[1, 1]][["r1"]]


# Reading


def recorded_reads(monkeypatch, source_type):
    boxes, read = [], source_type.read

    def record(self, box, into):
        boxes.append(box)
        read(self, box, into)

    monkeypatch.setattr(source_type, "read", record)
    return boxes


def test_reads_are_sorted_and_go_through_small_gaps_only(monkeypatch):
    x = integers((20_000, 16))
    boxes = recorded_reads(monkeypatch, RawSource)
    rows = [15_002, 7, 15_000, 3, 3]
    assert np.array_equal(open_matrix(saved("x", x))[rows, 1::2], x[rows, 1::2])
    assert boxes == [(range(3, 8), range(16)), (range(15_000, 15_003), range(16))]


@pytest.mark.parametrize("heights", [[40], [13, 27]])
def test_each_chunk_is_read_once_or_not_at_all(heights, monkeypatch):
    x = integers((40, 30))
    parts = np.split(x, np.cumsum(heights)[:-1])
    shards = [write_zarr(f"{number}.zarr", part, chunks=(5, 5)) for number, part in enumerate(parts)]
    matrix = open_matrix(shards if len(shards) > 1 else shards[0])
    boxes = recorded_reads(monkeypatch, ZarrSource)
    rows, columns = [24, 1, 17, 0, 39], [29, 2, 9]
    assert np.array_equal(matrix[rows, columns], x[rows][:, columns])
    assert sum(len(list(box.cut_on_grid((5, 5)))) for box in boxes) == 4 * 3


@pytest.mark.parametrize("memory", ["2MB", "64MB"])
def test_the_plans_traffic_is_exact(device, memory):
    x = integers((700, 500))
    chance = np.random.default_rng(0)
    rows, columns = chance.random(700) < 0.9, chance.permutation(500)[:250]
    subset, expected = open_matrix(saved("x", x))[rows, columns], x[rows][:, columns]
    result = blockmm.matmul(subset, subset.T, "c.zarr", devices=device, host_memory=memory)
    assert np.array_equal(result, product(expected, expected.T))
    assert result.stats.bytes_read == result.plan.bytes_read
    assert result.stats.bytes_uploaded == result.plan.bytes_uploaded


def test_small_integers_travel_as_stored(virtual):
    virtual()
    x = integers((200, 300), dtype=np.int8) % 3
    to_bed("x.bed", x)
    expected = standardised(x[::2, ::-3].astype(float))
    for path in (saved("x", x), "x.bed"):
        subset = open_matrix(path)[::2].standardize()[:, ::-3]
        result = blockmm.matmul(subset, subset.T, "c.zarr", overwrite=True)
        assert np.allclose(result, expected @ expected.T, atol=1e-3)
        assert result.plan.problem.a.item_bytes == result.plan.problem.a.panel_bytes == 1


def test_reordered_genotype_files_are_not_joined_as_whole_ones():
    x = integers((6, 5), dtype=np.int8) % 3
    for name in ("1", "2"):
        to_bed(f"{name}.bed", x, properties={"chromosome": ["1"] * 5})
    parts = [open_matrix(f"{name}.bed")[::-1] for name in ("1", "2")]
    assert np.array_equal(open_matrix(parts), np.vstack([x[::-1], x[::-1]]))


def test_index_arrays_count_in_the_budget():
    matrix = open_matrix(saved("x", X))[np.zeros(1_000_000, int)]
    assert queries.resident_bytes(matrix.view) == 8_000_000
    with pytest.raises(BudgetError):
        blockmm.matmul(matrix.T, matrix, host_memory="6MB")


# Resuming


def test_fingerprints_tell_subsets_apart_and_keep_their_form():
    matrix = open_matrix(saved("x", X))
    assert matrix[[2, 3, 4]].fingerprint() == matrix[2:5].fingerprint()
    assert matrix[::-1][::-1].fingerprint() == matrix.fingerprint()
    assert matrix[::2].fingerprint() == matrix[np.arange(14) % 2 == 0].fingerprint()
    assert matrix[[0, 2]].fingerprint() != matrix[[2, 0]].fingerprint()
    assert matrix[2:5, 1:].fingerprint()["view"] == "[2:5, 1:9] of (14, 9)"
    standard = matrix[[0, 5, 2]].standardize()[::-1]
    assert standard.fingerprint() != matrix[[2, 5, 0]].standardize().fingerprint()
    assert pickle.loads(pickle.dumps(standard)).fingerprint() == standard.fingerprint()


def test_only_the_same_subset_resumes(notices):
    x = integers((200, 20))
    saved("x", x)

    def run(rows):
        subset = open_matrix("x.npy")[rows]
        return blockmm.matmul(subset, subset.T, "c.zarr", tile=(16, 20, 16), devices="cpu")

    interrupt(lambda: run(np.s_[::2]))
    with pytest.raises(FileExistsError):
        run(np.s_[1::2])
    result = run(np.arange(0, 200, 2))
    assert np.array_equal(result, product(x[::2], x[::2].T))
    assert "resuming" in notices()


def test_durations_are_labels_and_not_positions():
    durations = np.array([1, 0], "m8[ns]")
    matrix = open_matrix(X[:2], row_labels=durations)
    assert np.array_equal(matrix[[durations[0]]], X[:1])
    with pytest.raises(InputError, match="only integers"):
        matrix[[durations[0], 0]]
