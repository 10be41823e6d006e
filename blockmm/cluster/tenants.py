"""Share one Dask worker's memory and GPUs among the calls that are using it at the same time.

A worker runs one task at a time, so a task may use everything but the bands that other calls keep between
their passes. Where bands are kept, each call gets an equal part. A call whose bands took more before another
arrived reads them once again, and is then left in peace.

A *tenant* is such a call. A *pass* multiplies a large matrix by a few vectors, and a *band* is some of that
matrix's rows. A call with the *divisor* n plans for 1/n of the worker's memory.
"""

from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import dask
import psutil

from blockmm.devices.cards import Card, find_cards
from blockmm.errors import BudgetError
from blockmm.options import Options
from blockmm.product import Product
from blockmm.runtime.base import Passes
from blockmm.runtime.hardware.discovery import Hardware
from blockmm.runtime.local import LocalRuntime
from blockmm.runtime.passes.opening import PassOpener
from blockmm.runtime.timeline import Timeline
from blockmm.util import host

T = TypeVar("T")

_SHARE_OF_PAUSE = 0.92  # of the memory at which Dask would pause the worker; the rest is a margin
_REMEMBERED_DEPARTURES = 1000


class Share(NamedTuple):
    """A worker's part of its node."""

    gpus: tuple[str, ...]  # UUIDs
    neighbours: int  # workers on the node, itself included


class Assignment(NamedTuple):
    """What every task tells its worker about the call that it belongs to."""

    token: str  # of the call
    client: str  # Dask's name for the client that made the call
    options: Options  # only those about resources
    shares: dict[str, Share]  # by worker


class KeptPasses(NamedTuple):
    """A call's open passes over some rows, whose bands stay in the worker's memory between tasks."""

    rows: range
    passes: Passes
    timeline: Timeline
    divisor: int  # They were planned for the worker's memory divided by this.


@dataclass
class _Tenant:
    """What a worker holds for one call."""

    client: str
    runtimes: dict[tuple[Share, int], LocalRuntime] = field(default_factory=dict)  # by share and divisor
    kept: KeptPasses | None = None

    def drop_passes(self) -> None:
        kept = self.kept
        self.kept = None
        if kept:
            kept.passes.close()


class Tenants:
    """The calls that are using a worker.

    The worker's memory and GPUs are measured only while there are none, because what they hold would
    otherwise count as taken by strangers.
    """

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._tenants: dict[str, _Tenant] = {}
        # A task that was cancelled may start after its call has left, and must not bring it back.
        self._departed: deque[str] = deque(maxlen=_REMEMBERED_DEPARTURES)
        self._gpus: list[Card] | None = None
        self._resident_bytes = self._usable_bytes = 0

    @classmethod
    def of(cls, worker: Any) -> "Tenants":
        """Return a worker's one instance, which is kept as an attribute of the worker."""
        tenants: Tenants = vars(worker).setdefault("blockmm", cls(worker))
        return tenants

    def gpus(self) -> list[Card]:
        """Return the worker's GPUs, as they were before the present calls took any of their memory."""
        if self._gpus is None or not self._tenants:
            self._gpus = find_cards()
        return self._gpus

    def runtime(self, assignment: Assignment, divisor: int = 1) -> LocalRuntime:
        """Return a call's runtime for the worker's memory divided by `divisor`."""
        runtimes = self._tenant(assignment).runtimes
        share = assignment.shares.get(self._worker.address)
        if share is None:
            # Dask picked this worker by itself, before the client heard of it. It takes its first GPU.
            share = Share(tuple(gpu.uuid for gpu in self.gpus() if gpu.is_usable)[:1], 1)
        if (share, divisor) not in runtimes:
            runtimes[share, divisor] = LocalRuntime(self._hardware(assignment.options, share, divisor))
        return runtimes[share, divisor]

    def with_room(self, assignment: Assignment, use: Callable[[LocalRuntime], T]) -> T:
        """Call `use` with a runtime that leaves other calls their bands, if that is enough for it."""
        others_keep_bands = any(tenant.kept for tenant in self._others(assignment))
        divisor = 1 + len(self._others(assignment)) if others_keep_bands else 1
        return self._with_part(assignment, divisor, lambda part: use(self.runtime(assignment, part)))

    def passes(
        self, assignment: Assignment, rows: range, product: Callable[[], Product], keeps: bool
    ) -> KeptPasses:
        """Return a call's passes over some rows, which are its last ones if those had the same rows.

        `product` is called only if new passes must be opened. Unless it `keeps`, they hold on to no band.
        """
        tenant = self._tenant(assignment)
        kept = tenant.kept
        if kept and kept.rows == rows:
            return kept

        def open_passes(divisor: int) -> KeptPasses:
            runtime = self.runtime(assignment, divisor)
            timeline = Timeline()
            given = product()

            def prepare(needed: Product) -> None:
                # The client has prepared what it gave, but not the parts into which a lazy product is taken.
                if needed.a is not given.a:
                    runtime.prepare(needed, timeline)

            passes = PassOpener(runtime.hardware, 0, prepare, timeline, keeps).open(given)
            return KeptPasses(rows, passes, timeline, divisor)

        tenant.drop_passes()
        # Bands outlast the task, so they get only an equal part, even if the other calls keep none yet.
        kept = tenant.kept = self._with_part(assignment, 1 + len(self._others(assignment)), open_passes)
        return kept

    def drop_passes(self, token: str) -> None:
        if tenant := self._tenants.get(token):
            tenant.drop_passes()

    def leave(self, token: str) -> None:
        """Free all that the worker holds for a call."""
        self._departed.append(token)
        if tenant := self._tenants.pop(token, None):
            tenant.drop_passes()

    def forget_dead_clients(self, alive: Container[str]) -> None:
        """Free what is held for clients that were killed, and so could not leave."""
        for token, tenant in self._tenants.copy().items():
            if tenant.client not in alive:
                del self._tenants[token]
                tenant.drop_passes()

    def _tenant(self, assignment: Assignment) -> _Tenant:
        """Return a call's record, and measure the worker afresh if no call is using it.

        A call that has left gets a record that is not kept.
        """
        if not self._tenants:
            self._gpus = None
            self._resident_bytes = psutil.Process().memory_info().rss
            self._usable_bytes = host.usable_memory()
        if assignment.token in self._departed:
            return _Tenant(assignment.client)
        return self._tenants.setdefault(assignment.token, _Tenant(assignment.client))

    def _others(self, assignment: Assignment) -> list[_Tenant]:
        # It is a copy, because calls arrive and leave on another thread than the one that runs tasks.
        return [tenant for token, tenant in self._tenants.copy().items() if token != assignment.token]

    def _with_part(self, assignment: Assignment, divisor: int, use: Callable[[int], T]) -> T:
        """Make room for a call's part, and call `use` with its divisor. If it needs more, it gets all."""
        for tenant in self._others(assignment):
            kept = tenant.kept
            # Another call loses its bands if this one takes everything, or if they were planned for a larger
            # part than this one's.
            if kept and (divisor == 1 or kept.divisor < divisor):
                tenant.drop_passes()
        try:
            return use(divisor)
        except BudgetError:
            if divisor == 1:
                raise
        return self._with_part(assignment, 1, use)

    def _hardware(self, options: Options, share: Share, divisor: int) -> Hardware:
        """Return a part of the worker's own limits, which stay under the memory at which Dask pauses it."""
        worker = self._worker
        if limit := worker.memory_manager.memory_limit:
            pause = dask.config.get("distributed.worker.memory.pause") or 0.8
            memory = int(limit * pause * _SHARE_OF_PAUSE) - self._resident_bytes
        else:
            # Without a limit, the node's workers share what a local run takes by default: 60% of the free
            # memory.
            memory = self._usable_bytes * 3 // 5 // share.neighbours
        if memory <= 0:
            raise BudgetError(f"the worker {worker.address} has no memory to spare: raise its --memory-limit")
        if options.devices in (None, ("all",)):
            options = replace(options, devices=share.gpus or options.devices or ("cpu",))
        return Hardware(
            options,
            cores=min(worker.state.nthreads, host.usable_cores()),
            memory=min(memory, self._usable_bytes) // divisor,
            find_gpus=lambda: [replace(gpu, free_memory=gpu.free_memory // divisor) for gpu in self.gpus()],
        )
