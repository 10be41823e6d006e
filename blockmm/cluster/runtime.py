"""Run products on a Dask cluster.

Workers read and write the data. Only the client keeps the journal, and adds up the ranges of a split k.

Each task computes one *region*: a rectangle of C, with a range of the inner dimension k. Where k is *split*,
several tasks return partial sums for the same rectangle. *Passes* are repeated products of one matrix with a
few vectors, for which each worker keeps a share of the rows.
"""

import pickle
import threading
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import distributed

from blockmm.cluster import worker
from blockmm.cluster.remote_passes import ClusterPasses, Task
from blockmm.cluster.roster import Roster
from blockmm.cluster.tenants import Assignment
from blockmm.errors import DeviceError, InputError, NoDeviceLeftError, quoted
from blockmm.formats.dask import DaskSource, store_dask
from blockmm.forms.base import Writer
from blockmm.lazy.factored import Zeros
from blockmm.matrix.described import DescribedSource
from blockmm.matrix.queries import has_statistics, locations_of, prepare_sources, stored_source
from blockmm.matrix.source import Source
from blockmm.options import Options
from blockmm.planning.cluster import plan_cluster
from blockmm.planning.layout import Access
from blockmm.planning.machine import Machine
from blockmm.planning.pass_plan import plan_passes
from blockmm.planning.plan import Plan
from blockmm.product import Product
from blockmm.runtime.base import Heartbeat, Passes, Runtime, T
from blockmm.runtime.hardware.discovery import Hardware
from blockmm.runtime.passes.local import problem_of_passes
from blockmm.runtime.tiles.remainder import Remainder
from blockmm.runtime.tiles.split_k import delivering
from blockmm.runtime.timeline import Timeline
from blockmm.store.destination import WHOLE
from blockmm.store.journal import Checkpoint, History
from blockmm.util.budget import Budget
from blockmm.util.geometry import Side, Tile, ceil_div

# A task goes to the worker that it was meant for, unless that one dies.
_SUBMIT_OPTIONS = {"allow_other_workers": True, "pure": False, "retries": 2}
_FIRST_WORKER_SECONDS = 60  # for which a cluster without workers is waited for
_POLL_SECONDS = 0.2
_MAX_TASKS_PER_WORKER = 2  # that are running, or have ended and wait for their turn to be fetched


@contextmanager
def connected(options: Options) -> Iterator["ClusterRuntime"]:
    """Give a runtime on the cluster of `options.client`, which is a client or a scheduler's address."""
    client = options.client
    with ExitStack() as cleanup:
        if isinstance(client, str):
            try:
                client = cleanup.enter_context(distributed.Client(client, set_as_default=False, timeout=10))
            except (OSError, ValueError) as error:
                raise InputError(
                    f"no Dask scheduler answers at {quoted(client)}: check the address"
                ) from error
        elif not isinstance(client, distributed.Client):
            raise InputError(f"client is {client!r}: give a distributed.Client or a scheduler's address")
        yield cleanup.enter_context(closing(ClusterRuntime(client, options)))


class ClusterRuntime(Runtime):
    """Cuts a product into tasks, each of which a worker computes with a `LocalRuntime` of its own.

    `plan` or `passes` must be called first, since they find the workers that can take part.
    """

    shares_callers_memory = False

    def __init__(self, client: Any, options: Options) -> None:
        self._client = client
        self._token = uuid.uuid4().hex  # by which workers tell this call from others
        # Workers get only the options about resources. The client's own budget is the default one.
        self._options = Options(
            options.devices, options.device_memory, options.host_memory, options.storage_rate
        )
        self.budget = Budget(Hardware(Options()).host_budget)

    def close(self) -> None:
        """Have the workers free all that they hold for this call."""
        self._tell_workers(worker.leave)

    def _tell_workers(self, function: Callable[..., None]) -> None:
        """Call a function with this call's token on every worker that can still be reached."""
        if self._client.status == "running":
            with suppress(OSError):
                self._client.run(function, self._token, on_error="ignore")

    def settings(self, product: Product) -> str:
        """Return a constant, since `plan` does not compare settings to reuse the journal's tiling."""
        return "cluster"

    @property
    def _assignment(self) -> Assignment:
        return Assignment(self._token, self._client.id, self._options, self._roster.shares)

    def plan(self, product: Product, history: History) -> Plan:
        machines, access = self._enlist_workers(product, needs_result_store=True)
        return plan_cluster(product.problem(history, access), machines, self.budget.total_bytes)

    def passes(self, product: Product, timeline: Timeline, keeps: bool) -> Passes:
        """Plan for one worker's share of the rows, on the worker with the least memory."""
        # A dask array is stored beside the result first.
        has_dask_array = any(isinstance(stored_source(source), DaskSource) for source in product.sources)
        machines, access = self._enlist_workers(product, needs_result_store=has_dask_array)
        rows = product.region.rows
        rows_of_one = rows[: ceil_div(len(rows), len(machines))]
        share = replace(product, region=product.region._replace(rows=rows_of_one))
        problem = problem_of_passes(share.problem(History(), access), share)
        smallest = min(machines, key=lambda machine: machine.host_memory)
        return ClusterPasses(
            plan=plan_passes(problem, smallest, keeps),
            worker_count=len(machines),
            prepare=partial(self.prepare, product, timeline),
            run_in_order=partial(self._run, in_order=True),
            release=partial(self._tell_workers, worker.drop_passes),
            timeline=timeline,
        )

    def _enlist_workers(
        self, product: Product, needs_result_store: bool
    ) -> tuple[tuple[Machine, ...], dict[Side, Access]]:
        """Return the machines of the workers that can take part, and how one of them reads the operands."""
        _require_reachable(product, needs_result_store)
        divides_gpus = self._options.devices in (None, ("all",))
        self._roster = Roster(self._client, _paths_and_sizes(product), divides_gpus)
        with suppress(TimeoutError):
            self._client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
        self._roster.refresh(strict=True)
        if not self._roster.shares:
            raise InputError("the cluster has no workers: start some")
        # Describing a worker needs only a dask array's shape and type, so its graph is not sent.
        headers = product.with_stored(lambda s: s.header() if isinstance(s, DaskSource) else s)
        live_clients = self._client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.clients))
        described = self._client.run(
            worker.describe,
            self._assignment,
            pickle.dumps(headers),
            live_clients,
            workers=list(self._roster.shares),
        )
        machines, access = zip(*described.values(), strict=True)
        return machines, access[0]

    def prepare(self, product: Product, timeline: Timeline) -> Product:
        """Store any dask arrays where workers can read them, and have a worker measure means and scales."""
        stored: dict[Any, Source] = {}

        def store_if_lazy(source: Source) -> Source:
            if isinstance(source, DaskSource) and source.identity not in stored:
                result_store = product.form.destination.result_store
                assert result_store
                location = result_store.temporary_location(f"operand-{len(stored)}")
                stored[source.identity] = store_dask(source, location, self._client)
            return stored.get(source.identity, source)

        product = product.with_stored(store_if_lazy)
        if any(map(has_statistics, product.sources)):
            product, bytes_read = self.call(_prepare_on_worker, product)
            timeline.count("bytes_read", bytes_read)
        return product

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        task = worker.call, pickle.dumps((function, *arguments))
        values: list[T] = list(self._run([task], lambda: None))
        return values[0]

    def compute(
        self,
        product: Product,
        plan: Plan,
        writer: Writer,
        checkpoint: Checkpoint,
        timeline: Timeline,
        heartbeat: Heartbeat,
    ) -> None:
        """Run a task for each unfinished region, and journal what it stored or add up what it returned."""
        remainder = Remainder(checkpoint.history.finished)
        regions = [region for region in plan.tiles() if any(remainder.tiles([region], plan.problem))]
        # Where k is split, a task stores nothing, and returns its raw sums.
        task_product = product.raw_sums() if plan.is_split_k else product

        def task(region: Tile) -> Task:
            history = History()
            if not plan.is_split_k:
                finished = remainder.finished_in(region.box)
                history = History(chunks=plan.chunks, finished=dict.fromkeys(finished))
            pickled = pickle.dumps(replace(task_product, region=region))
            return worker.run_task, pickled, history, writer.setup, timeline.keeps_spans

        with (
            delivering(product, plan, writer, checkpoint, timeline) as receiver,
            closing(self._run(map(task, regions), heartbeat, in_order=plan.is_split_k)) as reports,
        ):
            for index, report in enumerate(reports):
                if plan.is_split_k:
                    # The task only wrote to its own memory. What is really stored is counted by the receiver.
                    del report.tally.counts["bytes_written"]
                    for tile in remainder.tiles([regions[index]], plan.problem):
                        receiver.put(tile.box, tile.depth, (report.arrays[WHOLE][tile.box.slices],))
                        receiver.commit(tile)
                else:
                    for finished in report.finished:
                        checkpoint.record_finished(finished)
                timeline.tally.absorb(report.tally, f"worker {report.worker} ")

    def _run(
        self, tasks: Iterable[Task], heartbeat: Heartbeat, in_order: bool = False
    ) -> Generator[Any, None, None]:
        """Yield the tasks' values. Each worker has one task at a time, which Dask moves if it is lost.

        They come as they end, or `in_order` of the tasks. Any that are left when it is closed are cancelled.
        """
        queue = deque(tasks)
        submitted: dict[Any, str] = {}  # futures, each with the address of its worker
        any_ended = threading.Event()
        try:
            while queue or submitted:
                for address in self._idle_workers(submitted)[: len(queue)]:
                    function, *arguments = queue.popleft()
                    future = self._client.submit(
                        function, self._assignment, *arguments, workers=[address], **_SUBMIT_OPTIONS
                    )
                    future.add_done_callback(lambda _: any_ended.set())
                    submitted[future] = address
                any_ended.wait(_POLL_SECONDS)
                any_ended.clear()
                if in_order:
                    ready = list(takewhile(lambda future: future.done(), submitted))
                else:
                    ready = [future for future in submitted if future.done()]
                for future in ready:
                    del submitted[future]
                    yield _value(future)
                heartbeat()
        finally:
            with suppress(OSError):
                self._client.cancel(list(submitted))

    def _idle_workers(self, submitted: dict[Any, str]) -> list[str]:
        """Return the workers that should get a task now."""
        self._roster.refresh()
        workers = self._roster.shares.keys()
        busy = {address for future, address in submitted.items() if not future.done()}
        # Values that wait for their turn stay in the workers' memory, and so must be few.
        allowed = max(0, _MAX_TASKS_PER_WORKER * len(workers) - len(submitted))
        return sorted(workers - busy)[:allowed]


def _require_reachable(product: Product, needs_result_store: bool) -> None:
    """Refuse operands and results that are in the client's memory."""
    unreachable = [
        source.name
        for source in product.sources
        if not locations_of(source)
        and not isinstance(stored_source(source), DaskSource | DescribedSource | Zeros)
    ]
    if needs_result_store and product.form.destination.result_store is None:
        unreachable.append("a result in memory")
    if unreachable:
        raise InputError(
            f"{unreachable[0]} cannot be used on a cluster, whose workers read and write the matrices "
            "themselves: use a shared file system or an object store"
        )


def _paths_and_sizes(product: Product) -> dict[Path, int | None]:
    """Return the paths that every worker must see, with the sizes of those that are files."""
    paths = [path for source in product.sources for path in locations_of(source) if isinstance(path, Path)]
    result_store = product.form.destination.result_store
    if result_store and isinstance(result_store.location, Path):
        # The result may not exist yet, so workers must see the nearest folder above it that does.
        paths.append(next(parent for parent in result_store.location.parents if parent.exists()))
    return {path: path.stat().st_size if path.is_file() else None for path in paths}


def _value(future: Any) -> Any:
    """Return a finished task's value, and turn Dask's errors into ours."""
    try:
        return future.result()
    except distributed.KilledWorker as error:
        raise DeviceError(
            "a task killed several workers in turn: see their logs, and their memory limits"
        ) from error
    except NoDeviceLeftError as error:
        raise DeviceError(f"on a worker, {error}") from error
    except CancelledError as error:
        raise DeviceError("the cluster cancelled a task, or its scheduler was lost") from error


def _prepare_on_worker(budget: int, product: Product) -> tuple[Product, int]:
    """Measure the operands, and return the product, which now holds what was found, with the bytes read."""
    bytes_read = prepare_sources(product.sources, budget)
    return product, bytes_read
