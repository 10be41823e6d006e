"""One table gives one matrix, with the same labels and notices, whatever holds it."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pytest
from click.testing import CliRunner

from blockmm import open_matrix
from blockmm.cli.commands import app
from blockmm.errors import InputError
from tests.support.reading import sample

X = sample((12, 4))
COUNTS = pd.DataFrame(np.random.default_rng(0).poisson(3, (12, 3)), columns=[*"ABC"])
IDS = 1000 + 37 * np.random.default_rng(0).permutation(12)
NAMES = [f"r{row}" for row in range(12)]


def saved(path, write):
    write(path)
    return path


def has_index(frame):
    return frame.index.name is not None


# Each takes a pandas frame, whose index counts only if it has a name.
CONTAINERS = {
    "csv": lambda frame: saved("t.csv", lambda path: frame.to_csv(path, index=has_index(frame))),
    "tsv": lambda frame: saved("t.tsv", lambda path: frame.to_csv(path, sep="\t", index=has_index(frame))),
    "parquet": lambda frame: saved("t.parquet", lambda path: frame.to_parquet(path, row_group_size=5)),
    "feather": lambda frame: saved("t.feather", lambda path: pyarrow.feather.write_feather(frame, path)),
    "polars's arrow": lambda frame: saved("t.arrow", CONTAINERS["polars"](frame).write_ipc),
    "pandas": lambda frame: frame,
    "polars": lambda frame: pl.from_pandas(frame.reset_index(drop=not has_index(frame))),
    "pyarrow": pa.table,
}
every_container = pytest.mark.parametrize("hold", CONTAINERS.values(), ids=CONTAINERS)


def assert_read_as(matrix, data, labels):
    assert np.array_equal(matrix, data.to_numpy(float), equal_nan=True)
    assert matrix.column_labels.tolist() == list(data.columns)
    # Text does not say whether its labels are numbers.
    found = None if matrix.row_labels is None else list(map(str, matrix.row_labels))
    assert found == (None if labels is None else list(map(str, labels)))


def random_table(rng):
    """Return a table, its data and its labels. Columns that are no data stand anywhere."""
    rows = rng.integers(6, 30)
    data = pd.DataFrame()
    for number in range(rng.integers(2, 7)):
        floats = rng.normal(size=rows).round(4)
        gappy = np.where(np.arange(rows) == rng.integers(rows), np.nan, floats)
        data[f"x{number}"] = [floats, gappy, rng.poisson(5, rows)][rng.integers(3)]
    table = data.copy()

    def insert(name, values, first_place=0):
        table.insert(int(rng.integers(first_place, table.shape[1] + 1)), name, values)

    names = [f"name {row}" for row in rng.permutation(rows)]
    ids = 500 + 3 * rng.permutation(rows)
    label_name, labels = [(None, None), ("sample", names), ("id", ids), ("user_id", ids)][rng.integers(4)]
    is_index = label_name is not None and rng.random() < 0.3
    if rng.random() < 0.5:
        insert("tissue", rng.choice(["liver", "lung, left"], rows), first_place=1)
    if label_name and rng.random() < 0.5:
        insert("batch_id", rng.integers(0, 3, rows))
    if is_index:
        table.index = pd.Index(labels, name=label_name)
    elif label_name:
        insert(label_name, labels)
    return table, data, labels


@every_container
def test_a_random_table_reads_the_same_from_every_container(hold):
    for seed in range(15):
        table, data, labels = random_table(np.random.default_rng(seed))
        assert_read_as(open_matrix(hold(table)), data, labels)


def test_a_last_label_that_ends_in_a_number_is_no_column_of_its_own():
    names = [f"sample {row}" for row in range(12)]
    assert_read_as(open_matrix(CONTAINERS["csv"](COUNTS.assign(sample=names))), COUNTS, names)


@every_container
@pytest.mark.parametrize(("name", "place"), [("GeneID", 0), ("userId", 2), ("ID_REF", 3), ("gene", 0)])
def test_a_possible_identifier_is_multiplied_with_a_notice(notices, caplog, hold, name, place):
    table = COUNTS.copy()
    table.insert(place, name, IDS)
    source = hold(table)
    assert_read_as(open_matrix(source), table, None)
    assert f"column '{name}' is multiplied" in notices()
    assert f"give row_labels='{name}'" in notices()
    caplog.clear()
    assert_read_as(open_matrix(source, row_labels=name), COUNTS, IDS)
    assert_read_as(open_matrix(source, row_labels=place), COUNTS, IDS)
    assert_read_as(open_matrix(source, row_labels=False), table, None)
    assert not notices()


@every_container
def test_a_plain_identifier_is_left_out_with_a_notice(notices, hold):
    table = COUNTS.assign(id=IDS, batch_id=[1, 2] * 6)
    source = hold(table)
    assert_read_as(open_matrix(source), COUNTS, IDS)
    assert "'id' is taken as the labels of the rows; to multiply it, give row_labels=False" in notices()
    assert "'batch_id', which are taken for identifiers" in notices()
    assert_read_as(open_matrix(source, row_labels=NAMES), COUNTS, NAMES)
    assert_read_as(open_matrix(source, row_labels=False), table, None)
    assert_read_as(open_matrix(source, shape=(-1, 5)), table, None)


@every_container
def test_plain_counts_get_no_notice(notices, hold):
    assert_read_as(open_matrix(hold(COUNTS.set_axis(pd.Index(NAMES, name="gene")))), COUNTS, NAMES)
    large = pd.DataFrame(np.random.default_rng(0).integers(10**9, size=(12, 3)), columns=[*"ABC"])
    assert_read_as(open_matrix(hold(large)), large, None)
    assert not notices()


@every_container
def test_a_column_that_is_not_there_is_refused(hold):
    source = hold(COUNTS)
    with pytest.raises(InputError, match="no column 'Z': give row_labels= one of 'A', 'B', 'C'"):
        open_matrix(source, row_labels="Z")
    with pytest.raises(InputError, match="has 3 columns, so row_labels=3"):
        open_matrix(source, row_labels=3)


@every_container
def test_identifiers_that_a_gap_made_floats_get_a_notice(notices, hold):
    table = COUNTS.assign(GeneID=[np.nan, *IDS[1:]], lipid=IDS + 0.5)
    assert_read_as(open_matrix(hold(table)), table, None)
    assert "column 'GeneID' is multiplied" in notices()
    assert "lipid" not in notices()


@pytest.mark.parametrize("container", ["parquet", "feather", "pandas", "polars"])
def test_stated_floats_stay_data_under_an_identifiers_name(notices, container):
    table = COUNTS.assign(index=IDS + 0.5)[["index", *"ABC"]]
    assert_read_as(open_matrix(CONTAINERS[container](table)), table, None)
    assert "column 'index' is multiplied" in notices()


@pytest.mark.parametrize("container", ["parquet", "feather", "pandas", "polars"])
def test_booleans_are_never_identifiers(notices, container):
    table = COUNTS.assign(has_id=IDS > 1200)
    for order in (["has_id", *"ABC"], [*"ABC", "has_id"]):
        assert_read_as(open_matrix(CONTAINERS[container](table[order])), table[order], None)
    assert not notices()


def test_dates_label_the_rows_if_they_come_first(notices):
    days = pd.date_range("2020", periods=12)
    for container in ("parquet", "pandas", "polars"):
        hold = CONTAINERS[container]
        assert_read_as(open_matrix(hold(COUNTS.assign(day=days))), COUNTS, None)
        matrix = open_matrix(hold(COUNTS.assign(day=days)[["day", *"ABC"]]))
        assert np.array_equal(matrix.row_labels, days)
    assert "the columns 'day'" in notices()


@pytest.mark.parametrize("source", ["x.npy", "by_column.npy", "part-*.npy", X, pd.DataFrame(X, IDS)])
def test_any_source_takes_labels_as_a_sequence(source):
    np.save("x.npy", X)
    np.save("by_column.npy", np.asfortranarray(X))
    np.save("part-0.npy", X[:5])
    np.save("part-1.npy", X[5:])
    matrix = open_matrix(source, row_labels=NAMES, column_labels=range(1, 5))
    assert_read_as(matrix, pd.DataFrame(X, columns=range(1, 5)), NAMES)
    bare = open_matrix(matrix, row_labels=False)
    assert (bare.row_labels, bare.column_labels.tolist()) == (None, [1, 2, 3, 4])
    assert open_matrix(matrix, column_labels=False).column_labels is None
    with pytest.raises(InputError, match="has 12 rows, and row_labels has 5 labels"):
        open_matrix(source, row_labels=NAMES[:5])
    with pytest.raises(InputError, match="has 4 columns, and column_labels has 12 labels"):
        open_matrix(source, column_labels=NAMES)


def test_labels_for_a_vector_and_for_a_flattened_array():
    assert open_matrix(X[:, 0], row_labels=pd.Series(NAMES)).row_labels.tolist() == NAMES
    flat = open_matrix(X.reshape(12, 2, 2), shape=(12, -1), column_labels=[*"wxyz"])
    assert flat.column_labels.tolist() == [*"wxyz"]
    with pytest.raises(InputError, match="is a vector"):
        open_matrix(X[0], column_labels=[*"wxyz"])


def test_a_columns_name_applies_to_each_shard_and_a_notice_is_given_once(notices):
    table = COUNTS.assign(GeneID=IDS)
    for number in range(3):
        table[4 * number : 4 * number + 4].to_parquet(f"part-{number}.parquet", index=False)
    open_matrix("part-*.parquet")
    assert notices().count("column 'GeneID' is multiplied") == 1
    assert_read_as(open_matrix("part-*.parquet", row_labels="GeneID"), COUNTS, IDS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"header": 0}, "not a text file, so header= does not apply"),
        ({"header": False}, "not a text file, so header= does not apply"),
        ({"encoding": "cp1252"}, "not a text file, so encoding= does not apply"),
        ({"row_labels": 0}, "not a table, so it has no column 0"),
        ({"row_labels": "id"}, "not a table, so it has no column 'id'"),
        ({"row_labels": True}, "give a sequence of labels, a column's name"),
        ({"row_labels": -1}, "number from 0"),
        ({"row_labels": set(NAMES)}, "give a sequence of labels"),
        ({"column_labels": "abcd"}, "give a sequence of labels, or False"),
        ({"header": True}, "give the number of the line"),
        ({"encoding": "base64"}, "give one that Python knows"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, message):
    np.save("x.npy", X)
    with pytest.raises(InputError, match=message):
        open_matrix("x.npy", **options)


@pytest.mark.parametrize("container", ["csv", "parquet"])
def test_info_shows_how_a_table_was_read(container):
    path = CONTAINERS[container](COUNTS.assign(name=NAMES, GeneID=IDS))

    def info(*flags):
        return CliRunner().invoke(app, ["info", path, *flags], catch_exceptions=False).stdout

    facts = json.loads(info("--json", "--a-row-labels", "GeneID", "--a-column-labels", "x,y,z"))
    assert (facts["label_column"], facts["ignored_columns"]) == ("GeneID", ["name"])
    assert facts["corner"][0] == ["", "x", "y", "z"]
    assert facts.get("header") == (0 if container == "csv" else None)
    assert "labels     'name'" in info()
    assert "labels     in no column\nignored    'name'" in info("--a-row-labels", "false")


@every_container
def test_identifiers_are_data_only_if_nothing_else_could_be(notices, hold):
    pairs = pd.DataFrame({"user_id": IDS, "item_id": IDS + 1})
    assert_read_as(open_matrix(hold(pairs)), pairs, None)
    assert "column 'item_id' is multiplied" in notices()
    with pytest.raises(InputError, match="row_labels=False"):
        open_matrix(hold(pd.DataFrame({"id": IDS, "item_id": IDS + 1, "embedding": "see the appendix"})))
