"""The machine that the paced mode simulates.

It imports nothing from the planner, but its disk, link and copy rates equal the planner's defaults. So it
judges how well a run overlaps its stages, and not whether those rates are right.
"""

from dataclasses import dataclass

import numpy as np

# Cold reads by eight threads from an NVMe drive: bytes in a run, and bytes a second.
_RUNS, _RUN_RATES = [4096, 16 << 10, 64 << 10, 256 << 10, 1 << 20], [0.4e9, 0.9e9, 1.1e9, 2.7e9, 3.5e9]


@dataclass(frozen=True)
class Hardware:
    """RTX 3080s in a PCIe server. Rates are in bytes or operations a second."""

    model: str = "NVIDIA GeForce RTX 3080"
    capability: tuple[int, int] = (8, 6)
    card_bytes: int = 10 * 10**9
    card_memory: float = 760e9
    # The vendor's.
    float32: float = 29.8e12
    float64: float = 0.47e12
    tf32: float = 29.8e12
    half: float = 59.5e12
    int8: float = 238e12
    link: float = 12e9  # each way
    all_links: float = 48e9  # both ways together

    ram_bytes: int = 64 * 10**9
    cores: int = 16
    host_copy: float = 10e9  # for each thread
    all_host_copies: float = 30e9
    disk: float = 3e9

    context_seconds: float = 0.4
    fsync_seconds: float = 3e-3
    launch_seconds: float = 10e-6
    pin_untouched: float = 2e9
    pin_touched: float = 10e9
    odd_pitch_slowdown: float = 2.5  # of tensor cores

    @property
    def touch(self):
        """The part of pinning untouched pages that a thread can do beforehand, and beside the others."""
        return 1 / (1 / self.pin_untouched - 1 / self.pin_touched)

    def product_rate(self, unit):
        return getattr(self, unit) * (0.95 if unit == "float64" else 0.75)

    def disk_rate(self, run_bytes):
        rate = np.interp(np.log(run_bytes), np.log(_RUNS), _RUN_RATES) * min(1, run_bytes / _RUNS[0])
        # A faster disk is several of these.
        return min(self.disk, float(rate) * max(1, self.disk / _RUN_RATES[-1]))


H100 = Hardware(
    "NVIDIA H100 80GB HBM3", (9, 0), 80 * 10**9, 3350e9, 67e12, 67e12, 495e12, 989e12, 1979e12, 50e9, 100e9
)
