"""Run blockmm as a contender at products."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import numpy as np

from benchmarks.comparisons.peers import CORES, two_workers
from benchmarks.inputs import quantised, sampled_lines, uneven_row_scales
from benchmarks.trial import Trial


def warm_blockmm():
    """Import blockmm and call it, since on first use it imports torch and measures a new processor."""
    import zarr  # noqa: F401

    import blockmm

    blockmm.matmul(np.eye(2, dtype=np.float32), np.eye(2, dtype=np.float32))
    return blockmm


@contextmanager
def _timing_the_journal(trial: Trial) -> Iterator[None]:
    """Record the time spent on fingerprints and the journal. It overlaps the product, so the cost is less."""
    from blockmm.product import Product
    from blockmm.store.journal import Journal

    spent = []

    def timed(function):
        def wrapper(*arguments):
            start = time.perf_counter()
            value = function(*arguments)
            spent.append(time.perf_counter() - start)
            return value

        return wrapper

    with (
        mock.patch.object(Journal, "_append", timed(Journal._append)),
        mock.patch.object(Product, "job_key", timed(Product.job_key)),
    ):
        yield
    trial.figures["journal_seconds"] = sum(spent)


def run_blockmm(trial: Trial, function: str, *operands, **options):
    """Time a call of blockmm's `function` that stores its result in zarr, and record what its plan says."""
    call = getattr(warm_blockmm(), function)
    with _timing_the_journal(trial), trial.timed():
        result = call(*operands, trial.out / "c.zarr", **{"host_memory": trial.host_memory} | options)
    trial.figures |= {"bytes_read": result.stats.bytes_read, "limited_by": result.stats.limited_by}
    if function != "chain":
        trial.figures |= {"predicted_seconds": result.plan.seconds, "tile": result.plan.tile}
    return result


def matmul(trial: Trial, inputs: str = ".npy", tolerance: float = 1e-4, **options) -> None:
    """Multiply the case's files whose names end with `inputs`."""
    a, b = (trial.folder / f"{name}{inputs}" for name in "ab")
    trial.check(run_blockmm(trial, "matmul", a, b, **options).array, tolerance)


def int8(trial: Trial) -> None:
    """Multiply the inputs' int8 copies, which must give the exact product."""
    result = run_blockmm(trial, "matmul", trial.folder / "a-int8.npy", trial.folder / "b-int8.npy")
    a, b = (quantised(lines.astype(np.float32)).astype(np.int64) for lines in trial.samples)
    trial.check(result.array, 0, a @ b)


def int8_on_float_units(trial: Trial) -> None:
    """Multiply in int8 as a processor without int8 instructions would, even if this one has them."""
    from blockmm.runtime.hardware import discovery

    found = discovery.calibrate(CORES)
    rates = {unit: rate for unit, rate in found.rates.items() if unit != "int8"}
    with mock.patch.object(discovery, "calibrate", return_value=found._replace(rates=rates)):
        int8(trial)


def uneven(trial: Trial, **options) -> None:
    """Multiply the copy of A whose rows differ in size, which Strassen's algorithm must balance."""
    rows, columns = trial.samples
    result = run_blockmm(trial, "matmul", trial.folder / "a-uneven.npy", trial.b, **options)
    trial.check(
        result.array, expected=uneven_row_scales(sampled_lines(trial.sides[0]))[:, None] * rows @ columns
    )


def gram(trial: Trial) -> None:
    """Multiply A by its own transpose."""
    result = run_blockmm(trial, "matmul", trial.a, trial.a, transpose_b=True)
    rows = trial.samples[0]
    trial.check(result.array, expected=rows @ rows.T)


def chain(trial: Trial) -> None:
    """Compute A B x, where x adds up the sampled columns."""
    x = np.zeros(trial.sides[2], np.float32)
    x[sampled_lines(len(x))] = 1
    found = np.asarray(run_blockmm(trial, "chain", [trial.a, trial.b, x]))
    trial.require_close(found[sampled_lines(len(found))], np.matmul(*trial.samples).sum(1), 1e-4)


def repeated_calls(trial: Trial) -> None:
    """Time a small product from files to zarr, where the fixed costs of a call dominate."""
    blockmm = warm_blockmm()
    result = trial.repeated(lambda call: blockmm.matmul(trial.a, trial.b, trial.out / f"{call}.zarr"), 21)
    trial.check(result.array)


def in_memory(trial: Trial) -> None:
    """Time a tiny product of arrays, which is all overhead."""
    blockmm = warm_blockmm()
    a, b = np.load(trial.a), np.load(trial.b)
    # Nothing is written, and flushing would take as long as the call.
    trial.check(trial.repeated(lambda _: blockmm.matmul(a, b), 201, flushes=False).array)


def times_vector(trial: Trial, is_centred: bool = False, inputs: str = ".npy") -> None:
    """Multiply a matrix that is opened once by a vector. The result stays in memory, as NumPy's does."""
    blockmm = warm_blockmm()
    path = trial.folder / f"a{inputs}"
    b = np.load(trial.b)[:, 0]
    a = blockmm.open_matrix(path).standardize() if is_centred else blockmm.open_matrix(path)
    result = trial.repeated(lambda _: blockmm.matmul(a, b, host_memory=trial.host_memory), 5)
    trial.figures |= {"bytes_read": result.stats.bytes_read, "predicted_seconds": result.plan.seconds}
    stored = np.load(path, mmap_mode="r")
    rows = stored[sampled_lines(len(stored))].astype(np.float64)
    if is_centred:
        mean = stored.mean(0, np.float64)
        squares = sum(np.square(band - mean).sum(0) for band in np.array_split(stored, 256))
        rows = (rows - mean) / np.sqrt(squares / len(stored))
    trial.require_close(result.array[sampled_lines(len(stored))], rows @ b, 1e-5)


def command_line(trial: Trial) -> None:
    """Run `blockmm matmul` as a program. The time includes starting Python and its imports."""
    import zarr

    files = [trial.a, trial.b, trial.out / "c.zarr"]
    predicted = warm_blockmm().plan(*files, host_memory=trial.host_memory).seconds
    command = [sys.executable, "-m", "blockmm", "matmul", *files, "--host-memory", trial.host_memory]
    with trial.timed():
        stats = json.loads(subprocess.run([*command, "--json"], stdout=subprocess.PIPE, check=True).stdout)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    trial.figures |= {
        "peak_bytes": peak,
        "predicted_seconds": predicted,
        "bytes_read": stats["bytes_read"],
        "limited_by": stats["limited_by"],
    }
    del trial.figures["anonymous_bytes"]
    trial.check(zarr.open_array(files[2]))


def _warm_worker() -> None:
    """Warm blockmm up on a Dask worker, and return nothing, since a module cannot be sent back."""
    warm_blockmm()


def on_two_workers(trial: Trial) -> None:
    """Multiply on a local Dask cluster, after a tiny product that warms its workers up."""
    with two_workers(trial) as client:
        small = trial.miniature()
        # One at a time, so that neither measures the processor while the other is busy.
        for worker in client.nthreads():
            client.run(_warm_worker, workers=[worker])
        run_blockmm(small, "matmul", small.a, small.b, client=client, host_memory=None)
        result = run_blockmm(trial, "matmul", trial.a, trial.b, client=client, host_memory=None)
    trial.check(result.array)
