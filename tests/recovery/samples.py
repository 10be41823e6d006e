"""Small jobs of every kind, which a release leaves unfinished so that later versions must resume them.

To store a release's samples, run this file with only that release on the path:

    PYTHONPATH=RELEASE python tests/recovery/samples.py tests/recovery/stored/COMMIT.tar.gz [OUT ...]

Name each OUT if the release lacks some kinds of job.
"""

import itertools
import os
import sys
import tarfile
import tempfile
from collections.abc import Callable
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import blockmm

# Fingerprints hold the inputs' modification time, which an archive would round.
MODIFIED = 1_700_000_000
TILE = (16, 64, 16)
CHAIN = ["p.npy", "q.npy", "p.npy"]


def save_inputs():
    def whole_numbers(rows, columns, dtype):
        return np.random.default_rng([rows, columns]).integers(-4, 5, (rows, columns)).astype(dtype)

    inputs = {
        "a": whole_numbers(48, 20, "f4"),
        "b": whole_numbers(20, 40, "f4"),
        "wide": whole_numbers(6, 2000, "i1"),
        "tall": whole_numbers(2000, 5, "i1"),
        # An SVD of complex numbers goes by passes, and never by the Gram product.
        "z": (whole_numbers(50, 40, "f4") / np.arange(1, 41) * (1 + 1j)).astype("c8"),
        # These repeat, so that their product takes little room in an archive.
        "p": np.tile(whole_numbers(7, 11, "f8"), (23, 19)),
        "q": np.tile(whole_numbers(11, 7, "f8"), (19, 23)),
    }
    for name, values in inputs.items():
        np.save(name, values)


def set_modification_times():
    for path in Path().glob("*.npy"):
        os.utime(path, (MODIFIED, MODIFIED))


class Sample(NamedTuple):
    run: Callable  # takes `out`
    record: bytes = b'"finished"'  # the kind of journal record after which it is interrupted
    count: int = 2  # how many such records are written first


def _split_k(out):
    # Sums are saved only now and then, so the clock must race.
    with mock.patch("time.monotonic", partial(next, itertools.count(step=100))):
        return blockmm.matmul("wide.npy", "tall.npy", out, devices="cpu,cpu,cpu,cpu", tile=(6, 100, 5))


def _svd_by_gram(out):
    # The choice of method follows the machine's speed.
    with mock.patch("blockmm.planning.svd.SvdPlan.starts_with_gram", True):
        return blockmm.svd("tall.npy", out, k=2)


def _chain(out):
    return blockmm.chain(CHAIN, out, host_memory="600kB", tile=(64, 64, 64))


SAMPLES = {
    "dense.zarr": Sample(lambda out: blockmm.matmul("a.npy", "b.npy", out, tile=TILE)),
    "dense.npy": Sample(lambda out: blockmm.matmul("a.npy", "b.npy", out, tile=TILE)),
    "triangle.zarr": Sample(lambda out: blockmm.matmul("a.npy", "a.npy", out, transpose_b=True, tile=TILE)),
    "split-k.zarr": Sample(_split_k, b'"summed"', 1),
    "topk.zarr": Sample(lambda out: blockmm.topk("a.npy", "b.npy", out, k=3, tile=TILE), count=1),
    "symmetric-topk.zarr": Sample(
        lambda out: blockmm.topk("a.npy", "a.npy", out, k=3, transpose_b=True, tile=TILE)
    ),
    "threshold.zarr": Sample(lambda out: blockmm.threshold("a.npy", "b.npy", out, minimum=20, tile=TILE)),
    "table.csv": Sample(lambda out: blockmm.threshold("a.npy", "b.npy", out, minimum=20, tile=TILE)),
    "chain-in-first-step.zarr": Sample(_chain),
    "chain-in-last-step.zarr": Sample(_chain, count=9 + 2),
    "svd.zarr": Sample(lambda out: blockmm.svd("z.npy", out, k=2), b'"summed"', 1),
    "svd-by-gram.zarr": Sample(_svd_by_gram, count=1),
}


# The results that are stored whole, and the sample that makes each.
COMPLETE = {
    "complete.zarr": "dense.zarr",
    "complete-topk.zarr": "topk.zarr",
    "complete-threshold.zarr": "threshold.zarr",
    "complete-svd.zarr": "svd.zarr",
    "complete-chain.zarr": "chain-in-last-step.zarr",
}


def leave_unfinished(out, sample):
    """Run a sample until enough of its records are durable, and then interrupt it as Ctrl-C would."""
    fsync, records, is_interrupted = os.fsync, set(), False

    def fsync_then_interrupt(descriptor):
        nonlocal is_interrupted
        fsync(descriptor)
        for journal in Path().glob(f"{out}.partial*/**/journal"):
            records.update(
                (journal, line) for line in journal.read_bytes().split(b"\n") if sample.record in line
            )
        if len(records) >= sample.count and not is_interrupted:
            is_interrupted = True
            raise KeyboardInterrupt

    with mock.patch("os.fsync", fsync_then_interrupt), suppress(KeyboardInterrupt):
        sample.run(out)
    assert is_interrupted, f"{out} ran to its end"


def main(archive, *outs):
    archive = Path(archive).resolve()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        save_inputs()
        set_modification_times()
        for out in outs or [*SAMPLES, *COMPLETE]:
            if out in COMPLETE:
                SAMPLES[COMPLETE[out]].run(out)
            else:
                leave_unfinished(out, SAMPLES[out])
        with tarfile.open(archive, "w:gz") as file:
            for name in sorted(os.listdir()):
                file.add(name)


if __name__ == "__main__":
    main(*sys.argv[1:])
