"""What was asked for. The planner's problem, the journal's recipe and the provenance all derive from it."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from blockmm import __version__
from blockmm.errors import InputError
from blockmm.formats.opening import open_matrix
from blockmm.forms.base import Form, Sums, Writer, WriterSetup
from blockmm.kernels.base import Kernel
from blockmm.kernels.choice import choose_kernel, distance_kernel, with_normalising
from blockmm.kernels.engine import REDUCED_UNITS
from blockmm.kernels.gemm import EMULATED
from blockmm.kernels.normalising import Normalising
from blockmm.matrix.labels import Sides, require_aligned
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.mean_and_scale import LARGEST_DEFERRED_MEAN
from blockmm.matrix.queries import foreign_objects, notes_of, overlaps, preparing_bytes, resident_bytes
from blockmm.matrix.source import Source
from blockmm.matrix.standardized import Normalization
from blockmm.options import Options
from blockmm.planning.layout import Access
from blockmm.planning.problem import Operand, Problem
from blockmm.store.destination import Destination
from blockmm.store.journal import History
from blockmm.store.memory import MemoryDestination
from blockmm.store.opening import open_destination
from blockmm.store.result_store import Provenance
from blockmm.util.arrays import refers_to
from blockmm.util.dtypes import FLOAT32, FLOAT64, DType, is_exact, product_dtype
from blockmm.util.geometry import ResultShape, Side, Tile
from blockmm.util.units import format_shape
from blockmm.verification.claim import Claim, Rounding

RESULT_VERSION = 2
JobKey = dict[str, Any]


@dataclass(frozen=True)
class Product:
    """Operands, kernel and form. It can be pickled, and its paths are absolute."""

    a: Matrix
    b: Matrix
    kernel: Kernel
    form: Form
    region: Tile  # all of it, except in a cluster's task
    metric: str = "dot"  # for the record: the operands and the kernel see to it
    forced_tile: tuple[int, int, int] | None = None
    triangle: bool = False  # whether only the tiles on and above the diagonal are computed

    @classmethod
    def of(
        cls, a: object, b: object, out: object, options: Options, form: Callable[[Sums, Destination], Form]
    ) -> "Product":
        destination = open_destination(out, options)
        asked = destination.dtype or options.dtype
        left, right, shape, self_column = open_operands(
            a, b, options, FLOAT64 if asked == "float64" or options.precision == EMULATED else FLOAT32
        )
        region = Tile(range(left.sides[0]), range(right.sides[1]), range(left.sides[1]))
        if options.metric == "euclidean":
            dtype = _distance_type(left, right, asked, options)
            kernel = distance_kernel(left.dtype, right.dtype, dtype, options.precision, only_ranks=False)
            sums = Sums(shape, dtype, dtype)
        else:
            result_dtype, summed = _types(product_dtype(left.dtype, right.dtype), asked, options)
            if options.metric != "dot" and summed == FLOAT64:
                left = left.in_float64()
                right = right.in_float64().sharing_view_of(left)
            kernel = choose_kernel(left.dtype, right.dtype, summed, options.precision, options.strassen)
            kernel = with_normalising(kernel, (_stored_type(left, kernel), _stored_type(right, kernel)))
            sums = Sums(shape, kernel.accumulator_dtype, result_dtype)
        error = _unit_error(kernel, len(region.depth), options.metric)
        made = form(
            sums._replace(
                depth=len(region.depth), metric=options.metric, error=error, self_column=self_column
            ),
            destination,
        )
        if sums_only_rank := made.sieves and options.metric == "euclidean":
            kernel = distance_kernel(left.dtype, right.dtype, sums.dtype, options.precision, sums_only_rank)
        product = cls(left, right, kernel, made, region, options.metric, options.tile)
        if isinstance(destination, MemoryDestination) and destination.target is not None:
            product._require_apart(destination.target)
            foreign = [each for source in product.sources for each in foreign_objects(source)]
            destination.is_deferred = refers_to(foreign, destination.target)
        return product

    def _require_apart(self, out: Any) -> None:
        target = open_matrix(out if out.ndim else out.reshape(1)).view
        for name, matrix in self.operands.items():
            if overlaps(matrix.view, target):
                raise InputError(
                    f"out shares memory or a file with {name}, which it would overwrite: give another array"
                )

    @property
    def operands(self) -> dict[str, Matrix]:
        return {"A": self.a, "B": self.b, **self.form.operands}

    @property
    def needs(self) -> Form:
        """The sizes and times by which the form is planned."""
        return self.form

    def writer(self, setup: WriterSetup) -> Writer:
        """Return a new writer of this product's result."""
        return self.form.writer(self.form, setup)

    @property
    def is_triangular(self) -> bool:
        """Whether only the tiles on and above the diagonal are computed."""
        return self.triangle

    @property
    def labels(self) -> Sides:
        return self.a.labels[0], self.b.labels[1]

    @property
    def sources(self) -> list[Source]:
        return list({id(matrix.view): matrix.view for matrix in self.operands.values()}.values())

    def with_stored(self, change: Callable[[Source], Source]) -> "Product":
        """The same product of other copies of what is stored."""
        renewed: list[Matrix] = []

        def renew(matrix: Matrix) -> Matrix:
            matrix = matrix.with_source(change(matrix.source))
            for other in renewed:
                matrix = matrix.sharing_view_of(other)
            renewed.append(matrix)
            return matrix

        return replace(self, a=renew(self.a), b=renew(self.b), form=self.form.with_operands(renew))

    @property
    def is_symmetric(self) -> bool:
        return self.a.view is self.b.view and self.a.transposed != self.b.transposed

    def on_triangle(self) -> "Product | None":
        """The same result from half the arithmetic, if the form allows."""
        form = self.form.on_triangle(self.is_symmetric)
        return replace(self, form=form, triangle=True) if form else None

    def held_bytes(self, budget: int) -> int:
        """Host memory that is taken before any buffer."""
        return self.form.held_bytes(budget) + sum(resident_bytes(source) for source in self.sources)

    def normalization(self, side: Side) -> Normalization | None:
        """Return an operand's centring and scaling, if the kernel applies them."""
        return (self.a if side == "a" else self.b).normalization if self.kernel.normalises(side) else None

    def streamed(self, side: Side) -> Source:
        """What the lanes read of an operand."""
        return view.input if (view := self.normalization(side)) else (self.a if side == "a" else self.b).view

    def problem(self, history: History, access: Mapping[Side, Access] | None = None) -> Problem:
        def operand(side: Side, matrix: Matrix) -> Operand:
            source = self.streamed(side)
            return Operand(
                item_bytes=source.dtype.itemsize,
                panel_bytes=self.kernel.upload_dtype(side).itemsize,
                layout=source.layout,
                row_length=source.shape[1],
                rows_follow_depth=matrix.transposed == (side == "b"),
                borrowable=self.kernel.borrows(side, source.dtype),
                has_terms=self.kernel.has_terms(side),
                access=access[side] if access else Access(),
            )

        rows, columns, depth = self.region
        return Problem(
            region=Tile(rows, columns, range(max(depth.start, history.summed_depth), depth.stop)),
            a=operand("a", self.a),
            b=operand("b", self.b),
            kernel=self.kernel,
            form=self.form,
            same_source=self.is_symmetric and rows == columns,
            triangle=self.triangle and rows == columns,
            chunks=history.chunks or self.form.chunks,
            forced_tile=self.forced_tile,
            has_saved_sums=history.summed_depth > 0,
            preparing_bytes=sum(preparing_bytes(source) for source in self.sources),
        )

    def claim(self, step_depth: int) -> Claim:
        """What a check is to confirm of a run with steps of this depth."""
        # A term goes through the additions of its own step, and one for each later step.
        longest_sum = step_depth + len(self.region.depth) // step_depth
        kernel = self.kernel
        return Claim(
            self.a,
            self.b,
            Rounding(kernel.accumulator_dtype, kernel.precision, kernel.strassen_levels, longest_sum),
            is_distance=self.form.sums.is_distance,
        )

    @property
    def _options(self) -> dict[str, Any]:
        """Those that change the numbers. Stored digests cover them, so a new key needs a new version."""
        return {
            "dtype": self.form.sums.result_dtype.name,
            "summed_in": self.kernel.accumulator_dtype.name,
            "precision": self.kernel.precision,
            "strassen": self.kernel.strassen_levels,
            "metric": self.metric,
            "alpha": "1",
            "beta": "1",
            "addend": False,
            "triangle": self.on_triangle() is not None,
        } | self.form.options

    def job_key(self) -> JobKey:
        """All that decides the result's bytes, looked up afresh. An operand without a fingerprint is None."""
        inputs = {name: matrix.fingerprint() for name, matrix in self.operands.items()}
        options = self._options | self.form.destination.options
        job_key: JobKey = json.loads(
            json.dumps(inputs | {"options": options, "result": {"shape": self.form.sums.shape.shape}})
        )
        return job_key

    def provenance(self, job_key: JobKey, step_depth: int) -> Provenance:
        notes = {
            name: notes_of(matrix.view) for name, matrix in self.operands.items() if notes_of(matrix.view)
        }
        made = {
            "version": RESULT_VERSION,
            "made_by": f"blockmm {__version__}",
            "recipe": job_key_digest(job_key),
            "sides": list(self.form.sums.shape.sides),
        }
        # JSON has no infinity.
        options = {
            name: str(value) if value in (math.inf, -math.inf) else value
            for name, value in self._options.items()
        }
        return made | options | {"longest_sum": self.claim(step_depth).rounding.longest_sum, "inputs": notes}


def open_operands(
    a: object, b: object, options: Options, least_dtype: DType
) -> tuple[Matrix, Matrix, ResultShape, int | None]:
    """Two matrices that can be multiplied, and `Sums.self_column`. A metric normalises in `least_dtype`."""
    left, right = open_matrix(a), open_matrix(b)
    left, right = left.T if options.transpose_a else left, right.T if options.transpose_b else right
    if left.shape[-1] != right.shape[0]:
        could_transpose = len(right.shape) == 2 and left.shape[-1] == right.shape[1]
        hint = "; transpose_b (--transpose-b) would make them" if could_transpose else ""
        raise InputError(
            f"A is {format_shape(left.shape)} ({left.name}) and B is {format_shape(right.shape)} "
            f"({right.name}): A's columns must match B's rows{hint}"
        )
    kept = not left.is_vector, not right.is_vector
    left, right = left.two_dimensional(), right.two_dimensional(as_column=True)
    require_aligned(left.labels, right.labels)
    self_column = left.first_row_in(right.T)
    if options.metric in ("cosine", "correlation"):
        kind: Any = options.metric
        left, right = left.normalised(1, kind, least_dtype), right.normalised(0, kind, least_dtype)
    right = right.sharing_view_of(left)
    return left, right, ResultShape((left.sides[0], right.sides[1]), kept), self_column


def reference_for(metric: str) -> bool:
    """Return the `Claim`'s last field for a metric."""
    return metric == "euclidean"


def _stored_type(matrix: Matrix, kernel: Kernel) -> DType | None:
    """Of a normalised operand that can travel as it is stored."""
    view = matrix.normalization
    if view and Normalising.suits(kernel, view.input.dtype, view.dtype):
        return view.input.dtype
    return None


def _unit_error(kernel: Kernel, depth: int, metric: str) -> float:
    if kernel.strassen_levels or not depth:
        return math.inf
    # Means may be taken out only after the product.
    deferring = (
        (1 + 2 * LARGEST_DEFERRED_MEAN) ** 2 if metric == "correlation" and kernel.precision == "full" else 1
    )
    return min(0.5, deferring * kernel.entrywise_error(depth) + 4 * kernel.normwise_error(depth))


def _distance_type(a: Matrix, b: Matrix, asked: DType | None, options: Options) -> DType:
    plain = product_dtype(a.dtype, b.dtype)
    unsuited = {
        "strassen": options.strassen,
        "precision 'fp16'": options.precision == "fp16",
        "alpha": options.alpha != 1,
        "addend": options.addend,
        f"dtype {asked}": asked is not None and asked not in (FLOAT32, FLOAT64),
    }
    for name in filter(unsuited.get, unsuited):
        raise InputError(f"{name} cannot be used with metric 'euclidean': leave it out")
    if plain.kind == "c" or not a.sides[1]:
        raise InputError("metric 'euclidean' is for real vectors of one entry or more")
    return asked or (FLOAT64 if is_exact(plain) or options.precision == EMULATED else plain)


def _types(plain: DType, asked: DType | None, options: Options) -> tuple[DType, DType]:
    """The result's type, and the one that its sums should have. `plain` is that of `a @ b`."""
    addend = options.addend if options.beta else None
    natural = product_dtype(plain, addend.dtype) if addend else plain
    factors = options.alpha + (options.beta if addend else 0)
    if isinstance(factors, complex):
        natural = product_dtype(FLOAT64 if is_exact(natural) else natural, np.dtype(np.complex64))
    elif is_exact(natural) and isinstance(factors, float):
        natural = FLOAT64
    elif options.precision in REDUCED_UNITS and natural == FLOAT64:
        natural = FLOAT32
    elif options.precision == EMULATED and natural.kind == "f":
        natural = FLOAT64
    if asked and not np.can_cast(natural, asked, "same_kind") and not (is_exact(natural) and is_exact(asked)):
        raise InputError(f"dtype {asked} cannot hold this product: leave it out to get {natural}")
    result = asked or natural
    if asked is None and is_exact(plain):
        return result, plain
    if result.kind == "c" and plain.kind != "c":
        return result, np.finfo(result).dtype
    return result, plain if asked is None and options.precision in REDUCED_UNITS else result


def job_key_digest(job_key: JobKey, version: int = RESULT_VERSION) -> str | None:
    if None in job_key.values():
        return None
    parts = {name: part for name, part in job_key.items() if version > 1 or name != "result"}
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def differences(before: JobKey, now: JobKey) -> list[str]:
    """What stands between two recipes, in words. Empty only if work on one serves the other."""
    found = []
    # Version 1 did not record the result's shape.
    for part in sorted(before.keys() | (now.keys() - {"result"})):
        old, new = before.get(part, {}), now.get(part, {})
        if old is None or new is None:
            found.append(f"{part} is or was in memory, where changes cannot be seen")
        elif part in ("options", "result"):
            keys = sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
            found += [f"{key} was {old.get(key)!r} and is {new.get(key)!r}" for key in keys]
        elif keys := sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key)):
            found.append(f"{part} differs in {', '.join(keys)}")
    return found
