"""What runs on a Dask worker. Products arrive pickled, so that a task that runs twice starts afresh."""

import pickle
import threading
from dataclasses import replace
from typing import Any, NamedTuple

import dask
import distributed
import psutil

from blockmm.devices.cards import find_cards
from blockmm.devices.diagnosis import why_gpus_are_unavailable
from blockmm.errors import BudgetError, DeviceError
from blockmm.forms.base import WriterSetup
from blockmm.kernels.band import Direction
from blockmm.options import Options
from blockmm.planning.layout import Access
from blockmm.planning.machine import Machine
from blockmm.product import Product
from blockmm.results.stats import Tally
from blockmm.runtime.base import Heartbeat
from blockmm.runtime.hardware.discovery import Hardware
from blockmm.runtime.local import LocalRuntime
from blockmm.runtime.passes.local import LocalPasses
from blockmm.runtime.timeline import Timeline
from blockmm.store.journal import Checkpoint, Finished, History
from blockmm.util import host
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Side

_one_at_a_time = threading.Lock()
_SHARE_OF_PAUSE = 0.92


class Share(NamedTuple):
    """A worker's part of its node."""

    cards: tuple[str, ...]  # UUIDs
    neighbours: int  # workers on the node, itself included


class Assignment(NamedTuple):
    token: str  # of the client's runtime
    options: Options  # only those about resources
    shares: dict[str, Share]  # by worker


class Report(NamedTuple):
    worker: str
    finished: list[Finished]
    tally: Tally
    arrays: dict[str, Any]  # of a task whose result is in memory


def visible_cards() -> list[str]:
    return [card.uuid for card in find_cards() if card.is_usable]


def why_no_card_is_usable() -> str | None:
    """Explain why a worker that has no usable GPU has none, unless its machine simply has no GPU."""
    obstacles = [f"{card.name}: {card.obstacle}" for card in find_cards() if card.obstacle]
    return "; ".join(obstacles) or why_gpus_are_unavailable()


def _runtime(assignment: Assignment, worker: Any) -> LocalRuntime:
    """The one that this worker holds for the client's runtime."""
    # A worker that Dask picked by itself, before the client heard of it, takes its first card.
    share = assignment.shares.get(worker.address) or Share(tuple(visible_cards()[:1]), 1)
    if getattr(worker, "blockmm", (None,))[0] != (assignment.token, share):
        worker.blockmm = (assignment.token, share), LocalRuntime(_hardware(assignment.options, share, worker))
    runtime: LocalRuntime = worker.blockmm[1]
    return runtime


def _hardware(options: Options, share: Share, worker: Any) -> Hardware:
    """This worker's own limits, kept under the memory at which Dask would pause it."""
    if limit := worker.memory_manager.memory_limit:
        pause = dask.config.get("distributed.worker.memory.pause") or 0.8
        memory = int(limit * pause * _SHARE_OF_PAUSE) - psutil.Process().memory_info().rss
    else:
        memory = host.usable_memory() * 3 // 5 // share.neighbours
    if memory <= 0:
        raise BudgetError(f"the worker {worker.address} has no memory to spare: raise its --memory-limit")
    if options.devices in (None, ("all",)):
        options = replace(options, devices=share.cards or options.devices or ("cpu",))
    cores, memory = min(worker.state.nthreads, host.usable_cores()), min(memory, host.usable_memory())
    return Hardware(options, cores=cores, memory=memory)


def describe(assignment: Assignment, pickled: bytes, dask_worker: Any) -> tuple[Machine, dict[Side, Access]]:
    product, runtime = pickle.loads(pickled), _runtime(assignment, dask_worker)
    return runtime.hardware.survey(product, product.held_bytes(runtime.budget.total_bytes))


def call(assignment: Assignment, pickled: bytes) -> Any:
    with _one_at_a_time:
        return _runtime(assignment, distributed.get_worker()).call(*pickle.loads(pickled))


def _cancellation(worker: Any) -> Heartbeat:
    """Dask cannot stop a running task, and a client that dies or is interrupted only releases it."""
    key = worker.get_current_task()

    def stop_if_cancelled() -> None:
        if getattr(worker.state.tasks.get(key), "state", "cancelled") == "cancelled":
            raise DeviceError("the task was cancelled")

    return stop_if_cancelled


def run_pass(
    assignment: Assignment, pickled: bytes, rows: range, direction: Direction, block: Array, keeps: bool
) -> tuple[str, Tally, Array]:
    """Over the product's rows, which stay here for the next pass."""
    worker: Any = distributed.get_worker()
    with _one_at_a_time:
        hardware, held = _runtime(assignment, worker).hardware, getattr(worker, "blockmm_passes", None)
        if not held or held[0] != (assignment.token, rows):
            drop_passes(worker)
            timeline = Timeline()
            passes = LocalPasses(pickle.loads(pickled), hardware, 0, lambda: None, timeline, keeps)
            held = worker.blockmm_passes = (assignment.token, rows), passes, timeline
        _, passes, timeline = held
        timeline.tally = Tally()
        return str(worker.name), timeline.tally, passes.run(direction, block, heartbeat=_cancellation(worker))


def drop_passes(dask_worker: Any) -> None:
    if held := vars(dask_worker).pop("blockmm_passes", None):
        held[1].close()


def run_task(
    assignment: Assignment, pickled: bytes, history: History, setup: WriterSetup, keep_spans: bool
) -> Report:
    """Compute a product's region, and store it durably or return it."""
    worker = distributed.get_worker()
    stop_if_cancelled = _cancellation(worker)
    with _one_at_a_time:
        stop_if_cancelled()
        drop_passes(worker)
        product: Product = pickle.loads(pickled)
        runtime, checkpoint, timeline = (
            _runtime(assignment, worker),
            Checkpoint(history),
            Timeline(keep_spans),
        )
        plan = runtime.plan(product, history)
        writer = product.writer(setup._replace(chunks=plan.chunks, budget=plan.host_budget))
        runtime.compute(product, plan, writer, checkpoint, timeline, stop_if_cancelled)
    arrays = {} if product.needs.on_disk else product.form.destination.open(writer.arrays)
    return Report(str(worker.name), checkpoint.finished, timeline.tally, arrays)
