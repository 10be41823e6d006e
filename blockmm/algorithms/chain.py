"""A product of several matrices, in the order with the least arithmetic."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress, pairwise
from typing import Any

from blockmm import earlier
from blockmm.dtypes import FLOAT64, product_dtype, widened
from blockmm.earlier import Stored
from blockmm.errors import BudgetError, InputError
from blockmm.execute import execute, require_unrelated
from blockmm.forms.dense import Dense
from blockmm.kernels.classical import EMULATED
from blockmm.options import Options
from blockmm.planning.plan import Plan
from blockmm.product import Product, recipe_digest
from blockmm.results.dense import Result
from blockmm.runtime.base import Runtime
from blockmm.sources.described import DescribedSource
from blockmm.sources.matrix import Matrix
from blockmm.sources.opening import open_matrix
from blockmm.sources.request import Request
from blockmm.stats import Stats, write_trace
from blockmm.storage.opening import open_destination, place_at
from blockmm.storage.place import Place
from blockmm.units import format_bytes, format_shape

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
        self._place = self._destination.place
        self._dtype = widened(options.dtype) if options.dtype else product_dtype(*(f.dtype for f in factors))
        if options.precision == EMULATED and self._dtype.kind == "f":
            self._dtype = FLOAT64
        self._plans: list[Plan] = []
        self._stats: list[Stats] = []
        self._version_1_places: list[Place] = []
        # Version 1 fingerprinted an intermediate by where it was kept too, and work that it began stays so.
        self._follows_version_1 = True

    def run(self) -> Result:
        assert not isinstance(self._tree, int)
        place, options = self._place, self._options
        require_unrelated(place, self._factors, options)
        # The last product is described first, so that it can be refused, or found done, before any work.
        last = self._described()
        if not (place and (self._version_1_places or earlier.has_begun(place, last.recipe()))):
            self._follows_version_1 = False
            last = self._described()
        recipe = last.recipe()
        stored = Stored.ABSENT if options.overwrite else earlier.find_result(last, recipe)
        if stored is Stored.INTACT and not options.verify:
            result = self._execute(last, options)
        else:
            if stored is Stored.DAMAGED:
                self._destination.require_repairable()
            if place and stored is not Stored.INTACT:
                place.require_replaceable(options.overwrite or stored is Stored.DAMAGED)
                earlier.unfinished_work(place.journal.read(), recipe, place.name, options.overwrite)
            with place.claimed() if place else nullcontext():
                try:
                    result = self._execute(self._last(*map(self._intermediate, self._tree)), options)
                finally:
                    if place and not recipe_digest(recipe):
                        place.discard_inner()
        for each in self._version_1_places:
            each.remove()
        stats = Stats.total(self._stats)
        if options.trace:
            write_trace(options.trace, stats._tally)
        return replace(result, plan=ChainPlan(spell(self._tree), tuple(self._plans)), stats=stats)

    def _described(self) -> Product:
        assert not isinstance(self._tree, int)
        last = self._last(*(self._intermediate(branch, is_described=True) for branch in self._tree))
        self._runtime.held_bytes = 0
        return last

    def _last(self, left: Matrix, right: Matrix) -> Product:
        return Product.of(
            left, right, self._destination, self._options, partial(Dense.of, options=self._options)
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
        product = Product.of(left, right, None, options, Dense)
        shape, digest = product.form.sums.shape, recipe_digest(product.recipe(), version=1)
        nbytes, earlier_place = product.form.result_bytes(*shape.sides), self._version_1_place(tree)
        is_stored = (
            not runtime.shares_callers_memory or runtime.held_bytes + nbytes > runtime.host_budget // 3
        )
        if is_stored:
            if self._place is None:
                raise BudgetError(
                    f"{spell(tree)} is {format_bytes(nbytes)}, too much to hold in memory: give an out path"
                )
            location = (
                earlier_place.location if earlier_place else self._place.inner(_label(tree), is_lasting=True)
            )
            product = Product.of(left, right, location, options, Dense)
            if self._follows_version_1:
                digest = recipe_digest(product.recipe(), version=1)
        if is_described:
            matrix = Matrix.stored(
                "", shape.shape, "C", lambda sides: DescribedSource(spell(tree), sides, self._dtype)
            )
        elif is_stored:
            from blockmm.sources.zarr import open_location

            is_ours = earlier.find_result(product, product.recipe()) is not Stored.ABSENT
            self._execute(product, replace(options, overwrite=self._options.overwrite and not is_ours))
            matrix = open_location(location, Request())
        else:
            matrix = open_matrix(self._execute(product, options))
        if not is_stored:
            runtime.held_bytes += nbytes
        # Fingerprint an intermediate by its inputs, so that the next product resumes after it is recomputed.
        return replace(matrix, origin=digest or "").labelled(*compress(product.labels, shape.kept))

    def _version_1_place(self, tree: Tree) -> Place | None:
        """Version 1 kept an intermediate beside the result. If that work is there, it goes on there."""
        if self._place is None:
            return None
        with suppress(InputError):
            place = place_at(f"{self._place.location}.partial-{_label(tree)}")
            if place.provenance() or place.journal.read():
                self._version_1_places.append(place)
                return place
        return None


def _label(tree: Tree) -> str:
    return spell(tree).replace(" ", "")
