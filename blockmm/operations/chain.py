"""The cheapest order for a product of several matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from blockmm.planning.plan import Plan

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
