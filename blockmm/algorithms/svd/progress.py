"""Reports an SVD's progress in multiply-adds, whose total is only an estimate until the last pass."""

import math
from collections.abc import Callable

from blockmm.planning.svd import SvdPlan
from blockmm.runtime.base import Heartbeat
from blockmm.runtime.progress import Progress
from blockmm.runtime.timeline import Timeline


def work_left(plan: SvdPlan, sides: tuple[int, int], k: int, passes_made: int) -> int:
    """Estimate the multiply-adds that remain, those of the last pass included."""
    height, width = sides
    if plan.starts_with_gram:
        work_per_entry = width / 2  # for one triangle
    else:
        passes_left = max(1, plan.krylov_passes - passes_made)
        work_per_entry = 2 * passes_left * plan.block  # forwards and backwards
    return round(height * width * (work_per_entry + k))


class SvdProgress:
    """Gives each stage of an SVD a callback that reports on the whole. `sides` are the oriented matrix's."""

    def __init__(
        self, report: Callable[..., None], timeline: Timeline, plan: SvdPlan, sides: tuple[int, int], k: int
    ) -> None:
        self._report = report
        self._counts = timeline.tally.counts
        self._plan = plan
        self._sides = sides
        self._k = k
        self._work_of_last_pass = math.prod(sides) * k

    def for_lanczos_pass(self, passes_made: int) -> Heartbeat:
        return self._heartbeat(work_left(self._plan, self._sides, self._k, passes_made))

    def for_last_pass(self) -> Heartbeat:
        return self._heartbeat(self._work_of_last_pass)

    def for_gram_product(self) -> Callable[[Progress], None]:
        work_before = self._counts["work"]

        def report(progress: Progress) -> None:
            self._report(work_before + progress.done, work_before + progress.total + self._work_of_last_pass)

        return report

    def _heartbeat(self, remaining_work: int) -> Heartbeat:
        total = self._counts["work"] + remaining_work
        return lambda: self._report(self._counts["work"], total)
