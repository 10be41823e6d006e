"""The back end for a lane."""

from blockmm.devices.base import Device, SpanListener
from blockmm.devices.cpu import CpuDevice
from blockmm.devices.cuda import CudaDevice
from blockmm.planning.machine import CPU, Processor


def open_device(processor: Processor, lane: str, listener: SpanListener) -> Device:
    if processor.traits == CPU:
        return CpuDevice(listener)
    return CudaDevice(processor.name, (processor.uuid, lane), listener)
