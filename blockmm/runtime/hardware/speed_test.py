"""Time a card's products and its link, the first time that it is used with a kind of arithmetic."""

import math
from collections import defaultdict

import torch

from blockmm.devices.opening import open_device
from blockmm.kernels import int8
from blockmm.kernels.engine import Engine
from blockmm.kernels.switches import launching
from blockmm.kernels.tensors import Arena
from blockmm.planning.machine import Processor

_OPERANDS = {"float64": torch.float64, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}
_PRODUCT_SECONDS, _ROUNDS = 0.008, 4  # the first round loads cuBLAS's code, and clocks take a moment to rise
_LARGEST_SIDE, _GRANULE = 8192, 128
_UPLOAD_BYTES = 16 << 20


def time_card(lane: Processor, unit: str) -> dict[str, float]:
    """The rates of `unit` and of the "link"; nothing if the lane has too little memory to show them."""
    dtype = _OPERANDS.get(unit, torch.float32)
    wanted = math.cbrt(_PRODUCT_SECONDS * lane.rates[unit] / 2)
    side = int(min(wanted, _LARGEST_SIDE, math.sqrt(lane.memory / 32))) // _GRANULE * _GRANULE
    if side < min(wanted, _LARGEST_SIDE) / 2:
        return {}
    spans: dict[str, list[float]] = defaultdict(list)
    device = open_device(lane, lane.name, lambda stage, start, end: spans[stage].append(end - start))
    try:
        device.start()
        summed = torch.promote_types(dtype, torch.int32 if unit == "int8" else torch.float32)
        matrices = device.allocate(side * side * (dtype.itemsize + summed.itemsize))
        space, upload_buffer = (
            Arena(matrices.memory),
            device.allocate_on_host(min(_UPLOAD_BYTES, side * side * 4)),
        )
        operand, out = space.take((side, side), dtype), space.take((side, side), summed)
        nbytes, engine = len(upload_buffer.memory), Engine(lane, unit)
        with device.download.using(matrices):
            matrices.memory.zero_()
        for _ in range(_ROUNDS):
            with device.upload.using(upload_buffer, matrices):
                matrices.memory[:nbytes].copy_(upload_buffer.memory, non_blocking=True)
            with launching(unit == "tf32"), device.compute.using(matrices):
                if unit == "int8":
                    int8.multiply(operand, operand.T, out)
                else:
                    engine.multiply(out, operand, operand.T, False, space)
    finally:
        device.release()
    work = {unit: (2 * side**3, spans["multiply"]), "link": (nbytes, spans["upload"])}
    return {name: amount / min(times) for name, (amount, times) in work.items() if min(times, default=0) > 0}
