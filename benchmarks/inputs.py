"""The files that a case multiplies, and the lines of them by which results are checked."""

import os
from pathlib import Path

import numpy as np
from numpy.lib import format as npy_format

SAMPLES = 8
_ENTRIES_AT_ONCE = 1 << 24


def sampled(side: int) -> np.ndarray:
    """The first and last line, and some between."""
    return np.linspace(0, side - 1, SAMPLES).astype(int)


def write_inputs(folder: Path, sides: tuple[int, int, int]) -> None:
    """a.npy and b.npy. Sampled lines are kept as they are made, so that checking reads neither again."""
    rows, depth, columns = sides
    random = np.random.default_rng(0)
    a_rows, b_columns = [], []
    for name, (height, width) in (("a", (rows, depth)), ("b", (depth, columns))):
        with (folder / f"{name}.npy").open("wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (height, width)}
            npy_format.write_array_header_1_0(file, header)
            step = max(1, _ENTRIES_AT_ONCE // width)
            for top in range(0, height, step):
                band = random.random((min(step, height - top), width), np.float32)
                band -= 0.5
                band.tofile(file)
                if name == "a":
                    a_rows += [band[row - top].copy() for row in sampled(rows) if top <= row < top + step]
                else:
                    b_columns.append(band[:, sampled(columns)])
    np.savez(folder / "samples.npz", a_rows=np.array(a_rows), b_columns=np.vstack(b_columns))


def quantised(values: np.ndarray) -> np.ndarray:
    return (values * 254).astype(np.int8)


def unevenly(rows: np.ndarray) -> np.ndarray:
    return np.float32(32) ** (rows % 2).astype(np.float32)


def write_int8_and_uneven_copies(folder: Path) -> None:
    for name in "ba":
        np.save(folder / f"{name}-int8.npy", quantised(values := np.load(folder / f"{name}.npy")))
    np.save(folder / "a-uneven.npy", values * unevenly(np.arange(len(values)))[:, None])


def widen_inputs(folder: Path) -> None:
    for name in "ab":
        np.save(folder / f"{name}.npy", np.load(folder / f"{name}.npy").astype(np.float64))


def write_far_copy(folder: Path) -> None:
    """A with a mean of 10,000 and a spread of 1."""
    np.save(folder / "a-far.npy", np.load(folder / "a.npy") * np.float32(12**0.5) + np.float32(10_000))


def write_zarr_copies(folder: Path) -> None:
    """With zarr's default compressor. Whole rows and whole columns come in chunks of 400 kB or just over."""
    import zarr

    for name in "ab":
        values = np.load(folder / f"{name}.npy")
        height, width = values.shape
        layouts = {
            "square": (min(2048, height), min(2048, width)),
            "rows": (-(-100_000 // width), width),
            "columns": (height, -(-100_000 // height)),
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
