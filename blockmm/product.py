"""What was asked for. The planner's problem, the journal's job key and the provenance all derive from it.

In C = A @ B, the depth is the inner dimension k. A kernel is the arithmetic of one step, which multiplies a
panel of A by a panel of B: some rows or columns over a part of k. A form decides what is kept of the sums:
all of them, or a selection such as `topk`. An operand's `source` is what is stored, and its `view` is that
source sliced and transformed, but not transposed.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from blockmm import __version__
from blockmm.errors import InputError
from blockmm.formats.opening import open_matrix
from blockmm.forms.base import Form, Sums, Writer, WriterSetup
from blockmm.forms.dense import DenseForm
from blockmm.forms.diagonal import Diagonal, rows_in_common_source
from blockmm.forms.needs import Needs
from blockmm.kernels.base import Kernel
from blockmm.kernels.codes import CODINGS
from blockmm.kernels.gemm import EMULATED
from blockmm.kernels.on_device import Split, for_cpus, split
from blockmm.kernels.panels import PanelTransform
from blockmm.kernels.scan import Scanning, can_scan
from blockmm.matrix.described import DescribedSource
from blockmm.matrix.labels import Sides, require_aligned
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import foreign_objects, notes_of, overlaps, preparing_bytes, resident_bytes
from blockmm.matrix.source import Source
from blockmm.metrics.naming import METRICS
from blockmm.options import Options
from blockmm.planning.coverage import ALL_OF_C, UPPER_TRIANGLE, Coverage
from blockmm.planning.layout import Access
from blockmm.planning.problem import Operand, Problem
from blockmm.store.destination import Destination
from blockmm.store.job_key import JobKey, job_key_digest
from blockmm.store.journal import History
from blockmm.store.memory import MemoryDestination
from blockmm.store.opening import open_destination
from blockmm.store.result_store import Provenance
from blockmm.util.arrays import refers_to
from blockmm.util.dtypes import FLOAT32, FLOAT64, DType
from blockmm.util.geometry import Box, ResultShape, Side, Tile
from blockmm.util.units import format_shape
from blockmm.verification.claim import Claim, Rounding, ScoreCheck

RESULT_VERSION = 2  # of the stored format, as each result's provenance records it


@dataclass(frozen=True)
class Product:
    """Two operands, the kernel that multiplies them, and the form that their sums take.

    It says what is wanted and not how or where it is computed. It can be pickled and its paths are absolute,
    so that it can go to a cluster's workers.
    """

    a: Matrix
    b: Matrix
    kernel: Kernel
    form: Form
    region: Tile  # all of the product, except in a cluster's task
    forced_tile: tuple[int, int, int] | None = None  # the user's `tile`: rows, depth and columns
    coverage: Coverage = ALL_OF_C  # which tiles are computed: all, or those of the upper triangle

    @classmethod
    def of(
        cls,
        a: object,
        b: object,
        out: object,
        options: Options,
        form: Callable[[Sums, Destination], Form],
        uses_every_score: bool = False,
    ) -> "Product":
        """Open what the user gave, and refuse what cannot work. `form` makes the form of the result.

        `uses_every_score` says that even a form that keeps few entries needs all of them in full precision.
        """
        destination = open_destination(out, options)
        asked_dtype = destination.dtype or options.dtype
        wants_float64 = asked_dtype == "float64" or options.precision == EMULATED
        left, right, shape, diagonal = open_operands(a, b, options, FLOAT64 if wants_float64 else FLOAT32)
        depth = left.sides[1]

        metric = METRICS[options.metric]
        computation = metric.computation(left, right, asked_dtype, options)
        error = metric.entry_error(computation.kernel, depth)
        sums = Sums(
            shape, computation.delivered_dtype, computation.result_dtype, depth, metric, error, diagonal
        )
        result_form = form(sums, destination)
        is_selective = result_form.needs(ALL_OF_C).is_selective and not uses_every_score
        # A form that keeps few entries can recompute those exactly, so its metric may offer another kernel.
        kernel = computation.selecting_kernel if is_selective else computation.kernel

        region = Tile(range(shape.sides[0]), range(shape.sides[1]), range(depth))
        product = cls(computation.a, computation.b, kernel, result_form, region, options.tile)
        if isinstance(destination, MemoryDestination) and destination.target is not None:
            product._require_apart(destination.target)
            # A lazy operand runs the caller's code, which may read `out` unseen. If that code can reach it,
            # the result is built elsewhere and copied in at the end.
            foreign = [each for source in product.sources for each in foreign_objects(source)]
            destination.is_deferred = refers_to(foreign, destination.target)
        return product

    def _require_apart(self, out: Any) -> None:
        """Refuse an `out` array that shares memory or a file with an input."""
        target = open_matrix(out if out.ndim else out.reshape(1)).view
        for name, matrix in self.operands.items():
            if overlaps(matrix.view, target):
                raise InputError(
                    f"out shares memory or a file with {name}, which it would overwrite: give another array"
                )

    @property
    def operands(self) -> dict[str, Matrix]:
        """Every matrix that the product reads, by name: A, B and any of the form's, such as an addend."""
        return {"A": self.a, "B": self.b, **self.form.operands}

    @cached_property
    def needs(self) -> Needs:
        """The memory, time and shapes that the planner must allow for the form."""
        return self.form.needs(self.coverage)

    def writer(self, setup: WriterSetup) -> Writer:
        """Return a new writer of this product's result."""
        return self.form.writer(setup._replace(coverage=self.coverage))

    @property
    def is_triangular(self) -> bool:
        """Whether only the tiles on and above the diagonal are computed."""
        return self.coverage.is_triangular

    @property
    def shape(self) -> ResultShape:
        """The shape of the matrix that the result holds, or selects from."""
        return self.form.sums.shape

    @property
    def labels(self) -> Sides:
        """The labels of the result's rows and columns, which are those of A's rows and B's columns."""
        return self.a.labels[0], self.b.labels[1]

    @property
    def sources(self) -> list[Source]:
        """The distinct sources that the operands read."""
        return list({id(matrix.view): matrix.view for matrix in self.operands.values()}.values())

    def with_stored(self, change: Callable[[Source], Source]) -> "Product":
        """Return the same product with each stored source replaced, as by a staged copy of it."""
        renewed: list[Matrix] = []

        def renew(matrix: Matrix) -> Matrix:
            matrix = matrix.with_source(change(matrix.source))
            # Operands with equal views must share one object again, or they would be read and counted twice.
            for other in renewed:
                matrix = matrix.sharing_view_of(other)
            renewed.append(matrix)
            return matrix

        a = renew(self.a)
        b = renew(self.b)
        form = replace(
            self.form, operands={name: renew(matrix) for name, matrix in self.form.operands.items()}
        )
        return replace(self, a=a, b=b, form=form)

    @property
    def is_symmetric(self) -> bool:
        """Whether B is the transpose of A."""
        return self.a.view is self.b.view and self.a.transposed != self.b.transposed

    def on_triangle(self) -> "Product | None":
        """Return the product that gets the same result from half the arithmetic, if the form allows."""
        return (
            replace(self, coverage=UPPER_TRIANGLE) if self.form.accepts_triangle(self.is_symmetric) else None
        )

    def scanned(self) -> "dict[str, Product]":
        """Return the products that get the same result from a scan, by the unit that it would use."""
        depth = len(self.region.depth)
        # A scan needs whole vectors.
        has_short_steps = self.forced_tile is not None and self.forced_tile[1] < depth
        if has_short_steps or not self.needs.accepts_scan or not can_scan(self.kernel, depth):
            return {}
        form = replace(self.form, sums=self.form.sums._replace(is_scanned=True))
        return {
            unit: replace(self, kernel=Scanning(self.kernel, coding, self.needs.absolute), form=form)
            for unit, coding in CODINGS.items()
        }

    def raw_sums(self) -> "Product":
        """Return the product whose result, in memory, is this one's sums as the kernel leaves them.

        A cluster's task computes this where k is split, since the client must add up the ranges of k before
        the form can see them. The operands' transforms still apply. A symmetric product is computed on its
        triangle, whichever tiles this product covers.
        """
        dtype = self.form.sums.dtype
        sums = Sums(ResultShape(self.form.sums.shape.sides), dtype, dtype, self.form.sums.depth)
        whole = replace(self, form=DenseForm(sums, MemoryDestination()), coverage=ALL_OF_C)
        return whole.on_triangle() or whole

    def held_bytes(self, budget: int) -> int:
        """Return the host memory that the result and the inputs hold before any buffer is planned."""
        return self.needs.held_bytes(budget) + sum(resident_bytes(source) for source in self.sources)

    def for_cpus(self) -> "Product":
        """Return the same product as it is best computed where there is no GPU."""
        return replace(self, kernel=for_cpus(self.kernel))

    def _split(self, side: Side) -> Split:
        return split(self.kernel, side, self.a if side == "a" else self.b)

    def streamed(self, side: Side) -> Source:
        """Return what is read and uploaded of an operand, without any transform that the kernel applies."""
        return self._split(side).streamed

    def panel_transform(self, side: Side, box: Box) -> PanelTransform | None:
        """Return the transform that the kernel applies to a rectangle of `streamed`, as it is stored."""
        return self._split(side).transform_of(box)

    def problem(self, history: History, access: Mapping[Side, Access] | None = None) -> Problem:
        """Describe, in plain numbers for the planner, what `history` leaves to be done.

        `access` says how quickly each operand can be read. The region starts after the part of k for which
        earlier runs saved their sums.
        """

        def operand(side: Side, matrix: Matrix) -> Operand:
            source = self.streamed(side)
            upload = self.kernel.upload(side)
            return Operand(
                item_bytes=source.dtype.itemsize,
                panel_bytes=upload.dtype.itemsize,
                layout=source.layout,
                row_length=source.shape[1],
                # Stored rows run along k in an A that is not transposed, and in a B that is.
                rows_follow_depth=matrix.transposed == (side == "b"),
                # A panel must be copied if it is converted, or if the kernel scales its rows or columns.
                is_usable_in_place=source.dtype == upload.dtype and not self.kernel.traits.scales_lines,
                parameter_rows=upload.parameter_rows,
                access=access[side] if access else Access(),
            )

        rows, columns, depth = self.region
        return Problem(
            region=Tile(rows, columns, range(max(depth.start, history.summed_depth), depth.stop)),
            a=operand("a", self.a),
            b=operand("b", self.b),
            kernel=self.kernel,
            accumulator_bytes=self.kernel.arithmetic.accumulator_bytes,
            form=self.needs,
            same_source=self.is_symmetric and rows == columns,
            # A cluster's task that lies off the diagonal is a full rectangle.
            coverage=self.coverage if rows == columns else ALL_OF_C,
            chunks=history.chunks or self.needs.chunks,
            forced_tile=self.forced_tile,
            has_saved_sums=history.summed_depth > 0,
            preparing_bytes=sum(preparing_bytes(source) for source in self.sources),
        )

    def claim(self, step_depth: int) -> Claim:
        """Return what a check should confirm of a run whose steps had this depth."""
        # A term goes through the additions of its own step, and one for each later step.
        longest_sum = step_depth + len(self.region.depth) // step_depth
        arithmetic = self.kernel.arithmetic
        return Claim(
            self.a,
            self.b,
            Rounding(
                arithmetic.accumulator_dtype, arithmetic.precision, arithmetic.strassen_levels, longest_sum
            ),
            score_check=self.form.sums.metric.check,
        )

    @property
    def _options(self) -> dict[str, Any]:
        """The options that change the numbers. Digests cover them, so a new key needs a new version."""
        return {
            "dtype": self.form.sums.result_dtype.name,
            "summed_in": self.kernel.arithmetic.accumulator_dtype.name,
            "precision": self.kernel.arithmetic.precision,
            "strassen": self.kernel.arithmetic.strassen_levels,
            "metric": self.form.sums.metric.name,
            # These three are defaults, which a dense form's options replace. Factors are text, since JSON has
            # no complex numbers.
            "alpha": "1",
            "beta": "1",
            "addend": False,
            "triangle": self.on_triangle() is not None,
        } | self.form.options

    def job_key(self) -> JobKey:
        """Return all that decides the result's bytes, so that only the same job resumes a run.

        The inputs are looked at afresh. One that has no fingerprint, as in memory, appears as None.
        """
        inputs = {name: matrix.fingerprint() for name, matrix in self.operands.items()}
        options = self._options | self.form.destination.options
        # Going through JSON turns tuples into lists, so that the key equals one read back from a journal.
        job_key: JobKey = json.loads(
            json.dumps(inputs | {"options": options, "result": {"shape": self.shape.shape}})
        )
        return job_key

    def provenance(self, job_key: JobKey, step_depth: int) -> Provenance:
        """Return the record of how the result was made, which is stored with it."""
        notes = {
            name: notes_of(matrix.view) for name, matrix in self.operands.items() if notes_of(matrix.view)
        }
        made = {
            "version": RESULT_VERSION,
            "made_by": f"blockmm {__version__}",
            "recipe": job_key_digest(job_key),  # the stored format's name for the job key
            "sides": list(self.shape.sides),
        }
        # JSON has no infinity.
        options = {
            name: str(value) if value in (math.inf, -math.inf) else value
            for name, value in self._options.items()
        }
        return made | options | {"longest_sum": self.claim(step_depth).rounding.longest_sum, "inputs": notes}


def product_with_block(
    matrix: Matrix, columns: int, dtype: DType, precision: str, destination: Destination | None = None
) -> Product:
    """Return what passes are planned by: the product of a matrix and a block that has only a shape."""
    block = Matrix(DescribedSource("the block", (matrix.sides[1], columns), dtype))
    return Product.of(matrix, block, destination, Options(precision=precision), DenseForm)


def open_operands(
    a: object, b: object, options: Options, least_dtype: DType
) -> tuple[Matrix, Matrix, ResultShape, Diagonal | None]:
    """Open two operands that can be multiplied, with the metric's transforms in `least_dtype` or wider.

    Returns them as matrices, the shape of their product, and its diagonal. That is None unless A's rows and
    B's columns are vectors of one stored matrix.
    """
    left = open_matrix(a)
    right = open_matrix(b)
    if options.transpose_a:
        left = left.T
    if options.transpose_b:
        right = right.T
    if left.shape[-1] != right.shape[0]:
        could_transpose = len(right.shape) == 2 and left.shape[-1] == right.shape[1]
        hint = "; transpose_b (--transpose-b) would make them match" if could_transpose else ""
        raise InputError(
            f"A is {format_shape(left.shape)} ({left.name}) and B is {format_shape(right.shape)} "
            f"({right.name}): A's columns must match B's rows{hint}"
        )
    # As in NumPy, a vector operand leaves the result without the axis on its side.
    kept = not left.is_vector, not right.is_vector
    left, right = left.two_dimensional(), right.two_dimensional(as_column=True)
    require_aligned(left.labels, right.labels)
    positions = rows_in_common_source(left, right.T)
    diagonal = Diagonal(*positions) if positions else None
    left, right = METRICS[options.metric].transformed(left, right, least_dtype)
    right = right.sharing_view_of(left)
    return left, right, ResultShape((left.sides[0], right.sides[1]), kept), diagonal


def score_check_for(metric: str) -> ScoreCheck | None:
    """Return how the scores of the metric with this name are verified, unless they are plain products."""
    return METRICS[metric].check
