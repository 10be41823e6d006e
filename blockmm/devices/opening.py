"""The back end for a lane."""

from blockmm.devices.base import Device, SpanListener
from blockmm.devices.cpu import CpuDevice
from blockmm.devices.cuda import CudaDevice
from blockmm.planning.machine import Processor


def open_device(lane: Processor, listener: SpanListener) -> Device:
    return CpuDevice(listener) if lane.on_host else CudaDevice(lane.name, listener)
