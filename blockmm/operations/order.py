"""Everything that was asked for: the job, what is done to its sums, and where they go."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from blockmm import __version__
from blockmm.arrays import as_tensor
from blockmm.dtypes import Array, DType, is_exact
from blockmm.errors import RangeError
from blockmm.geometry import Box
from blockmm.planning.plan import Plan
from blockmm.scheduler.job import Job
from blockmm.sinks.base import Sink
from blockmm.sinks.place import Provenance
from blockmm.sources.base import Source
from blockmm.sources.matrix import Matrix

RESULT_VERSION = 1


@dataclass(frozen=True)
class Epilogue:
    """`alpha * sums + beta * addend`, in the result's type."""

    dtype: DType
    alpha: complex = 1
    beta: complex = 1
    addend: Matrix | None = None

    def scratch_per_entry(self, summed: DType) -> int:
        if self.alpha == 1 and self.addend is None:
            return 0 if summed == self.dtype else self.dtype.itemsize + 2
        reading = (
            self.addend.dtype.itemsize + self.addend.source.storage.scratch_per_entry if self.addend else 0
        )
        return 3 * max(summed.itemsize, self.dtype.itemsize) + reading

    def apply(self, box: Box, sums: Array) -> Array:
        terms = [(self.alpha, sums), *([(self.beta, self.addend.read(box))] if self.addend else [])]
        if is_exact(self.dtype) and (len(terms) > 1 or self.alpha != 1):
            _require_int64(sum(abs(int(factor.real)) * _largest(values) for factor, values in terms))
        with np.errstate(all="ignore"):
            if len(terms) > 1 or self.alpha != 1:
                working = (
                    np.result_type(sums.dtype, self.dtype)
                    if is_exact(self.dtype) == is_exact(sums.dtype)
                    else np.result_type(np.float64, self.dtype)
                )
                sums = np.multiply(sums, self.alpha, dtype=working)
                for factor, values in terms[1:]:
                    sums += np.multiply(values, factor, dtype=working, casting="unsafe")
            result = sums.astype(self.dtype, copy=False)
        if result is not sums and _overflowed(sums, result):
            raise RangeError(f"C{box} has entries that do not fit {self.dtype}: ask for a wider dtype")
        return result


def _largest(values: Array) -> int:
    return max(-int(values.min()), int(values.max()))


def _require_int64(bound: int) -> None:
    if bound >= 2**63:
        raise RangeError(
            "the exact result cannot be shown to fit int64: pass dtype='float64' for a rounded one"
        )


def _overflowed(sums: Array, result: Array) -> bool:
    if is_exact(result.dtype):
        limits = np.iinfo(result.dtype)
        return int(sums.min()) < limits.min or int(sums.max()) > limits.max
    return bool((np.isinf(result) & np.isfinite(sums)).any())


def add_sums(total: Array, more: Array) -> None:
    """`total += more`, except that integers never wrap."""
    if is_exact(total.dtype) and total.size:
        _require_int64(_largest(total) + _largest(more))
    as_tensor(total).add_(as_tensor(more))


@dataclass(frozen=True)
class Order:
    job: Job
    epilogue: Epilogue
    sink: Sink
    options: dict[str, Any] = field(default_factory=dict)  # those that change the numbers, as JSON
    tile: tuple[int, int, int] | None = None

    @property
    def operands(self) -> dict[str, Matrix]:
        addend = {"addend": self.epilogue.addend} if self.epilogue.addend else {}
        return {"A": self.job.a, "B": self.job.b, **addend}

    @property
    def sources(self) -> list[Source]:
        return list({id(matrix.source): matrix.source for matrix in self.operands.values()}.values())

    @property
    def reserved_bytes(self) -> int:
        return self.sink.reserved_bytes + sum(source.resident_bytes for source in self.sources)

    def recipe(self) -> dict[str, Any]:
        """All that decides the result's bytes, looked up afresh. An operand that cannot be told is None."""
        inputs = {name: matrix.fingerprint() for name, matrix in self.operands.items()}
        recipe: dict[str, Any] = json.loads(json.dumps(inputs | {"options": self.options | self.sink.form}))
        return recipe

    def longest_sum(self, plan: Plan) -> int:
        """The most additions that a term goes through: those of its panel, and one for each later panel."""
        return plan.tile[1] + len(self.job.whole.depth) // plan.tile[1]

    def provenance(self, recipe: dict[str, Any], plan: Plan) -> Provenance:
        notes = {name: matrix.source.notes for name, matrix in self.operands.items() if matrix.source.notes}
        made = {
            "version": RESULT_VERSION,
            "made_by": f"blockmm {__version__}",
            "recipe": recipe_digest(recipe),
        }
        return made | self.options | {"longest_sum": self.longest_sum(plan), "inputs": notes}


def recipe_digest(recipe: dict[str, Any]) -> str | None:
    if None in recipe.values():
        return None
    return hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """What stands between two recipes, in words. Empty only if work on one serves the other."""
    found = []
    for part in sorted(before.keys() | now.keys()):
        old, new = before.get(part, {}), now.get(part, {})
        if old is None or new is None:
            found.append(f"{part} is or was in memory, where changes cannot be seen")
        elif part == "options":
            keys = sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
            found += [f"{key} was {old.get(key)!r} and is {new.get(key)!r}" for key in keys]
        elif keys := sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key)):
            found.append(f"{part} differs in {', '.join(keys)}")
    return found
