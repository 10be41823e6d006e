"""Run a product on a Dask cluster. Workers read and write the data; this client only keeps the journal."""

import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import distributed

from blockmm.errors import DeviceError, InputError, NoDeviceLeftError, quoted
from blockmm.geometry import Tile
from blockmm.operations import worker
from blockmm.operations.local import Local, problem_of
from blockmm.operations.order import Order
from blockmm.operations.remainder import Remainder
from blockmm.operations.resources import Resources
from blockmm.operations.roster import Roster
from blockmm.operations.scratch import scratch_beside
from blockmm.planning.cluster import ClusterPlan, plan_cluster
from blockmm.planning.plan import Plan
from blockmm.scheduler.timeline import Timeline
from blockmm.sinks.journal import History, Journal, sum_key
from blockmm.sources.base import Source
from blockmm.sources.dask import DaskSource, store_dask
from blockmm.sources.standardized import StandardizedSource

T = TypeVar("T")
# A function and its arguments but the first, which is the workers' assignment; and what to do with its value.
Task = tuple[Callable[..., Any], tuple[Any, ...], Callable[[Any], None]]

_PLACING = {"allow_other_workers": True, "pure": False, "retries": 2}
_FIRST_WORKER_SECONDS = 60
_POLL_SECONDS = 0.2


@contextmanager
def connected(client: Any, resources: Resources) -> Iterator["Cluster"]:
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
        yield Cluster(client, resources, cleanup)


def _stored(source: Source) -> Source:
    return _stored(source.inner) if isinstance(source, StandardizedSource) else source


class Cluster:
    def __init__(self, client: Any, resources: Resources, cleanup: ExitStack) -> None:
        self._client, self._resources, self._cleanup = client, resources, cleanup

    def settings(self, order: Order) -> str:
        return "cluster"

    @property
    def _assignment(self) -> worker.Assignment:
        return worker.Assignment(self._resources, self._roster.shares)

    def plan(self, order: Order, history: History) -> Plan:
        location = order.sink.place.location
        unreachable = [
            s.name for s in order.sources if not s.locations and not isinstance(_stored(s), DaskSource)
        ]
        if unreachable or location is None:
            raise InputError(
                f"{unreachable[0] if unreachable else 'a result in memory'} cannot be used on a cluster, "
                "whose workers read and write the matrices themselves: use a shared file system or an "
                "object store"
            )
        paths = [path for source in order.sources for path in source.locations if isinstance(path, Path)]
        if isinstance(location, Path):
            paths.append(next(parent for parent in location.parents if parent.exists()))
        sizes = {path: path.stat().st_size if path.is_file() else None for path in paths}
        self._roster = Roster(self._client, sizes, divides_cards=self._resources.devices in (None, "all"))
        with suppress(TimeoutError):
            self._client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
        self._roster.refresh(strict=True)
        if not self._roster.shares:
            raise InputError("the cluster has no workers: start some")
        headers = _with_sources(
            order, lambda source: source.header() if isinstance(source, DaskSource) else source
        )
        arguments = self._assignment, pickle.dumps(headers)
        machines = self._client.run(worker.describe, *arguments, workers=list(self._roster.shares))
        problem = problem_of(order, order.job.whole, history)
        return plan_cluster(problem, list(machines.values()), may_split_depth=not history.finished)

    def without(self, faults: dict[str, str]) -> "Cluster":
        raise DeviceError(f"on a worker, {NoDeviceLeftError(faults)}")

    def prepare(self, order: Order, timeline: Timeline) -> Order:
        stored: dict[Any, Source] = {}

        def store(source: Source) -> Source:
            if isinstance(source, DaskSource) and source.identity not in stored:
                assert order.sink.place.location
                scratch = scratch_beside(order.sink.place.location, f"operand-{len(stored)}")
                stored[source.identity] = store_dask(
                    source, self._cleanup.enter_context(scratch), self._client
                )
            return stored.get(source.identity, source)

        order = _with_sources(order, store)
        if not any(isinstance(source, StandardizedSource) for source in order.sources):
            return order
        return self._call(_prepare, order)

    def finish(self, order: Order, verify: bool, longest_sum: int) -> Order:
        return self._call(Local.finish, order, verify, longest_sum)

    def _call(self, method: Callable[..., T], order: Order, *arguments: Any) -> T:
        values: list[T] = []
        self._run([(worker.call, (method, pickle.dumps(order), *arguments), values.append)], lambda: None)
        return values[0]

    def execute(
        self,
        order: Order,
        plan: Plan,
        history: History,
        journal: Journal,
        timeline: Timeline,
        heartbeat: Callable[[], None],
    ) -> None:
        assert isinstance(plan, ClusterPlan)
        pickled, remainder = pickle.dumps(order), Remainder(history.finished)

        def record(outcome: worker.Outcome) -> None:
            for box in outcome.finished:
                journal.record_finished(box)
            timeline.tally.absorb(outcome.tally, f"worker {outcome.worker} ")

        def task(
            region: Tile, summed_depth: int, key: str | None, then: Callable[[worker.Outcome], None]
        ) -> Task:
            known = History(
                chunks=plan.chunks, finished=remainder.finished_in(region.box), summed_depth=summed_depth
            )
            return worker.run_task, (pickled, region, known, key, timeline.keeps_spans), then

        regions = [region for region in plan.tasks() if any(remainder.tiles([region], plan.whole))]
        if len({region.depth for region in regions}) <= 1:
            self._run([task(region, history.summed_depth, None, record) for region in regions], heartbeat)
            return

        # Ranges of k are folded in order as they arrive, and the sum so far is what the journal keeps.
        queue: deque[Task] = deque()
        unfolded, arrived = deque(region.depth for region in regions), dict[range, int]()
        summed, is_folding = history.summed_depth, False

        def arrive(depth: range, outcome: worker.Outcome) -> None:
            record(outcome)
            arrived[depth] = outcome.tally.counts["tiles_computed"]
            start_fold()

        def start_fold() -> None:
            nonlocal is_folding
            ready = []
            while not is_folding and unfolded and unfolded[0] in arrived:
                ready.append(unfolded.popleft())
            if ready:
                is_folding = True
                keys = [sum_key(summed)] * bool(summed) + [f"range-{depth.start}" for depth in ready]
                queue.appendleft(
                    (worker.fold, (pickled, keys, sum_key(ready[-1].stop)), partial(folded, ready))
                )

        def folded(depths: list[range], _: None) -> None:
            nonlocal summed, is_folding
            summed, is_folding = depths[-1].stop, False
            journal.record_sum(summed, sum(arrived[depth] for depth in depths))
            for depth in depths:
                order.sink.place.remove_aside(f"range-{depth.start}")
            start_fold()

        queue += (
            task(region, 0, f"range-{region.depth.start}", partial(arrive, region.depth))
            for region in regions
        )
        self._run(queue, heartbeat)
        self._run([task(order.job.whole, summed, None, record)], heartbeat)

    def _run(self, tasks: Iterable[Task], heartbeat: Callable[[], None]) -> None:
        """Keep one task with each worker. The place is only a preference: Dask moves a lost worker's task."""
        queue = tasks if isinstance(tasks, deque) else deque(tasks)
        running: dict[Any, tuple[str, Callable[[Any], None]]] = {}
        any_ended = threading.Event()
        try:
            while queue or running:
                self._roster.refresh()
                idle = sorted(self._roster.shares.keys() - {address for address, _ in running.values()})
                for address in idle[: len(queue)]:
                    function, arguments, then = queue.popleft()
                    future = self._client.submit(
                        function, self._assignment, *arguments, workers=[address], **_PLACING
                    )
                    future.add_done_callback(lambda _: any_ended.set())
                    running[future] = address, then
                any_ended.wait(_POLL_SECONDS)
                any_ended.clear()
                for future in [future for future in running if future.done()]:
                    running.pop(future)[1](_value(future))
                heartbeat()
        finally:
            with suppress(OSError):
                self._client.cancel(list(running))


def _value(future: Any) -> Any:
    try:
        return future.result()
    except distributed.KilledWorker as error:
        raise DeviceError(
            "a task killed several workers in turn: see their logs, and their memory limits"
        ) from error
    except CancelledError as error:
        raise DeviceError("the cluster cancelled a task, or its scheduler was lost") from error


def _prepare(local: Local, order: Order) -> Order:
    return local.prepare(order, Timeline())


def _with_sources(order: Order, change: Callable[[Source], Source]) -> Order:
    """The order with each stored source changed, beneath any view of it."""

    def changed(source: Source) -> Source:
        return (
            source.over(changed(source.inner)) if isinstance(source, StandardizedSource) else change(source)
        )

    sources = {id(source): changed(source) for source in order.sources}
    a, b, *addend = (replace(matrix, source=sources[id(matrix.source)]) for matrix in order.operands.values())
    epilogue = replace(order.epilogue, addend=addend[0] if addend else None)
    return replace(order, job=replace(order.job, a=a, b=b), epilogue=epilogue)
