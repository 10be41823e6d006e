"""Presents a matrix of any size as a scipy `LinearOperator`, so that iterative solvers can use it.

Each product is a pass, which goes through the matrix once. With M for what the passes run over, "forward"
gives M v, "backward" gives Mᵀ v, and "gram" gives Mᴴ (M v).
"""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator

from blockmm.algorithms.pass_setup import open_passes, require_finite, warn_if_slow_to_read
from blockmm.algorithms.stored_product import stored_if_quicker
from blockmm.errors import InputError
from blockmm.execute import require_unrelated
from blockmm.formats.opening import open_matrix
from blockmm.kernels.band import Direction
from blockmm.kernels.gemm import summed_in
from blockmm.matrix.array_labels import remembered_labels
from blockmm.matrix.labels import UNLABELLED, Labels, check_alignment
from blockmm.matrix.matrix import Matrix
from blockmm.options import Options
from blockmm.results.stats import Stats
from blockmm.runtime.base import Passes, Runtime
from blockmm.runtime.timeline import Timeline
from blockmm.util.dtypes import FLOAT64, Array, DType, is_exact, product_dtype
from blockmm.util.geometry import Box
from blockmm.util.units import format_shape


@dataclass
class _SharedState:
    """What an operator shares with its transpose and its adjoint."""

    matrix: Matrix
    passes: Passes
    are_passes_transposed: bool  # whether they run over the matrix's transpose
    timeline: Timeline
    dtype: DType
    trace: Path | None
    copy: ExitStack  # closing this deletes any stored copy of a lazy product
    seconds: float = 0.0  # spent in products so far
    is_known_finite: bool = False  # whether the matrix has been searched for NaN, and has none


class Operator(LinearOperator):  # type: ignore[misc]
    """A scipy `LinearOperator` for a matrix of any size, as `operator` returns it.

    It keeps as much of the matrix as the budgets allow, and each product reads the rest again. It has what
    every `LinearOperator` has, and also `gram`, `stats` and `close`. Its `T` and `H` are views that share its
    memory. A product with a tensor gives a tensor.

    Examples
    --------
    >>> import blockmm
    >>> with blockmm.operator(np.array([[1.0, 2.0], [3.0, 4.0]])) as op:
    ...     print(op @ np.ones(2), op.T @ np.ones(2))
    [3. 7.] [4. 6.]
    """

    def __init__(self, shared: _SharedState, is_transposed: bool = False, is_conjugate: bool = False) -> None:
        self._shared = shared
        self._is_transposed = is_transposed
        self._is_conjugate = is_conjugate
        matrix = shared.matrix.T if is_transposed else shared.matrix
        self._column_labels = matrix.labels[1]
        super().__init__(shared.dtype, matrix.sides)

    @classmethod
    def of(cls, matrix: Matrix, runtime: Runtime, options: Options) -> Self:
        """Plan the passes over a matrix. Only a lazy product that is best stored is computed at once."""
        # An operator stores no result, so this only keeps a trace from being written over the matrix.
        require_unrelated(None, [matrix], options)
        timeline = Timeline(keep_spans=options.trace is not None)
        with ExitStack() as opening:
            operand = opening.enter_context(stored_if_quicker(matrix, runtime, options, timeline))
            passes, are_passes_transposed = open_passes(operand, runtime, options, timeline)
            copy = opening.pop_all()
        warn_if_slow_to_read(matrix, passes.plan)
        if options.precision != "full":
            dtype = summed_in(options.precision)
        else:
            dtype = FLOAT64 if is_exact(matrix.dtype) else product_dtype(matrix.dtype)
        return cls(_SharedState(matrix, passes, are_passes_transposed, timeline, dtype, options.trace, copy))

    @property
    def _runs_backward(self) -> bool:
        """Whether this operator is the transpose of what the passes run over."""
        return self._is_transposed != self._shared.are_passes_transposed

    def gram(self, v: Any) -> Any:
        """Return Aᴴ (A v), in one read of A where two separate products would take two.

        It does take two for `op.T`, and for a file that is much quicker to read by columns than by rows.

        Parameters
        ----------
        v : array or tensor
            A vector, or a block with one vector in each column.

        Returns
        -------
        array or tensor
            A tensor if `v` is one, and otherwise a NumPy array.

        Examples
        --------
        >>> import blockmm
        >>> with blockmm.operator(np.array([[1.0, 2.0], [3.0, 4.0]])) as op:
        ...     op.gram(np.ones(2))
        array([24., 34.])
        """
        if self._runs_backward:
            return self.H.matmat(self.matmat(v))
        return self._apply("gram", v)

    @property
    def stats(self) -> Stats:
        """The `Stats` of all its products so far, added up.

        Examples
        --------
        >>> import blockmm
        >>> with blockmm.operator(np.array([[1.0, 2.0], [3.0, 4.0]])) as op:
        ...     product = op @ np.ones(2)
        ...     op.stats.seconds > 0
        True
        """
        live = Stats.of(self._shared.timeline.tally, self._shared.seconds, tiles_resumed=0)
        # `total` copies the tally, so that later products do not change what the caller holds.
        return Stats.total([live])

    def close(self) -> None:
        """Free its memory, its GPUs and its threads, which its transposes share, and write any trace.

        The end of a `with` block does the same.

        Examples
        --------
        >>> import blockmm
        >>> op = blockmm.operator(np.eye(2))
        >>> op @ np.ones(2)
        array([1., 1.])
        >>> op.close()
        """
        with self._shared.timeline.traced_to(self._shared.trace), self._shared.copy:
            self._shared.passes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def as_operand(self) -> Matrix:
        """Return it as a matrix for `matmul` and the like, which reads what is kept from memory."""
        if self._is_conjugate and self.dtype.kind == "c":
            raise InputError("the conjugate of an operator cannot be an operand: multiply by it with @")
        matrix = self._shared.passes.as_matrix()
        return matrix.T if self._runs_backward else matrix

    def matmat(self, v: Any) -> Any:
        """Return A v. `matvec` is the same method.

        Parameters
        ----------
        v : array or tensor
            A vector, or a block with one vector in each column.

        Returns
        -------
        array or tensor
            A tensor if `v` is one, and otherwise a NumPy array.

        Examples
        --------
        >>> import blockmm
        >>> with blockmm.operator(np.array([[1.0, 2.0], [3.0, 4.0]])) as op:
        ...     op.matmat(np.ones((2, 1))).tolist()
        [[3.0], [7.0]]
        """
        return self._apply("backward" if self._runs_backward else "forward", v)

    def rmatmat(self, v: Any) -> Any:
        """Return Aᴴ v. `rmatvec` is the same method.

        Parameters
        ----------
        v : array or tensor
            A vector, or a block with one vector in each column.

        Returns
        -------
        array or tensor
            A tensor if `v` is one, and otherwise a NumPy array.

        Examples
        --------
        >>> import blockmm
        >>> with blockmm.operator(np.array([[1.0, 2.0], [3.0, 4.0]])) as op:
        ...     op.rmatmat(np.ones((2, 1))).tolist()
        [[4.0], [6.0]]
        """
        return self.H.matmat(v)

    # scipy's own public methods are replaced too, since they would turn a tensor into an array.
    matvec = _matvec = _matmat = matmat
    rmatvec = _rmatvec = _rmatmat = rmatmat

    def dot(self, v: Any) -> Any:
        """Return A v, as `op @ v` does.

        Parameters
        ----------
        v : array, tensor, LinearOperator or scalar
            A vector, a block with one vector in each column, or something to compose the operator with.

        Returns
        -------
        array, tensor or LinearOperator
            The product. With another operator or a scalar, it is scipy's lazy product.

        Examples
        --------
        >>> import blockmm
        >>> with blockmm.operator(np.array([[1.0, 2.0], [3.0, 4.0]])) as op:
        ...     op.dot(np.ones(2))
        array([3., 7.])
        """
        return super().dot(v) if isinstance(v, LinearOperator) or np.isscalar(v) else self.matmat(v)

    def __rmatmul__(self, v: Any) -> Any:
        """Return v A, which is (Aᵀ vᵀ)ᵀ."""
        # What has a transpose of its own keeps its labels that way.
        v = v if hasattr(v, "T") else np.asanyarray(v)
        return self.T.matmat(v.T).T if len(v.shape) == 2 else self.T.matmat(v)

    def _transpose(self) -> Self:
        return type(self)(self._shared, not self._is_transposed, self._is_conjugate)

    def _adjoint(self) -> Self:
        return type(self)(self._shared, not self._is_transposed, not self._is_conjugate)

    def _apply(self, direction: Direction, v: Any) -> Any:
        """Multiply what the user gave in one pass, and return the product in the same kind of object."""
        start_time = time.perf_counter()
        values, row_labels = _values_and_row_labels(v)
        if values.ndim not in (1, 2) or len(values) != self.shape[1]:
            raise InputError(
                f"the operator is {format_shape(self.shape)} and its operand {format_shape(values.shape)}: "
                f"give a vector of {self.shape[1]:,} entries, or a block of such vectors"
            )
        check_alignment(self._column_labels, row_labels, ("the operator's columns", "its operand's rows"))
        is_vector = values.ndim == 1
        dtype = product_dtype(self._shared.matrix.dtype, values.dtype)
        block = values[:, None] if is_vector else values
        block = np.ascontiguousarray(block, FLOAT64 if is_exact(dtype) else dtype)
        result = self._multiply(direction, block)
        self._look_for_nan_if_suspect(block, result)
        self._shared.seconds += time.perf_counter() - start_time
        if is_vector:
            result = result[:, 0]
        return torch.from_numpy(result).to(v.device) if isinstance(v, torch.Tensor) else result

    def _multiply(self, direction: Direction, block: Array) -> Array:
        """Run a pass over a block of vectors, and take care of complex values and of conjugation."""
        passes = self._shared.passes
        if block.dtype.kind != "c":
            return passes.run(direction, block)
        if self._shared.dtype.kind != "c":
            # A real matrix multiplies the real and imaginary parts as columns of their own.
            parts = passes.run(direction, block.view(block.real.dtype))
            return parts.view(np.result_type(parts, np.complex64))
        if self._is_conjugate:
            # conj(M) v is conj(M conj(v)), so the matrix itself is never conjugated.
            return passes.run(direction, block.conj()).conj()
        return passes.run(direction, block)

    def _look_for_nan_if_suspect(self, block: Array, result: Array) -> None:
        """Refuse a matrix with NaN or infinity, once finite vectors have given a product that is not."""
        if self._shared.is_known_finite or np.isfinite(result).all() or not np.isfinite(block).all():
            return
        require_finite(self._shared.matrix)
        # The product only overflowed, and the matrix need not be read for that again.
        self._shared.is_known_finite = True

    def __repr__(self) -> str:
        return f"<Operator {format_shape(self.shape)} {self.dtype}, {self._shared.matrix.name}>"


def _values_and_row_labels(v: Any) -> tuple[Array, Labels]:
    """Load any operand as a NumPy array. A solver's own float arrays take the quick way."""
    is_plain = type(v) is np.ndarray and v.dtype.char in "fdFD"  # single or double, real or complex
    if is_plain and remembered_labels(v) is None:
        return v, UNLABELLED[0]
    matrix = open_matrix(v)
    values = matrix.read(Box.of(matrix.sides)).reshape(matrix.shape)
    return values, matrix.two_dimensional(as_column=True).labels[0]
