"""Labels in pieces, in the budget and in the stored format."""

import io
import json
import re
import tracemalloc
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import blockmm
from blockmm.errors import BudgetError
from blockmm.matrix import stored_labels
from blockmm.matrix.labels import PIECE_LENGTH, Labels, check_alignment
from blockmm.matrix.stored_labels import decode_labels, describe_labels, encode_labels
from blockmm.util.units import parse_budget
from tests.support.helpers import integers

LONG = 2 * PIECE_LENGTH + 5
AWKWARD = ["a, b", '], "type": "<i8", "values": [', "}]", "\\", "é", ("x", 1), ("y,", 2), None, 7, "x" * 300]


def streamed(values, part=1000):
    """Labels as a file gives them, and a list that grows each time that they are read."""
    reads = []

    def load():
        reads.append(1)
        yield from (values[start : start + part] for start in range(0, len(values), part))

    return Labels(load, length=len(values)), reads


def table_with_ids(path, rows):
    random = np.random.default_rng(0)
    ids = [f"{number:x}" for number in random.integers(2**62, size=rows).tolist()]
    pd.DataFrame({"id": ids, "x": integers(rows)}).to_parquet(path)
    return ids


@pytest.mark.parametrize("read_bytes", [1, 7, 1 << 16])
@pytest.mark.parametrize(
    "values", [AWKWARD, np.array([1.5, np.nan]), np.arange(3).astype("M8[D]"), np.arange(0), np.array(["a"])]
)
def test_stored_labels_come_back_wherever_a_block_ends(values, read_bytes, monkeypatch):
    monkeypatch.setattr(stored_labels, "_READ_BYTES", read_bytes)
    ours = Labels(lambda: values, 'a "name", [')
    for sides in ((ours, Labels.of(np.arange(2))), (Labels(lambda: AWKWARD), ours), (Labels(), ours)):
        content = b"".join(encode_labels(sides))
        assert json.dumps(json.loads(content)).encode() == content
        found = decode_labels(
            describe_labels(sides), lambda content=content: nullcontext(io.BytesIO(content))
        )
        assert [repr(labels.values) for labels in found] == [repr(labels.values) for labels in sides]


def test_parts_of_different_types_are_stored_as_they_would_be_loaded():
    labels = Labels(lambda: iter([np.arange(PIECE_LENGTH), np.array([np.nan])]))
    entry = json.loads(b"".join(encode_labels((labels, Labels()))))[0]
    assert (entry["type"], entry["values"][-2:]) == ("<f8", [f"{PIECE_LENGTH - 1}.0", "nan"])


@pytest.mark.parametrize("out", ["c.zarr", "c.npy"])
def test_labels_that_are_cut_short_are_an_error(out):
    blockmm.matmul(pd.DataFrame(np.eye(3), ["a", "b", "c"]), np.eye(3), out)
    file = Path("c.zarr/labels.json" if out == "c.zarr" else out)
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(blockmm.BlockmmError, match=f"cannot read .*{out}.*cut short"):
        _ = blockmm.open_matrix(out).row_labels


def test_slices_share_one_reading_of_the_file():
    labels, reads = streamed(np.arange(LONG))
    for part in (slice(3, 3), slice(5, PIECE_LENGTH + 9), slice(-7, None), slice(PIECE_LENGTH, None)):
        assert labels[part].pack(10**6)
        assert np.array_equal(np.concatenate(list(labels[part][1:].pieces())), np.arange(LONG)[part][1:])
    assert len(reads) == 1


def test_an_order_is_compared_across_pieces(notices):
    values = np.arange(LONG)
    ours, _ = streamed(values)
    check_alignment(ours, streamed(values.astype(str), 77)[0], ("ours", "theirs"))
    assert not notices()
    swapped = values.copy()
    swapped[[5000, -1]] = swapped[[-1, 5000]]
    with pytest.raises(ValueError, match=f"another order .at position 5,000, '5000' meets '{LONG - 1}'"):
        check_alignment(ours, Labels.of(swapped), ("ours", "theirs"))
    swapped[-1] += 1
    check_alignment(ours, Labels.of(swapped), ("ours", "theirs"))
    assert "different labels" in notices()


@pytest.mark.parametrize("out", ["c.zarr", "c.npy"])
def test_a_stored_result_never_holds_its_labels(out):
    ids = table_with_ids("x.parquet", 60_000)
    x = blockmm.open_matrix("x.parquet")
    blockmm.matmul(x[:5], np.ones(1), "warm" + out, devices="cpu")
    x = blockmm.open_matrix("x.parquet")
    tracemalloc.start()
    result = blockmm.matmul(x, np.ones(1, "f4"), out, devices="cpu", host_memory="5MB")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3_000_000  # As strings alone, the labels take over 4 MB.
    Path("x.parquet").unlink()
    assert result.row_labels.tolist() == ids


def test_labels_in_memory_are_refused_with_the_budget_that_holds_them():
    ids = table_with_ids("x.parquet", 30_000)
    with pytest.raises(BudgetError, match="too small for the labels") as refusal:
        blockmm.svd("x.parquet", k=1, devices="cpu", host_memory="500kB")
    enough = re.search("give (.*) or more", str(refusal.value))[1]
    with pytest.raises(BudgetError, match="too small for the labels"):
        blockmm.matmul("x.parquet", np.ones(1), devices="cpu", host_memory="500kB")
    labels = blockmm.open_matrix("x.parquet").labels[0]
    assert labels.pack(parse_budget(enough, "host_memory") // 2)
    assert labels.values.tolist() == ids


def test_labels_are_stored_in_a_bucket(s3):
    frame = pd.DataFrame(np.eye(3), ["a", "b", "c"])
    blockmm.matmul(frame, frame.T, f"{s3.url}/c.zarr", devices="cpu")
    assert blockmm.open_result(f"{s3.url}/c.zarr").column_labels.tolist() == ["a", "b", "c"]


@pytest.mark.parametrize("holder", [list, pd.Series, lambda ids: np.array(ids, object), np.array])
def test_labels_given_as_bytes_are_text(holder):
    x = blockmm.open_matrix(np.eye(2), row_labels=holder([b"s1", "ü".encode()]))
    assert list(x[["ü"]].row_labels) == ["ü"]
    blockmm.matmul(x, np.eye(2), "c.zarr", devices="cpu")
    assert list(blockmm.open_result("c.zarr").row_labels) == ["s1", "ü"]
