"""Copy any matrix to a zarr array or a .npy file, chunk by chunk on all cores and within the budget."""

import math
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from blockmm import __version__
from blockmm.errors import BudgetError, StorageError
from blockmm.execute import require_unrelated
from blockmm.forms.dense import chunks_of
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import is_sequential, prepare_sources, resident_bytes
from blockmm.options import Options
from blockmm.product import RESULT_VERSION
from blockmm.runtime.hardware.discovery import Hardware
from blockmm.runtime.progress import reporting
from blockmm.store.destination import WHOLE, ArraySpec
from blockmm.store.job_key import JobKey
from blockmm.store.manifest import ManifestEntry
from blockmm.store.opening import open_destination
from blockmm.store.result_store import Provenance, ResultStore
from blockmm.store.writer import Job, ResultWriter, Stored
from blockmm.util.dtypes import FLOAT32, Array, DType, is_bfloat16, widened
from blockmm.util.geometry import Box, ResultShape, cut_on_grid, within
from blockmm.util.host import usable_cores
from blockmm.util.threads import map_in_order
from blockmm.util.turns import turn
from blockmm.util.units import format_bytes

_MAX_CHUNK_BYTES = 32_000_000
_MIN_CHUNKS_IN_BUDGET = 16
_COPIES_OF_CHUNK = 6  # that reading, converting, padding and compressing it make, with a margin


class _ConversionJob(Job):
    """A conversion, which records no job key. So it neither resumes nor recognises its own result."""

    is_resumable = False

    def __init__(self, matrix: Matrix, result_store: ResultStore) -> None:
        self.result_store = result_store
        self._matrix = matrix
        self._fingerprint = matrix.fingerprint()

    def inspect(self, provenance: Provenance) -> Stored:
        return Stored.ABSENT

    def conflict_with(self, begun: JobKey | None) -> str:
        return "pass overwrite (--overwrite) to discard it"

    def require_same_inputs(self) -> None:
        if self._matrix.fingerprint() != self._fingerprint:
            raise StorageError(f"{self._matrix.view.name} was changed while it was converted")


def convert(matrix: Matrix, out: str, options: Options) -> None:
    """Store a matrix at `out`, where it appears only when it is whole. An interrupted run starts again."""
    destination = open_destination(out, options)
    result_store = destination.result_store
    assert result_store
    budget = Hardware(options).host_budget
    require_unrelated(result_store, [matrix], options)
    job = _ConversionJob(matrix, result_store)
    result_writer = ResultWriter(job, options.overwrite)
    result_writer.require_writable()

    # A vector is held as one row, and is stored without the row axis.
    shape = ResultShape(matrix.sides, (not matrix.is_vector, True))
    # NumPy has no bfloat16 of its own, and float32 holds it exactly.
    dtype = FLOAT32 if is_bfloat16(matrix.dtype) else matrix.dtype
    max_entries = max(1, min(_MAX_CHUNK_BYTES, budget // _MIN_CHUNKS_IN_BUDGET) // dtype.itemsize)
    chunks = chunks_of(options.chunks, shape) if options.chunks else _default_chunks(matrix, max_entries)
    spec = ArraySpec(shape, dtype, chunks)
    destination.require_fits(spec)
    _require_room(result_store, math.prod(matrix.sides) * dtype.itemsize)

    with (
        result_writer.claim(),
        turn(),
        result_writer.checkpoint() as checkpoint,
        reporting(options.progress, math.prod(matrix.sides), 0, counts_entries=True) as report,
    ):
        checkpoint.begin_conversion()
        if not _is_streamed(matrix):
            prepare_sources([matrix.view], budget)
        array = destination.create(WHOLE, spec)

        def copy_chunk(box: Box) -> tuple[Box, list[ManifestEntry]]:
            return box, array.write(box, matrix.read(box))

        if _is_streamed(matrix):
            bands = _bands(matrix, chunks[0], max_entries, dtype)
            written = ((box, array.write(box, values)) for box, values in bands)
        else:
            threads = _threads_that_fit(matrix, spec, budget)
            written = map_in_order(copy_chunk, Box.of(matrix.sides).cut_on_grid(chunks), threads)
        manifest = []
        entries_done = 0
        with closing(written):
            for box, files in written:
                manifest += files
                entries_done += box.area
                report(entries_done)
        job.require_same_inputs()
        destination.finalize({WHOLE: array}, _provenance(spec, matrix), manifest, matrix.labels)
        result_writer.publish()


def _threads_that_fit(matrix: Matrix, spec: ArraySpec, budget: int) -> int:
    """Return how many threads can each read, convert and compress a chunk within the budget."""
    layout = matrix.view.layout
    entries = math.prod(spec.chunks)
    # `Matrix.read` decodes a quarter of a box at a time, or one whole chunk of the input.
    decoded_entries = max(entries // 4, math.prod(layout.chunk))
    thread_bytes = (
        _COPIES_OF_CHUNK * entries * spec.dtype.itemsize + decoded_entries * layout.scratch_per_entry
    )
    return max(1, min(usable_cores(), (budget - resident_bytes(matrix.view)) // thread_bytes))


def _is_streamed(matrix: Matrix) -> bool:
    """Tell whether a matrix is best read once from top to bottom, as text is."""
    return is_sequential(matrix.view) and not matrix.transposed


def _default_chunks(matrix: Matrix, max_entries: int) -> tuple[int, int]:
    """Choose chunks that suit how the matrix is read: squares if it is stored by column, or else rows."""
    rows, columns = matrix.sides
    if _is_streamed(matrix):
        max_width = columns
    elif matrix.transposed:
        max_width = math.isqrt(max_entries)
    else:
        max_width = max_entries
    width = max(1, min(columns, max_width))
    height = max(1, min(rows, max_entries // width))
    return height, width


def _require_room(result_store: ResultStore, nbytes: int) -> None:
    free_bytes = result_store.free_bytes()
    if free_bytes is not None and free_bytes < nbytes:
        raise BudgetError(
            f"it takes {format_bytes(nbytes)}, and the disk of {result_store.name} "
            f"has {format_bytes(free_bytes)} free"
        )


def _provenance(spec: ArraySpec, matrix: Matrix) -> Provenance:
    """Return the record of how the copy was made. `verify` needs "summed_in" of any result that has one."""
    return {
        "version": RESULT_VERSION,
        "made_by": f"blockmm {__version__}",
        "summed_in": widened(spec.dtype).name,
        "converted": True,
        "sides": list(spec.shape.sides),
        "nan_is_missing": matrix.declares_missing,
    }


def _bands(matrix: Matrix, height: int, max_entries: int, dtype: DType) -> Iterator[tuple[Box, Array]]:
    """Read a matrix from top to bottom, and yield it in bands of `height` rows, which hold whole chunks.

    The parts in which it is read may have any height. Each band is valid only until the next is asked for.
    """
    row_count, column_count = matrix.sides
    band = np.empty((height, column_count), dtype)
    for box, values in matrix.scan(max_entries):
        for rows in cut_on_grid(box.rows, height):
            top = rows.start - rows.start % height
            band[rows.start - top : rows.stop - top] = values[within(rows, box.rows)]
            is_band_complete = rows.stop in (top + height, row_count)
            if is_band_complete:
                yield Box(range(top, rows.stop), box.columns), band[: rows.stop - top]
