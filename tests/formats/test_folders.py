"""Which of a folder's files are stacked, and in which order."""

import hashlib
import json
import os
import uuid
from functools import partial
from pathlib import Path

import dask.array
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

import blockmm
from blockmm import open_matrix
from blockmm.errors import InputError, ResultExistsError
from blockmm.formats import detection
from tests.support.helpers import interrupt
from tests.support.reading import assert_opens_as, sample

X = sample((12, 6))
HALVES = {"emb_0": X[:6], "emb_1": X[6:]}
DIGESTS = [hashlib.sha256(bytes([index])).hexdigest()[:32] for index in range(12)]


def shards(arrays):
    Path("d").mkdir()
    for name, values in arrays.items():
        np.savez(f"d/{name}", values) if name.endswith(".npz") else np.save(f"d/{name}", values)
    return "d"


@pytest.mark.parametrize(
    ("names", "notice"),
    [
        (["p8", "p9", "p10"], None),
        (["shard8_n100", "shard9_n100", "shard10_n37"], "2 before 10"),
        (["s8n100", "s9n100", "s10n37"], "2 before 10"),
        (["2020-9-30", "2020-10-1", "2020-10-2"], "2 before 10"),
        ([f"{index + 0x9A:02x}" for index in range(12)], None),
        ([f"p{index + 0x08:02X}" for index in range(12)], "like hashes"),
        (sorted(DIGESTS), "like hashes"),
        (sorted(str(uuid.UUID(digest)) for digest in DIGESTS), "like hashes"),
    ],
)
def test_the_order_is_natural_unless_the_names_are_hashes(notices, names, notice):
    shards(dict(zip(names, np.split(X, len(names)), strict=True)))
    assert_opens_as(X, "d")
    assert_opens_as(X, "d/*.npy")
    assert notice in notices() if notice else "are sorted" not in notices()


@pytest.mark.parametrize(
    ("arrays", "notice"),
    [
        ({"early": X[:6], "late": X[6:]}, "not named as shards"),
        ({"emb.de": X[:4], "emb.en": X[4:8], "emb.pt": X[8:]}, "not named as shards"),
        ({"a": X[:6], "b.npz": X[6:]}, "not named as shards"),
        ({"stats": X[:2], "train": X[2:]}, "not named as shards"),
        ({"xaa": X[:6], "xab": X[6:11], "xac": X[11:]}, "not named as shards"),
        ({"part_0": X[:5], "part_1": X[5:10], "part_last": X[10:]}, "stacked with it ('part_last.npy')"),
        ({"0": X[:3], "1": X[3:7], "rest": X[7:]}, "stacked with it ('rest.npy')"),
        ({"cat_0": X[:3], "cat_1": X[3:6], "dog_0": X[6:11], "dog_1": X[11:]}, "stacked with it ('dog_0"),
        ({"2023-0-of-1": X[:4], "2024-0-of-2": X[4:8], "2024-1-of-2": X[8:]}, ""),
        (HALVES | {"emb_2": np.array([]), "emb_3": np.empty((0, 0))}, ""),
    ],
)
def test_whatever_could_be_rows_is_stacked(notices, arrays, notice):
    assert_opens_as(X, shards(arrays))
    assert notice in notices()


@pytest.mark.parametrize(
    "stray",
    [
        {"emb_mean": X.mean(0)},
        {"stats": X[:2]},
        {"query": X[0]},
        {"labels": np.arange(12)},
        {"emb_ids": np.array(["a"])},
        {"all_ids_0": np.array(["a"]), "all_ids_1": np.array(["b"])},
        {"settings": np.array({})},
        {"emb_all": X.astype("f2")},
    ],
    ids=lambda stray: next(iter(stray)),
)
def test_what_cannot_be_rows_is_left_out_by_name(notices, stray):
    assert_opens_as(X, shards(HALVES | stray))
    assert f"not taken as shards of 'd': '{next(iter(stray))}.npy'" in notices()


@pytest.mark.parametrize(
    "more",
    [
        {"rest": X[:2]},
        {"emb_last": X[0]},
        {"emb_scaled": 3 * X},
        {"emb_0 (1)": X[:6]},
        {"emb_0.npz": X[:6]},
        {"y_0": np.arange(7), "y_1": np.arange(7)},
        {"p-0-of-1": X[:5], "p-0-of-2": X[:5], "p-1-of-2": X[:5]},
    ],
    ids=lambda more: next(iter(more)),
)
def test_a_file_that_could_be_read_two_ways_is_refused_by_name(more):
    with pytest.raises(InputError, match="pick the shards with a glob") as refusal:
        open_matrix(shards(HALVES | more))
    assert next(iter(more)) in str(refusal.value)


@pytest.mark.parametrize(("name", "size"), [("rest", 20), ("rest", 150), ("emb_last", 0)])
def test_a_damaged_file_is_never_left_out(name, size):
    shards(HALVES | {name: X})
    os.truncate(f"d/{name}.npy", size)
    with pytest.raises(InputError, match=rf"{name}\.npy' .*(truncated|empty)"):
        open_matrix("d")


@pytest.mark.parametrize(
    "content",
    [b"", b"{}\n{}", b"5", b"\xff", b'{"splits": 1, "_data_files": [2], "weight_map": {"a": "gone.bin"}}'],
)
def test_foreign_files_never_block_a_folder(content):
    shards(HALVES)
    for name in ("state.json", "dataset_dict.json", "docs.index.json", "info", "private"):
        Path("d", name).write_bytes(content)
    Path("d/private").chmod(0)
    Path("d/lost+found").mkdir(mode=0)
    try:
        assert_opens_as(X, "d")
    finally:
        Path("d/lost+found").rmdir()


@pytest.mark.parametrize("ending", ["bin", "fbin"])
def test_headerless_shards_beside_their_notes(ending):
    Path("d").mkdir()
    for name, values in HALVES.items():
        values.tofile(f"d/{name}.{ending}")
    Path("d/shape.json").write_text("[12, 6]")
    assert_opens_as(X, "d", shape=(-1, 6), dtype="float32")


@pytest.mark.parametrize(
    ("name", "content", "shape"),
    [
        ("x.geno", b"0120121\n" * 6, (6, 8)),
        ("x.geno", b"0120121\n" * 6, (-1, 8)),
        ("x.bvecs", b"\4\0\0\0abcd" * 6, (-1, 8)),
        ("x.bin", b"\x1f\x8b\x08\0" * 6, (3, 8)),
    ],
)
def test_a_shape_and_a_type_win_over_a_guess(name, content, shape):
    Path(name).write_bytes(content)
    assert_opens_as(np.frombuffer(content, "u1").reshape(shape), name, shape=shape, dtype="uint8")


def test_a_text_that_has_the_given_shape_is_text_even_if_its_size_fits():
    Path("x.dat").write_text("0.5,1.5\n" * 4)
    assert_opens_as(np.tile(np.float32([0.5, 1.5]), (4, 1)), "x.dat", shape=(4, 2), dtype="float32")


def test_hive_partitions_are_stacked_without_their_keys(notices):
    keys = {"year": [2020] * 8 + [2021] * 4, "month": [2] * 4 + [10] * 4 + [1] * 4}
    pq.write_to_dataset(pa.table(keys | {"v": list(X)}), "d", partition_cols=list(keys))
    assert_opens_as(X, "d")
    assert "partitioned by 'year', 'month'" in notices()
    with pytest.raises(InputError, match="further shard"):
        blockmm.matmul("d", X.T, "d/year=2021/month=1/c.npy")
    pq.write_table(pa.table({"v": list(X[:2])}), "d/added.parquet")
    assert_opens_as(np.vstack([X[:2], X]), "d")


def test_experiments_beside_a_text_are_no_partitions(notices):
    Path("d/lr=0.1").mkdir(parents=True)
    for path in ("d/data.csv", "d/lr=0.1/losses.csv"):
        np.savetxt(path, X, delimiter=",")
    assert_opens_as(X.astype(float), "d")
    assert "losses.csv" in notices()


@pytest.mark.parametrize(
    ("kind", "marker", "files"),
    [
        ("Delta", "_delta_log/0.json", "d"),
        ("Delta", "_delta_log/0.json", "d/year=2020"),
        ("Hudi", ".hoodie/hoodie.properties", "d"),
        ("Iceberg", "metadata/v1.metadata.json", "d/data"),
    ],
)
def test_a_table_that_keeps_old_versions_is_refused_by_name(notices, kind, marker, files):
    for folder in (Path("d", marker).parent, Path(files)):
        folder.mkdir(parents=True, exist_ok=True)
    Path("d", marker).touch()
    pq.write_table(pa.table({"v": list(X)}), f"{files}/part-0.parquet")
    for folder in ("d", files):
        with pytest.raises(InputError, match=f"{kind} table"):
            open_matrix(folder)
    assert_opens_as(X, f"{files}/*.parquet")
    assert f"{kind} table" in notices()


def test_a_run_never_resumes_over_shards_in_another_order():
    shards({"s9_n10": X[:6], "s10_n1": X[6:]})
    np.save("b.npy", X.T)
    multiply = partial(blockmm.matmul, b="b.npy", out="c.zarr", tile=(4, 6, 4), devices="cpu")
    in_plain_order = ["d/s10_n1.npy", "d/s9_n10.npy"]
    interrupt(lambda: multiply(in_plain_order), after=2)
    with pytest.raises(ResultExistsError, match="overwrite"):
        multiply("d")
    assert np.array_equal(multiply(in_plain_order), np.roll(X, 6, axis=0) @ X.T)


def test_each_file_is_opened_once(monkeypatch):
    shards({f"p{index}": X for index in range(30)} | {"mean": X[0]})
    opened = []
    open_file = detection.open_file
    monkeypatch.setattr(detection, "open_file", lambda *given: opened.append(given) or open_file(*given))
    assert open_matrix("d").shape == (360, 6)
    assert len(opened) == 31


def test_promotion_that_may_round_gets_a_notice(notices):
    open_matrix([X.astype("i4"), X])
    assert not notices()
    open_matrix([X.astype("i8"), X.astype("u8")])
    assert "read as float64, which rounds any int64 beyond 2**53" in notices()


@pytest.mark.parametrize(
    ("arrays", "tables"),
    [
        ({"embeddings": X}, ["metadata.parquet"]),
        ({"0": X[:6], "1": X[6:]}, ["0.parquet", "1.parquet"]),
        (HALVES, ["meta_0.parquet", "meta_1.parquet"]),
        (HALVES, ["meta_0.csv", "meta_1.csv"]),
    ],
)
def test_tables_beside_arrays_are_left_out(notices, arrays, tables):
    folder, frame = shards(arrays), pd.DataFrame(-X[:6])
    for name in tables:
        (frame.to_csv if name.endswith("csv") else frame.to_parquet)(f"d/{name}")
    assert_opens_as(X, folder)
    assert tables[0] in notices()


def test_statistics_beside_tables_are_left_out(notices):
    folder = shards({"mean": X.mean(0)})
    for name, values in HALVES.items():
        pd.DataFrame({"v": list(values)}).to_parquet(f"d/{name}.parquet")
    assert_opens_as(X, folder)
    assert "mean.npy" in notices()


def test_the_types_of_shards_promote():
    assert_opens_as(X.astype(float), shards({"0": X[:5].astype("i2"), "1": X[5:].astype("f8", order="F")}))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_stack_of_dask_keeps_its_axis(axis):
    dask.array.to_npy_stack("d", dask.array.from_array(X, chunks=3), axis=axis)
    assert_opens_as(X, "d")


def test_a_checkpoint_follows_its_index():
    Path("model").mkdir()
    files = {"embed": "model-1-of-2.safetensors", "head": "model-2-of-2.safetensors"}
    for scale, (key, file) in enumerate(files.items(), 1):
        safetensors.numpy.save_file({key: scale * X}, f"model/{file}")
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_opens_as(2 * X, "model:head")
    assert_opens_as(X, "model/model.safetensors.index.json:embed")
    with pytest.raises(InputError, match=r"'embed' \(12 × 6\), 'head'"):
        open_matrix("model")
