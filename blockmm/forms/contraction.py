"""The form that multiplies a product by a thin matrix as it is computed, so that it never leaves the device.

The product K is computed in rectangles called *tiles*, and finished in *strips* of rows. The epilogue
multiplies each strip by the matching rows of the thin matrix, the *weights* W, and only that *share* of K @ W
is downloaded. Of a symmetric K only the upper *triangle* may be computed, and then a strip's transpose gives
a share for the rows that are numbered as its columns.
"""

import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from blockmm.forms.anomalies import Anomaly
from blockmm.forms.base import Form, Strip, Sums, Writer, WriterSetup
from blockmm.forms.dense import DenseForm
from blockmm.forms.needs import Needs
from blockmm.forms.row_bands import RowBandWriter
from blockmm.kernels.libraries import torch_gemm
from blockmm.kernels.switches import without_tf32
from blockmm.kernels.tensors import is_row_major
from blockmm.matrix.matrix import Matrix
from blockmm.planning.coverage import ALL_OF_C, Coverage
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT
from blockmm.planning.problem import Chunks
from blockmm.results.base import Outcome
from blockmm.store.destination import WHOLE
from blockmm.store.journal import Finished
from blockmm.store.manifest import ManifestEntry, manifest_entry_for
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Box, ceil_div, cut
from blockmm.util.ranges import all_finite
from blockmm.util.reproducible_sum import ReproducibleSum
from blockmm.util.units import format_bytes, format_shape
from blockmm.verification.claim import Claim, Rounding
from blockmm.verification.contraction import check_contraction
from blockmm.verification.entries import LEAST_MEMORY

WEIGHTS = "weights"  # their name among the form's operands
_SHARE_PREFIX = "share-"


@dataclass(frozen=True, eq=False)
class ContractionForm(Form):
    """Keeps `alpha * K @ W + beta * addend`, where K is the product and W a matrix of few columns.

    The result is stored as a `DenseForm` would store it. For `W.T @ K.T` it `is_transposed`.
    """

    contracted: Sums  # describes the result's own sums, which have the type of the product's
    is_transposed: bool = False
    alpha: complex = 1
    beta: complex = 1
    asked_chunks: Chunks | None = None

    @classmethod
    def of(cls, sums: Sums, dense: DenseForm, weights: Matrix, is_transposed: bool) -> "ContractionForm":
        """Make the form that gives the result of `dense`, for a product K with these sums."""
        return cls(
            sums,
            dense.destination,
            dense.sums,
            is_transposed,
            dense.alpha,
            dense.beta,
            dense.asked_chunks,
            operands={**dense.operands, WEIGHTS: weights},
        )

    @property
    def weights(self) -> Matrix:
        return self.operands[WEIGHTS]

    @cached_property
    def dense(self) -> DenseForm:
        """The form that scales, converts and presents the result."""
        others = {name: matrix for name, matrix in self.operands.items() if name != WEIGHTS}
        return DenseForm(
            self.contracted, self.destination, self.alpha, self.beta, self.asked_chunks, operands=others
        )

    @property
    def options(self) -> dict[str, Any]:
        contraction = {
            "dtype": self.contracted.result_dtype.name,
            "weights_on": "left" if self.is_transposed else "right",
            "weighted_in": self.contracted.dtype.name,
        }
        return self.dense.options | contraction

    def oriented(self, pair: tuple[int, int]) -> tuple[int, int]:
        """Turn two sides of K @ W into those of the result, or back."""
        return (pair[1], pair[0]) if self.is_transposed else pair

    def needs(self, coverage: Coverage) -> "ContractionNeeds":
        return ContractionNeeds(self, coverage)

    def writer(self, setup: WriterSetup) -> Writer:
        writer_type = SymmetricContractionWriter if setup.coverage.is_triangular else ContractionWriter
        return writer_type(self, setup)

    def accepts_triangle(self, is_symmetric: bool) -> bool:
        return is_symmetric

    def epilogue(self, strip: Strip) -> Iterator[tuple[Tensor, ...]]:
        """Yield the share of the strip's rows and then, in a triangle, that of its columns.

        The side input holds the weights of its columns, and then of its rows. Both shares leave in one part,
        so that a lost lane has delivered all of a strip or none of it.
        """
        assert strip.side_input is not None
        weights = strip.side_input.view(-1, self.weights.sides[1])
        with without_tf32(strip.sums):
            if strip.coverage.is_triangular:
                shares = _shares_of_both_sides(strip.sums, strip.box, weights)
            else:
                shares = weights.new_empty((len(strip.sums), weights.shape[1]))
                _multiply(strip.sums, weights, shares)
        yield (shares,)

    def result(self, outcome: Outcome, arrays: dict[str, Any]) -> Outcome:
        return self.dense.result(outcome, arrays)

    def checking_bytes(self, claim: Claim, chunks: Chunks) -> int:
        """Return the memory for a sample, and for one chunk of the result with the copies made of it."""
        chunk_bytes = self.needs(ALL_OF_C).result_bytes(chunks[0], 0)
        return LEAST_MEMORY + (1 + self.destination.scratch_copies) * chunk_bytes

    def check(self, arrays: dict[str, Matrix], claim: Claim, memory: int, is_thorough: bool) -> None:
        result = arrays[WHOLE]
        addend = self.dense.addend
        if self.is_transposed:
            result = result.T
            addend = addend and addend.T
        claim = claim._replace(alpha=self.alpha, beta=self.beta, addend=addend)
        # The weights are multiplied in full precision, and no more is known of the order of the additions.
        weighting = Rounding(self.contracted.dtype, "full", 0, Rounding.assumed_sum(self.weights.sides[0]))
        check_contraction(claim, self.weights, weighting, result, memory, is_thorough)


def _shares_of_both_sides(values: Tensor, box: Box, weights: Tensor) -> Tensor:
    """Multiply a strip and its transpose by their weights, leaving out what lies below K's diagonal.

    Return the share of its rows above that of its columns. The strip's `values` are overwritten.
    """
    height, width = box.shape
    column_weights, row_weights = weights[:width], weights[width:]
    shares = weights.new_empty((height + width, weights.shape[1]))
    # The columns before the first row's entry on the diagonal have not been computed.
    skipped = min(width, max(0, box.rows.start - box.columns.start))
    shares[height : height + skipped].zero_()
    values = values[:, skipped:]
    offset = box.rows.start - box.columns.start - skipped  # of K's diagonal, as torch numbers them
    meets_diagonal = offset > -height
    if meets_diagonal:
        values[:, : height + offset].triu_(offset)
    _multiply(values, column_weights[skipped:], shares[:height])
    if meets_diagonal:
        values.diagonal(offset).zero_()  # The rows' share has counted it, and it has no mirror image.
    _multiply(values.T, row_weights, shares[height + skipped :])
    return shares


def _multiply(values: Tensor, weights: Tensor, out: Tensor) -> None:
    """Fill `out` with the product of a strip, or of its transpose, and its weights."""
    if values.is_cpu and not is_row_major(values):
        # A CPU's library is quicker with the large matrix as it is stored, and on the right.
        out.copy_(torch.mm(weights.T, values.T).T)
    else:
        torch_gemm(out, values, weights, accumulate=False)


class ContractionNeeds(Needs):
    """Only shares leave the device, so strips may be as large as memory allows."""

    is_selective = True

    def __init__(self, form: ContractionForm, coverage: Coverage) -> None:
        super().__init__(form.sums.shape.sides, form.sums.dtype, form.destination)
        self._form = form
        self._width = form.weights.sides[1]
        self._dtype: DType = form.contracted.dtype
        self._row_bytes = self._width * self._dtype.itemsize  # of the weights, or of a share
        # In a triangle, every tile adds to the totals of its columns too, so all totals are held at once.
        self._has_both_sides = coverage.is_triangular
        self.needs_whole_rows = not self._has_both_sides
        self.chunks = form.asked_chunks and form.oriented(form.asked_chunks)

    def download_bytes(self, rows: int, columns: int) -> int:
        return (rows + columns * self._has_both_sides) * self._row_bytes

    def side_input_bytes(self, rows: int, columns: int) -> int:
        return (columns + rows * self._has_both_sides) * self._row_bytes

    def scratch_bytes(self, rows: int, columns: int) -> int:
        # One strip's shares are downloaded while those of the next are made, perhaps by way of a copy.
        return 3 * (self.download_bytes(rows, columns) + ALIGNMENT)

    def epilogue_seconds(self, rows: int, columns: int, lane: Processor) -> float:
        """Predict the time of the thin products, each of which reads the strip once, and of the overheads."""
        traits = lane.traits
        products = 1 + self._has_both_sides
        computing = 2 * rows * columns * self._width / lane.rate(self._dtype.name)
        reading = rows * columns * self.item_bytes / traits.memory_rate
        return products * (computing + reading) + traits.filter_overhead

    def _totals_bytes(self, rows: int) -> int:
        return rows * self._width * ReproducibleSum.bytes_per_entry(self._dtype)

    def held_bytes(self, budget: int) -> int:
        totals = self._totals_bytes(self.sides[0]) if self._has_both_sides else 0
        return super().held_bytes(budget) + totals

    def writer_bytes(self, tile_rows: int, strip_rows: int, columns: int) -> int:
        weights = self._form.weights
        band_rows = max(tile_rows, self.chunks[0] if self.chunks else 0)
        # The weights are held as they are read, and again as the side input.
        reading = weights.dtype.itemsize + weights.view.layout.scratch_per_entry + 2 * self._dtype.itemsize
        nbytes = (strip_rows + columns) * self._width * reading
        # A tile's shares are copied when they are logged.
        nbytes += 2 * self.download_bytes(tile_rows, columns)
        nbytes += ReproducibleSum.adding_bytes(band_rows, self._width)
        # A lane may have begun its next band of rows while the last is being stored.
        nbytes += (1 if self._has_both_sides else 3) * self._totals_bytes(band_rows)
        return nbytes + self._form.dense.needs(ALL_OF_C).writer_bytes(band_rows, band_rows, self._width)

    def result_bytes(self, rows: int, columns: int) -> int:
        return rows * self._width * self._form.contracted.result_dtype.itemsize

    def stored_bytes(self, chunks: Chunks) -> int:
        """Include the shares that a triangle's tiles log, if those are as high as the chunks."""
        rows = self.sides[0]
        # A triangle of n bands has n (n + 1) / 2 tiles, and each logs two bands: n + 1 copies of the result.
        copies = ceil_div(rows, chunks[0]) + 1 if self._has_both_sides and not self.chunks else 0
        return super().stored_bytes(chunks) + copies * rows * self._row_bytes

    def chunks_and_strip_rows(
        self, tile_rows: int, tile_columns: int, chunks: Chunks | None, strip_bytes: int
    ) -> tuple[Chunks, int]:
        """Make a whole tile one strip, whatever `strip_bytes` is, since so little of it leaves the device."""
        return chunks or (tile_rows, self._width), tile_rows

    def describe(self, chunks: Chunks) -> str:
        sides = self._form.contracted.shape.sides
        return (
            f"{format_shape(sides)}, {format_bytes(self.result_bytes(*self.sides))}; the product is never "
            f"stored, but multiplied by {format_shape(self._form.weights.sides)} as it is computed"
        )


class _TileInProgress(threading.local):
    """What a thread keeps of the tile that it is putting."""

    columns = range(0)
    weights: Array  # of those columns
    row_shares: list[Array]  # one for each strip so far
    column_share: Array | None = None  # in a triangle, the sum of those of all strips so far

    def __init__(self) -> None:
        self.row_shares = []


class ContractionWriter(RowBandWriter[ReproducibleSum]):
    """Adds up a band of rows over its tiles, and stores it after the last.

    A tile counts only once it is committed. The totals do not depend on the order in which tiles finish.
    """

    def __init__(self, form: ContractionForm, setup: WriterSetup) -> None:
        super().__init__(form, setup)
        self._form = form
        self._width = form.weights.sides[1]
        self._dtype = form.contracted.dtype
        self._tile = _TileInProgress()
        self.create(WHOLE, form.dense.spec(form.oriented(setup.chunks)))

    def new_state(self, rows: range) -> ReproducibleSum:
        return ReproducibleSum((len(rows), self._width), self._dtype)

    def final_arrays(self, state: ReproducibleSum) -> dict[str, Array]:
        return {WHOLE: state.total()}

    def write(self, name: str, box: Box, values: Array) -> list[ManifestEntry]:
        """Round a band's totals to the type of the sums, and store them as a dense result's would be."""
        if self._form.is_transposed:
            box = box.T
            values = values.T
        with np.errstate(all="ignore"):
            sums = values.astype(self._dtype, order="C")
        values = self._form.dense.final_values(box, sums, self.anomalies)
        if not all_finite(values):
            self.anomalies.add(Anomaly.NOT_FINITE_WHEN_SCALED if all_finite(sums) else Anomaly.NOT_FINITE)
        return super().write(name, box, values)

    def side_input(self, box: Box) -> Array:
        """Return the weights of a strip's columns, which are read once for all the strips of a tile."""
        tile = self._tile
        if tile.columns != box.columns:
            tile.weights = self._read_weights(box.columns)
            tile.columns = box.columns
        return tile.weights

    def _read_weights(self, rows: range) -> Array:
        return np.array(
            self._form.weights.read(Box(rows, range(self._width))), self._dtype, order="C"
        ).ravel()

    def put(self, box: Box, parts: tuple[Array, ...]) -> int:
        share = parts[0][: len(box.rows)].copy()
        self._tile.row_shares.append(share)
        return share.nbytes

    def commit(self, box: Box) -> list[Finished]:
        self._add(box.rows, np.concatenate(self._tile.row_shares))
        self._tile.row_shares = []
        return super().commit(box)

    def _add(self, rows: range, share: Array) -> None:
        """Add a share to the totals of the bands that its rows touch."""
        for total, in_band, in_share in self.states(rows):
            total.add(in_band.start, share[in_share])


class SymmetricContractionWriter(ContractionWriter):
    """Adds up all the rows at once, since every tile of a triangle adds to the totals of its columns too.

    A tile is made durable by logging its shares in a scratch file. Those of an earlier run or of another
    worker are added at the end.
    """

    def __init__(self, form: ContractionForm, setup: WriterSetup) -> None:
        super().__init__(form, setup)
        self._scratch = form.destination.scratch
        self._own_logs: set[str] = set()

    def side_input(self, box: Box) -> Array:
        """Return the weights of a strip's columns, and then of its rows."""
        return np.concatenate([super().side_input(box), self._read_weights(box.rows)])

    def put(self, box: Box, parts: tuple[Array, ...]) -> int:
        tile = self._tile
        share = parts[0][len(box.rows) :]
        if tile.column_share is None:
            tile.column_share = share.copy()
        else:
            with np.errstate(all="ignore"):
                tile.column_share += share
        return super().put(box, parts)

    def commit(self, box: Box) -> list[Finished]:
        """Add a tile's shares to the totals, and log them, since no band is complete until all tiles are."""
        tile = self._tile
        assert tile.column_share is not None
        shares = np.concatenate([*tile.row_shares, tile.column_share])
        tile.row_shares = []
        tile.column_share = None
        if not all_finite(shares):
            self.anomalies.add(Anomaly.NOT_FINITE)
        self._add(box.rows, shares[: len(box.rows)])
        self._add(box.columns, shares[len(box.rows) :])
        return [Finished(box, [self._log(box, shares)] if self._form.destination.result_store else [])]

    def _log(self, box: Box, shares: Array) -> ManifestEntry:
        """Write a tile's shares to a scratch file, whose name says which rows and columns they are for."""
        rows, columns = box
        key = f"{_SHARE_PREFIX}{rows.start}-{rows.stop}-{columns.start}-{columns.stop}-{uuid.uuid4().hex}"
        data = shares.reshape(-1).view(np.uint8)
        self._scratch.write(key, data)
        self._own_logs.add(key)
        return manifest_entry_for(key, data, checksum=True, is_scratch=True)

    def assemble(self, finished: list[ManifestEntry]) -> list[ManifestEntry]:
        """Add the shares that others have logged, and store the totals.

        Only the logs of finished work count. Any other is of a tile that has since been computed again.
        """
        for entry in finished:
            if entry.name not in self._own_logs:
                self._add_logged(entry.name)
        return self.store_all()

    def _add_logged(self, key: str) -> None:
        """Add a logged tile's shares, reading no more than a band of rows at a time."""
        top, bottom, left, right = map(int, key.removeprefix(_SHARE_PREFIX).split("-")[:4])
        row_bytes = self._width * self._dtype.itemsize
        position = 0
        for side in (range(top, bottom), range(left, right)):
            for rows in cut(side, self.setup.chunks[0]):
                data = self._scratch.read(key, slice(position, position + len(rows) * row_bytes))
                position += len(data)
                self._add(rows, data.view(self._dtype).reshape(len(rows), self._width))
