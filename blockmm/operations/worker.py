"""What runs on a Dask worker. Orders arrive pickled, so that a task that runs twice starts afresh."""

import pickle
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import dask
import distributed
import psutil

from blockmm import system
from blockmm.devices import host
from blockmm.devices.cards import find_cards
from blockmm.dtypes import Array
from blockmm.errors import BudgetError, DeviceError
from blockmm.geometry import Box, Tile
from blockmm.operations.local import Local, compute, read_sums, write_sums
from blockmm.operations.order import Order, add_sums
from blockmm.operations.receivers import Delivery
from blockmm.operations.resources import Resources
from blockmm.planning.machine import Machine
from blockmm.scheduler.timeline import Tally, Timeline
from blockmm.sinks.journal import History

T = TypeVar("T")

_one_at_a_time = threading.Lock()
_SHARE_OF_PAUSE = 0.92


class Share(NamedTuple):
    """A worker's part of its node."""

    cards: tuple[str, ...]  # UUIDs
    neighbours: int  # workers on the node, itself included


class Assignment(NamedTuple):
    resources: Resources  # as the user gave them
    shares: dict[str, Share]  # by worker


class Outcome(NamedTuple):
    worker: str
    finished: list[Box]
    tally: Tally


def visible_cards() -> list[str]:
    return [card.uuid for card in find_cards() if card.is_usable]


def _local(assignment: Assignment, worker: Any) -> Local:
    """This worker's own limits, kept under the memory at which Dask would pause it."""
    # A worker that Dask picked by itself, before the client heard of it, takes its first card.
    share = assignment.shares.get(worker.address) or Share(tuple(visible_cards()[:1]), 1)
    if limit := worker.memory_manager.memory_limit:
        pause = dask.config.get("distributed.worker.memory.pause") or 0.8
        memory = int(limit * pause * _SHARE_OF_PAUSE) - psutil.Process().memory_info().rss
    else:
        memory = host.usable_memory() * 3 // 5 // share.neighbours
    if memory <= 0:
        raise BudgetError(f"the worker {worker.address} has no memory to spare: raise its --memory-limit")
    devices = assignment.resources.devices
    if devices in (None, "all"):
        devices = share.cards or devices or "cpu"
    cores, memory = min(worker.state.nthreads, host.usable_cores()), min(memory, host.usable_memory())
    return Local(replace(assignment.resources, devices=devices, cores=cores, usable_memory=memory))


def describe(assignment: Assignment, pickled: bytes, dask_worker: Any) -> Machine:
    order: Order = pickle.loads(pickled)
    return _local(assignment, dask_worker).resources.machine(order.job, order.reserved_bytes)


def call(assignment: Assignment, method: Callable[..., T], pickled: bytes, *arguments: Any) -> T:
    """Run one of `Local`'s methods where the data is."""
    with _one_at_a_time:
        return method(_local(assignment, distributed.get_worker()), pickle.loads(pickled), *arguments)


class _Sums:
    """Collects a task's sums over its range of k."""

    def __init__(self, order: Order) -> None:
        self.values = system.allocate_matrix(order.job.whole.box.shape, order.job.kernel.accumulator_dtype)

    def put(self, box: Box, depth: range, parts: tuple[Array, ...]) -> None:
        self.values[box.slices] = parts[0]

    def commit(self, tile: Tile) -> None:
        pass


def run_task(
    assignment: Assignment,
    pickled: bytes,
    region: Tile,
    history: History,
    sums_key: str | None,
    keep_spans: bool,
) -> Outcome:
    """Compute a region and store it durably: in the result, or under `sums_key` beside it."""
    worker = distributed.get_worker()
    key = worker.get_current_task()

    def stop_if_cancelled() -> None:
        # Dask cannot stop a running task, and a client that dies or is interrupted only releases it.
        if getattr(worker.state.tasks.get(key), "state", "cancelled") == "cancelled":
            raise DeviceError("the task was cancelled")

    with _one_at_a_time:
        stop_if_cancelled()
        order: Order = pickle.loads(pickled)
        local, timeline = _local(assignment, worker), Timeline(keep_spans)
        sums = _Sums(order) if sums_key else None
        if sums:
            local = replace(local, held_bytes=sums.values.nbytes)
        plan = local.plan(order, history, region)
        finished: list[Box] = []
        compute(
            order,
            plan,
            history,
            sums or Delivery(order, plan, timeline, finished.append),
            timeline,
            stop_if_cancelled,
        )
        if sums and sums_key:
            write_sums(order.sink.place, sums_key, sums.values)
    return Outcome(str(worker.name), finished, timeline.tally)


def fold(assignment: Assignment, pickled: bytes, keys: list[str], total_key: str) -> None:
    """Add stored sums in the order given."""
    with _one_at_a_time:
        order: Order = pickle.loads(pickled)
        total = read_sums(order, keys[0])
        for key in keys[1:]:
            add_sums(total, read_sums(order, key))
        write_sums(order.sink.place, total_key, total)
