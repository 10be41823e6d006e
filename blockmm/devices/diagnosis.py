"""Explain why torch sees no GPU on a machine that has some, and say what to install."""

import os
from contextlib import suppress
from typing import NamedTuple

import pynvml
import torch

from blockmm.devices import cuda, nvml
from blockmm.errors import quoted

# What CUDA says on a machine that has no GPU, or whose GPUs are all hidden.
_SIGNS_OF_NO_GPU = ("Found no NVIDIA driver", "No CUDA GPUs are available")


class _Driver(NamedTuple):
    gpu_count: int
    cuda_version: tuple[int, int]  # the newest that the driver supports


def why_gpus_are_unavailable() -> str | None:
    """Return the cause and its remedy, or None if nothing suggests that this machine has a GPU."""
    driver = _find_driver()
    if driver is None:
        # NVML may be missing from a container, or out of step with a driver that was just updated.
        failure = cuda.startup_failure()
        if failure is None or any(sign in failure for sign in _SIGNS_OF_NO_GPU):
            return None
        return _describe_startup_failure(failure)

    gpus = f"this machine has {driver.gpu_count} NVIDIA GPU{'s' if driver.gpu_count > 1 else ''}"
    major, minor = driver.cuda_version
    if torch.version.cuda is None:
        return f"{gpus}, but this torch is a CPU build; install a build of torch for CUDA {major}"
    # A driver runs programs built for any CUDA of its own major version, or of an earlier one.
    if major < int(torch.version.cuda.partition(".")[0]):
        return (
            f"{gpus}, but the driver supports only CUDA {major}.{minor}, and this torch needs CUDA "
            f"{torch.version.cuda}; update the driver, or install a build of torch for CUDA {major}"
        )
    failure = cuda.startup_failure()
    if failure and not any(sign in failure for sign in _SIGNS_OF_NO_GPU):
        return f"{gpus}, but {_describe_startup_failure(failure)}"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"{gpus}, but CUDA_VISIBLE_DEVICES is {quoted(visible)}, which selects none"
    return f"{gpus}, but torch sees none; check that this process may open /dev/nvidia*"


def why_no_cards() -> str:
    """Explain an empty list of GPUs, whether or not the machine has any."""
    if reason := why_gpus_are_unavailable():
        return reason
    if torch.version.cuda is None:
        return "no NVIDIA driver reports a GPU, and this torch is a CPU build"
    return "torch sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"


def _find_driver() -> _Driver | None:
    """Return what NVML knows of the driver, or None if it reports no GPU."""
    with suppress(pynvml.NVMLError), nvml.session():
        if gpu_count := pynvml.nvmlDeviceGetCount():
            version = pynvml.nvmlSystemGetCudaDriverVersion()  # 12040 stands for 12.4
            return _Driver(gpu_count, (version // 1000, version % 1000 // 10))
    return None


def _describe_startup_failure(failure: str) -> str:
    if "too old" not in failure:
        return f"CUDA cannot start: {failure}"
    return (
        f"the NVIDIA driver is too old for this torch, which needs CUDA {torch.version.cuda}; "
        "update the driver, or install a build of torch for the CUDA version that nvidia-smi shows"
    )
