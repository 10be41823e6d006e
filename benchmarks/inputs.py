"""Write the files that a benchmark multiplies, and put them into the page cache or out of it."""

import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib import format as npy_format

SAMPLES = 8
_ENTRIES_AT_ONCE = 1 << 24


def sampled_lines(side: int) -> np.ndarray:
    """Return the rows or columns at which results are checked: the first, the last, and some between."""
    return np.linspace(0, side - 1, SAMPLES).astype(int)


@contextmanager
def temporary_folder(parent: Path) -> Iterator[Path]:
    """Give a benchmark a folder for its matrices, within `parent`, and delete it afterwards."""
    with tempfile.TemporaryDirectory(prefix="blockmm-benchmark-", dir=parent.resolve()) as folder:
        yield Path(folder)


def write_inputs(folder: Path, sides: tuple[int, int, int]) -> None:
    """Write random float32 matrices as a.npy and b.npy, and their sampled lines as samples.npz.

    The lines are kept as they are made, so that checking a result reads neither matrix again.
    """
    rows, depth, columns = sides
    random = np.random.default_rng(0)
    a_rows = []
    for top, band in _write_random_matrix(folder / "a.npy", rows, depth, random):
        a_rows += [band[row - top].copy() for row in sampled_lines(rows) if top <= row < top + len(band)]
    b_bands = _write_random_matrix(folder / "b.npy", depth, columns, random)
    b_columns = [band[:, sampled_lines(columns)] for _, band in b_bands]
    np.savez(folder / "samples.npz", a_rows=np.array(a_rows), b_columns=np.vstack(b_columns))


def _write_random_matrix(
    path: Path, height: int, width: int, random: np.random.Generator
) -> Iterator[tuple[int, np.ndarray]]:
    """Write a .npy file of values between -0.5 and 0.5, and yield each band of rows with its first row."""
    band_height = max(1, _ENTRIES_AT_ONCE // width)
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (height, width)}
        npy_format.write_array_header_1_0(file, header)
        for top in range(0, height, band_height):
            band = random.random((min(band_height, height - top), width), np.float32)
            band -= 0.5
            band.tofile(file)
            yield top, band


def quantised(values: np.ndarray) -> np.ndarray:
    """Spread values between -0.5 and 0.5 over the range of int8."""
    return (values * 254).astype(np.int8)


def uneven_row_scales(rows: np.ndarray) -> np.ndarray:
    """Return 32 for each odd row and 1 for each even one, a spread that Strassen's algorithm must balance."""
    return np.float32(32) ** (rows % 2).astype(np.float32)


def write_int8_and_uneven_copies(folder: Path) -> None:
    """Write both inputs in int8, and a copy of A whose rows differ in size."""
    for name in "ab":
        np.save(folder / f"{name}-int8.npy", quantised(np.load(folder / f"{name}.npy")))
    a = np.load(folder / "a.npy")
    np.save(folder / "a-uneven.npy", a * uneven_row_scales(np.arange(len(a)))[:, None])


def widen_inputs(folder: Path) -> None:
    """Replace both inputs by their values in float64."""
    for name in "ab":
        np.save(folder / f"{name}.npy", np.load(folder / f"{name}.npy").astype(np.float64))


def write_far_copy(folder: Path) -> None:
    """Write a copy of A with a mean of 10,000 and a standard deviation of 1."""
    np.save(folder / "a-far.npy", np.load(folder / "a.npy") * np.float32(12**0.5) + np.float32(10_000))


def write_zarr_copies(folder: Path) -> None:
    """Write both inputs as zarr arrays with the default compressor, in three layouts.

    The chunks are squares, whole rows or whole columns. The last two have 400 kB or just over.
    """
    import zarr

    for name in "ab":
        values = np.load(folder / f"{name}.npy")
        height, width = values.shape
        layouts = {
            "square": (min(2048, height), min(2048, width)),
            "rows": (math.ceil(100_000 / width), width),
            "columns": (height, math.ceil(100_000 / height)),
        }
        for layout, chunks in layouts.items():
            zarr.create_array(folder / f"{name}-{layout}.zarr", data=values, chunks=chunks)


def set_page_cache(folder: Path, is_cold: bool) -> None:
    """Flush everything, and then drop the inputs from the page cache or bring them in."""
    os.sync()
    for path in (path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb", buffering=0) as file:
            if is_cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                while file.read(1 << 22):
                    pass
