"""Choose the implementation of `Device` for a processor in a plan."""

from blockmm.devices.base import Device, SpanListener
from blockmm.devices.cpu import CpuDevice
from blockmm.devices.cuda import CudaDevice
from blockmm.planning.machine import CPU, Processor


def open_device(processor: Processor, lane: str, listener: SpanListener) -> Device:
    """Return a device that is not started yet.

    `lane` names the pipeline of work that will use it, so that two on one GPU get separate streams.
    `listener` is told when each piece of work started and ended.
    """
    if processor.traits == CPU:
        return CpuDevice(listener)
    return CudaDevice(processor.name, (processor.uuid, lane), listener)
