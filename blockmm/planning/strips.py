"""Choose the result's chunks for a tile, and the height of the *strips* in which it leaves its device.

A *tile* is a rectangle of C that one *lane*, a pipeline on one device, computes. The *form* is the kind of
result. It `is_selective` if it filters each strip on the device and keeps few entries, and it `needs_vectors`
if it recomputes entries there from whole rows of A and columns of B. A *fused* tile is multiplied one strip
at a time, from *panels* of A and B that span all of the summed dimension.
"""

from blockmm.planning.machine import Machine
from blockmm.planning.memory import MIN_SIDE
from blockmm.planning.problem import Chunks, Problem
from blockmm.planning.tile_sides import TENSOR_CORE_SIDE
from blockmm.util.geometry import ceil_div, round_up

_STRIP_BYTES = 50_000_000  # which is also a good size for a chunk
# A lane's share of the host budget holds so many strips, so that they and their copies leave most of it free.
_STRIPS_IN_HOST_SHARE = 12
# A strip whose values are finished on the device is there several times over.
_STRIPS_IN_DEVICE_MEMORY = 32
_MAX_DEVICE_SHARE_FOR_SCRATCH = 8  # A filter's temporaries may take one part in so many.
# A triangle is computed as a staircase of strips, whose excess is one part in their number. On a CPU it is
# cut into so many, unless they would be thinner than this, where their calls cost more than they save.
_MIN_STRIPS_IN_TRIANGLE = 8
_MIN_STAIR_ROWS = 1024


def result_chunks(problem: Problem, machine: Machine, rows: int, columns: int) -> Chunks:
    """Return the chunks in which the result is stored if tiles have these sides."""
    return _as_form_prefers(problem, machine, rows, columns)[0]


def chunks_and_strip_rows(
    problem: Problem, machine: Machine, rows: int, columns: int, is_fused: bool = False
) -> tuple[Chunks, int]:
    """Return the result's chunks and the height of a strip, for tiles with these sides.

    The strips of a fused tile may be too tall for the memory, since the caller fits them beside its panels.
    """
    form, lane = problem.form, machine.roomiest
    chunks, height = _as_form_prefers(problem, machine, rows, columns)
    if not form.is_selective:
        return chunks, height

    def fits(height: int) -> bool:
        """Return whether the writer's memory and the filter's temporaries for a strip are within limits."""
        fits_host = form.writer_bytes(1, height, columns) <= _max_host_bytes(machine)
        return (
            fits_host and form.scratch_bytes(height, columns) <= lane.memory // _MAX_DEVICE_SHARE_FOR_SCRATCH
        )

    # Little of a filtered strip is downloaded, and the host must wait to learn how much. So strips are as
    # tall and as few as can be.
    max_height = max(lane.traits.strip_entries // columns, TENSOR_CORE_SIDE)
    if form.is_scanned:
        # A scan's tiles are wide. Where it fails, their strips must still be tall enough for a quick product.
        max_height = max(max_height, min(_MIN_STAIR_ROWS, 4 * max_height))
    if is_fused and problem.coverage.is_triangular and machine.is_synchronous:
        max_height = min(max_height, max(problem.extents[0] // _MIN_STRIPS_IN_TRIANGLE, _MIN_STAIR_ROWS))
    height = even_strip_rows(rows, max_height)
    while not is_fused and height > 1 and not fits(height):
        height = even_strip_rows(rows, height // 2)
    return chunks, height


def even_strip_rows(rows: int, max_height: int) -> int:
    """Return a height up to `max_height` that cuts `rows` into near-equal strips.

    Where it can be, it is a multiple of 128 or of 16, so that a filter gets whole groups of rows.
    """
    if max_height >= rows:
        return rows
    granule = next((side for side in (TENSOR_CORE_SIDE, MIN_SIDE) if side <= max_height), 1)
    strips = ceil_div(rows, max(1, max_height // granule * granule))
    return round_up(ceil_div(rows, strips), granule)


def _as_form_prefers(problem: Problem, machine: Machine, rows: int, columns: int) -> tuple[Chunks, int]:
    """Have the form choose chunks and strips of the size that the budgets allow."""
    strip_bytes = min(_STRIP_BYTES, _max_host_bytes(machine))
    if problem.form.needs_vectors:
        strip_bytes = min(strip_bytes, machine.roomiest.memory // _STRIPS_IN_DEVICE_MEMORY)
    return problem.form.chunks_and_strip_rows(rows, columns, problem.chunks, strip_bytes)


def _max_host_bytes(machine: Machine) -> int:
    """Return the host memory that one strip may take."""
    return max(1, machine.host_memory // (_STRIPS_IN_HOST_SHARE * len(machine.lanes)))
