"""The functions that a client runs on a Dask worker.

Those with a `dask_worker` parameter are called at once on every worker, by `Client.run`. The others are
tasks. Products arrive pickled, so that a task that runs twice starts afresh.

An `assignment` names the call that a task belongs to, with its options and each worker's GPUs. A `token` is
just that call's name. `Tenants` divides the worker's memory among the calls that use it at once.
"""

import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import distributed

from blockmm.cluster.tenants import Assignment, Tenants
from blockmm.devices.cards import find_cards
from blockmm.devices.diagnosis import why_gpus_are_unavailable
from blockmm.errors import DeviceError
from blockmm.forms.base import WriterSetup
from blockmm.kernels.band import Direction
from blockmm.planning.layout import Access
from blockmm.planning.machine import Machine
from blockmm.product import Product
from blockmm.results.stats import Tally
from blockmm.runtime.base import Heartbeat
from blockmm.runtime.timeline import Timeline
from blockmm.store.journal import Checkpoint, Finished, History
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Side

_one_task_at_a_time = threading.Lock()  # since each plans for all of the worker's cores


class Report(NamedTuple):
    """What a task that computed a region tells the client."""

    worker: str
    finished: list[Finished]
    tally: Tally
    arrays: dict[str, Any]  # of a task whose result is in memory


def usable_gpus(dask_worker: Any) -> list[str]:
    """Return the UUIDs of the GPUs that this worker could use."""
    return [gpu.uuid for gpu in Tenants.of(dask_worker).gpus() if gpu.is_usable]


def why_no_gpu_is_usable() -> str | None:
    """Explain why a worker that has no usable GPU has none, unless its machine simply has no GPU."""
    obstacles = [f"{gpu.name}: {gpu.obstacle}" for gpu in find_cards() if gpu.obstacle]
    return "; ".join(obstacles) or why_gpus_are_unavailable()


def describe(
    assignment: Assignment, pickled: bytes, live_clients: list[str], dask_worker: Any
) -> tuple[Machine, dict[Side, Access]]:
    """Take on a call, and return this worker as a machine to plan for, with how it reads the operands.

    `live_clients` are all that the scheduler knows. What is held for any other client is freed first.
    """
    tenants = Tenants.of(dask_worker)
    tenants.forget_dead_clients(live_clients)
    product = pickle.loads(pickled)
    runtime = tenants.runtime(assignment)
    return runtime.hardware.describe_for(product, product.held_bytes(runtime.budget.total_bytes))


def drop_passes(token: str, dask_worker: Any) -> None:
    """Free the rows of the matrix that this worker keeps between a call's calls of `run_pass`."""
    Tenants.of(dask_worker).drop_passes(token)


def leave(token: str, dask_worker: Any) -> None:
    """Free all that this worker holds for a call that has ended."""
    Tenants.of(dask_worker).leave(token)


def call(assignment: Assignment, pickled: bytes) -> Any:
    """Call a pickled function with this worker's budget and the pickled arguments."""
    with _turn() as (worker, _):
        return Tenants.of(worker).with_room(assignment, lambda runtime: runtime.call(*pickle.loads(pickled)))


def run_pass(
    assignment: Assignment,
    pickled: bytes,
    rows: range,
    direction: Direction,
    block: Array,
    keeps: bool,
    sums_squares: bool,
    keep_spans: bool,
) -> tuple[str, Tally, Array]:
    """Multiply a block by the product's rows, which stay here for the next pass.

    `block` is a thin matrix of vectors. The rows stay only if it `keeps`. Return the worker's name, the
    figures of this pass alone, and the result.
    """
    with _turn() as (worker, stop_if_cancelled):
        kept = Tenants.of(worker).passes(assignment, rows, lambda: pickle.loads(pickled), keeps)
        kept.timeline.keeps_spans = keep_spans
        tally = kept.timeline.tally = Tally()
        result = kept.passes.run(direction, block, heartbeat=stop_if_cancelled, sums_squares=sums_squares)
    return str(worker.name), tally, result


def run_task(
    assignment: Assignment, pickled: bytes, history: History, setup: WriterSetup, keep_spans: bool
) -> Report:
    """Compute a product's region, and store it durably or return it.

    `history` says what is finished already. The checkpoint here has no journal: it only collects the finished
    rectangles, which the client records.
    """
    checkpoint = Checkpoint(history)
    timeline = Timeline(keep_spans)
    with _turn() as (worker, stop_if_cancelled):
        product: Product = pickle.loads(pickled)
        tenants = Tenants.of(worker)
        tenants.drop_passes(assignment.token)
        runtime, plan = tenants.with_room(assignment, lambda part: (part, part.plan(product, history)))
        writer = product.writer(setup._replace(chunks=plan.chunks, budget=plan.host_budget))
        runtime.compute(product, plan, writer, checkpoint, timeline, stop_if_cancelled)
    arrays = {} if product.needs.on_disk else product.form.destination.open(writer.arrays)
    return Report(str(worker.name), checkpoint.finished, timeline.tally, arrays)


@contextmanager
def _turn() -> Iterator[tuple[Any, Heartbeat]]:
    """Wait until no other task runs. Give the worker, and a heartbeat that raises if this task is cancelled.

    Dask cannot stop a running task: a client that dies or is interrupted only releases it.
    """
    worker: Any = distributed.get_worker()
    key = worker.get_current_task()

    def stop_if_cancelled() -> None:
        if getattr(worker.state.tasks.get(key), "state", "cancelled") == "cancelled":
            raise DeviceError("the task was cancelled")

    with _one_task_at_a_time:
        stop_if_cancelled()
        yield worker, stop_if_cancelled
