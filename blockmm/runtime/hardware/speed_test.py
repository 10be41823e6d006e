"""Time a GPU's products and its link, the first time that it is used with a kind of arithmetic.

The *link* is its connection to the host, and a *unit* is a kind of arithmetic, such as "bf16". A `lane`
describes the GPU, with the memory that may be used and the rates that are assumed so far.
"""

import math
from collections import defaultdict

import torch

from blockmm.devices.base import Device
from blockmm.devices.opening import open_device
from blockmm.kernels import int8
from blockmm.kernels.engine import Engine
from blockmm.kernels.switches import tf32_setting
from blockmm.kernels.tensors import Arena
from blockmm.planning.machine import Processor

_OPERAND_DTYPES = {
    "float64": torch.float64,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int8": torch.int8,
}
_PRODUCT_SECONDS = 0.008  # that one product should take at the assumed rate
_ROUNDS = 4  # The first round loads cuBLAS's code, and clocks take a moment to rise.
_LARGEST_SIDE = 8192
_GRANULE = 128  # Sides are multiples of this, so that no ragged edge slows the product.
_UPLOAD_BYTES = 16 << 20


def time_gpu(lane: Processor, unit: str) -> dict[str, float]:
    """Return the rates of `unit` and of the "link", or none if the lane's memory is too small for that.

    They are in operations and in bytes a second, each from its quickest round.
    """
    # A square product takes 2 · side³ operations.
    wanted_side = min(math.cbrt(_PRODUCT_SECONDS * lane.rates[unit] / 2), _LARGEST_SIDE)
    affordable_side = math.sqrt(lane.memory / 32)  # Two matrices of float64 then take half of the memory.
    side = int(min(wanted_side, affordable_side)) // _GRANULE * _GRANULE
    if side < wanted_side / 2:
        return {}
    upload_bytes = min(_UPLOAD_BYTES, side * side * 4)  # so that it fits the matrices' buffer
    seconds: dict[str, list[float]] = defaultdict(list)  # of each span, by stage
    device = open_device(lane, lane.name, lambda stage, start, end: seconds[stage].append(end - start))
    try:
        device.start()
        _queue_rounds(device, lane, unit, side, upload_bytes)
    finally:
        device.release()
    work = {unit: (2 * side**3, seconds["multiply"]), "link": (upload_bytes, seconds["upload"])}
    return {name: amount / min(times) for name, (amount, times) in work.items() if min(times, default=0) > 0}


def _queue_rounds(device: Device, lane: Processor, unit: str, side: int, upload_bytes: int) -> None:
    """Queue uploads and square products in turn, so that they do not overlap.

    Both use one buffer, so each waits for the other. The device times whatever is queued on its streams.
    """
    dtype = _OPERAND_DTYPES.get(unit, torch.float32)
    sum_dtype = torch.promote_types(dtype, torch.int32 if unit == "int8" else torch.float32)
    matrices = device.allocate(side * side * (dtype.itemsize + sum_dtype.itemsize))
    pinned = device.allocate_on_host(upload_bytes)
    space = Arena(matrices.memory)
    operand = space.take((side, side), dtype)
    out = space.take((side, side), sum_dtype)
    engine = Engine(lane, unit)
    with device.download.using(matrices):  # the one stream whose times are not used
        matrices.memory.zero_()
    for _ in range(_ROUNDS):
        with device.upload.using(pinned, matrices):
            matrices.memory[:upload_bytes].copy_(pinned.memory, non_blocking=True)
        with tf32_setting(unit == "tf32"), device.compute.using(matrices):
            if unit == "int8":
                int8.multiply(operand, operand.T, out)
            else:
                engine.multiply(out, operand, operand.T, False, space)
