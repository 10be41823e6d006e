"""One contender's turn at one case, in a process of its own. Prints its figures as JSON."""

import json
import os
import re
import sys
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


def take_turn(name: str, contender: str, folder: Path, shrink: int) -> dict:
    from benchmarks.cases import CASES

    case = CASES[name].shrunk(shrink)
    trial = Trial(folder, case.sides, case.host_memory)
    case.contenders[contender](trial)
    return trial.figures


if __name__ == "__main__":
    print(json.dumps(take_turn(*sys.argv[1:3], Path(sys.argv[3]), int(sys.argv[4]))))
