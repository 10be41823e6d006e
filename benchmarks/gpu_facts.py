"""Confirm on a real card what blockmm assumes of CUDA. Each probe runs in a process of its own."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import blockmm
from blockmm import system
from blockmm.devices.cards import find_cards
from blockmm.devices.cuda import CudaDevice


def halves_are_summed_in_place() -> str:
    half = torch.full((256, 256), 37.0, dtype=torch.float16, device="cuda")
    sums = torch.ones(256, 256, device="cuda")
    torch.addmm(sums, half, half, out_dtype=torch.float32, out=sums)
    assert (sums == 256 * 37 * 37 + 1).all()
    return "addmm(out_dtype=float32, out=c) is exact"


def forced_tf32_is_never_silent() -> str:
    a = np.full((512, 512), 1 + 2**-12, np.float32)
    try:
        product = blockmm.matmul(a, np.eye(512, dtype=np.float32), devices="0")
    except blockmm.BlockmmError as error:
        if "NVIDIA_TF32_OVERRIDE" not in str(error):
            raise
        return "the variable acts beneath torch, and blockmm refuses the card"
    assert np.array_equal(product, a)
    return "the variable does not change the product"


def running_out_is_the_cards_own_error() -> str:
    """With torch's allocator capped, not the card filled, so that no neighbour is starved."""
    operand = torch.ones(512, 512, device="cuda")
    product = torch.empty_like(operand)
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1])
    try:
        # The first product starts cuBLAS, which needs a workspace.
        torch.mm(operand, operand, out=product)
    except RuntimeError as error:
        if not CudaDevice("cuda:0", print).is_own(error):
            raise
        return f"starting cuBLAS raises {type(error).__name__}"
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
    assert torch.from_numpy(memory).is_pinned()
    assert torch.ones(4, device="cuda").sum().item() == 4
    torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)
    return f"it returns the code {second}, and other threads go on"


def planning_leaves_no_context() -> str:
    cards = find_cards()
    blockmm.plan("9999x9999:float32", "9999x9999:float32", devices="all")
    assert not any(map(torch._C._cuda_hasPrimaryContext, range(len(cards))))
    return f"NVML matches {sum(card.smi_index is not None for card in cards)} of {len(cards)} cards by UUID"


PROBES = {
    halves_are_summed_in_place: {},
    forced_tf32_is_never_silent: {"NVIDIA_TF32_OVERRIDE": "1"},
    running_out_is_the_cards_own_error: {},
    failed_pinning_stays_on_its_thread: {},
    planning_leaves_no_context: {},
}


def main() -> None:
    def run(probe) -> bool:
        command = [sys.executable, "-m", "benchmarks.gpu_facts", probe.__name__]
        finished = subprocess.run(command, env=os.environ | PROBES[probe], capture_output=True, text=True)
        verdict = f"FAILED\n{finished.stderr}" if finished.returncode else finished.stdout.strip()
        print(f"{probe.__name__.replace('_', ' ')}: {verdict}")
        return not finished.returncode

    with ThreadPoolExecutor(len(PROBES)) as threads:
        sys.exit(not all(list(threads.map(run, PROBES))))


if __name__ == "__main__":
    if sys.argv[1:]:
        print(globals()[sys.argv[1]]())
    else:
        main()
