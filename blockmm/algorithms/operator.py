"""A matrix as one of scipy's linear operators."""

import time
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator

from blockmm.algorithms.pass_setup import open_passes, require_finite
from blockmm.errors import InputError
from blockmm.formats.opening import open_matrix
from blockmm.kernels.band import Direction
from blockmm.kernels.gemm import summed_in
from blockmm.matrix.matrix import Matrix
from blockmm.options import Options
from blockmm.results.stats import Stats
from blockmm.runtime.base import Runtime
from blockmm.runtime.passes.local import LocalPasses
from blockmm.runtime.timeline import Timeline
from blockmm.util.dtypes import FLOAT64, Array, DType, is_exact, product_dtype
from blockmm.util.geometry import Box
from blockmm.util.units import format_shape


@dataclass
class _Shared:
    """By an operator and its transposes."""

    matrix: Matrix
    passes: LocalPasses
    timeline: Timeline
    dtype: DType
    seconds: float = 0.0
    is_finite: bool = False  # known to be


class Operator(LinearOperator):  # type: ignore[misc]
    """`gram`, `stats` and `close` are public, beside what every `LinearOperator` has."""

    def __init__(self, shared: _Shared, transposes: tuple[bool, bool], is_conjugate: bool = False) -> None:
        """`transposes`: whether it is the transpose of the matrix, and of what the passes run over."""
        self._shared, self._transposes, self._is_conjugate = shared, transposes, is_conjugate
        super().__init__(shared.dtype, (shared.matrix.T if transposes[0] else shared.matrix).sides)

    @classmethod
    def of(cls, matrix: Matrix, runtime: Runtime, options: Options) -> Self:
        timeline = Timeline()
        passes, is_turned = open_passes(matrix, runtime, options, timeline)
        assert isinstance(passes, LocalPasses)
        dtype = FLOAT64 if is_exact(matrix.dtype) else product_dtype(matrix.dtype)
        shared = _Shared(
            matrix, passes, timeline, dtype if options.precision == "full" else summed_in(options.precision)
        )
        return cls(shared, (False, is_turned))

    def gram(self, v: Any) -> Any:
        """Aᴴ (A v), in one read of A."""
        if self._transposes[1]:
            return self.H.matmat(self.matmat(v))
        return self._apply("gram", v)

    @property
    def stats(self) -> Stats:
        """The sum over its products so far."""
        return Stats.total([Stats.of(self._shared.timeline.tally, self._shared.seconds, 0)])

    def close(self) -> None:
        """Free its memory, its cards and its threads, and those of its transposes."""
        self._shared.passes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def as_operand(self) -> Matrix:
        if self._is_conjugate and self.dtype.kind == "c":
            raise InputError("the conjugate of an operator is no operand: multiply by it with @")
        matrix = self._shared.passes.as_matrix()
        return matrix.T if self._transposes[1] else matrix

    def matmat(self, v: Any) -> Any:
        return self._apply("backward" if self._transposes[1] else "forward", v)

    def rmatmat(self, v: Any) -> Any:
        return self.H.matmat(v)

    matvec = _matvec = _matmat = matmat
    rmatvec = _rmatvec = _rmatmat = rmatmat

    def dot(self, v: Any) -> Any:
        return super().dot(v) if isinstance(v, LinearOperator) or np.isscalar(v) else self.matmat(v)

    def __rmatmul__(self, v: Any) -> Any:
        v = v if isinstance(v, torch.Tensor) else np.asanyarray(v)
        return self.T.matmat(v.T).T if v.ndim == 2 else self.T.matmat(v)

    def _transpose(self) -> Self:
        return type(self)(
            self._shared, (not self._transposes[0], not self._transposes[1]), self._is_conjugate
        )

    def _adjoint(self) -> Self:
        return type(self)(self._shared, self.T._transposes, not self._is_conjugate)

    def _apply(self, direction: Direction, v: Any) -> Any:
        shared, start = self._shared, time.perf_counter()
        values = _as_array(v)
        if values.ndim not in (1, 2) or len(values) != self.shape[1]:
            raise InputError(
                f"the operator is {format_shape(self.shape)} and its operand {format_shape(values.shape)}: "
                f"give a vector of {self.shape[1]:,} entries, or a block of such vectors"
            )
        dtype = product_dtype(shared.matrix.dtype, values.dtype)
        block = values if values.ndim == 2 else values[:, None]
        block = np.ascontiguousarray(block, FLOAT64 if is_exact(dtype) else dtype)
        if block.dtype.kind == "c" and shared.dtype.kind != "c":
            # The real and imaginary parts are columns of their own.
            parts = shared.passes.run(direction, block.view(block.real.dtype))
            result = parts.view(np.result_type(parts, np.complex64))
        elif block.dtype.kind == "c" and self._is_conjugate:
            result = shared.passes.run(direction, block.conj()).conj()
        else:
            result = shared.passes.run(direction, block)
        if not shared.is_finite and not np.isfinite(result).all() and np.isfinite(block).all():
            require_finite(shared.matrix)
            shared.is_finite = True
        shared.seconds += time.perf_counter() - start
        result = result if values.ndim == 2 else result[:, 0]
        return torch.from_numpy(result).to(v.device) if isinstance(v, torch.Tensor) else result

    def __repr__(self) -> str:
        return f"<Operator {format_shape(self.shape)} {self.dtype}, {self._shared.matrix.name}>"


def _as_array(v: Any) -> Array:
    if type(v) is np.ndarray and v.dtype.char in "fdFD":
        return v
    matrix = open_matrix(v)
    return matrix.read(Box.of(matrix.sides)).reshape(matrix.shape)
