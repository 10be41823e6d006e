"""Turn traffic into seconds. This is the only module that knows what a machine's rates mean.

A caller counts what some work moves and computes, as a `Traffic`, and `stage_seconds` says for how long that
keeps each stage of the pipeline busy:

    read ──> stage ──> upload ──> multiply ──> download ──> write

A *lane* is one such pipeline on one device. To *stage* is to copy *panels*, the pieces of A and B that are
multiplied next, into pinned memory. An *epilogue* turns sums into the *form* of result that is stored.

A plan's estimate, the bounds that prune the search, a pass and a cluster's tasks are all timed in this way,
so they cannot drift apart. How far the stages overlap depends on the schedule, and is left to the caller.
"""

import bisect
import math
from typing import NamedTuple

from blockmm.planning.machine import Machine, Processor
from blockmm.planning.problem import Operand, Problem

# Cold reads from an NVMe disk by eight threads: the bytes in a contiguous run, and the bytes a second.
_RUN_LENGTHS = (4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20)
_RUN_RATES = (0.4e9, 0.9e9, 1.1e9, 2.7e9, 3.5e9)
# Fixed costs of reading, each given as the number of bytes that could be read in the same time.
_BLOCK_OVERHEAD_BYTES = 30_000  # to hand a block from a reader to a lane
_PAGE_CACHE_RUN_OVERHEAD_BYTES = 60_000  # for the system call that fetches one run
_MEMORY_RUN_OVERHEAD_BYTES = 256  # to start on one row of a copy

_SECONDS_TO_OPEN_CHUNK = 2e-4  # to find, open and start decoding a chunk of an operand, whatever its size
_CORE_SECONDS_TO_STORE_CHUNK = 3e-3  # to create, journal and check the file of a chunk of the result
_STATISTICS_RATE = 1.5e9  # bytes a second that one core measures
_CHECKSUM_RATE = 1.5e9  # bytes a second on one core
_MAPPING_RATE = 60e9  # bytes a second: 10 to 20 GB/s with small pages, and over 100 with large ones
_PAGE_FAULT_RATE = 4e9  # bytes a second at which one thread touches new memory
_MAX_PARALLEL_FAULTS = 4  # Further threads queue for the operating system's locks.
_THREADING_LOSS = 0.04  # of a product's time on several threads, which wait for each other at every block
_MAX_TURNS_IN_QUEUE = 10  # that a lane waits for Python's lock


class Read(NamedTuple):
    """Bytes that are read from one operand: in the best possible way, unless the blocks are described."""

    operand: Operand
    nbytes: float  # From chunks, this counts all that is decoded, whether it is wanted or not.
    run_bytes: int | None = None  # the length of each contiguous run
    block_bytes: float = math.inf  # the size of each block


class Traffic(NamedTuple):
    """What some work moves and computes, summed over all the lanes.

    Arithmetic is given as a time, because each kernel and each form predicts its own.
    """

    reads: tuple[Read, ...] = ()
    copied_bytes: float = 0  # by the lanes within host memory, as when they stage panels
    mapped_bytes: float = 0  # from the page cache, by CPU lanes
    uploaded_bytes: float = 0
    multiply_seconds: float = 0  # that one lane would need for all the products and epilogues
    python_seconds: float = 0  # of bookkeeping, during which a lane holds Python's lock
    round_trip_seconds: float = 0  # for which a GPU is idle until Python has looked at an epilogue's outcome
    downloaded_bytes: float = 0
    reduced_bytes: float = 0  # of partial sums that the host adds up, where k is split
    written_bytes: float = 0
    is_written_to_disk: bool = True  # or else to an array in memory
    chunk_count: int = 0  # the files that are written


class StageSeconds(NamedTuple):
    """For how long some traffic keeps each stage busy, if the lanes share it evenly."""

    read: float
    # "stage", "upload", "multiply" and "download" run side by side on a GPU. A CPU has only "multiply".
    lane: dict[str, float]
    reduce: float
    write: float


def stage_seconds(traffic: Traffic, machine: Machine, lane: Processor) -> StageSeconds:
    """Return the time of each stage for `traffic`, supposing that all the machine's lanes are like `lane`."""
    lanes = len(machine.lanes)
    reading = 0.0
    for read in traffic.reads:
        reading += read_seconds(read, best_rate(read.operand, machine))
    if lane.traits.is_synchronous:
        on_lane = _cpu_lane_seconds(traffic, machine)
    else:
        on_lane = _gpu_lane_seconds(traffic, machine, lane)
    # Each partial sum is copied once, and added once.
    reducing = 2 * traffic.reduced_bytes / machine.copy_rate
    # The lanes share the disk, but each waits for the flushes of its own files.
    write_rate = machine.write_rate if traffic.is_written_to_disk else machine.total_copy_rate
    flushing = traffic.chunk_count * machine.fastest.traits.chunk_seconds / lanes
    return StageSeconds(reading, on_lane, reducing, traffic.written_bytes / write_rate + flushing)


def _cpu_lane_seconds(traffic: Traffic, machine: Machine) -> dict[str, float]:
    """Time a CPU lane, whose cores copy, multiply, run Python and store chunks one after another."""
    working = traffic.multiply_seconds
    working += traffic.copied_bytes / machine.copy_rate + traffic.mapped_bytes / _MAPPING_RATE
    if machine.threads_per_lane > 1:
        working *= 1 + _THREADING_LOSS
    python = traffic.python_seconds + traffic.chunk_count * _CORE_SECONDS_TO_STORE_CHUNK
    # The lanes work in parallel, but only one of them runs Python at a time.
    return {"multiply": max((working + python) / len(machine.lanes), python)}


def _gpu_lane_seconds(traffic: Traffic, machine: Machine, lane: Processor) -> dict[str, float]:
    """Time the four stages of a GPU lane, each of which has a thread or an engine of its own."""
    lanes = len(machine.lanes)
    python = traffic.python_seconds + traffic.round_trip_seconds
    multiply = traffic.multiply_seconds
    if traffic.round_trip_seconds:
        # At each round trip the lane queues for Python's lock while its GPU is idle. If the other lanes hold
        # the lock for a share u of the time, a simple queue makes it wait 1 / (1 - u) - 1 turns.
        # Over a run of multiply / lanes seconds, the others hold it for python × (lanes - 1) / lanes.
        share_held_by_others = python * (lanes - 1) / multiply
        turns = 1 / max(1e-9, 1 - share_held_by_others) - 1
        multiply += traffic.round_trip_seconds * min(_MAX_TURNS_IN_QUEUE, turns)
    copy_rate = min(lanes * machine.threads_per_lane * machine.copy_rate, machine.total_copy_rate)
    link_rate = min(lanes * lane.link_rate, machine.total_link_rate)
    return {
        # The lanes copy in parallel, but only one of them runs Python at a time.
        "stage": max(traffic.copied_bytes / copy_rate + python / lanes, python),
        "upload": traffic.uploaded_bytes / link_rate,
        "multiply": multiply / lanes,
        "download": traffic.downloaded_bytes / link_rate,
    }


def best_rate(operand: Operand, machine: Machine) -> float:
    """Return the bytes a second at which an operand is read in long runs or in whole chunks."""
    if operand.layout.medium == "memory" or operand.access.is_cached:
        return machine.copy_rate
    if operand.access.rate:
        return operand.access.rate
    if operand.layout.medium == "file":
        return machine.disk_rate
    # Chunks are limited by the disk or by decoding, and each also takes a fixed time to open.
    decoding_rate = min(machine.disk_rate, machine.decode_rate * machine.cores)
    return 1 / (1 / decoding_rate + _SECONDS_TO_OPEN_CHUNK / operand.chunk_bytes)


def read_seconds(read: Read, best_rate: float) -> float:
    """Return the time of the read stage for one operand. Short runs and small blocks miss its best rate."""
    operand, nbytes, run_bytes, block_bytes = read
    if run_bytes is None or operand.layout.medium == "chunks":
        rate = best_rate
    elif operand.access.is_cached:
        rate = best_rate / (1 + _PAGE_CACHE_RUN_OVERHEAD_BYTES / run_bytes)
    elif operand.layout.medium == "file":
        rate = _disk_rate_in_runs(run_bytes, best_rate)
    else:
        rate = best_rate / (1 + _MEMORY_RUN_OVERHEAD_BYTES / run_bytes)
    return nbytes / rate * (1 + _BLOCK_OVERHEAD_BYTES / block_bytes)


def short_run_slowdown(run_bytes: int) -> float:
    """Return how many times longer a usual disk takes to read a file in such runs than in one."""
    # On the class, `disk_rate` is the field's default.
    return Machine.disk_rate / _disk_rate_in_runs(run_bytes, Machine.disk_rate)


def _disk_rate_in_runs(run_bytes: int, disk_rate: float) -> float:
    """Interpolate the measured rates, on a logarithmic scale of run lengths."""
    index = bisect.bisect(_RUN_LENGTHS, run_bytes)
    if index == 0:
        # The number of reads a second is the limit.
        rate = _RUN_RATES[0] * run_bytes / _RUN_LENGTHS[0]
    elif index == len(_RUN_LENGTHS):
        rate = _RUN_RATES[-1]
    else:
        share = math.log(run_bytes / _RUN_LENGTHS[index - 1], _RUN_LENGTHS[index] / _RUN_LENGTHS[index - 1])
        rate = _RUN_RATES[index - 1] + share * (_RUN_RATES[index] - _RUN_RATES[index - 1])
    # A disk that is faster than the measured one is taken to be an array of several like it.
    disks = max(1, disk_rate / _RUN_RATES[-1])
    return min(disk_rate, rate * disks)


def arithmetic_seconds(problem: Problem, machine: Machine) -> float:
    """Return the time for all of C's arithmetic, if the lanes share it in proportion to their speeds."""
    speed = 0.0
    for lane, share in machine.lane_kinds:
        traffic = Traffic(multiply_seconds=problem.kernel.step_seconds(*problem.extents, lane))
        # This is the speed if all lanes were of this kind, weighted by the share of them that are.
        speed += share / stage_seconds(traffic, machine, lane).lane["multiply"]
    return 1 / speed


def streaming_seconds(operand: Operand, nbytes: int, machine: Machine) -> float:
    """Return the time to read so many bytes of an operand in their stored order."""
    return stage_seconds(Traffic(reads=(Read(operand, nbytes),)), machine, machine.fastest).read


def preparing_seconds(problem: Problem, machine: Machine) -> float:
    """Return the time for the passes over the operands that come before the product, as for statistics."""
    # The bytes are not told apart by operand, so take the slowest rate that could apply.
    rate = min(_STATISTICS_RATE, best_rate(problem.a, machine), best_rate(problem.b, machine))
    return problem.preparing_bytes / rate


def page_fault_seconds(nbytes: int, threads: int) -> float:
    """Return the time that so many threads take to touch new buffers for the first time."""
    return nbytes / _PAGE_FAULT_RATE / min(threads, _MAX_PARALLEL_FAULTS)


def checksum_seconds(nbytes: int, threads: int) -> float:
    """Return the time that so many threads take to compute checksums of `nbytes` between them."""
    return nbytes / _CHECKSUM_RATE / threads


def disk_seconds(problem: Problem, read: float, write: float) -> float:
    """Return the time for reading and writing together. On one disk they take turns."""
    return read + write if problem.reads_from_disk else max(read, write)


# The stages in the words of a printed plan or summary.
STAGE_WORDS = {
    "read": "reading",
    "stage": "copying in RAM",
    "upload": "sending to the GPU",
    "multiply": "multiplying",
    "download": "fetching from the GPU",
    "write": "writing",
}


def limiting_stage(seconds: dict[str, float]) -> str:
    """Name the busiest stage. Reading and writing share a disk, so they count together."""
    disk = seconds.get("read", 0) + seconds.get("write", 0)
    busiest = max(seconds, key=seconds.__getitem__, default="multiply")
    if disk <= seconds.get(busiest, 0):
        return busiest
    return "read" if seconds["read"] >= seconds["write"] else "write"
