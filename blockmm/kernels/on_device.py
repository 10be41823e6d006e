"""Decide which of an operand's last transforms a device applies, and split the operand there.

A *prologue* is a kernel that transforms its panels before another multiplies them. The operand then travels
as it is stored, which for int8 or PLINK is a quarter of the bytes, and the host is spared the arithmetic.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from blockmm.expressions.properties import library_difference
from blockmm.kernels.base import Arithmetic, Kernel
from blockmm.kernels.elementwise import torch_agrees
from blockmm.kernels.gemm import FloatGemm
from blockmm.kernels.mapping import Mapped, PanelMap
from blockmm.kernels.normalising import Normalising, Standardization
from blockmm.kernels.panels import PanelTransform
from blockmm.kernels.scan import Scanning
from blockmm.matrix.fused import Fused, fusions_of
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.source import Source
from blockmm.util.dtypes import DType, is_exact, unit_roundoff
from blockmm.util.geometry import SIDES, Box, Side

# The bound on how far a device's mapped entries may be from NumPy's, in roundings of the product's sums. It
# admits two transcendental functions, whose true differences are well within what `verify` allows any sum.
_MAX_ROUNDINGS_APART = 40


def with_prologues(gemm: Kernel, a: Matrix, b: Matrix) -> Kernel:
    """Give a kernel the prologues that apply its operands' last transforms, for those that they suit."""
    # Other kernels inspect the transformed values, and so need them on the host.
    if type(gemm) is not FloatGemm:
        return gemm
    kernel: Kernel = gemm
    stored = _dtype_to_normalise(a, gemm.arithmetic), _dtype_to_normalise(b, gemm.arithmetic)
    if any(dtype is not None for dtype in stored):
        kernel = Normalising(kernel, stored)
    maps = _map_for_device(a, gemm.arithmetic), _map_for_device(b, gemm.arithmetic)
    return Mapped(kernel, maps) if any(maps) else kernel


def for_cpus(kernel: Kernel) -> Kernel:
    """Leave the maps to the readers, who apply them once to a block that a CPU may multiply many times."""
    return kernel.gemm if isinstance(kernel, Mapped) else kernel


def _dtype_to_normalise(matrix: Matrix, arithmetic: Arithmetic) -> DType | None:
    """Return the type of a matrix before it is normalised, if the device can do that without loss."""
    normalization = matrix.normalization
    if normalization is None or normalization.dtype != arithmetic.accumulator_dtype:
        return None
    stored: DType = normalization.input.dtype
    # The device converts the stored values before it subtracts, and float64 would round 64-bit integers.
    holds_every_value = stored.itemsize <= (4 if is_exact(stored) else normalization.dtype.itemsize)
    return stored if holds_every_value else None


def _map_for_device(matrix: Matrix, arithmetic: Arithmetic) -> Fused | None:
    """Return as many of a mapped matrix's last transforms as a device applies as the host would."""
    summed = arithmetic.accumulator_dtype
    # Values that are wider than the sums have their range checked on the host.
    if not np.can_cast(matrix.dtype, summed):
        return None
    suitable = [
        fused
        for fused in fusions_of(matrix.view)
        if fused.input_dtype.itemsize <= summed.itemsize
        and torch_agrees(fused.expression)
        and library_difference(fused.expression) <= _MAX_ROUNDINGS_APART * unit_roundoff(summed)
    ]
    return suitable[-1] if suitable else None


class Split(NamedTuple):
    """An operand as a kernel takes it."""

    streamed: Source  # what is read and uploaded
    # Returns the transform that the kernel applies to a box of that, in the source's orientation, if any.
    transform_of: Callable[[Box], PanelTransform | None]


def split(kernel: Kernel, side: Side, matrix: Matrix) -> Split:
    """Split an operand into what the host reads, and what the kernel's prologue does to it."""
    view = matrix.view
    if not kernel.upload(side).is_untransformed:
        return Split(view, lambda box: None)
    if isinstance(kernel, Scanning):
        kernel = kernel.gemm
    if isinstance(kernel, Mapped) and (fused := kernel.maps[SIDES.index(side)]):
        return Split(
            fused.input_of(view), lambda box: PanelMap.of(fused.expression, fused.operands_for(view, box))
        )
    normalization = matrix.normalization
    assert normalization
    return Split(normalization.input, lambda box: Standardization(normalization.mean_and_scale(box)))
