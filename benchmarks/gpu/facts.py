"""Confirm on a real GPU what blockmm assumes of CUDA, and the virtual CUDA imitates.

Each probe is named after its assumption, and returns what it found. It runs in a process of its own.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import torch

import blockmm
from benchmarks.gpu.forks import ForkError, in_fork
from blockmm.devices.base import read_back
from blockmm.devices.cards import find_cards
from blockmm.devices.cuda import CudaDevice
from blockmm.errors import LaneFault
from blockmm.planning.memory import headroom
from blockmm.util import system


def _first_gpu() -> CudaDevice:
    """Return the first GPU, not yet started, with a timeline that records nothing."""
    return CudaDevice("cuda:0", "probe", lambda *span: None)


def halves_are_summed_in_place() -> str:
    """Check that a product of fp16 matrices can be added to float32 sums, with no rounding to 16 bits."""
    half = torch.full((256, 256), 37.0, dtype=torch.float16, device="cuda")
    sums = torch.ones(256, 256, device="cuda")
    torch.addmm(sums, half, half, out_dtype=torch.float32, out=sums)
    assert (sums.cpu() == 256 * 37 * 37 + 1).all()
    return "addmm(out_dtype=float32, out=c) is exact"


def the_tf32_override_acts_beneath_torch() -> str:
    """Find out whether `NVIDIA_TF32_OVERRIDE` rounds float32 operands even when torch asks for IEEE."""
    os.environ["NVIDIA_TF32_OVERRIDE"] = "1"
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    a = torch.full((1024, 1024), 1 + 2**-12, device="cuda")  # TF32 would round this to 1.
    out = torch.zeros(1024, 1024, device="cuda")
    torch.addmm(out, a, torch.ones(1024, 1024, device="cuda"), out=out)
    if out[0].cpu()[0] == 1024:
        return "yes, so blockmm is right to refuse it"
    return "not here, so blockmm's refusal is only a precaution"


def a_context_is_made_without_pythons_lock() -> str:
    """Measure the longest pause of this thread while another one starts a GPU."""
    find_cards()
    ticks = [time.perf_counter()]
    with ThreadPoolExecutor(1) as thread:
        starting = thread.submit(_first_gpu().start)
        while not wait([starting], 0.002).done:
            ticks.append(time.perf_counter())
        starting.result()
    ticks.append(time.perf_counter())
    return f"it took {ticks[-1] - ticks[0]:.2f} s, and held other threads for {np.diff(ticks).max():.3f} s"


def running_out_is_the_gpus_own_error() -> str:
    """Check that cuBLAS running out of memory is blamed on the lane, so that a run can go on without it.

    torch's allocator is capped instead of filling the GPU, so that no other user is starved.
    """
    device = _first_gpu()
    device.start()
    operand = torch.ones(512, 512, device="cuda")
    product = torch.empty_like(operand)
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1])
    try:
        # The first product starts cuBLAS, which needs a workspace.
        with device.compute.using():
            torch.addmm(product, operand, operand, beta=0, out=product)
    except LaneFault as fault:
        return f"starting cuBLAS raises {type(fault.__cause__).__name__}"
    return "cuBLAS started within the cap, so nothing was learnt"


def failed_pinning_stays_on_its_thread() -> str:
    """Check that the error from pinning the same memory twice does not spoil other threads' calls."""
    memory = system.allocate(1 << 20)
    torch.zeros(1, device="cuda")

    def pin_twice() -> list[int]:
        return [
            int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, len(memory), 1)) for _ in range(2)
        ]

    with ThreadPoolExecutor(1) as spare:
        first, second = spare.submit(pin_twice).result()
    assert first == 0
    assert second != 0
    assert torch.ones(4, device="cuda").cpu().sum() == 4
    torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)
    return f"it returns the code {second}, and other threads go on"


def planning_leaves_no_context() -> str:
    """Check that finding GPUs and planning for them takes none of their memory."""
    cards = find_cards()
    blockmm.plan("9999x9999:float32", "9999x9999:float32", devices="all")
    assert not any(map(torch._C._cuda_hasPrimaryContext, range(len(cards))))
    return f"NVML matches {sum(card.smi_index is not None for card in cards)} of {len(cards)} GPUs by UUID"


def torchs_cache_counts_as_free() -> str:
    """Show whether memory that torch holds in its cache counts as free for a run."""
    torch.empty(1, device="cuda")
    before = find_cards()[0].free_memory
    torch.empty(1 << 26, dtype=torch.uint8, device="cuda")
    change = find_cards()[0].free_memory - before
    return f"with 67 MB more in it, the free memory changed by {change / 1e6:.0f} MB"


def reserved_scratch_outlasts_emptying_the_cache() -> str:
    """Check that a lane's block for temporaries stays reserved when someone empties torch's cache."""
    nbytes = 1 << 26
    device = _first_gpu()
    device.start()
    device.reserve(nbytes, headroom(nbytes))
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    with device.download.using():
        torch.empty(nbytes, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_reserved() == reserved
    return "yes, and a temporary of its size takes no more"


def waiting_for_a_value_takes_no_core() -> str:
    """Measure the CPU time that `read_back` uses while it waits for a queue of products."""
    device = _first_gpu()
    device.start()
    with device.compute.using():
        operand, product = (torch.ones(1024, 1024, device="cuda") for _ in range(2))
        read_back(product[0, 0])  # The first call pins a buffer.
        for _ in range(60):
            torch.addmm(product, operand, operand, beta=0, out=product)
        start = time.perf_counter()
        cpu_start = time.thread_time()
        assert read_back(product[0, 0]) == [1024]
        waited = time.perf_counter() - start
        ran = time.thread_time() - cpu_start
    return f"the thread ran for {ran * 1000:.2f} ms of a wait of {waited * 1000:.1f} ms"


PROBES = (
    halves_are_summed_in_place,
    the_tf32_override_acts_beneath_torch,
    a_context_is_made_without_pythons_lock,
    running_out_is_the_gpus_own_error,
    failed_pinning_stays_on_its_thread,
    planning_leaves_no_context,
    torchs_cache_counts_as_free,
    reserved_scratch_outlasts_emptying_the_cache,
    waiting_for_a_value_takes_no_core,
)


def confirm() -> None:
    """Run every probe and print its finding. Exit with an error if any fails."""
    failures = 0
    for probe in PROBES:
        try:
            verdict = in_fork(probe)
        except ForkError:
            verdict = "FAILED"
            failures += 1
        print(f"{probe.__name__.replace('_', ' ')}: {verdict}", flush=True)
    if failures:
        sys.exit(1)
