"""Define the jobs: every function on a .npy file, and a thin product from every format."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import blockmm
from benchmarks.growth import files
from blockmm.cli.commands import app

COLUMNS = 64
HOST_MEMORY = 64_000_000
_OPTIONS = {"devices": "cpu", "host_memory": HOST_MEMORY}
_VECTORS = np.random.default_rng(1).standard_normal((COLUMNS, 16), np.float32)


class Job(NamedTuple):
    """A file to write, and a call that is given that file and a folder for its results."""

    write: Callable[[Path, np.ndarray], Path]
    call: Callable[[Path, Path], Any]


def matmul(x: Path, out: Path):
    return blockmm.matmul(x, _VECTORS, out / "c.zarr", **_OPTIONS)


def gram(x: Path, out: Path):
    return blockmm.matmul(x, x, out / "c.zarr", transpose_a=True, **_OPTIONS)


def chain(x: Path, out: Path):
    return blockmm.chain([x, _VECTORS, _VECTORS.T], out / "c.zarr", **_OPTIONS)


def standardize(x: Path, out: Path):
    """Take statistics for each row, so that they grow with the input."""
    return blockmm.matmul(blockmm.open_matrix(x).standardize(axis=1), _VECTORS, out / "c.zarr", **_OPTIONS)


def topk(x: Path, out: Path):
    return blockmm.topk(x, _VECTORS, out / "c.zarr", k=4, metric="cosine", **_OPTIONS)


def topk_few_rows(x: Path, out: Path):
    return blockmm.topk(_VECTORS.T, x, out / "c.zarr", transpose_b=True, k=100, **_OPTIONS)


def topk_table(x: Path, out: Path):
    return blockmm.topk(x, _VECTORS, out / "c.parquet", k=4, **_OPTIONS)


def threshold(x: Path, out: Path):
    """Keep half of the entries."""
    return blockmm.threshold(x, _VECTORS, out / "c.zarr", minimum=0, **_OPTIONS)


def threshold_few_rows(x: Path, out: Path):
    return blockmm.threshold(_VECTORS.T, x, out / "c.zarr", transpose_b=True, minimum=0, **_OPTIONS)


def operator(x: Path, out: Path):
    with blockmm.operator(x, **_OPTIONS) as matrix:
        matrix.gram(_VECTORS)
        return matrix


def svd(x: Path, out: Path):
    return blockmm.svd(x, out / "c.zarr", k=2, **_OPTIONS)


def verify(x: Path, out: Path):
    return blockmm.matmul(x, _VECTORS, out / "c.zarr", verify=True, **_OPTIONS)


def plan(x: Path, out: Path):
    blockmm.plan(x, _VECTORS, out / "c.zarr", **_OPTIONS)


def convert(x: Path, out: Path):
    app(["convert", str(x), str(out / "c.zarr"), f"--host-memory={HOST_MEMORY}"], standalone_mode=False)


_FUNCTIONS = (
    gram,
    chain,
    standardize,
    topk,
    topk_few_rows,
    topk_table,
    threshold,
    threshold_few_rows,
    operator,
    svd,
    verify,
    plan,
    convert,
)
JOBS = {call.__name__: Job(files.npy, call) for call in _FUNCTIONS}
JOBS |= {write.__name__: Job(write, matmul) for write in files.WRITERS}
