"""Random jobs that are cut short, have a stored file damaged, and are run again with other budgets.

    python -m tests.recovery.mishaps COUNT [FIRST_SEED]

Each must end in the right result, or in a refusal.
"""

import logging
import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, chdir, suppress
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

import blockmm
from blockmm.errors import RangeError, RefusalError
from tests.support.helpers import Interruption, fail_on_call
from virtual_cuda import AdversarialCuda, VirtualCard

OPERAND_ERROR = {"full": 0, "tf32": 2**-10, "bf16": 2**-8, "fp16": 2**-11}
TYPES = ["f4", "f4", "f4", "f8", "f8", "f2", "i1", "u1", "i4", "?", "c8"]


def draw_matrix(draw, shape, dtype):
    """Return a random matrix, at times with values that are hard on floating point."""
    dtype = np.dtype(dtype)
    numbers = np.random.default_rng(draw.getrandbits(32))
    if dtype.kind in "biu":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return numbers.integers(max(low, -(2**26)), min(high, 2**26), shape, endpoint=True).astype(dtype)
    values = numbers.standard_normal(shape) + (
        1j * numbers.standard_normal(shape) if dtype.kind == "c" else 0
    )
    largest = float(np.finfo(dtype).max)
    match draw.choice([*["plain"] * 5, "offset", "huge", "tiny", "graded", "zeros", "not finite"]):
        case "offset":
            values += 1000
        case "huge":
            values *= largest ** draw.choice([0.4, 0.5, 0.8])
        case "tiny":
            values /= largest ** draw.choice([0.4, 0.5, 1])
        case "graded":
            values *= largest ** numbers.uniform(-0.2, 0.2, (shape[0], 1))
        case "zeros":
            values[numbers.random(shape[0]) < 0.3] = 0
        case "not finite" if values.size:
            values.flat[draw.randrange(values.size)] = draw.choice([np.nan, np.inf, -np.inf])
    return values.astype(dtype)


def as_operand(draw, name, values):
    """Store a matrix in a random format and return its path, or else return the array itself."""
    chunks = tuple(draw.randint(side // 4 + 1, side + 1) for side in values.shape)
    match draw.choice(["C", "C", "F", "swapped", "zarr", "hdf5", "shards", "memory"]) if values.size else "C":
        case "C" | "F" as order:
            np.save(name, np.asarray(values, order=order))
        case "swapped":
            np.save(name, values.astype(values.dtype.newbyteorder()))
        case "zarr":
            zarr.create_array(f"{name}.zarr", data=values, chunks=chunks)
            return f"{name}.zarr"
        case "hdf5":
            with h5py.File(f"{name}.h5", "w") as file:
                file.create_dataset("x", data=values, chunks=tuple(map(min, chunks, values.shape)))
            return f"{name}.h5"
        case "shards":
            os.mkdir(name)
            for index, top in enumerate(range(0, len(values), chunks[0])):
                np.save(f"{name}/{index}.npy", values[top : top + chunks[0]])
            return name
        case "memory":
            return values
    return f"{name}.npy"


def unit_lines(lines, metric):
    """Normalise rows as the metric does. They come in the widest type, where no square overflows."""
    if metric == "dot" or not lines.size:
        return lines
    centred = lines - lines.mean(1, keepdims=True) if metric == "correlation" else lines
    norms = np.sqrt(np.square(centred).sum(1, keepdims=True))
    return centred / np.where(norms == 0, 1, norms)


class Job:
    """A random product with random options, and a reference for it in extended precision."""

    def __init__(self, draw):
        sides = [0, 1, 1, 2, 3, *[17, 33, 48, 64, 70] * 4]
        rows, depth, columns = (draw.choice(sides) for _ in range(3))
        if draw.random() < 0.1:
            rows, depth, columns = draw.randint(1, 8), 6000, draw.randint(1, 8)
        first = draw.choice(TYPES)
        a = draw_matrix(draw, (rows, depth), first)
        b = draw_matrix(draw, (depth, columns), draw.choice([first, first, draw.choice(TYPES)]))
        self.form = draw.choice(["matmul", "matmul", "topk", "threshold"])
        self.operands = [as_operand(draw, "a", a)]
        options = {"verify": draw.random() < 0.3}
        if draw.random() < 0.2:
            b = a.T
            columns = rows
            options["transpose_b"] = True
        self.operands.append(self.operands[0] if "transpose_b" in options else as_operand(draw, "b", b))

        kinds = {a.dtype.kind, b.dtype.kind}
        metric = "dot" if "c" in kinds else draw.choice(["dot", "dot", "dot", "cosine", "correlation"])
        self.is_exact = metric == "dot" and kinds <= {*"biu"}
        precision = draw.choice([*["full"] * 5, "tf32", "bf16", "fp16"])
        precision = "full" if self.is_exact or "c" in kinds else precision
        strassen = draw.choice([0, 0, 0, 0, 1, 2]) if precision == "full" and not self.is_exact else 0
        self.options = options | {"metric": metric, "precision": precision, "strassen": strassen}

        wide = np.int64 if self.is_exact else np.clongdouble if "c" in kinds else np.longdouble
        self.a, self.b = unit_lines(a.astype(wide), metric), unit_lines(b.T.astype(wide), metric).T
        self.expected = self.a @ self.b
        self.added = 0
        self.out = draw.choice([None, "c.zarr", "c.zarr", "c.zarr", *["c.npy"] * 2 * (self.form == "matmul")])
        if self.out == "c.zarr" and draw.random() < 0.3:
            self.options |= {"zarr_format": draw.choice([2, 3]), "compressor": draw.choice([None, "zstd"])}
        self._draw_form(draw, columns)

    def _draw_form(self, draw, columns):
        """Draw the options that only this form of result takes."""
        if self.form == "topk":
            self.options["k"] = draw.randint(1, max(1, columns))
        elif self.form == "threshold":
            finite = self.expected.real[np.abs(self.expected) < 1e300].tolist()
            self.options["minimum"] = float(draw.choice(finite or [0]))
        elif draw.random() < 0.2:
            addend = draw_matrix(draw, self.expected.shape, "i1")
            self.options |= {"alpha": -2, "beta": 3, "addend": as_operand(draw, "d", addend)}
            self.added = 3 * addend.astype(np.int64)
            self.expected = -2 * self.expected + self.added

    def run(self, draw, **more):
        """Run the job with devices, a budget and tiles that are drawn anew each time."""
        resources = {
            "devices": draw.choice(["cpu", "cpu,cpu,cpu", "0", "all", "0,cpu"]),
            "host_memory": draw.choice(["600kB", "2MB", "1GB"]),
            "tile": draw.choice([None, *(tuple(draw.choices([16, 24, 40, 64], k=3)) for _ in range(2))]),
        }
        if self.a.shape[1] > 1000:
            resources["tile"] = None
        return getattr(blockmm, self.form)(*self.operands, self.out, **self.options, **resources, **more)

    def tolerance(self, dtype):
        """Return each entry's allowed error, which is infinite where an input or a sum overflows `dtype`."""
        if self.is_exact:
            return np.zeros(self.expected.shape, np.int64)
        limits = np.finfo(dtype)
        depth = self.a.shape[1]
        a, b = np.abs(self.a), np.abs(self.b)
        precision = self.options["precision"]
        levels = self.options["strassen"]
        rows, columns = a.max(1, initial=0)[:, None], b.max(0, initial=0)
        sizes = 2 * a @ b + np.abs(self.added)
        if levels or self.options["metric"] == "correlation":
            # Strassen's error is normwise, and so is that of centring.
            sizes = sizes + 64**levels * 100 * depth * rows * columns
        tolerance = (4 * (min(depth, 100) + 8) * limits.eps + 4 * OPERAND_ERROR[precision]) * sizes
        tolerance += 8 * depth * limits.tiny * (1 + rows + columns)
        if precision == "fp16":
            tolerance += depth * 2**-14 * rows * columns
        return np.where(np.maximum(sizes, rows + columns) < limits.max / 8, tolerance, np.inf)

    def check(self, result):
        """Assert that every entry is within its tolerance, and that a selection lacks none."""
        found = np.asarray(result.array[...] if self.form == "matmul" else result.values[...])
        tolerance = self.tolerance(found.dtype)
        if self.form == "matmul":
            assert found.shape == self.expected.shape
            where = ...
        else:
            where = self._check_selection(result, found, least_values=self.expected - tolerance)
        is_close = np.abs(found - self.expected[where]) <= tolerance[where]
        assert (is_close | ~np.isfinite(tolerance[where])).all()

    def _check_selection(self, result, found, least_values):
        """Assert that no entry is kept twice, or left out though it surely passes. Return the kept ones."""
        if self.form == "topk":
            where = np.arange(len(found))[:, None], result.indices[...]
            assert not (found[:, 1:] > found[:, :-1]).any()
            surely_passes = least_values > found[:, -1:]
        else:
            where = result.rows[...], result.columns[...]
            minimum = np.longdouble(self.options["minimum"])
            assert (found.astype(np.longdouble) >= minimum).all()
            surely_passes = least_values >= minimum
        is_kept = np.zeros(self.expected.shape, bool)
        is_kept[where] = True
        assert is_kept.sum() == found.size
        assert not (surely_passes & ~is_kept).any()
        return where


def damage(draw):
    """Delete, shorten or alter one of the files that a run has stored, or none, and say which was done."""
    files = sorted(path for root in Path().glob("c.*") for path in (root, *root.rglob("*")) if path.is_file())
    kind = draw.choice(["deleted", "shortened", "altered", "altered", "intact"]) if files else "intact"
    if kind == "deleted":
        draw.choice(files).unlink()
    elif kind != "intact":
        path = draw.choice(files)
        content = bytearray(path.read_bytes() or b"0")
        position = draw.randrange(len(content))
        content[position] ^= draw.randint(1, 255)
        path.write_bytes(content[:position] if kind == "shortened" else content)
    return kind


def run_mishap(seed):
    """Interrupt, damage and rerun one job. Return what happened to it, and how it ended."""
    draw = random.Random(seed)
    cuda = AdversarialCuda([VirtualCard(), VirtualCard()], seed=seed)
    with np.errstate(all="ignore"), cuda.installed():
        job = Job(draw)
        state = "cut"
        try:
            with pytest.MonkeyPatch.context() as patch, suppress(Interruption):
                fail_on_call(patch, os, "fsync", draw.choice([draw.randint(1, 12), draw.randint(1, 60)]))
                job.check(job.run(draw))
                state = "complete"
        except (RefusalError, RangeError):
            return "refused at once"
        if job.out is None:
            return "right in memory"
        history = f"{state}, {damage(draw)}"
        try:
            job.check(job.run(draw))
        except (RefusalError, RangeError) as error:
            if history.endswith("intact") and isinstance(error, FileExistsError) and is_resumable(job):
                raise
            return f"{history}: refused"
        assert not Path(f"{job.out}.partial").exists()
        return f"{history}: right"


def is_resumable(job):
    return not any(isinstance(each, np.ndarray) for each in (*job.operands, job.options.get("addend")))


def run_mishaps(seeds):
    """Run a job for each seed, in a subfolder that is removed afterwards, and count the outcomes."""
    outcomes = Counter()
    for seed in seeds:
        os.mkdir(folder := str(seed))
        try:
            with chdir(folder):
                outcomes[run_mishap(seed)] += 1
        except Exception as error:
            error.add_note(f"To repeat it: python -m tests.recovery.mishaps 1 {seed}")
            raise
        shutil.rmtree(folder)
    return outcomes


def main(count, first=0):
    logging.getLogger("blockmm").setLevel(logging.ERROR)
    with ExitStack() as stack:
        stack.enter_context(chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        outcomes = run_mishaps(range(first, first + count))
    for outcome, times in sorted(outcomes.items()):
        print(f"{times:6,} {outcome}")
    print(f"{count:6,} cases, none wrong")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
