"""Multiplies several matrices, two at a time, in the order that takes the least arithmetic.

Every product but the last is a step, and gives an intermediate. A product is described when its intermediates
are stand-ins with a shape and a type but no values. That is enough for its job key, the fingerprints and
options by which a run recognises stored work.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress, pairwise
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from blockmm.errors import BudgetError, InputError
from blockmm.execute import execute, execute_step, require_unrelated
from blockmm.formats.opening import open_matrix
from blockmm.formats.request import Request
from blockmm.forms.dense import DenseForm
from blockmm.kernels.gemm import EMULATED
from blockmm.matrix.described import DescribedSource
from blockmm.matrix.matrix import Matrix
from blockmm.options import Options
from blockmm.planning.plan import Plan
from blockmm.product import Product
from blockmm.results.dense import Result
from blockmm.results.stats import Stats, write_trace
from blockmm.resume import ProductJob
from blockmm.runtime.base import Runtime
from blockmm.store.job_key import job_key_digest
from blockmm.store.old_formats import ChainIntermediates, without_result_shape
from blockmm.store.opening import open_destination, result_store_at
from blockmm.store.writer import ResultWriter, Stored
from blockmm.util.dtypes import FLOAT64, DType, product_dtype, widened
from blockmm.util.units import format_bytes, format_shape

# The options that apply to every product of a chain. The others apply only to the last.
_STEP_OPTIONS = ("tile", "precision", "strassen", "verify", "progress", "trace")
# Intermediates in memory may together take one part in so many of the host budget.
_BUDGET_PARTS = 3

# An order of multiplication: either one factor's position, or the two subtrees that are multiplied last.
Tree = int | tuple["Tree", "Tree"]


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

    def __repr__(self) -> str:
        return "\n\n".join([f"order    {self.order}", *map(repr, self.steps)])


class Chain:
    """One call of `blockmm.chain`.

    Each product but the last gives an intermediate. Small ones stay in memory, and the others are stored
    among the result's unfinished work. The whole chain runs under the result's lock, and resumes as one job.
    """

    def __init__(self, factors: list[Matrix], out: object, runtime: Runtime, options: Options) -> None:
        _require_matching_sides(factors)
        self._factors = factors
        self._runtime = runtime
        self._options = options
        self._tree = cheapest_order(_sides_of(factors))
        self._destination = open_destination(out, options)
        self._result_store = self._destination.result_store
        self._dtype = _intermediate_dtype(factors, options)
        self._plans: list[Plan] = []
        self._stats: list[Stats] = []
        self._old_intermediates = ChainIntermediates(self._result_store, result_store_at)

    def run(self) -> Result:
        """Compute the chain, or find it complete."""
        require_unrelated(self._result_store, self._factors, self._options)
        # The last product is described first, so that it can be refused, or found complete, before any work.
        # Its job key depends on whether an older release began the chain, so it may be described twice.
        described = self._describe_last_product()
        self._old_intermediates.settle(lambda: ProductJob(described).has_begun())
        if not self._old_intermediates.fingerprints_include_storage:
            described = self._describe_last_product()

        result_writer = ResultWriter(ProductJob(described), self._options.overwrite)
        is_complete = result_writer.inspect() is Stored.INTACT
        if is_complete and not self._options.verify:
            result = self._execute_last(described)
        else:
            if not is_complete:
                result_writer.require_writable()
            with result_writer.claim(has_steps=True), ExitStack() as reservations:
                result = self._execute_last(self._last_product(reservations, is_described=False))
        self._old_intermediates.remove()

        stats = Stats.total(self._stats)
        if self._options.trace:
            write_trace(self._options.trace, stats._tally)
        return replace(result, plan=ChainPlan(format_order(self._tree), tuple(self._plans)), stats=stats)

    def _describe_last_product(self) -> Product:
        """Return the last product with stand-ins for its intermediates. Nothing is computed."""
        with ExitStack() as reservations:
            return self._last_product(reservations, is_described=True)

    def _last_product(self, reservations: ExitStack, is_described: bool) -> Product:
        """Return the product that gives the result, after computing its operands or only describing them.

        The memory of intermediates that are not stored stays reserved until `reservations` is closed.
        """
        assert not isinstance(self._tree, int)
        left, right = (self._intermediate(branch, reservations, is_described) for branch in self._tree)
        form = partial(DenseForm.of, options=self._options)
        return Product.of(left, right, self._destination, self._options, form)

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

    def _intermediate(self, tree: Tree, reservations: ExitStack, is_described: bool) -> Matrix:
        """Return the product of the factors in `tree`, or with `is_described` a stand-in without values."""
        if isinstance(tree, int):
            return self._factors[tree]
        left, right = (self._intermediate(branch, reservations, is_described) for branch in tree)
        options = Options(dtype=self._dtype, **{name: getattr(self._options, name) for name in _STEP_OPTIONS})
        # The product is first set up in memory, to learn its size, which decides where it goes.
        product = Product.of(left, right, None, options, DenseForm)
        origin = _origin_of(product)
        shape = product.form.sums.shape
        nbytes = product.needs.result_bytes(*shape.sides)
        location = self._location_of(tree, nbytes)
        if location:
            product = Product.of(left, right, location, options, DenseForm)
            if self._old_intermediates.fingerprints_include_storage:
                origin = _origin_of(product)

        if is_described:
            matrix = Matrix.stored(
                "", shape.shape, "C", lambda sides: DescribedSource(format_order(tree), sides, self._dtype)
            )
        elif location:
            # zarr is slow to import, and a chain in memory does not need it.
            from blockmm.formats.zarr import open_location

            self._execute_step(product, options)
            matrix = open_location(location, Request())
        else:
            matrix = open_matrix(self._execute_step(product, options))
        if not location:
            reservations.enter_context(self._runtime.budget.reserve(nbytes))
        # `origin` replaces the matrix's own fingerprint. A vector takes the labels of its one axis only.
        return replace(matrix, origin=origin).labelled(*compress(product.labels, shape.kept))

    def _location_of(self, tree: Tree, nbytes: int) -> Path | str | None:
        """Return where an intermediate of this size is stored, or None if it stays in memory."""
        label = format_order(tree).replace(" ", "")
        # An older release may have begun this intermediate in another place, where its work then goes on.
        old_store = self._old_intermediates.find(label)
        budget = self._runtime.budget
        fits = budget.reserved_bytes + nbytes <= budget.total_bytes // _BUDGET_PARTS
        # A cluster's workers cannot read this process's memory, so there every intermediate is stored.
        if fits and self._runtime.shares_callers_memory:
            return None
        if self._result_store is None:
            raise BudgetError(
                f"{format_order(tree)} is {format_bytes(nbytes)}, too much to hold in memory: "
                "give an out path"
            )
        return old_store.location if old_store else self._result_store.step_location(label)


def _require_matching_sides(factors: list[Matrix]) -> None:
    for position, (left, right) in enumerate(pairwise(factors), 1):
        is_inner_vector = position > 1 and left.is_vector
        if left.shape[-1] != right.shape[0] or is_inner_vector:
            raise InputError(
                f"matrix {position} is {format_shape(left.shape)} and matrix {position + 1} is "
                f"{format_shape(right.shape)}: inner sides must match, and only an end may be a vector"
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
