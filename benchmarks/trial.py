"""What a contender is given for its turn at a case: the files, a clock and a check."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.inputs import sampled


def resident_bytes(kind: str = "VmHWM") -> int:
    return int(re.search(kind + r":\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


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
    def timed(self) -> Iterator[None]:
        """Includes flushing whatever was written."""
        self.figures["resident_before"] = resident_bytes("VmRSS")
        start = time.perf_counter()
        yield
        os.sync()
        self.figures |= {"seconds": time.perf_counter() - start, "peak_bytes": resident_bytes()}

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
