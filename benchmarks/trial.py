"""What a contender is given for its turn at a case: the files, a clock and a check."""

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

from benchmarks.inputs import sampled, write_inputs

T = TypeVar("T")


def resident_bytes(kind: str = "VmHWM") -> int:
    return int(re.search(kind + r":\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


class _Peaks(threading.Thread):
    """The kernel keeps a peak only for all resident pages, so those that map no file are sampled."""

    def __init__(self) -> None:
        super().__init__()
        self.anonymous, self.stopped = resident_bytes("RssAnon"), threading.Event()

    def run(self) -> None:
        while not self.stopped.wait(0.05):
            self.anonymous = max(self.anonymous, resident_bytes("RssAnon"))


@dataclass
class Trial:
    folder: Path
    sides: tuple[int, int, int]  # rows, depth, columns
    host_memory: str | None
    figures: dict = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.a, self.b = self.folder / "a.npy", self.folder / "b.npy"
        self.out = self.folder / "out"
        self.out.mkdir()

    @contextmanager
    def timed(self, flushes: bool = True) -> Iterator[None]:
        """Includes flushing whatever was written."""
        peaks = _Peaks()
        peaks.start()
        start = time.perf_counter()
        try:
            yield
            if flushes:
                os.sync()
            self.figures["seconds"] = time.perf_counter() - start
        finally:
            peaks.stopped.set()
            peaks.join()
        anonymous = max(peaks.anonymous, resident_bytes("RssAnon"))
        self.figures |= {"peak_bytes": resident_bytes(), "anonymous_bytes": anonymous}

    def repeated(self, call: Callable[[int], T], calls: int, flushes: bool = True) -> T:
        """For what takes a moment: the median of the calls after the first. Each is given its number."""
        seconds = []
        for number in range(calls + 1):
            with self.timed(flushes):
                value = call(number)
            seconds.append(self.figures["seconds"])
        self.figures |= {"seconds": statistics.median(seconds[1:]), "first_seconds": seconds[0]}
        return value

    def miniature(self) -> "Trial":
        """The same job with tiny sides, on which every contender warms up."""
        folder, sides = self.out / "miniature", tuple(min(side, 256) for side in self.sides)
        folder.mkdir()
        write_inputs(folder, sides)
        return Trial(folder, sides, self.host_memory)

    @property
    def samples(self) -> tuple[np.ndarray, np.ndarray]:
        with np.load(self.folder / "samples.npz") as saved:
            return saved["a_rows"].astype(np.float64), saved["b_columns"].astype(np.float64)

    def check(self, result, tolerance: float = 1e-4, expected: np.ndarray | None = None) -> None:
        """Compare sampled entries of a product with float64."""
        rows, columns = map(sampled, result.shape)
        found = np.array([np.asarray(result[row])[columns] for row in rows])
        self.require_close(found, np.matmul(*self.samples) if expected is None else expected, tolerance)

    def require_close(self, found: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
        error = self.figures["error"] = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
        if not error <= tolerance:
            raise SystemExit(f"the result is wrong: its relative error is {error:.1e}")
