"""What real GPUs could do at best, from rates measured on the spot."""

import time
from collections.abc import Callable

import numpy as np

from benchmarks.comparisons.peers import LazyFile, just_the_disk
from benchmarks.trial import Trial

_LARGEST_SIDE = 16_384  # three such matrices fit any card of interest


def seconds_on_card(work: Callable[[], object]) -> float:
    import torch

    work()
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _arithmetic_seconds(trial: Trial) -> float:
    import torch

    torch.backends.cuda.matmul.fp32_precision = "ieee"
    rows, depth, columns = (min(side, _LARGEST_SIDE) for side in trial.sides)
    a = torch.from_numpy(np.array(LazyFile(trial.a)[:rows, :depth])).to(torch.device("cuda"))
    b = torch.from_numpy(np.array(LazyFile(trial.b)[:depth, :columns])).to(torch.device("cuda"))
    return (
        seconds_on_card(lambda: a @ b) * float(np.prod(trial.sides, dtype=float)) / (rows * depth * columns)
    )


def torch_resident(trial: Trial) -> None:
    """`torch.matmul` on data that is already on the first card, scaled to the whole job."""
    trial.figures["seconds"] = _arithmetic_seconds(trial)


def floor(trial: Trial) -> None:
    """The longest of the first card's arithmetic, its link's time for A and B, and the disk's for A and C."""
    import torch

    just_the_disk(trial, is_direct=False)  # the inputs are cached
    host = torch.zeros(min(1 << 28, trial.a.stat().st_size), dtype=torch.uint8)
    torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 1)
    card = torch.empty(host.nbytes, dtype=torch.uint8, device="cuda")
    link_rate = host.nbytes / seconds_on_card(lambda: card.copy_(host, non_blocking=True))
    parts = {
        "disk_seconds": trial.figures["seconds"],
        "link_seconds": (trial.a.stat().st_size + trial.b.stat().st_size) / link_rate,
        "arithmetic_seconds": _arithmetic_seconds(trial),
    }
    trial.figures |= parts | {"seconds": max(parts.values())}
