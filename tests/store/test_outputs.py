"""Every form of operand through a whole product, and every form of result."""

from pathlib import Path

import dask.array
import numpy as np
import pytest
import tensorstore
import torch
import xarray
import zarr

import blockmm
from tests.support.helpers import integers, interrupt, product, saved, saved_pair
from tests.support.inputs import FORMS


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_product(form, tmp_path):
    x, other = integers((37, 29), 1), integers((29, 37), 2)
    source = FORMS[form](x, tmp_path)
    options = {"devices": "cpu,cpu", "tile": (16, 10, 16)}
    assert np.array_equal(blockmm.matmul(source, other, **options), x @ other)
    assert np.array_equal(
        blockmm.matmul(other.T, source, transpose_b=True, addend=other.T @ x.T, **options), 2 * other.T @ x.T
    )
    assert np.array_equal(blockmm.matmul(np.eye(37), other.T, addend=source, **options), other.T + x)


def test_zarr_chunks_of_7_and_1000_along_k_are_decoded_about_once(monkeypatch):
    a, b = integers((40, 9000), 1), integers((9000, 40), 2)
    zarr.create_array("a.zarr", data=a, chunks=(40, 7))
    zarr.create_array("b.zarr", data=b, chunks=(1000, 40))
    get, fetched = zarr.storage.LocalStore.get, []
    monkeypatch.setattr(
        zarr.storage.LocalStore,
        "get",
        lambda self, key, *more, **options: fetched.append(key) or get(self, key, *more, **options),
    )
    assert np.array_equal(blockmm.matmul("a.zarr", "b.zarr", host_memory="2MB"), a @ b)
    chunks = [key for key in fetched if key.startswith("c/")]
    assert len(chunks) <= 1.02 * (9000 / 7 + 9)
    assert [chunks.count(f"c/{index}/0") for index in range(1, 9)] == [1] * 8


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("compressor", [None, "zstd", "blosc", "gzip"])
def test_a_result_opens_in_other_libraries(zarr_format, compressor):
    expected = saved_pair(50, 20, 70)
    zarr.create_group("data.zarr", zarr_format=zarr_format)
    out = "data.zarr/c"
    result = blockmm.matmul(
        "a.npy", "b.npy", out, chunks=(16, 32), compressor=compressor, zarr_format=zarr_format
    )
    assert bool(result.array.compressors) == bool(compressor)
    assert result.array.metadata.zarr_format == zarr_format
    assert result.to_dask().chunksize == (16, 32)
    driver = {
        "driver": "zarr3" if zarr_format == 3 else "zarr",
        "kvstore": {"driver": "file", "path": str(result.location)},
    }
    for opened in (
        zarr.open(out, mode="r"),
        dask.array.from_zarr(out),
        xarray.open_zarr("data.zarr", consolidated=False)["c"],
        tensorstore.open(driver).result().read().result(),
        result.to_torch(),
    ):
        assert np.array_equal(np.asarray(opened), expected)


def test_a_codec_object_as_compressor():
    expected = saved_pair(50, 20, 70)
    result = blockmm.matmul("a.npy", "b.npy", "c.zarr", compressor=zarr.codecs.ZstdCodec(level=9))
    assert result.array.compressors[0].level == 9
    assert np.array_equal(result, expected)


@pytest.mark.parametrize("out", ["c.zarr", "C.NPY", None, Path("a folder: 矩阵/new/c")])
def test_a_result_is_the_next_products_input(out):
    expected = saved_pair(50, 20, 50)
    result = blockmm.matmul("a.npy", "b.npy", out, tile=(16, 16, 32))
    assert np.array_equal(blockmm.matmul(result, out or result), expected @ expected)
    assert np.array_equal(result.to_dask().compute(), expected)
    assert np.array_equal(result.to_torch(), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.empty((50, 70), np.float64, order="F"),
        lambda: np.empty((100, 70), ">f4")[::2],
        lambda: np.lib.format.open_memmap("mine.npy", "w+", np.float32, (50, 70)),
        lambda: torch.empty(70, 50).T,
    ],
)
def test_the_callers_array_is_filled(make):
    expected, out = saved_pair(50, 20, 70), make()
    assert blockmm.matmul("a.npy", "b.npy", out, tile=(16, 16, 32), verify=True).array is out
    assert np.array_equal(out, expected)


@pytest.mark.parametrize("out", [None, "c.zarr", "c.npy"])
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((40,), (40, 30)), ((30, 40), (40,)), ((40,), (40,)), ((0, 4), (4, 3)), ((3, 0), (0, 2))],
)
def test_vectors_and_empty_matrices_as_in_numpy(out, a_shape, b_shape):
    a, b = integers(a_shape, 1), integers(b_shape, 2)
    result = blockmm.matmul(saved("a", a), saved("b", b), out, tile=(16, 16, 16), verify=True)
    assert result.shape == (a @ b).shape
    assert np.array_equal(result, a @ b)


@pytest.mark.parametrize(
    ("dtype", "alpha", "beta", "result_dtype"),
    [
        ("f4", 0.5, -2, "f4"),
        ("i1", 3, -2, "i8"),
        ("i1", 3.0, 1, "i8"),
        ("i1", 2, 0.5, "f8"),
        ("f4", 1j, 2, "c8"),
        ("i2", 1, 1j, "c16"),
    ],
)
@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu,cpu"])
def test_alpha_beta_and_addend(dtype, alpha, beta, result_dtype, devices):
    a, b, addend = (
        integers((20, 9000), 1, dtype),
        integers((9000, 12), 2, dtype),
        integers((20, 12), 3, dtype),
    )
    result = blockmm.matmul(
        a, b, "c.zarr", alpha=alpha, beta=beta, addend=saved("d", addend), devices=devices, verify=True
    )
    assert result.dtype == result_dtype
    assert np.array_equal(result, alpha * product(a, b) + beta * addend.astype(float))


def test_beta_zero_ignores_the_addend():
    a = integers((4, 4))
    assert np.array_equal(blockmm.matmul(a, a, beta=0, addend=np.full((4, 4), np.nan)), a @ a)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_an_object_store_in_and_out(s3, zarr_format):
    expected = saved_pair(64, 40, 64)
    b, out = f"{s3.url}/b.zarr", f"{s3.url}/c.zarr"
    blockmm.matmul("b.npy", np.eye(64, dtype="f4"), b)
    options = {"tile": (32, 32, 32), "zarr_format": zarr_format}
    interrupt(lambda: blockmm.matmul("a.npy", b, out, **options), after=2)
    with pytest.raises(ValueError, match="unfinished"):
        blockmm.open_matrix(out)

    s3.fail_once("PUT"), s3.fail_once("GET")
    result = blockmm.matmul("a.npy", b, out, verify=True, **options)
    assert (result.stats.tiles_resumed, s3.failures) == (2, 2)
    assert np.array_equal(result, expected)
    assert blockmm.matmul("a.npy", b, out, **options).stats.tiles_computed == 0
    blockmm.verify("a.npy", b, out)
    with pytest.raises(FileExistsError):
        blockmm.matmul("a.npy", b, out, alpha=2)
    with pytest.raises(ValueError, match="overwrite"):
        blockmm.matmul("a.npy", b, out, overwrite=True)


def test_selections_on_an_object_store(s3):
    expected = saved_pair(64, 40, 64)
    assert np.array_equal(blockmm.topk("a.npy", "b.npy", f"{s3.url}/top", k=1).values[:, 0], expected.max(1))
    assert np.array_equal(
        blockmm.threshold("a.npy", "b.npy", f"{s3.url}/over", minimum=50).values, expected[expected >= 50]
    )


def test_shards_are_recorded_with_the_result():
    Path("parts").mkdir()
    parts = [integers((index + 1, 5), index) for index in range(12)]
    for index, part in enumerate(parts):
        saved(f"parts/part_{index}", part)
    result = blockmm.matmul("parts", np.eye(5), "c.zarr")
    assert np.array_equal(result, np.vstack(parts))
    assert result.array.attrs["blockmm"]["inputs"]["A"]["row_offsets"][:4] == [0, 1, 3, 6]
