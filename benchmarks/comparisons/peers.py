"""Compute the same products with other tools. Unless it runs by its defaults, none compresses its result."""

import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.trial import Trial, resident_bytes

Chunks = tuple[int, int, int]  # rows, depth, columns
CORES = len(os.sched_getaffinity(0))
_DISK_READERS = 8
_DISK_PIECE_BYTES = 4 << 20


class LazyFile:
    """A .npy file that is mapped anew for each slice. Given a memmap, dask and cubed would copy it whole."""

    def __init__(self, path) -> None:
        self._path = path
        mapped = np.load(path, mmap_mode="r")
        self.shape = mapped.shape
        self.dtype = mapped.dtype
        self.ndim = mapped.ndim

    def __getitem__(self, key) -> np.ndarray:
        return np.asarray(np.load(self._path, mmap_mode="r")[key])


def _result_memmap(trial: Trial) -> np.memmap:
    return np.lib.format.open_memmap(trial.out / "c.npy", "w+", np.float32, trial.sides[::2])


def _result_zarr(trial: Trial, product):
    """Create an uncompressed zarr array with the shape and the chunks of a lazy product of dask or cubed."""
    import zarr

    return zarr.create_array(
        trial.out / "c.zarr",
        shape=product.shape,
        chunks=product.chunksize,
        dtype=product.dtype,
        compressors=None,
        config={"write_empty_chunks": True},
    )


def numpy_in_ram(trial: Trial) -> None:
    """Time the arithmetic alone, with nothing read or written."""
    a, b = np.load(trial.a), np.load(trial.b)
    c = np.ones(trial.sides[::2], a.dtype)
    with trial.timed():
        np.matmul(a, b, out=c)
    trial.check(c)


def numpy_on_a_slice(trial: Trial, slices: int = 10) -> None:
    """Time `numpy_in_ram` on a part of k, for inputs too large for RAM, and scale that to the whole."""
    depth = trial.sides[1] // slices
    a, b = np.array(LazyFile(trial.a)[:, :depth]), np.array(LazyFile(trial.b)[:depth])
    c = np.ones(trial.sides[::2], np.float32)
    with trial.timed():
        np.matmul(a, b, out=c)
    trial.figures["seconds"] *= trial.sides[1] / depth
    rows, columns = trial.samples
    trial.check(c, expected=rows[:, :depth] @ columns[:depth])


def numpy_on_memmaps(trial: Trial) -> None:
    """Multiply mapped files into a mapped file, in one call."""
    with trial.timed():
        c = np.matmul(LazyFile(trial.a)[...], LazyFile(trial.b)[...], out=_result_memmap(trial))
        c.flush()
    trial.check(c)


def numpy_memmap_times_vector(trial: Trial) -> None:
    """Multiply a mapped file by a vector. The file stays mapped, and so resident, from call to call."""
    a, b = np.load(trial.a, mmap_mode="r"), np.load(trial.b)[:, 0]
    trial.check(trial.repeated(lambda _: a @ b, 5)[:, None])


def _dask_product(trial: Trial, chunks: Chunks, **options) -> None:
    """Multiply with dask.array in the given chunks. `options` choose its scheduler."""
    import dask.array
    import zarr  # noqa: F401 (its import must not be timed)

    with trial.timed():
        a, b = (
            dask.array.from_array(LazyFile(path), sides, name=False, meta=np.empty((0, 0), np.float32))
            for path, sides in ((trial.a, chunks[:2]), (trial.b, chunks[1:]))
        )
        c = a @ b
        stored = _result_zarr(trial, c)
        dask.array.store(c, stored, lock=False, **options)
    trial.check(stored)


def dask_array(trial: Trial, chunks: Chunks, tasks_at_once: int = CORES) -> None:
    """Multiply on dask's threads, which share the cores with the BLAS's instead of competing for them."""
    with threadpool_limits(CORES // tasks_at_once):
        _dask_product(trial, chunks, scheduler="threads", num_workers=tasks_at_once)


def dask_by_default(trial: Trial) -> None:
    """Multiply as dask's manual does: with automatic chunks, its own threads, and zarr's compressor."""
    import dask.array
    import zarr

    with trial.timed():
        a, b = (
            dask.array.from_array(LazyFile(path), name=False, meta=np.empty((0, 0), np.float32))
            for path in (trial.a, trial.b)
        )
        (a @ b).to_zarr(trial.out / "c.zarr")
    trial.check(zarr.open_array(trial.out / "c.zarr"))


def cubed_by_default(trial: Trial) -> None:
    """Multiply with cubed's automatic chunks, and record it if cubed refuses them."""
    import cubed
    import zarr

    spec = cubed.Spec(str(trial.out / "work"), allowed_mem="2GB")
    with trial.timed():
        a, b = (cubed.from_array(LazyFile(path), spec=spec) for path in (trial.a, trial.b))
        try:
            cubed.to_zarr(a @ b, str(trial.out / "c.zarr"))
        except ValueError as error:
            if "allowed_mem" not in str(error):
                raise
            trial.figures["refusal"] = "its chunks exceed its default memory limit"
            return
    trial.check(zarr.open_array(trial.out / "c.zarr"))


@contextmanager
def two_workers(trial: Trial) -> Iterator:
    """Give the client of two local workers, of one core and 2 GB each, and record their joint peak."""
    import distributed

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": trial.out}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="2GB", **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client
        trial.figures["peak_bytes"] = sum(client.run(resident_bytes).values())
        del trial.figures["anonymous_bytes"]


def dask_array_on_two_workers(trial: Trial, chunks: Chunks) -> None:
    with two_workers(trial):
        _dask_product(trial.miniature(), chunks)
        _dask_product(trial, chunks)


def cubed_array(trial: Trial, chunks: Chunks) -> None:
    """Multiply with cubed in the given chunks, with one task on each core."""
    import cubed
    import zarr

    spec = cubed.Spec(
        str(trial.out / "work"),
        allowed_mem="5GB",
        zarr_compressor=None,
        executor_name="threads",
        executor_options={"max_workers": CORES},
    )
    with threadpool_limits(1), zarr.config.set({"array.write_empty_chunks": True}), trial.timed():
        a, b = (
            cubed.from_array(LazyFile(path), sides, spec=spec)
            for path, sides in ((trial.a, chunks[:2]), (trial.b, chunks[1:]))
        )
        c = a @ b
        stored = _result_zarr(trial, c)
        cubed.store(c, stored)
    trial.check(stored)


def torch_loop(trial: Trial, chunks: Chunks) -> None:
    """Multiply tile by tile in the three loops that people write by hand, on a GPU if there is one."""
    import torch

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.zeros(1, device=device)
    a, b = (torch.from_numpy(np.load(path, mmap_mode="c")) for path in (trial.a, trial.b))
    rows, depths, columns = (
        [slice(start, start + size) for start in range(0, side, size)]
        for side, size in zip(trial.sides, chunks, strict=True)
    )
    with trial.timed():
        c = _result_memmap(trial)
        for i in rows:
            for j in columns:
                tile = a[i, depths[0]].to(device) @ b[depths[0], j].to(device)
                for k in depths[1:]:
                    tile.addmm_(a[i, k].to(device), b[k, j].to(device))
                c[i, j] = tile.cpu().numpy()
        c.flush()
    trial.check(c)


def just_the_disk(trial: Trial, reads: bool = True, is_direct: bool = True) -> None:
    """Read A on eight threads while as many bytes as C has are written. There is no result to check."""
    read_bytes = trial.a.stat().st_size if reads else 0
    result_bytes = 4 * trial.sides[0] * trial.sides[2]
    extra_flags = os.O_DIRECT if is_direct else 0
    open_raw = partial(open, buffering=0, opener=lambda path, flags: os.open(path, flags | extra_flags))

    def read_share(reader: int) -> None:
        buffer = _aligned_buffer()
        with open_raw(trial.a, "rb") as file:
            for offset in range(reader * _DISK_PIECE_BYTES, read_bytes, _DISK_READERS * _DISK_PIECE_BYTES):
                os.preadv(file.fileno(), [buffer], offset)

    data = _aligned_buffer()
    data.write(os.urandom(_DISK_PIECE_BYTES))
    with (
        trial.timed(),
        ThreadPoolExecutor(_DISK_READERS) as threads,
        open_raw(trial.out / "c.bin", "wb") as file,
    ):
        readers = threads.map(read_share, range(_DISK_READERS))
        for _ in range(0, result_bytes, _DISK_PIECE_BYTES):
            file.write(data)
        os.fsync(file.fileno())
        list(readers)  # This waits for them, and raises any error of theirs.


def _aligned_buffer() -> mmap.mmap:
    """Return memory for one piece that starts on a page, as direct reads and writes need."""
    buffer = mmap.mmap(-1, _DISK_PIECE_BYTES, flags=mmap.MAP_PRIVATE)
    buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer
