"""A product several times larger than its memory budget, from nothing to nothing."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

import blockmm
from blockmm.cli.exits import say
from blockmm.errors import storage_errors
from blockmm.util.geometry import cut
from blockmm.util.units import format_bytes

_SIDE, _DEPTH, _BUDGET = 6144, 12_288, 150_000_000


def _write_random(path: Path, shape: tuple[int, int], seed: int) -> None:
    random = np.random.default_rng(seed)
    with path.open("wb") as file:
        npy_format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for rows in cut(range(shape[0]), 256):
            (random.random((len(rows), shape[1]), np.float32) - np.float32(0.5)).tofile(file)


def run_demo(parent: str, options: dict[str, Any], summarise: Callable[[Any], None]) -> None:
    with storage_errors("make the demo's folder"):
        temporary = tempfile.TemporaryDirectory(prefix="blockmm-demo-", dir=parent)
    with temporary as folder:
        a, b, c = (Path(folder, name) for name in ("a.npy", "b.npy", "c.zarr"))
        say(
            f"Writing two matrices of {format_bytes(4 * _SIDE * _DEPTH)}, to multiply within "
            f"{format_bytes(_BUDGET)}."
        )
        with storage_errors("write the demo's inputs"):
            _write_random(a, (_SIDE, _DEPTH), 1)
            _write_random(b, (_DEPTH, _SIDE), 2)
        result = blockmm.matmul(a, b, c, host_memory=_BUDGET, **options)
        say(f"\n{result.plan!r}\n")
        summarise(result)
        say(f"\n{blockmm.verify(a, b, c, host_memory=_BUDGET)!r}")
    say("The files are removed.")
