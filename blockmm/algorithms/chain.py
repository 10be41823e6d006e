"""A product of several matrices, in the order with the least arithmetic."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress, pairwise
from typing import Any

from blockmm import resume
from blockmm.errors import BudgetError, InputError
from blockmm.execute import execute, require_unrelated
from blockmm.formats.opening import open_matrix
from blockmm.formats.request import Request
from blockmm.forms.dense import DenseForm
from blockmm.kernels.gemm import EMULATED
from blockmm.matrix.described import DescribedSource
from blockmm.matrix.matrix import Matrix
from blockmm.options import Options
from blockmm.planning.plan import Plan
from blockmm.product import Product, job_key_digest
from blockmm.results.dense import Result
from blockmm.results.stats import Stats, write_trace
from blockmm.resume import Stored
from blockmm.runtime.base import Runtime
from blockmm.store.opening import open_destination, result_store_at
from blockmm.store.result_store import ResultStore
from blockmm.util.dtypes import FLOAT64, product_dtype, widened
from blockmm.util.units import format_bytes, format_shape

# A factor's position, or the two products that are multiplied last.
Tree = int | tuple["Tree", "Tree"]


def cheapest_order(sides: Sequence[int]) -> Tree:
    """Factor i is `sides[i] × sides[i + 1]`. Ties go to working from the left."""

    @cache
    def best(first: int, last: int) -> tuple[int, Tree]:
        if first == last:
            return 0, first
        ways = []
        for split in reversed(range(first, last)):
            (left_cost, left), (right_cost, right) = best(first, split), best(split + 1, last)
            ways.append(
                (left_cost + right_cost + sides[first] * sides[split + 1] * sides[last + 1], (left, right))
            )
        return min(ways, key=lambda way: way[0])

    return best(0, len(sides) - 2)[1]


def spell(tree: Tree, outermost: bool = True) -> str:
    """Such as "A (B C)"."""
    if isinstance(tree, int):
        return chr(ord("A") + tree) if tree < 26 else f"M{tree}"
    text = " ".join(spell(branch, False) for branch in tree)
    return text if outermost else f"({text})"


@dataclass(frozen=True, repr=False)
class ChainPlan:
    order: str
    steps: tuple[Plan, ...]

    def as_dict(self) -> dict[str, Any]:
        return {"order": self.order, "steps": [step.as_dict() for step in self.steps]}

    def __repr__(self) -> str:
        return "\n\n".join([f"order    {self.order}", *map(repr, self.steps)])


class Chain:
    """One run, under the result's lock. Small intermediates stay in memory; others go into its .partial."""

    def __init__(self, factors: list[Matrix], out: object, runtime: Runtime, options: Options) -> None:
        for position, (left, right) in enumerate(pairwise(factors), 1):
            if left.shape[-1] != right.shape[0] or (position > 1 and left.is_vector):
                raise InputError(
                    f"matrix {position} is {format_shape(left.shape)} and matrix {position + 1} is "
                    f"{format_shape(right.shape)}: inner sides must match, and only an end may be a vector"
                )
        self._factors, self._runtime, self._options = factors, runtime, options
        last = 1 if factors[-1].is_vector else factors[-1].sides[1]
        self._tree = cheapest_order([factors[0].sides[0], *(factor.shape[0] for factor in factors[1:]), last])
        self._destination = open_destination(out, options)
        self._result_store = self._destination.result_store
        self._dtype = widened(options.dtype) if options.dtype else product_dtype(*(f.dtype for f in factors))
        if options.precision == EMULATED and self._dtype.kind == "f":
            self._dtype = FLOAT64
        self._plans: list[Plan] = []
        self._stats: list[Stats] = []
        self._version_1_stores: list[ResultStore] = []
        # Version 1 fingerprinted an intermediate by where it was kept too, and work that it began stays so.
        self._follows_version_1 = True

    def run(self) -> Result:
        assert not isinstance(self._tree, int)
        result_store, options = self._result_store, self._options
        require_unrelated(result_store, self._factors, options)
        # The last product is described first, so that it can be refused, or found done, before any work.
        last = self._described()
        if not (result_store and (self._version_1_stores or resume.has_begun(result_store, last.job_key()))):
            self._follows_version_1 = False
            last = self._described()
        job_key = last.job_key()
        stored = Stored.ABSENT if options.overwrite else resume.find_result(last, job_key)
        if stored is Stored.INTACT and not options.verify:
            result = self._execute(last, options)
        else:
            if stored is Stored.DAMAGED:
                self._destination.require_repairable()
            if result_store and stored is not Stored.INTACT:
                result_store.require_replaceable(options.overwrite or stored is Stored.DAMAGED)
                resume.unfinished_work(
                    result_store.journal.read(), job_key, result_store.name, options.overwrite
                )
            with result_store.claimed() if result_store else nullcontext():
                try:
                    result = self._execute(self._last(*map(self._intermediate, self._tree)), options)
                finally:
                    if result_store and not job_key_digest(job_key):
                        result_store.discard_inner()
        for each in self._version_1_stores:
            each.remove()
        stats = Stats.total(self._stats)
        if options.trace:
            write_trace(options.trace, stats._tally)
        return replace(result, plan=ChainPlan(spell(self._tree), tuple(self._plans)), stats=stats)

    def _described(self) -> Product:
        assert not isinstance(self._tree, int)
        last = self._last(*(self._intermediate(branch, is_described=True) for branch in self._tree))
        self._runtime.budget.reserved_bytes = 0
        return last

    def _last(self, left: Matrix, right: Matrix) -> Product:
        return Product.of(
            left, right, self._destination, self._options, partial(DenseForm.of, options=self._options)
        )

    def _execute(self, product: Product, options: Options) -> Result:
        result: Result = execute(product, self._runtime, options)
        self._plans.append(result.plan)
        # An intermediate that was complete is no tile of this run's, resumed or not.
        if result.stats.tiles_computed or product.form.destination is self._destination:
            self._stats.append(result.stats)
        return result

    def _intermediate(self, tree: Tree, is_described: bool = False) -> Matrix:
        if isinstance(tree, int):
            return self._factors[tree]
        runtime, shared = self._runtime, ("tile", "precision", "strassen", "verify", "progress", "trace")
        options = Options(dtype=self._dtype, **{name: getattr(self._options, name) for name in shared})
        left, right = (self._intermediate(branch, is_described) for branch in tree)
        product = Product.of(left, right, None, options, DenseForm)
        shape, digest = product.form.sums.shape, job_key_digest(product.job_key(), version=1)
        nbytes, earlier_store = product.needs.result_bytes(*shape.sides), self._version_1_store(tree)
        is_stored = (
            not runtime.shares_callers_memory
            or runtime.budget.reserved_bytes + nbytes > runtime.budget.total_bytes // 3
        )
        if is_stored:
            if self._result_store is None:
                raise BudgetError(
                    f"{spell(tree)} is {format_bytes(nbytes)}, too much to hold in memory: give an out path"
                )
            location = (
                earlier_store.location
                if earlier_store
                else self._result_store.inner(_label(tree), is_lasting=True)
            )
            product = Product.of(left, right, location, options, DenseForm)
            if self._follows_version_1:
                digest = job_key_digest(product.job_key(), version=1)
        if is_described:
            matrix = Matrix.stored(
                "", shape.shape, "C", lambda sides: DescribedSource(spell(tree), sides, self._dtype)
            )
        elif is_stored:
            from blockmm.formats.zarr import open_location

            is_ours = resume.find_result(product, product.job_key()) is not Stored.ABSENT
            self._execute(product, replace(options, overwrite=self._options.overwrite and not is_ours))
            matrix = open_location(location, Request())
        else:
            matrix = open_matrix(self._execute(product, options))
        if not is_stored:
            runtime.budget.reserved_bytes += nbytes
        # Fingerprint an intermediate by its inputs, so that the next product resumes after it is recomputed.
        return replace(matrix, origin=digest or "").labelled(*compress(product.labels, shape.kept))

    def _version_1_store(self, tree: Tree) -> ResultStore | None:
        """Version 1 kept an intermediate beside the result. If that work is there, it goes on there."""
        if self._result_store is None:
            return None
        with suppress(InputError):
            result_store = result_store_at(f"{self._result_store.location}.partial-{_label(tree)}")
            if result_store.provenance() or result_store.journal.read():
                self._version_1_stores.append(result_store)
                return result_store
        return None


def _label(tree: Tree) -> str:
    return spell(tree).replace(" ", "")
