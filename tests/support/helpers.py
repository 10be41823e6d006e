import hashlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from blockmm.runtime.tiles.split_k import SplitKReduction
from blockmm.store.journal import Journal

ROOT = Path(__file__).parents[2]


def integers(shape, seed=0, dtype=np.float32):
    """Small whole numbers, whose products are exact in any order and precision."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def normal(shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def saved(name, array):
    np.save(name, array)
    return f"{name}.npy"


def saved_pair(rows, depth, columns, make=integers):
    """Writes a.npy and b.npy, and returns their float64 product."""
    a, b = make((rows, depth), 1), make((depth, columns), 2)
    saved("a", a), saved("b", b)
    return product(a, b)


def product(a, b):
    wide = np.result_type(np.float64, *(x.dtype for x in (a, b) if x.dtype.kind == "c"))
    return a.astype(wide) @ b.astype(wide)


def relative_error(found, expected):
    return np.linalg.norm(np.asarray(found) - expected) / np.linalg.norm(expected)


def snapshot(folder="."):
    """Every name under a folder, and each file's content."""
    return {
        path: path.is_file() and hashlib.sha256(path.read_bytes()).digest()
        for path in Path(folder).rglob("*")
    }


def child_environment(**more):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])} | more


def run_python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=child_environment(), **options
    )


class Interruption(BaseException):
    pass


def fail_on_call(monkeypatch, owner, name, number, error=Interruption):
    """Make a function raise at its `number`th call, counted from 1, and at none of the others."""
    real, calls = getattr(owner, name), iter(range(1, 1 << 62))

    def failing(*arguments, **options):
        if next(calls) == number:
            raise error
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, failing)


def interrupt(call, after=5):
    """Run `call` until `after` rectangles are in the journal."""
    with pytest.MonkeyPatch.context() as patch:
        record, calls = Journal.record_finished, iter(range(1 << 62))

        def record_or_stop(self, box):
            if next(calls) >= after:
                raise Interruption
            record(self, box)

        patch.setattr(Journal, "record_finished", record_or_stop)
        with pytest.raises(Interruption):
            call()


def interrupt_split_k(call, depth):
    """Run `call`, whose C is one tile, until the ranges of k that start before `depth` have been summed."""
    commit = SplitKReduction.commit
    summed_lengths = []

    def commit_or_stop(self, tile):
        if tile.depth.start >= depth:
            return
        commit(self, tile)
        summed_lengths.append(len(tile.depth))
        if sum(summed_lengths) >= depth:
            raise Interruption

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SplitKReduction, "commit", commit_or_stop)
        with pytest.raises(Interruption):
            call()
