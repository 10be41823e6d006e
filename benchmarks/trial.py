"""Time and check one run of a benchmark, in the same way for blockmm and for every other tool."""

import os
import re
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from benchmarks.inputs import sampled_lines, write_inputs

T = TypeVar("T")


def resident_bytes(kind: str = "VmHWM") -> int:
    """Return one of this process's memory figures from /proc: by default its peak resident size."""
    return int(re.search(kind + r":\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


class _AnonymousPeak(threading.Thread):
    """Samples the resident memory that maps no file. Linux keeps a peak only for all resident pages."""

    def __init__(self) -> None:
        super().__init__()
        self.nbytes = resident_bytes("RssAnon")
        self.stopped = threading.Event()

    def run(self) -> None:
        while not self.stopped.wait(0.05):
            self.nbytes = max(self.nbytes, resident_bytes("RssAnon"))


@dataclass
class Trial:
    """One contender's run of one job.

    The contender reads the files `a` and `b`, writes into the folder `out`, does its work within `timed`,
    and passes its result to `check`. What was measured is collected in `figures`.
    """

    folder: Path
    sides: tuple[int, int, int]  # rows, depth, columns
    host_memory: str | None
    figures: dict = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.a = self.folder / "a.npy"
        self.b = self.folder / "b.npy"
        self.out = self.folder / "out"
        self.out.mkdir()

    @contextmanager
    def timed(self, flushes: bool = True) -> Iterator[None]:
        """Record the time and the peak memory of the context. The time includes flushing what was written."""
        sampler = _AnonymousPeak()
        sampler.start()
        start = time.perf_counter()
        try:
            yield
            if flushes:
                os.sync()
            self.figures["seconds"] = time.perf_counter() - start
        finally:
            sampler.stopped.set()
            sampler.join()
        anonymous = max(sampler.nbytes, resident_bytes("RssAnon"))
        self.figures |= {"peak_bytes": resident_bytes(), "anonymous_bytes": anonymous}

    def repeated(self, call: Callable[[int], T], calls: int, flushes: bool = True) -> T:
        """Time a short call by the median of `calls` repeats after a first one. Each is given its number."""
        seconds = []
        for number in range(calls + 1):
            with self.timed(flushes):
                value = call(number)
            seconds.append(self.figures["seconds"])
        self.figures |= {"seconds": statistics.median(seconds[1:]), "first_seconds": seconds[0]}
        return value

    def miniature(self) -> "Trial":
        """Return a trial of the same job with tiny sides, on which a contender warms up."""
        folder = self.out / "miniature"
        sides = tuple(min(side, 256) for side in self.sides)
        folder.mkdir()
        write_inputs(folder, sides)
        return Trial(folder, sides, self.host_memory)

    @property
    def is_miniature(self) -> bool:
        return self.folder.name == "miniature"

    @property
    def samples(self) -> tuple[np.ndarray, np.ndarray]:
        """The sampled rows of A and columns of B, in float64."""
        with np.load(self.folder / "samples.npz") as saved:
            return saved["a_rows"].astype(np.float64), saved["b_columns"].astype(np.float64)

    def check(self, result, tolerance: float = 1e-4, expected: np.ndarray | None = None) -> None:
        """Compare the sampled entries of a result with `expected`, or else with the product of `samples`."""
        rows, columns = map(sampled_lines, result.shape)
        found = np.array([np.asarray(result[row])[columns] for row in rows])
        self.require_close(found, np.matmul(*self.samples) if expected is None else expected, tolerance)

    def require_close(self, found: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
        """Record the relative error, and end the benchmark if it exceeds `tolerance`."""
        error = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
        self.figures["error"] = error
        if not error <= tolerance:
            raise SystemExit(f"the result is wrong: its relative error is {error:.1e}")
