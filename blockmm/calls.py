"""Carry out checked calls: one product, or a chain of them."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from blockmm import arguments
from blockmm.dtypes import product_dtype, widened
from blockmm.errors import BudgetError, InputError
from blockmm.operations import scratch
from blockmm.operations.chain import ChainPlan, Tree, cheapest_order, spell
from blockmm.operations.local import Local
from blockmm.operations.order import Order, recipe_digest
from blockmm.operations.run import Executor, is_complete, run
from blockmm.operations.stats import Stats
from blockmm.planning.plan import Plan
from blockmm.results import Result
from blockmm.sources.imagined import ImaginedSource
from blockmm.sources.matrix import Matrix
from blockmm.sources.opening import open_matrix
from blockmm.units import format_bytes, format_shape

# What the products on the way to a chain's last one have in common with it.
_SHARED_OPTIONS = (
    "devices",
    "device_memory",
    "host_memory",
    "tile",
    "precision",
    "strassen",
    "verify",
    "progress",
    "client",
)


def executor_for(options: Any, **more: Any) -> AbstractContextManager[Executor]:
    resources = arguments.resources_of(options, **more)
    if options.get("client") is None:
        return nullcontext(Local(resources))
    from blockmm.operations.cluster import connected

    return connected(options["client"], resources)


def execute(order: Order, options: Any) -> tuple[Any, Plan, Stats]:
    conduct = arguments.conduct_of(options)
    with executor_for(options) as executor:
        return run(order, executor, conduct)


class Chain:
    """Products on the way stay in memory if they are small, and otherwise go beside the result."""

    def __init__(self, factors: list[Matrix], out: Any, options: Any) -> None:
        for position, (left, right) in enumerate(pairwise(factors), 1):
            if left.shape[-1] != right.shape[0] or (position > 1 and left.is_vector):
                raise InputError(
                    f"matrix {position} is {format_shape(left.shape)} and matrix {position + 1} is "
                    f"{format_shape(right.shape)}: "
                    "their inner sides must match, and only an end may be a vector"
                )
        self._factors, self._out, self._options = factors, out, options
        last = 1 if factors[-1].is_vector else factors[-1].sides[1]
        self._tree = cheapest_order([factors[0].sides[0], *(factor.shape[0] for factor in factors[1:]), last])
        self._location = arguments.place_of(out).location if arguments.is_location(out) else None
        self._budget = arguments.resources_of(options).host_budget()
        self._held_bytes = 0
        self._plans: list[Plan] = []
        self._stats: list[Stats] = []
        self._stored: list[Path | str] = []
        asked = arguments.asked_dtype(options)
        self._dtype = widened(asked) if asked else product_dtype(*(factor.dtype for factor in factors))

    def run(self) -> Result:
        assert not isinstance(self._tree, int)
        # The last product is described first, so that it can be refused, or found done, before any work.
        described = self._last_order(*(self._product(branch, imagine=True) for branch in self._tree))
        place = described.sink.place
        place.require_unrelated(path for factor in self._factors for path in factor.source.locations)
        if self._options.get("overwrite") or not is_complete(described, described.recipe()):
            place.require_replaceable(bool(self._options.get("overwrite")))
            self._held_bytes = 0
            order = self._last_order(*map(self._product, self._tree))
        else:
            order = described
        array = self._execute(order, self._options)
        for location in self._stored:
            scratch.remove(location)
        plan = ChainPlan(spell(self._tree), tuple(self._plans))
        return Result(
            plan, Stats.total(self._stats), place.location, array, order.provenance({}, self._plans[-1])
        )

    def _last_order(self, left: Matrix, right: Matrix) -> Order:
        return arguments.dense_order(arguments.pair_of(left, right, {}), self._out, self._options)

    def _execute(self, order: Order, options: Any) -> Any:
        if self._held_bytes:
            options = options | {"host_memory": self._budget - self._held_bytes}
        array, plan, stats = execute(order, options)
        self._plans.append(plan)
        self._stats.append(stats)
        return array

    def _product(self, tree: Tree, imagine: bool = False) -> Matrix:
        if isinstance(tree, int):
            return self._factors[tree]
        pair = arguments.pair_of(self._product(tree[0], imagine), self._product(tree[1], imagine), {})
        options = {name: self._options[name] for name in _SHARED_OPTIONS if name in self._options}
        options["dtype"] = self._dtype
        nbytes = pair.shape.sides[0] * pair.shape.sides[1] * self._dtype.itemsize
        out = None
        if options.get("client") is not None or self._held_bytes + nbytes > self._budget // 3:
            if self._location is None:
                raise BudgetError(
                    f"{spell(tree)} is {format_bytes(nbytes)}, too much to hold in memory: give an out path"
                )
            out = scratch.path_beside(self._location, spell(tree).replace(" ", ""))
        order = arguments.dense_order(pair, out, options)
        digest = recipe_digest(order.recipe())
        # It is known by what it was made from, so that the next product can resume after it is made again.
        if imagine:
            matrix = Matrix.stored(
                "", pair.shape.shape, "C", lambda sides: ImaginedSource(spell(tree), sides, self._dtype)
            )
        elif out is None:
            matrix = open_matrix(self._execute(order, options))
        else:
            if not is_complete(order, order.recipe()):
                self._execute(order, options | {"overwrite": isinstance(out, Path)})
            self._stored.append(out)
            matrix = open_matrix(out)
        self._held_bytes += nbytes * (out is None)
        return replace(matrix, origin=digest or "")
