"""Passes on a cluster. Each worker keeps its share of the rows, and the client adds up their sums."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from blockmm.cluster import worker
from blockmm.kernels.band import Direction
from blockmm.planning.pass_plan import PassPlan
from blockmm.product import Product
from blockmm.runtime.base import Heartbeat, Passes
from blockmm.runtime.timeline import Timeline
from blockmm.util.dtypes import Array
from blockmm.util.geometry import ceil_div, cut


class ClusterPasses(Passes):
    """Its plan is that of the smallest worker's share."""

    def __init__(
        self,
        plan: PassPlan,
        workers: int,
        prepare: Callable[[], Product],
        run_in_order: Callable[[Iterable[tuple[Any, ...]], Heartbeat], Iterator[Any]],
        release: Callable[[], None],
        timeline: Timeline,
    ) -> None:
        self.plan, self._workers, self._timeline = plan, workers, timeline
        self._prepare, self._run_in_order, self._release = prepare, run_in_order, release

    @cached_property
    def _product(self) -> Product:
        return self._prepare()

    def run(
        self,
        direction: Direction,
        block: Array,
        rows: range | None = None,
        heartbeat: Heartbeat = lambda: None,
    ) -> Array:
        region = self._product.region
        # Only a pass over all the rows is likely to be repeated.
        keeps, rows = rows is None, region.rows if rows is None else rows

        def task(share: range) -> tuple[Any, ...]:
            own = (
                block[share.start - rows.start : share.stop - rows.start]
                if direction == "backward"
                else block
            )
            pickled = pickle.dumps(replace(self._product, region=region._replace(rows=share)))
            return worker.run_pass, pickled, share, direction, own, keeps

        parts: list[Array] = []
        tasks = map(task, cut(rows, ceil_div(len(rows), self._workers)))
        for name, tally, part in self._run_in_order(tasks, heartbeat):
            self._timeline.tally.absorb(tally, f"worker {name} ")
            parts = [*parts, part] if direction == "forward" or not parts else [parts[0] + part]
        return np.vstack(parts)

    def close(self) -> None:
        self._release()
