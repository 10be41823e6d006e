"""Tell whether decoding a view once, into a plain scratch file, is quicker than decoding it for every read.

To *decode* is here whatever makes reading slower than from a plain file: decompressing chunks, unpacking
genotypes, filling in a sparse matrix, picking a subset or applying a map. To *stage* a view is to write that
file. A view's own rate is measured only once a plan is known to read it again and again.

A call that stores its result in a folder writes the whole copy there before it starts. Passes without such a
folder, as an operator's are, write their bands of rows to a temporary file as they first read them. A lazy
product is stored by the same rule, where passes would otherwise compute it again and again.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from blockmm.errors import log, quoted
from blockmm.formats.decoded import DecodedSource
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import is_plain_file, resident_bytes, stored_source
from blockmm.matrix.source import Source
from blockmm.matrix.transform_inputs import input_of_transform, with_input_of_transform
from blockmm.matrix.view import View
from blockmm.planning.cost import best_rate, streaming_seconds
from blockmm.planning.fused_passes import FusedPassPlan
from blockmm.planning.layout import Access, Scratch
from blockmm.planning.machine import Machine
from blockmm.planning.pass_plan import PassPlan
from blockmm.planning.plan import LocalPlan
from blockmm.planning.problem import Operand
from blockmm.product import Product
from blockmm.runtime.hardware import disks
from blockmm.runtime.hardware.discovery import Hardware
from blockmm.util.geometry import SIDES, Side
from blockmm.util.tuning import TUNING
from blockmm.util.units import format_bytes

# A plan that reads an operand less often than this has next to nothing to gain from a copy.
_MIN_READS_TO_STAGE = 1.25
# How many passes a solver will make is not known, but few make fewer than this.
_PASSES_TO_REPAY_COPY = 5


def is_worth_timing(view: Source) -> bool:
    """Tell whether a view is decoded from storage as it is read, so that a copy could be quicker."""
    if view.layout.medium == "memory" or resident_bytes(stored_source(view)):
        return False
    return not is_plain_file(view) or (isinstance(view, View) and bool(view.transforms))


def as_measured(operand: Operand, view: Source, hardware: Hardware, machine: Machine) -> Operand:
    """Return an operand with the rate of its view, where that is slower than the rate of what is stored."""
    rate = hardware.view_rate(view, machine)
    if not rate or view.nbytes / rate <= streaming_seconds(operand, view.nbytes, machine):
        return operand
    return replace(operand, access=Access(rate))


class Staging(NamedTuple):
    """A product that reads copies of its expensive operands, and what those cost and save."""

    product: Product
    nbytes: int
    seconds_to_copy: float
    seconds_without: float  # of the direct plan, with its operands decoded at their measured rates


def staged(product: Product, plan: LocalPlan, hardware: Hardware, folder: Path) -> Staging | None:
    """Return the product with a copy in `folder` of each operand that its plan decodes over and over."""
    matrices: dict[Side, Matrix] = {"a": product.a, "b": product.b}
    counts = {side: _transforms_to_stage(matrices[side], product.streamed(side)) for side in SIDES}
    views = {side: input_of_transform(matrices[side], counts[side]) for side in SIDES}
    # A and B may be one view, which then gets one copy.
    groups = [SIDES] if views["a"].identity == views["b"].identity else [(side,) for side in SIDES]
    nbytes = 0
    seconds_to_copy = decoding_seconds = 0.0
    for sides in groups:
        view = views[sides[0]]
        bytes_decoded = sum(_bytes_decoded(plan, side) for side in sides)
        if bytes_decoded <= _MIN_READS_TO_STAGE * view.nbytes or not is_worth_timing(view):
            continue
        operand = as_measured(plan.problem.operand(sides[0]), view, hardware, plan.machine)
        seconds_to_copy += streaming_seconds(operand, view.nbytes, plan.machine)
        decoding_seconds += streaming_seconds(operand, bytes_decoded, plan.machine)
        nbytes += view.nbytes
        copy = DecodedSource(view, folder / f"decoded-{sides[0]}")
        matrices |= {side: with_input_of_transform(matrices[side], counts[side], copy) for side in sides}
    if not nbytes:
        return None
    from_copies = replace(product, a=matrices["a"], b=matrices["b"].sharing_view_of(matrices["a"]))
    # A CPU decodes with the cores that would multiply, while a GPU goes on for as long as it is fed.
    multiplying = plan.estimate.stage_seconds["multiply"] if plan.machine.is_synchronous else 0.0
    seconds_without = max(plan.seconds, multiplying + decoding_seconds)
    return Staging(from_copies, nbytes, seconds_to_copy, seconds_without)


def staged_passes(product: Product, plan: PassPlan, hardware: Hardware) -> PassPlan:
    """Return the plan with its view's measured rate, and with a scratch file if a few passes repay one.

    The file holds only the rows that stay neither in memory nor on a GPU. It is for a call that has no folder
    of its own, since an SVD that has one stages its whole input there, for whichever method it chooses.
    """
    view = product.streamed("a")
    result_store = product.form.destination.result_store
    has_folder = result_store is not None and isinstance(result_store.location, Path)
    if has_folder or not plan.unkept_rows or not is_worth_timing(view):
        return plan
    operand = as_measured(plan.problem.a, view, hardware, plan.machine)
    direct = replace(plan, problem=replace(plan.problem, a=operand))
    decoding = direct.reading_seconds(plan.unkept_rows)
    if _PASSES_TO_REPAY_COPY * decoding < TUNING.min_seconds_to_try_alternatives:
        return direct
    scratch = _scratch_for(plan.unkept_bytes, hardware)
    if not scratch:
        return direct
    from_copy = replace(direct, scratch=scratch)
    seconds_to_copy = decoding + plan.unkept_bytes / scratch.write_rate
    seconds = seconds_to_copy + (_PASSES_TO_REPAY_COPY - 1) * from_copy.reading_seconds(plan.unkept_rows)
    if not _repays_copy(decoding, seconds):
        return direct
    size = format_bytes(plan.unkept_bytes)
    log.info("passes over %s would keep %s of it decoded, in %s", view.name, size, quoted(scratch.folder))
    return from_copy


def place_for_product(
    plan: FusedPassPlan, columns: int, nbytes: int, hardware: Hardware
) -> Scratch | str | None:
    """Return where to store a lazy product of `nbytes`, if a few passes repay that: "memory", or a folder.

    The plan is that of passes which compute the product anew, for blocks of so many `columns`.
    """
    machine = plan.machine
    computing = plan.product_seconds(columns)
    if _PASSES_TO_REPAY_COPY * computing < TUNING.min_seconds_to_try_alternatives:
        return None
    # Stored entries cross the links in every pass, unless they fit on half of the GPUs' memory.
    link_rate = min(machine.total_link_rate, sum(lane.link_rate for lane in machine.lanes))
    rate = machine.total_copy_rate if machine.is_synchronous else link_rate
    stays_on_gpus = not machine.is_synchronous and 2 * nbytes <= sum(lane.memory for lane in machine.lanes)

    def is_repaid(write_rate: float, read_rate: float) -> bool:
        reads = 1 if stays_on_gpus else _PASSES_TO_REPAY_COPY
        return _repays_copy(computing, computing + nbytes / write_rate + reads * nbytes / read_rate)

    if 2 * nbytes <= machine.host_memory:
        return "memory" if is_repaid(min(rate, machine.copy_rate), rate) else None
    scratch = _scratch_for(nbytes, hardware)
    return scratch if scratch and is_repaid(scratch.write_rate, min(rate, scratch.read_rate)) else None


def _scratch_for(nbytes: int, hardware: Hardware) -> Scratch | None:
    """Return the temporary folder, if a copy would leave half of its free space to other programs."""
    scratch = disks.temporary_space(hardware.options.storage_rate)
    return scratch if scratch and 2 * nbytes <= scratch.free_bytes else None


def _repays_copy(seconds_per_pass: float, seconds_with_copy: float) -> bool:
    """Tell whether making a copy and the first few passes, together, are quicker than those without it."""
    return seconds_with_copy < _PASSES_TO_REPAY_COPY * seconds_per_pass


def _bytes_decoded(plan: LocalPlan, side: Side) -> int:
    """Return the bytes that could be read in stored order while a plan reads one operand.

    That counts each line as often as it is read, and the parts of chunks that are decoded in vain.
    """
    passes = plan.reading.lines_read[side] / max(1, plan.schedule.axes[side].extent)
    seconds = passes * plan.reading.blocks[side].shape.pass_seconds
    return round(seconds * best_rate(plan.problem.operand(side), plan.machine))


def _transforms_to_stage(matrix: Matrix, streamed: Source) -> int:
    """Return how many of a matrix's first transforms go into its copy.

    Those that a device applies stay out, and so does a last centring and scaling. The copy then has the
    narrower type, and the statistics are taken from it.
    """
    on_host = len(streamed.transforms) if isinstance(streamed, View) else 0
    return min(on_host, len(matrix.transforms) - (matrix.normalization is not None))
