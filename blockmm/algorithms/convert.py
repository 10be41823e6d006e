"""Stream any operand to a zarr array or a .npy file."""

import math
from collections.abc import Iterator

import numpy as np

from blockmm import __version__
from blockmm.errors import BudgetError, ResultExistsError, StorageError
from blockmm.forms.dense import chunks_of
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import is_sequential, locations_of, patterns_of, prepare_sources
from blockmm.options import Options
from blockmm.product import RESULT_VERSION
from blockmm.runtime.hardware.discovery import Hardware
from blockmm.runtime.progress import reporting
from blockmm.store.destination import WHOLE, ArraySpec
from blockmm.store.opening import open_destination
from blockmm.util.dtypes import FLOAT32, Array, DType, is_bfloat16, widened
from blockmm.util.geometry import Box, ResultShape, cut_on_grid, within
from blockmm.util.units import format_bytes

_CHUNK_BYTES, _CHUNKS_IN_BUDGET = 32_000_000, 16


def convert(matrix: Matrix, out: str, options: Options) -> None:
    """It appears only when it is whole. An interrupted conversion starts again."""
    destination, source = open_destination(out, options), matrix.view
    result_store, budget = destination.result_store, Hardware(options).host_budget
    assert result_store
    result_store.require_unrelated(locations_of(source), patterns_of(source))
    result_store.require_replaceable(options.overwrite)
    shape, dtype = (
        ResultShape(matrix.sides, (not matrix.is_vector, True)),
        FLOAT32 if is_bfloat16(matrix.dtype) else matrix.dtype,
    )
    entries = max(1, min(_CHUNK_BYTES, budget // _CHUNKS_IN_BUDGET) // dtype.itemsize)
    # What streams is taken in whole rows, and what is stored by column in squares.
    is_streamed = is_sequential(source) and not matrix.transposed
    width = max(
        1,
        min(
            matrix.sides[1],
            math.isqrt(entries) if matrix.transposed else matrix.sides[1] if is_streamed else entries,
        ),
    )
    chunks = (
        chunks_of(options.chunks, shape)
        if options.chunks
        else (max(1, min(matrix.sides[0], entries // width)), width)
    )
    destination.require_fits(spec := ArraySpec(shape, dtype, chunks))
    if (free := result_store.free_bytes()) is not None and free < (
        nbytes := math.prod(matrix.sides) * dtype.itemsize
    ):
        raise BudgetError(
            f"it takes {format_bytes(nbytes)}, and the disk of {result_store.name} "
            f"has {format_bytes(free)} free"
        )
    if result_store.journal.read() and not options.overwrite:
        raise ResultExistsError(
            f"{result_store.name} has unfinished work from another job: pass --overwrite to discard it"
        )
    before = matrix.fingerprint()
    with result_store.claimed(), reporting(options.progress, math.prod(matrix.sides), 0) as report:
        try:
            result_store.discard_work()
            if not is_streamed:
                prepare_sources([source], budget)
            array, manifest, done = destination.create(WHOLE, spec), [], 0
            boxes = Box.of(matrix.sides).cut_on_grid(chunks)
            for box, values in (
                _bands(matrix, chunks[0], entries, dtype)
                if is_streamed
                else ((box, matrix.read(box)) for box in boxes)
            ):
                manifest += array.write(box, values)
                report(done := done + box.area)
            if matrix.fingerprint() != before:
                raise StorageError(f"{source.name} was changed while it was converted")
            made = {
                "version": RESULT_VERSION,
                "made_by": f"blockmm {__version__}",
                "summed_in": widened(dtype).name,
            }
            destination.finalize(
                {WHOLE: array},
                made | {"converted": True, "sides": list(shape.sides)},
                manifest,
                matrix.labels,
            )
            result_store.publish(options.overwrite)
        finally:
            if not isinstance(result_store.location, str):
                result_store.discard_work()


def _bands(matrix: Matrix, height: int, entries: int, dtype: DType) -> Iterator[tuple[Box, Array]]:
    """Of whole chunks, from a scan whose parts are of any height."""
    band = np.empty((height, matrix.sides[1]), dtype)
    for box, values in matrix.scan(entries):
        for rows in cut_on_grid(box.rows, height):
            top = rows.start - rows.start % height
            band[rows.start - top : rows.stop - top] = values[within(rows, box.rows)]
            if rows.stop in (top + height, matrix.sides[0]):
                yield Box(range(top, rows.stop), box.columns), band[: rows.stop - top]
