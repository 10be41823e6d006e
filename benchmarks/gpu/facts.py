"""Confirm on a real card what blockmm assumes of CUDA. Each probe runs in a process of its own."""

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


def halves_are_summed_in_place() -> str:
    half = torch.full((256, 256), 37.0, dtype=torch.float16, device="cuda")
    sums = torch.ones(256, 256, device="cuda")
    torch.addmm(sums, half, half, out_dtype=torch.float32, out=sums)
    assert (sums.cpu() == 256 * 37 * 37 + 1).all()
    return "addmm(out_dtype=float32, out=c) is exact"


def the_tf32_override_acts_beneath_torch() -> str:
    os.environ["NVIDIA_TF32_OVERRIDE"] = "1"
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    a, out = torch.full((1024, 1024), 1 + 2**-12, device="cuda"), torch.zeros(1024, 1024, device="cuda")
    torch.addmm(out, a, torch.ones(1024, 1024, device="cuda"), out=out)
    if out[0].cpu()[0] == 1024:
        return "yes, so blockmm is right to refuse it"
    return "not here, so blockmm's refusal is only a precaution"


def a_context_is_made_without_pythons_lock() -> str:
    find_cards()
    ticks = [time.perf_counter()]
    with ThreadPoolExecutor(1) as thread:
        starting = thread.submit(CudaDevice("cuda:0", "probe", lambda *span: None).start)
        while not wait([starting], 0.002).done:
            ticks.append(time.perf_counter())
        starting.result()
    ticks.append(time.perf_counter())
    return f"it took {ticks[-1] - ticks[0]:.2f} s, and held other threads for {np.diff(ticks).max():.3f} s"


def running_out_is_the_cards_own_error() -> str:
    """With torch's allocator capped, not the card filled, so that no neighbour is starved."""
    device = CudaDevice("cuda:0", "probe", lambda *span: None)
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
    memory = system.allocate(1 << 20)
    torch.zeros(1, device="cuda")

    def pin_twice() -> list[int]:
        return [
            int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, len(memory), 1)) for _ in range(2)
        ]

    with ThreadPoolExecutor(1) as spare:
        first, second = spare.submit(pin_twice).result()
    assert (first, bool(second)) == (0, True)
    assert torch.ones(4, device="cuda").cpu().sum() == 4
    torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)
    return f"it returns the code {second}, and other threads go on"


def planning_leaves_no_context() -> str:
    cards = find_cards()
    blockmm.plan("9999x9999:float32", "9999x9999:float32", devices="all")
    assert not any(map(torch._C._cuda_hasPrimaryContext, range(len(cards))))
    return f"NVML matches {sum(card.smi_index is not None for card in cards)} of {len(cards)} cards by UUID"


def torchs_cache_counts_as_free() -> str:
    torch.empty(1, device="cuda")
    before = find_cards()[0].free_memory
    torch.empty(1 << 26, dtype=torch.uint8, device="cuda")
    change = find_cards()[0].free_memory - before
    return f"with 67 MB more in it, the free memory changed by {change / 1e6:.0f} MB"


def reserved_scratch_outlasts_emptying_the_cache() -> str:
    device, nbytes = CudaDevice("cuda:0", "probe", lambda *span: None), 1 << 26
    device.start()
    device.reserve(nbytes, headroom(nbytes))
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    with device.download.using():
        torch.empty(nbytes, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_reserved() == reserved
    return "yes, and a temporary of its size takes no more"


def waiting_for_a_value_takes_no_core() -> str:
    device = CudaDevice("cuda:0", "probe", lambda *span: None)
    device.start()
    with device.compute.using():
        operand, product = (torch.ones(1024, 1024, device="cuda") for _ in range(2))
        read_back(product[0, 0])  # The first call pins a buffer.
        for _ in range(60):
            torch.addmm(product, operand, operand, beta=0, out=product)
        start, busy = time.perf_counter(), time.thread_time()
        assert read_back(product[0, 0]) == [1024]
        waited, ran = time.perf_counter() - start, time.thread_time() - busy
    return f"the thread ran for {ran * 1000:.2f} ms of a wait of {waited * 1000:.1f} ms"


PROBES = (
    halves_are_summed_in_place,
    the_tf32_override_acts_beneath_torch,
    a_context_is_made_without_pythons_lock,
    running_out_is_the_cards_own_error,
    failed_pinning_stays_on_its_thread,
    planning_leaves_no_context,
    torchs_cache_counts_as_free,
    reserved_scratch_outlasts_emptying_the_cache,
    waiting_for_a_value_takes_no_core,
)


def confirm() -> None:
    failures = 0
    for probe in PROBES:
        try:
            verdict = in_fork(probe)
        except ForkError:
            verdict, failures = "FAILED", failures + 1
        print(f"{probe.__name__.replace('_', ' ')}: {verdict}", flush=True)
    if failures:
        sys.exit(1)
