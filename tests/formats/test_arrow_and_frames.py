"""What is particular to Parquet, Arrow, pandas and polars: types, indexes, groups of rows and their cost."""

import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import blockmm
from blockmm import open_matrix
from blockmm.errors import BlockmmError, InputError, StorageError
from blockmm.formats.files import digest
from blockmm.util.geometry import Box
from tests.support.reading import assert_opens_as, sample

X = sample((12, 6))
GAPPY = np.where(X > 80, np.nan, X).astype(np.float32)

FRAMES = {
    "nullable": lambda: pd.DataFrame(GAPPY).convert_dtypes(),
    "objects": lambda: pd.DataFrame(GAPPY).astype({2: object}),
    "series of vectors": lambda: pd.Series(list(GAPPY)),
    "column of vectors": lambda: pd.DataFrame({"n": range(12), "v": list(GAPPY)}),
    "polars": lambda: pl.DataFrame(GAPPY).fill_nan(None),
    "polars arrays": lambda: pl.DataFrame({"name": [*"abcdefghijkl"], "v": GAPPY}),
    "polars lists": lambda: pl.Series(GAPPY.tolist()),
    "pyarrow": lambda: pa.table({"v": list(GAPPY)}),
}


@pytest.mark.parametrize("kind", FRAMES)
def test_frames(kind):
    assert np.array_equal(open_matrix(FRAMES[kind]()), GAPPY, equal_nan=True)


def test_frames_of_mixed_columns():
    frame = pd.DataFrame({"name": ["p", "q"], "flag": [True, False], "n": [3, 4]})
    for table in (frame, pl.DataFrame(frame.to_dict("list"))):
        matrix = open_matrix(table)
        assert np.asarray(matrix).tolist() == [[1, 3], [0, 4]]
        assert (matrix.row_labels.tolist(), matrix.column_labels.tolist()) == (["p", "q"], ["flag", "n"])
    with pytest.raises(InputError, match="'n' in the DataFrame holds 'x' in row 1"):
        open_matrix(frame.assign(n=[3, "x"]))
    with pytest.raises(InputError, match="no vector of 2 numbers in row 1"):
        open_matrix(pd.Series([[1, 2], [3]]))


def test_parquet_columns(notices):
    pq.write_table(pa.table({"id": [7, 8], "a": [1, None], "b": [0.5, 2], "note": ["x", "x"]}), "t.parquet")
    assert_opens_as(np.array([[1, 0.5], [np.nan, 2]]), "t.parquet")
    assert open_matrix("t.parquet").row_labels.tolist() == [7, 8]
    assert "'id' is taken as the labels" in notices()
    assert "the columns 'note'" in notices()
    fixed = pa.FixedSizeListArray.from_arrays(X.astype("f2").ravel(), 6)
    pq.write_table(pa.table({"v": fixed, "w": [*X[:9].tolist(), None, [1], X[0].tolist()]}), "v.parquet")
    assert_opens_as(X.astype("f2"), "v.parquet:v")
    with pytest.raises(InputError, match=r"'v' \(12 × 6\), 'w' \(12 × 6\)"):
        open_matrix("v.parquet")
    with pytest.raises(StorageError, match="no vector of 6 numbers in row 9"):
        np.asarray(open_matrix("v.parquet:w"))


@pytest.mark.parametrize(
    ("index", "columns", "labels"),
    [
        (pd.RangeIndex(3), {}, None),
        (pd.RangeIndex(7, 1, -2), {}, [7, 5, 3]),
        (pd.RangeIndex(3, name="n"), {"id": [*"abc"]}, [0, 1, 2]),
        (pd.RangeIndex(3), {"category_id": [7, 8, 9], "id": [*"abc"]}, [*"abc"]),
        (pd.RangeIndex(3), {"category_id": [7, 7, 9], "doc_id": [4, 5, 6]}, [4, 5, 6]),
        ([3, 4, 7], {"category_id": [7, 7, 9], "title": [*"abc"]}, [*"abc"]),
        ([3, 4, 7], {}, [3, 4, 7]),
        ([*"pqr"], {"title": [*"abc"]}, [*"pqr"]),
    ],
)
def test_which_labels_parquet_has(index, columns, labels):
    for numbers in ({"v": list(X[:3])}, dict(zip("uvwxyz", X[:3].T, strict=True))):
        pd.DataFrame(columns | numbers, index).to_parquet("x.parquet")
        assert_opens_as(X[:3], "x.parquet")
        assert np.array_equal(open_matrix("x.parquet").row_labels, labels)


def test_a_range_that_a_slice_left_behind_gives_no_labels():
    pq.write_table(pa.table(pd.DataFrame(X, range(1, 13)))[2:], "x.parquet")
    assert open_matrix("x.parquet").row_labels is None


def test_categories_as_labels():
    names = pl.Series([*"cab"], dtype=pl.Categorical)
    pl.DataFrame({"name": names, "v": X[:3]}).write_ipc("x.arrow")
    assert open_matrix("x.arrow").row_labels.tolist() == [*"cab"]


def test_the_labels_of_shards_come_from_one_column(notices):
    frame = pd.DataFrame({"title": [*"ABCDEFGHIJKK"], "url": [*"abcdefghijkl"], "v": list(X)})
    for index, rows in enumerate([[], [0, 1], [2, 3, 7], [10, 11]]):
        frame.iloc[rows].to_parquet(f"{index}.parquet")
    for source in ("[012].parquet", "[012].parquet:v"):
        assert_opens_as(X[[0, 1, 2, 3, 7]], source)
        assert open_matrix(source).row_labels.tolist() == [*"ABCDH"]
    assert not notices()
    assert open_matrix("*.parquet").row_labels is None
    assert "different columns ('title', 'url')" in notices()


def test_no_level_of_an_index_is_taken_as_numbers(notices):
    index = pd.MultiIndex.from_product([[*"abcd"], [2019, 2020, 2021]], names=["country", "year"])
    pd.DataFrame(X, index).add_prefix("s").to_parquet("t.parquet")
    assert_opens_as(X, "t.parquet")
    assert "the columns 'year'" in notices()


def test_one_large_row_group_is_decoded_within_the_budget():
    x = sample((40_000, 128))
    pq.write_table(pa.table({"v": pa.FixedSizeListArray.from_arrays(x.ravel(), 128)}), "x.parquet")
    pool, before = pa.proxy_memory_pool(pa.default_memory_pool()), pa.default_memory_pool()
    pa.set_memory_pool(pool)
    try:
        result = blockmm.matmul("x.parquet", np.ones(128, np.float32), "c.npy", host_memory="20MB")
    finally:
        pa.set_memory_pool(before)
    assert np.array_equal(result, x.sum(1))
    assert 0 < pool.max_memory() < x.nbytes / 2


def vectors(x):
    return pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])


def write_arrow(table, rows=None, new=pa.ipc.new_file, compression=None):
    with new("x.arrow", table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, rows)


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_one_large_arrow_batch_is_read_within_the_budget(new):
    x = sample((40_000, 128))
    write_arrow(pa.table({"v": vectors(x)}), new=new)
    result = blockmm.matmul("x.arrow", np.ones(128, np.float32), "c.npy", host_memory=x.nbytes * 3 // 4)
    assert np.array_equal(result, x.sum(1))


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_any_rows_of_an_arrow_file_that_has_categories(new, compression):
    names = [f"r{row}" for row in range(12)]
    columns = {"name": pa.array(names).dictionary_encode()} | dict(zip("abcdef", X.T, strict=True))
    write_arrow(pa.table(columns), 5, new, compression)
    matrix = pickle.loads(pickle.dumps(open_matrix("x.arrow")))
    for start in range(12):
        assert np.array_equal(matrix[start : start + 4, 1:3], X[start : start + 4, 1:3])
    assert matrix.row_labels.tolist() == names


def test_a_parquet_footer_is_parsed_once(monkeypatch):
    pd.DataFrame(X).to_parquet("x.parquet", row_group_size=1)
    parses = []
    original = pq.ParquetFile.__init__

    def counting(self, source, *, metadata=None, **options):
        parses.append(metadata is None)
        original(self, source, metadata=metadata, **options)

    monkeypatch.setattr(pq.ParquetFile, "__init__", counting)
    matrix = open_matrix("x.parquet")
    for row in range(12):
        assert np.array_equal(matrix.read(Box(range(row, row + 1), range(6))), X[row : row + 1])
    assert len(parses) > 12
    assert sum(parses) == 1


def test_a_read_of_a_stream_passes_over_the_earlier_batches(monkeypatch):
    write_arrow(pa.table({"v": vectors(X)}), 1, pa.ipc.new_stream)
    matrix = open_matrix("x.arrow")
    readers = []
    original = pa.ipc.open_stream

    def recording(*arguments, **options):
        readers.append(original(*arguments, **options))
        return readers[-1]

    monkeypatch.setattr(pa.ipc, "open_stream", recording)
    assert np.array_equal(matrix[11:], X[11:])
    assert sum(reader.stats.num_record_batches for reader in readers) == 2


def test_a_ragged_column_is_refused_though_its_first_list_is_empty():
    table = pa.table({"v": [[], [1.0, 2.0], [3.0, 4.0]]})
    pq.write_table(table, "x.parquet")
    write_arrow(table)
    for source in ("x.parquet", "x.arrow", table, table.to_pandas(), pl.from_arrow(table)):
        with pytest.raises(BlockmmError, match="no vector of 2 numbers in row 0"):
            np.asarray(open_matrix(source))


def test_lists_of_text_and_records_are_no_vectors():
    table = pa.table({"tags": [["a"], ["b"]], "about": [{"n": 1}, {"n": 2}], "v": vectors(X[:2])})
    pq.write_table(table, "x.parquet")
    for source in ("x.parquet", table, pl.from_arrow(table)):
        assert_opens_as(X[:2], source)


def test_the_fingerprint_has_the_columns_that_are_data():
    pq.write_table(pa.table({"id": [7, 8], "a": [1, 2], "b": [3, 4]}), "x.parquet")
    for row_labels, data in [(None, digest(["a", "b"])), (False, digest(["id", "a", "b"])), ("a", "b")]:
        assert open_matrix("x.parquet", row_labels=row_labels).fingerprint()["array"] == data


@pytest.mark.parametrize("other", [[0.5, 1.5], [1, None], np.uint64([1, 2])])
def test_integers_that_lose_digits_get_a_notice(notices, caplog, other):
    table = pa.table({"a": other, "stamp": [2**53 + 1, 3]})
    pq.write_table(table, "x.parquet")
    for source in ("x.parquet", table, pl.from_arrow(table)):
        caplog.clear()
        np.asarray(open_matrix(source))
        assert "'stamp' has integers past 2**53" in notices()


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        ([[1e40]], "float32"),
        ([[1e-60]], "float32"),
        ([[1.5]], "int8"),
        (pd.Series([Decimal("1e400")]), None),
        (pd.Series([Decimal("1e-400")]), None),
    ],
)
def test_a_number_that_leaves_its_types_range_gets_a_notice(notices, source, dtype):
    open_matrix([[0.1, 0, np.inf, np.nan]], dtype="float32")
    open_matrix(pd.Series([Decimal("0.1"), Decimal(0), Decimal("inf")]))
    assert not notices()
    open_matrix(source, dtype=dtype)
    assert "has numbers" in notices()


def test_a_footer_that_outgrows_the_budget_is_refused_with_one_that_works(tmp_path):
    values = np.arange(400 * 50, dtype=np.float64).reshape(400, 50) / 7
    pd.DataFrame(values).add_prefix("x").to_parquet(tmp_path / "x.parquet", row_group_size=2)
    with pytest.raises(blockmm.BlockmmError, match=r"the least that works is ([\d.]+ MB)") as refusal:
        blockmm.matmul(tmp_path / "x.parquet", np.ones(50), devices="cpu", host_memory="8MB")
    enough = str(refusal.value).rpartition(" is ")[2]
    sums = blockmm.matmul(tmp_path / "x.parquet", np.ones(50), devices="cpu", host_memory=enough)
    np.testing.assert_allclose(sums, values.sum(1))


@pytest.mark.parametrize("permutation", [(0, 1, 2), (0, 2, 1), (2, 0, 1)])
def test_tensors_with_permuted_axes_are_flattened_in_their_logical_order(permutation, tmp_path, caplog):
    stored = np.arange(48.0).reshape(2, 2, 3, 4)
    tensor_type = pa.fixed_shape_tensor(pa.float64(), stored.shape[1:], permutation=permutation)
    lists = pa.FixedSizeListArray.from_arrays(stored.ravel(), 24)
    tensors = pa.ExtensionArray.from_storage(tensor_type, lists)
    table = pa.table({"id": ["p", "q"], "t": tensors})
    pq.write_table(table, tmp_path / "t.parquet")
    expected = [each.transpose(permutation).ravel() for each in stored]
    assert np.array_equal(open_matrix(tensors), expected)
    assert ("may have written the inverse" in caplog.text) == (permutation == (2, 0, 1))
    assert np.array_equal(open_matrix(table["t"]), expected)
    for source in (table, tmp_path / "t.parquet"):
        matrix = open_matrix(source)
        assert np.array_equal(matrix, expected)
        assert matrix.row_labels.tolist() == ["p", "q"]


def test_a_key_that_names_two_columns_gets_a_notice(caplog):
    frame = pd.DataFrame([[1.0, 2.0], [3.0, 4.0]], columns=["a", "a"])
    assert np.asarray(open_matrix(frame, key="a")).tolist() == [2, 4]
    assert "several columns 'a', of which number 1" in caplog.text
