"""Multiplies several matrices, two at a time, in the order that takes the least arithmetic.

Every product but the last is a step, and gives an intermediate. A product is described when its intermediates
are stand-ins with a shape and a type but no values. That is enough for its job key, the fingerprints and
options by which a run recognises stored work.

`matmul` is a chain of two if an operand is a lazy product, since that may be reassociated or stored.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache, partial
from itertools import compress, pairwise
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

from blockmm.algorithms.lazy_operands import (
    MAX_THIN_WIDTH,
    Contraction,
    can_be_fused,
    is_lazy_product,
    reassociated,
)
from blockmm.algorithms.one_matrix import fused_product, product_of_one
from blockmm.errors import BudgetError, InputError
from blockmm.execute import execute, execute_step, require_unrelated
from blockmm.formats.opening import open_matrix
from blockmm.formats.request import Request
from blockmm.formats.stored_array import stored_array
from blockmm.forms.dense import DenseForm
from blockmm.kernels.gemm import EMULATED
from blockmm.lazy.factored import Factored, factored
from blockmm.matrix.described import DescribedSource
from blockmm.matrix.matrix import Matrix
from blockmm.options import Options
from blockmm.planning.plan import Plan
from blockmm.product import Product
from blockmm.results.dense import Result
from blockmm.results.stats import Stats, write_trace
from blockmm.resume import ProductJob
from blockmm.runtime.base import Runtime
from blockmm.runtime.strategy import choose_plan
from blockmm.store.job_key import job_key_digest
from blockmm.store.journal import History
from blockmm.store.old_formats import ChainIntermediates, without_result_shape
from blockmm.store.opening import open_destination, result_store_at
from blockmm.store.writer import ResultWriter, Stored
from blockmm.util.dtypes import FLOAT64, DType, product_dtype, widened
from blockmm.util.units import format_bytes, format_shape

# The options that apply to every product of a chain. The others apply only to the last.
_STEP_OPTIONS = ("tile", "precision", "strassen", "verify", "progress", "trace")
# Intermediates in memory may together take one part in so many of the host budget.
_BUDGET_PARTS = 3
_ADDED_FIGURES = "seconds", "bytes_read", "bytes_uploaded", "bytes_written"

# An order of multiplication: either one factor's position, or the two subtrees that are multiplied last.
Tree = int | tuple["Tree", "Tree"]
# Gives a product with its result at an `out`, which is known only once the size of that result is.
_ProductAt = Callable[[object], Product]


def cheapest_order(sides: Sequence[int]) -> Tree:
    """Solve the matrix chain problem, where factor i is `sides[i] × sides[i + 1]`.

    Among equally cheap orders, the one that works from the left wins.
    """

    @cache
    def cheapest(first: int, last: int) -> tuple[int, Tree]:
        """Return the multiply-adds and the order for the factors from `first` to `last`, both included."""
        if first == last:
            return 0, first
        candidates = []
        for split in reversed(range(first, last)):
            left_cost, left = cheapest(first, split)
            right_cost, right = cheapest(split + 1, last)
            own_cost = sides[first] * sides[split + 1] * sides[last + 1]
            candidates.append((left_cost + right_cost + own_cost, (left, right)))
        return min(candidates, key=lambda candidate: candidate[0])

    _, order = cheapest(0, len(sides) - 2)
    return order


def format_order(tree: Tree, is_outermost: bool = True) -> str:
    """Write an order with a letter for each factor, such as "A (B C)"."""
    if isinstance(tree, int):
        return ascii_uppercase[tree] if tree < len(ascii_uppercase) else f"M{tree}"
    text = " ".join(format_order(branch, is_outermost=False) for branch in tree)
    return text if is_outermost else f"({text})"


@dataclass(frozen=True, repr=False)
class ChainPlan:
    """The order of a chain, and the plan of each of its products."""

    order: str
    steps: tuple[Plan, ...]

    def as_dict(self) -> dict[str, Any]:
        return {"order": self.order, "steps": [step.as_dict() for step in self.steps]}

    def merged(self) -> Plan:
        """Return the last product's plan with the time and the traffic of all, as `matmul` gives one plan."""
        totals: dict[str, Any] = {
            name: sum(getattr(step, name) for step in self.steps) for name in _ADDED_FIGURES
        }
        return replace(self.steps[-1], **totals)

    def __repr__(self) -> str:
        return "\n\n".join([f"order    {self.order}", *map(repr, self.steps)])


class _Mode(Enum):
    """What is done about each intermediate. Unless it is computed, a stand-in takes its place."""

    DESCRIBE = auto()
    PLAN = auto()
    COMPUTE = auto()


class _Walk(NamedTuple):
    """One walk through a chain's products, from its factors to its result."""

    mode: _Mode
    reservations: ExitStack  # for the memory of intermediates that are not stored
    remarks: list[str]  # for the plan, on what becomes of lazy products


class Chain:
    """One call of `blockmm.chain`.

    Each product but the last gives an intermediate. Small ones stay in memory, and the others are stored
    among the result's unfinished work. The whole chain runs under the result's lock, and resumes as one job.
    """

    def __init__(self, factors: list[Matrix], out: object, runtime: Runtime, options: Options) -> None:
        _require_matching_sides(factors)
        # Other scores than the dot product are not associative.
        self._factors = list(reassociated(factors)) if options.metric == "dot" else factors
        self._is_reassociated = len(self._factors) > len(factors)
        self._runtime = runtime
        self._options = options
        self._tree = cheapest_order(_sides_of(self._factors))
        self._destination = open_destination(out, options)
        self._result_store = self._destination.result_store
        self._dtype = _intermediate_dtype(factors, options)
        self._plans: list[Plan] = []
        self._stats: list[Stats] = []
        self._old_intermediates = ChainIntermediates(self._result_store, result_store_at)

    @classmethod
    def of_two(cls, a: object, b: object, out: object, runtime: Runtime, options: Options) -> "Chain":
        """Return the chain for the arguments of `matmul`."""
        left, right = open_matrix(a), open_matrix(b)
        factors = [left.T if options.transpose_a else left, right.T if options.transpose_b else right]
        return cls(factors, out, runtime, replace(options, transpose_a=False, transpose_b=False))

    def plan(self) -> ChainPlan:
        """Plan every product as if nothing had been done yet."""
        with ExitStack() as reservations:
            walk = _Walk(_Mode.PLAN, reservations, [])
            self._plan_step(self._last_product(walk))
        return self._chain_plan(walk)

    def run(self) -> Result:
        """Compute the chain, or find it complete."""
        require_unrelated(self._result_store, self._factors, self._options)
        # The last product is described first, so that it can be refused, or found complete, before any work.
        # Its job key depends on whether an older release began the chain, so it may be described twice.
        described, walk = self._describe_last_product()
        self._old_intermediates.settle(lambda: ProductJob(described).has_begun())
        if not self._old_intermediates.fingerprints_include_storage:
            described, walk = self._describe_last_product()

        result_writer = ResultWriter(ProductJob(described), self._options.overwrite)
        is_complete = result_writer.inspect() is Stored.INTACT
        if is_complete and not self._options.verify:
            result = self._execute_last(described)
        else:
            if not is_complete:
                result_writer.require_writable()
            with result_writer.claim(has_steps=True), ExitStack() as reservations:
                result = self._execute_last(self._last_product(_Walk(_Mode.COMPUTE, reservations, [])))
        self._old_intermediates.remove()

        stats = Stats.total(self._stats)
        if self._options.trace:
            write_trace(self._options.trace, stats._tally)
        return replace(result, plan=self._chain_plan(walk), stats=stats)

    def run_as_matmul(self) -> Result:
        """Compute the chain, and give the result one plan."""
        result = self.run()
        return replace(result, plan=result.plan.merged())

    def _chain_plan(self, walk: _Walk) -> ChainPlan:
        order = format_order(self._tree)
        remarks = walk.remarks
        if self._is_reassociated:
            remarks = [
                f"the lazy product is never formed: its factors are multiplied in the order {order}",
                *remarks,
            ]
        *steps, last = self._plans
        return ChainPlan(order, (*steps, replace(last, remarks=tuple(remarks))))

    def _describe_last_product(self) -> tuple[Product, _Walk]:
        """Return the last product with stand-ins for its intermediates. Nothing is computed."""
        with ExitStack() as reservations:
            walk = _Walk(_Mode.DESCRIBE, reservations, [])
            return self._last_product(walk), walk

    def _last_product(self, walk: _Walk) -> Product:
        """Return the product that gives the result, after computing its operands or only describing them."""
        assert not isinstance(self._tree, int)
        return self._product_of_branches(self._tree, self._options, walk)(self._destination)

    def _plan_step(self, product: Product) -> None:
        self._plans.append(choose_plan(product, self._runtime, History(), self._options.verify).plan)

    def _execute_last(self, product: Product) -> Result:
        result: Result = execute(product, self._runtime, self._options)
        self._plans.append(result.plan)
        self._stats.append(result.stats)
        return result

    def _execute_step(self, product: Product, options: Options) -> Result:
        """Compute an intermediate, or find it stored, and note its plan and figures."""
        result: Result = execute_step(
            product, self._runtime, replace(options, overwrite=self._options.overwrite)
        )
        self._plans.append(result.plan)
        # The tiles of an intermediate that was complete count neither as computed nor as resumed.
        if result.stats.tiles_computed:
            self._stats.append(result.stats)
        return result

    def _step_options(self, dtype: DType) -> Options:
        return Options(dtype=dtype, **{name: getattr(self._options, name) for name in _STEP_OPTIONS})

    def _factor(self, tree: Tree, walk: _Walk) -> Matrix:
        """Return one of the factors, or the intermediate that is the product of those in `tree`."""
        if isinstance(tree, int):
            return self._factors[tree]
        options = self._step_options(self._dtype)
        return self._intermediate(
            format_order(tree), self._product_of_branches(tree, options, walk), options, walk
        )

    def _product_of_branches(self, tree: tuple[Tree, Tree], options: Options, walk: _Walk) -> _ProductAt:
        """Get the two operands of a product ready, which stores any lazy one that is not to be fused."""
        operands = [self._factor(branch, walk) for branch in tree]
        names = [format_order(branch) for branch in tree]
        lazy_side = self._side_to_leave_lazy(*operands) if options.metric == "dot" else None
        for side, name in enumerate(names):
            if side != lazy_side:
                operands[side] = self._stored_if_lazy(operands[side], name, walk)
        left, right = operands

        def unfused(out: object) -> Product:
            return Product.of(left, right, out, options, partial(DenseForm.of, options=options))

        if lazy_side is None:
            return unfused
        is_right = lazy_side == 1
        parts = self._parts_of(right.T if is_right else left, names[lazy_side], walk)
        if parts is None or not can_be_fused(unfused(self._destination if tree is self._tree else None)):
            walk.remarks.append(f"{names[lazy_side]} is computed by the CPU as it is read")
            return unfused
        return lambda out: Contraction.replacing(unfused(out), parts, is_right, options)

    def _side_to_leave_lazy(self, left: Matrix, right: Matrix) -> int | None:
        """Return 0 or 1 for a lazy operand that meets a thin one, or that there is no place to store."""
        operands = left, right
        other_widths = right.two_dimensional(as_column=True).sides[1], left.sides[0]
        sides = [side for side, each in enumerate(operands) if is_lazy_product(each) and not each.is_vector]
        if not sides:
            return None
        side = min(sides, key=lambda side: other_widths[side])
        has_place = self._result_store or self._fits_in_memory(_bytes_of(operands[side]))
        return side if other_widths[side] <= MAX_THIN_WIDTH or not has_place else None

    def _parts_of(self, lazy: Matrix, name: str, walk: _Walk) -> Factored | None:
        """Take a lazy product apart, and store any of its operands that is a lazy product itself."""
        parts = factored(lazy)
        if parts is None:
            return None
        is_symmetric = (
            parts.b.sharing_view_of(parts.a).view is parts.a.view and parts.a.transposed != parts.b.transposed
        )
        a = self._stored_if_lazy(parts.a, f"{name}1", walk)
        if is_symmetric and a is not parts.a:
            return parts._replace(a=a, b=a.T)
        return parts._replace(a=a, b=self._stored_if_lazy(parts.b, f"{name}2", walk))

    def _stored_if_lazy(self, matrix: Matrix, name: str, walk: _Walk) -> Matrix:
        """Make an intermediate of a lazy product, which would otherwise be computed whenever it is read."""
        if not is_lazy_product(matrix):
            return matrix
        whole = matrix.two_dimensional()
        options = self._step_options(matrix.dtype)
        parts = self._parts_of(whole, name, walk)

        def product_at(out: object) -> Product:
            if parts is None:
                return product_of_one(whole, out, options, DenseForm, is_selection=False)
            return fused_product(parts, out, options, DenseForm, matrix.dtype)

        nbytes = _bytes_of(matrix)
        where = "in memory" if self._fits_in_memory(nbytes) else "beside the result"
        walk.remarks.append(f"{name} is computed once, and its {format_bytes(nbytes)} are stored {where}")
        return replace(self._intermediate(name, product_at, options, walk), is_vector=matrix.is_vector)

    def _intermediate(self, name: str, product_at: _ProductAt, options: Options, walk: _Walk) -> Matrix:
        """Return a product's result, of the type in `options`, or a stand-in without values."""
        # The product is first set up in memory, to learn its size, which decides where it goes.
        product = product_at(None)
        origin = _origin_of(product)
        shape = product.shape
        nbytes = product.needs.result_bytes(*product.region.box.shape)
        location = self._location_of(name, nbytes)
        if location:
            product = product_at(location)
            if self._old_intermediates.fingerprints_include_storage:
                origin = _origin_of(product)

        if walk.mode is _Mode.PLAN:
            self._plan_step(product)
        if walk.mode is not _Mode.COMPUTE:
            dtype = options.dtype
            assert dtype
            matrix = stored_array("", shape.shape, "C", lambda sides: DescribedSource(name, sides, dtype))
        elif location:
            # zarr is slow to import, and a chain in memory does not need it.
            from blockmm.formats.zarr import open_location

            self._execute_step(product, options)
            matrix = open_location(location, Request())
        else:
            matrix = open_matrix(self._execute_step(product, options))
        if not location:
            walk.reservations.enter_context(self._runtime.budget.reserve(nbytes))
        # `origin` replaces the matrix's own fingerprint. A vector takes the labels of its one axis only.
        return replace(matrix, origin=origin).labelled(*compress(product.labels, shape.kept))

    def _fits_in_memory(self, nbytes: int) -> bool:
        """Tell whether a further intermediate of this size may stay in memory."""
        budget = self._runtime.budget
        fits = budget.reserved_bytes + nbytes <= budget.total_bytes // _BUDGET_PARTS
        # A cluster's workers cannot read this process's memory, so there every intermediate is stored.
        return fits and self._runtime.shares_callers_memory

    def _location_of(self, name: str, nbytes: int) -> Path | str | None:
        """Return where an intermediate of this size is stored, or None if it stays in memory."""
        label = name.replace(" ", "")
        # An older release may have begun this intermediate in another place, where its work then goes on.
        old_store = self._old_intermediates.find(label)
        if self._fits_in_memory(nbytes):
            return None
        if self._result_store is None:
            raise BudgetError(
                f"{name} is {format_bytes(nbytes)}, too much to hold in memory: give an out path"
            )
        return old_store.location if old_store else self._result_store.step_location(label)


def _bytes_of(matrix: Matrix) -> int:
    rows, columns = matrix.sides
    return rows * columns * matrix.dtype.itemsize


def _require_matching_sides(factors: list[Matrix]) -> None:
    for position, (left, right) in enumerate(pairwise(factors), 1):
        is_inner_vector = position > 1 and left.is_vector
        if left.shape[-1] != right.shape[0] or is_inner_vector:
            raise InputError(
                f"matrix {position} is {format_shape(left.shape)} and matrix {position + 1} is "
                f"{format_shape(right.shape)}: each one's columns must match the next one's rows, "
                "and only an end may be a vector"
            )


def _sides_of(factors: list[Matrix]) -> list[int]:
    """Return each factor's height, and then the last one's width. A vector at the end is a column."""
    first, *others = factors
    last_width = 1 if factors[-1].is_vector else factors[-1].sides[1]
    return [first.sides[0], *(factor.shape[0] for factor in others), last_width]


def _intermediate_dtype(factors: list[Matrix], options: Options) -> DType:
    """Return the type of every intermediate, which is as wide as the sums of the last product."""
    dtype = widened(options.dtype) if options.dtype else product_dtype(*(factor.dtype for factor in factors))
    return FLOAT64 if options.precision == EMULATED and dtype.kind == "f" else dtype


def _origin_of(intermediate: Product) -> str:
    """Fingerprint an intermediate by its inputs, so that the next product resumes after it is recomputed.

    The fingerprint is empty if an input is in memory. It leaves out the shape, as version 1 of the stored
    format did, so that it is the same in every version.
    """
    return job_key_digest(without_result_shape(intermediate.job_key())) or ""
