"""Describe the machine that the paced mode simulates.

This imports nothing from the planner, but its disk, link and copy rates equal the planner's defaults. So it
judges how well a run overlaps its stages, and not whether those rates are right.
"""

from dataclasses import dataclass

import numpy as np

# Cold reads by eight threads from an NVMe drive: the bytes in each consecutive run, and bytes a second.
_RUNS = [4096, 16 << 10, 64 << 10, 256 << 10, 1 << 20]
_RUN_RATES = [0.4e9, 0.9e9, 1.1e9, 2.7e9, 3.5e9]


@dataclass(frozen=True)
class Hardware:
    """A server's sizes, and its rates in bytes or operations a second. The default has RTX 3080s on PCIe."""

    model: str = "NVIDIA GeForce RTX 3080"
    capability: tuple[int, int] = (8, 6)
    card_bytes: int = 10 * 10**9
    card_memory: float = 760e9  # the bandwidth of a GPU's memory
    # The vendor's peak rates. `product_rate` gives those that cuBLAS attains.
    float32: float = 29.8e12
    float64: float = 0.47e12
    tf32: float = 29.8e12
    half: float = 59.5e12
    int8: float = 238e12
    link: float = 12e9  # of one GPU, each way
    all_links: float = 48e9  # of all the GPUs, both ways together

    ram_bytes: int = 64 * 10**9
    cores: int = 16
    host_copy: float = 10e9  # for each thread
    all_host_copies: float = 30e9
    disk: float = 3e9

    context_seconds: float = 0.4
    fsync_seconds: float = 3e-3
    launch_seconds: float = 10e-6
    # The rates of pinning host memory, before and after its pages have been written.
    pin_untouched: float = 2e9
    pin_touched: float = 10e9
    odd_pitch_slowdown: float = 2.5  # of tensor cores, on rows that start or end off a multiple of 16 bytes

    @property
    def touch_rate(self):
        """The rate of first writing pages. That is the part of pinning that threads can do side by side."""
        return 1 / (1 / self.pin_untouched - 1 / self.pin_touched)

    def product_rate(self, unit):
        """Return the operations a second that a large product attains on the units named by a field."""
        return getattr(self, unit) * (0.95 if unit == "float64" else 0.75)

    def disk_rate(self, run_bytes):
        """Return the disk's bytes a second when it is read or written in runs of this length."""
        rate = np.interp(np.log(run_bytes), np.log(_RUNS), _RUN_RATES) * min(1, run_bytes / _RUNS[0])
        # A faster disk is several of these.
        return min(self.disk, float(rate) * max(1, self.disk / _RUN_RATES[-1]))


H100 = Hardware(
    model="NVIDIA H100 80GB HBM3",
    capability=(9, 0),
    card_bytes=80 * 10**9,
    card_memory=3350e9,
    float32=67e12,
    float64=67e12,
    tf32=495e12,
    half=989e12,
    int8=1979e12,
    link=50e9,
    all_links=100e9,
)
