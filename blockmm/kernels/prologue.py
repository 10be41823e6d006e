"""Kernels that transform their panels on the device, and leave the product to another kernel.

A *panel* is the part of an operand that is multiplied at once, and a *prologue* is such a transform of it.
"""

from abc import ABC
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from blockmm.kernels.base import Arithmetic, Kernel
from blockmm.kernels.engine import NO_HOOKS, Engine, Hooks
from blockmm.kernels.gemm import float_gemm
from blockmm.kernels.panels import PanelStatistics
from blockmm.planning.machine import Processor
from blockmm.planning.problem import KernelTraits


@dataclass(frozen=True)
class Prologue(Kernel, ABC):
    """A kernel around `gemm`. A subclass transforms the panels, and adds its memory, time and error."""

    gemm: Kernel

    @property
    def arithmetic(self) -> Arithmetic:
        return self.gemm.arithmetic

    @property
    def traits(self) -> KernelTraits:
        return self.gemm.traits

    def unit(self, lane: Processor) -> str:
        return self.gemm.unit(lane)

    def engine(self, lane: Processor, hooks: Hooks = NO_HOOKS) -> Engine:
        return self.gemm.engine(lane, hooks)

    def inspect(self, panels: Sequence[Tensor]) -> list[PanelStatistics]:
        return self.gemm.inspect(panels)


def with_arithmetic(kernel: Kernel, arithmetic: Arithmetic) -> Kernel:
    """Return a floating-point kernel with the same prologues as `kernel`, and another arithmetic."""
    if isinstance(kernel, Prologue):
        return replace(kernel, gemm=with_arithmetic(kernel.gemm, arithmetic))
    return float_gemm(arithmetic)
