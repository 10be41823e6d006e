"""Run a product on a Dask cluster. Workers read and write the data; the client journals, and folds."""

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
from blockmm.cluster.remote_passes import ClusterPasses
from blockmm.cluster.roster import Roster
from blockmm.errors import DeviceError, InputError, NoDeviceLeftError, quoted
from blockmm.formats.dask import DaskSource, store_dask
from blockmm.forms.base import Writer
from blockmm.matrix.described import DescribedSource
from blockmm.matrix.queries import locations_of, prepare_sources, stored_source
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

Task = tuple[Any, ...]  # a function of `worker`, and its arguments but the first

_PLACING = {"allow_other_workers": True, "pure": False, "retries": 2}
_FIRST_WORKER_SECONDS = 60
_POLL_SECONDS = 0.2


@contextmanager
def connected(options: Options) -> Iterator["ClusterRuntime"]:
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
        yield ClusterRuntime(client, options)


class ClusterRuntime(Runtime):
    shares_callers_memory = False

    def __init__(self, client: Any, options: Options) -> None:
        self._client, self._token = client, uuid.uuid4().hex
        self._options = Options(
            options.devices, options.device_memory, options.host_memory, options.storage_rate
        )
        self.budget = Budget(Hardware(Options()).host_budget)

    def settings(self, product: Product) -> str:
        return "cluster"

    @property
    def _assignment(self) -> worker.Assignment:
        return worker.Assignment(self._token, self._options, self._roster.shares)

    def plan(self, product: Product, history: History) -> Plan:
        machines, access = self._enlist(product, is_stored=True)
        return plan_cluster(product.problem(history, access), machines, self.budget.total_bytes)

    def passes(self, product: Product, timeline: Timeline, keeps: bool) -> Passes:
        machines, access = self._enlist(
            product, is_stored=any(isinstance(stored_source(s), DaskSource) for s in product.sources)
        )
        rows = product.region.rows
        share = replace(
            product, region=product.region._replace(rows=rows[: ceil_div(len(rows), len(machines))])
        )
        problem = problem_of_passes(share.problem(History(), access), share)
        plan = plan_passes(problem, min(machines, key=lambda machine: machine.host_memory), keeps)

        def release() -> None:
            with suppress(OSError):
                self._client.run(worker.drop_passes, on_error="ignore")

        prepare = partial(self.prepare, product, timeline)
        return ClusterPasses(
            plan, len(machines), prepare, partial(self._run, in_order=True), release, timeline
        )

    def _enlist(self, product: Product, is_stored: bool) -> tuple[tuple[Machine, ...], dict[Side, Access]]:
        """The workers that can take part, and how one of them gets at the operands."""
        result_store = product.form.destination.result_store
        unreachable = [
            s.name
            for s in product.sources
            if not locations_of(s) and not isinstance(stored_source(s), DaskSource | DescribedSource)
        ]
        if unreachable or (is_stored and result_store is None):
            raise InputError(
                f"{unreachable[0] if unreachable else 'a result in memory'} cannot be used on a cluster, "
                "whose workers read and write the matrices themselves: use a shared file system or an "
                "object store"
            )
        paths = [
            path for source in product.sources for path in locations_of(source) if isinstance(path, Path)
        ]
        if result_store and isinstance(result_store.location, Path):
            paths.append(next(parent for parent in result_store.location.parents if parent.exists()))
        sizes = {path: path.stat().st_size if path.is_file() else None for path in paths}
        self._roster = Roster(self._client, sizes, divides_cards=self._options.devices in (None, ("all",)))
        with suppress(TimeoutError):
            self._client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
        self._roster.refresh(strict=True)
        if not self._roster.shares:
            raise InputError("the cluster has no workers: start some")
        headers = product.with_stored(lambda s: s.header() if isinstance(s, DaskSource) else s)
        described = self._client.run(
            worker.describe, self._assignment, pickle.dumps(headers), workers=list(self._roster.shares)
        )
        machines, access = zip(*described.values(), strict=True)
        return machines, access[0]

    def prepare(self, product: Product, timeline: Timeline) -> Product:
        stored: dict[Any, Source] = {}

        def store(source: Source) -> Source:
            if isinstance(source, DaskSource) and source.identity not in stored:
                result_store = product.form.destination.result_store
                assert result_store
                location = result_store.temporary_location(f"operand-{len(stored)}")
                stored[source.identity] = store_dask(source, location, self._client)
            return stored.get(source.identity, source)

        product = product.with_stored(store)
        if any(matrix.normalization for matrix in product.operands.values()):
            product, bytes_read = self.call(_prepared, product)
            timeline.count("bytes_read", bytes_read)
        return product

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        values: list[T] = list(self._run([(worker.call, pickle.dumps((function, *arguments)))], lambda: None))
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
        remainder = Remainder(checkpoint.history.finished)
        regions = [region for region in plan.tiles() if any(remainder.tiles([region], plan.problem))]
        # Where k is split, a task returns its raw sums.
        each = product.raw_sums() if plan.is_split_k else product

        def task(region: Tile) -> Task:
            known = History(chunks=plan.chunks, finished=dict.fromkeys(remainder.finished_in(region.box)))
            pickled = pickle.dumps(replace(each, region=region))
            return (
                worker.run_task,
                pickled,
                History() if plan.is_split_k else known,
                writer.setup,
                timeline.keeps_spans,
            )

        with (
            delivering(product, plan, writer, checkpoint, timeline) as receiver,
            closing(self._run(map(task, regions), heartbeat, plan.is_split_k)) as reports,
        ):
            for index, report in enumerate(reports):
                if plan.is_split_k:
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
        """The tasks' values. Each worker is kept at one task; Dask moves that of a worker that is lost."""
        queue = deque(tasks)
        submitted: dict[Any, str] = {}
        any_ended = threading.Event()
        try:
            while queue or submitted:
                self._roster.refresh()
                busy = {address for future, address in submitted.items() if not future.done()}
                # Values that wait for their turn stay on the workers, and so must be few.
                room = max(0, 2 * len(self._roster.shares) - len(submitted))
                for address in sorted(self._roster.shares.keys() - busy)[: min(room, len(queue))]:
                    function, *arguments = queue.popleft()
                    future = self._client.submit(
                        function, self._assignment, *arguments, workers=[address], **_PLACING
                    )
                    future.add_done_callback(lambda _: any_ended.set())
                    submitted[future] = address
                any_ended.wait(_POLL_SECONDS)
                any_ended.clear()
                for future in list(
                    (takewhile if in_order else filter)(lambda future: future.done(), submitted)
                ):
                    del submitted[future]
                    yield _value(future)
                heartbeat()
        finally:
            with suppress(OSError):
                self._client.cancel(list(submitted))


def _value(future: Any) -> Any:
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


def _prepared(budget: int, product: Product) -> tuple[Product, int]:
    return product, prepare_sources(product.sources, budget)
