"""A product of several matrices, in the order with the least arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from blockmm.dtypes import product_dtype, widened
from blockmm.errors import BudgetError, InputError
from blockmm.execute import execute, is_complete
from blockmm.forms.dense import Dense, Result
from blockmm.options import Options
from blockmm.planning.plan import Plan
from blockmm.product import Product, open_operands, recipe_digest
from blockmm.runtime.base import Runtime
from blockmm.sources.described import DescribedSource
from blockmm.sources.matrix import Matrix
from blockmm.sources.opening import open_matrix
from blockmm.stats import Stats
from blockmm.storage import temporary
from blockmm.storage.opening import open_destination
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
    """Intermediate products stay in memory if they are small, and otherwise go beside the result."""

    def __init__(self, factors: list[Matrix], out: object, runtime: Runtime, options: Options) -> None:
        for position, (left, right) in enumerate(pairwise(factors), 1):
            if left.shape[-1] != right.shape[0] or (position > 1 and left.is_vector):
                raise InputError(
                    f"matrix {position} is {format_shape(left.shape)} and matrix {position + 1} is "
                    f"{format_shape(right.shape)}: inner sides must match, and only an end may be a vector"
                )
        self._factors, self._out, self._runtime, self._options = factors, out, runtime, options
        last = 1 if factors[-1].is_vector else factors[-1].sides[1]
        self._tree = cheapest_order([factors[0].sides[0], *(factor.shape[0] for factor in factors[1:]), last])
        self._place = open_destination(out, options).place
        self._dtype = widened(options.dtype) if options.dtype else product_dtype(*(f.dtype for f in factors))
        self._plans: list[Plan] = []
        self._stats: list[Stats] = []
        self._stored: list[Path | str] = []

    def run(self) -> Result:
        assert not isinstance(self._tree, int)
        # The last product is described first, so that it can be refused, or found done, before any work.
        last = self._last(*(self._intermediate(branch, is_described=True) for branch in self._tree))
        self._runtime.held_bytes = 0
        if self._place:
            self._place.require_unrelated(
                path for factor in self._factors for path in factor.source.locations
            )
        if not is_complete(last, last.recipe(), self._options.overwrite):
            last = self._last(*map(self._intermediate, self._tree))
        result = self._execute(last, self._options)
        for location in self._stored:
            temporary.remove(location)
        return replace(
            result, plan=ChainPlan(spell(self._tree), tuple(self._plans)), stats=Stats.total(self._stats)
        )

    def _last(self, left: Matrix, right: Matrix) -> Product:
        return Product.of(left, right, self._out, self._options, partial(Dense.of, options=self._options))

    def _execute(self, product: Product, options: Options) -> Result:
        result: Result = execute(product, self._runtime, options)
        self._plans.append(result.plan)
        self._stats.append(result.stats)
        return result

    def _intermediate(self, tree: Tree, is_described: bool = False) -> Matrix:
        if isinstance(tree, int):
            return self._factors[tree]
        asked, runtime = self._options, self._runtime
        options = Options(
            tile=asked.tile,
            precision=asked.precision,
            strassen=asked.strassen,
            dtype=self._dtype,
            verify=asked.verify,
            progress=asked.progress,
        )
        left, right = (self._intermediate(branch, is_described) for branch in tree)
        shape = open_operands(left, right, options, self._dtype)[2]
        nbytes = shape.sides[0] * shape.sides[1] * self._dtype.itemsize
        out = None
        if not runtime.shares_callers_memory or runtime.held_bytes + nbytes > runtime.host_budget // 3:
            if self._place is None:
                raise BudgetError(
                    f"{spell(tree)} is {format_bytes(nbytes)}, too much to hold in memory: give an out path"
                )
            out = temporary.path_beside(self._place.location, spell(tree).replace(" ", ""))
        product = Product.of(left, right, out, options, Dense)
        digest = recipe_digest(product.recipe())
        if is_described:
            matrix = Matrix.stored(
                "", shape.shape, "C", lambda sides: DescribedSource(spell(tree), sides, self._dtype)
            )
        elif out is None:
            matrix = open_matrix(self._execute(product, options))
        else:
            place = product.form.destination.place
            if not digest or not place or (place.provenance() or {}).get("recipe") != digest:
                self._execute(product, replace(options, overwrite=isinstance(out, Path)))
            self._stored.append(out)
            matrix = open_matrix(out)
        if out is None:
            runtime.held_bytes += nbytes
        # Fingerprint an intermediate by its inputs, so that the next product resumes after it is recomputed.
        return replace(matrix, origin=digest or "")
