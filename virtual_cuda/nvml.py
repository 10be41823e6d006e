"""Imitate NVML, the library behind nvidia-smi, through which blockmm asks who else is using a GPU."""

from types import SimpleNamespace

import pynvml

# As in a container, no process has the number by which it knows itself, not even this one.
_NEIGHBOUR_PID = 5_000_001
_OWN_PID = 5_000_002


def nvml_functions(runtime):
    """Return replacements for pynvml's functions, by name. A GPU's handle is its `VirtualCard`."""

    def initialise():
        if not runtime.has_nvml:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    def driver_version():
        major, minor = runtime.driver_cuda
        return 1000 * major + 10 * minor

    def find_by_uuid(name):
        for card in runtime.cards:
            if name == f"GPU-{card.uuid}":
                return card
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    return {
        "nvmlInit": initialise,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetCudaDriverVersion": driver_version,
        "nvmlDeviceGetCount": lambda: len(runtime.cards),
        "nvmlDeviceGetHandleByUUID": find_by_uuid,
        # NVML's order need not be CUDA's, so here it is the reverse.
        "nvmlDeviceGetIndex": lambda card: runtime.cards[::-1].index(card),
        "nvmlDeviceGetMemoryInfo": _memory_info,
        "nvmlDeviceGetUtilizationRates": lambda card: SimpleNamespace(gpu=card.load),
        "nvmlDeviceGetComputeMode": _compute_mode,
        "nvmlDeviceGetComputeRunningProcesses": _running_processes,
    }


def _memory_info(card):
    return SimpleNamespace(free=card.capacity - card.taken - card.reserved)


def _compute_mode(card):
    return pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS if card.exclusive else pynvml.NVML_COMPUTEMODE_DEFAULT


def _running_processes(card):
    processes = [SimpleNamespace(pid=_NEIGHBOUR_PID)] if card.taken else []
    if card.has_context:
        processes.append(SimpleNamespace(pid=_OWN_PID))
    return processes
