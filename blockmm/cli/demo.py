"""Run `blockmm demo`: a product several times larger than its memory budget, on temporary files."""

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
from blockmm.util.tuning import TUNING
from blockmm.util.units import format_bytes


def _write_random(path: Path, shape: tuple[int, int], seed: int) -> None:
    """Write a .npy file of random float32 values, a few rows at a time so as to use little memory."""
    random = np.random.default_rng(seed)
    with path.open("wb") as file:
        npy_format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for rows in cut(range(shape[0]), 256):
            (random.random((len(rows), shape[1]), np.float32) - np.float32(0.5)).tofile(file)


def run_demo(parent: str, options: dict[str, Any], summarise: Callable[[Any], None]) -> None:
    """Run the demo in a new folder inside `parent`.

    `options` go to `matmul`, and its result to `summarise`.
    """
    side = TUNING.demo_side
    # A is side × depth and B is depth × side, at 4 bytes an entry.
    depth = 2 * side
    budget = TUNING.demo_budget_bytes
    with storage_errors("make the demo's folder"):
        temporary = tempfile.TemporaryDirectory(prefix="blockmm-demo-", dir=parent)
    with temporary as folder:
        a, b, c = (Path(folder, name) for name in ("a.npy", "b.npy", "c.zarr"))
        say(
            f"Writing two matrices of {format_bytes(4 * side * depth)}, to multiply within "
            f"{format_bytes(budget)}."
        )
        with storage_errors("write the demo's inputs"):
            _write_random(a, (side, depth), 1)
            _write_random(b, (depth, side), 2)
        result = blockmm.matmul(a, b, c, host_memory=budget, **options)
        say(f"\n{result.plan!r}\n")
        summarise(result)
        say(f"\n{blockmm.verify(a, b, c, host_memory=budget)!r}")
    say("The files are removed.")
