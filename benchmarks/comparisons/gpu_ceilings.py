"""Find the least time in which a real GPU could do a job, from rates that are measured on the spot."""

import time
from collections.abc import Callable

import numpy as np

from benchmarks.comparisons.peers import LazyFile, just_the_disk
from benchmarks.trial import Trial

_LARGEST_SIDE = 16_384  # three such matrices fit any GPU of interest


def seconds_on_gpu(work: Callable[[], object]) -> float:
    """Return the time that the GPU takes over `work`, on a second call."""
    import torch

    work()
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _arithmetic_seconds(trial: Trial) -> float:
    """Time `torch.matmul` on a part of the inputs that is on the first GPU, and scale that to the job."""
    import torch

    torch.backends.cuda.matmul.fp32_precision = "ieee"
    rows, depth, columns = (min(side, _LARGEST_SIDE) for side in trial.sides)
    a = torch.from_numpy(np.array(LazyFile(trial.a)[:rows, :depth])).to(torch.device("cuda"))
    b = torch.from_numpy(np.array(LazyFile(trial.b)[:depth, :columns])).to(torch.device("cuda"))
    whole_job = float(np.prod(trial.sides, dtype=float))
    return seconds_on_gpu(lambda: a @ b) * whole_job / (rows * depth * columns)


def torch_resident(trial: Trial) -> None:
    """Record the time of the arithmetic alone, as if both matrices were on the GPU already."""
    trial.figures["seconds"] = _arithmetic_seconds(trial)


def floor(trial: Trial) -> None:
    """Record the longest of three times: the arithmetic, uploading A and B, and reading A and writing C."""
    import torch

    just_the_disk(trial, is_direct=False)  # the inputs are cached
    host = torch.zeros(min(1 << 28, trial.a.stat().st_size), dtype=torch.uint8)
    torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 1)
    on_gpu = torch.empty(host.nbytes, dtype=torch.uint8, device="cuda")
    link_rate = host.nbytes / seconds_on_gpu(lambda: on_gpu.copy_(host, non_blocking=True))
    parts = {
        "disk_seconds": trial.figures["seconds"],
        "link_seconds": (trial.a.stat().st_size + trial.b.stat().st_size) / link_rate,
        "arithmetic_seconds": _arithmetic_seconds(trial),
    }
    trial.figures |= parts | {"seconds": max(parts.values())}
