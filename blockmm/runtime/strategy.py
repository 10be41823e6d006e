"""Choose among equal ways to a product, and say which budget or precision would do far better.

Four choices are nested here, from the outside in: whether the form rescores from whole vectors, whether
expensive inputs are decoded once to scratch files, whether a search first *scans* in a narrow arithmetic, and
whether only one triangle of C is computed.

The *form* is what becomes of the sums: all are kept, or only a selection. To *rescore* is to recompute an
entry from its two whole vectors, which needs all of the inner dimension k on the device at once. One triangle
is enough where C is symmetric. A product's *held* bytes are host memory that its result and inputs take
throughout, and that buffers cannot use. `history` is what earlier runs finished.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from blockmm.errors import BudgetError, HostBudgetError, log
from blockmm.formats.decoded import spilling
from blockmm.kernels.advice import emulated_variant
from blockmm.planning.bound import floor_seconds
from blockmm.planning.cluster import ClusterPlan
from blockmm.planning.plan import LocalPlan, Plan
from blockmm.product import Product
from blockmm.runtime.base import Runtime
from blockmm.runtime.local import LocalRuntime
from blockmm.runtime.staging import staged
from blockmm.store.journal import History
from blockmm.util.tuning import TUNING
from blockmm.util.units import format_bytes, format_seconds, round_up_bytes

# A scan's time is less certain than a product's, since it depends on the data. It must promise this much.
_MIN_SHARE_SAVED_BY_SCAN = 0.1
_MIN_SECONDS_SAVED_BY_SCAN = 0.02

_MIN_GAIN_SECONDS = 0.1  # Planning all of C beside a triangle pays only if it could save so much.


class Choice(NamedTuple):
    """A product as it is to be computed, and its plan."""

    product: Product
    plan: Plan


def choose_plan(product: Product, runtime: Runtime, history: History, verify: bool) -> Choice:
    """Plan the best way to what `history` leaves of a product, with memory to `verify` it if asked."""
    if isinstance(runtime, LocalRuntime):
        product = runtime.hardware.fitted(product)
    result_store = product.form.destination.result_store
    if result_store and isinstance(runtime, LocalRuntime):
        # An input that must be loaded whole, and does not fit, goes to a scratch file beside the result.
        spill = spilling(result_store.temporary_location(""), runtime.budget.total_bytes)
        product = product.with_stored(spill)
    chosen, plan = _plan_rescoring_if_it_fits(product, runtime, history, verify)
    if history.has_work or product.forced_tile:
        return Choice(chosen, plan)
    advice = _advise_more_memory(product, runtime, plan, verify) or _advise_emulation(product, plan)
    return Choice(chosen, replace(plan, advice=advice))


def _plan_rescoring_if_it_fits(product: Product, runtime: Runtime, history: History, verify: bool) -> Choice:
    """Do without rescoring, if the form can, where whole vectors do not fit or k is partly summed already."""
    plain_form = product.form.without_rescoring()
    if plain_form is None:
        return _plan_staged_if_faster(product, runtime, history, verify)
    if not history.summed_depth:
        with suppress(BudgetError):
            return _plan_staged_if_faster(product, runtime, history, verify)
    choice = _plan_staged_if_faster(replace(product, form=plain_form), runtime, history, verify)
    log.warning(
        "no entry is recomputed from whole vectors, so rounding may hide duplicates: give more memory"
    )
    return choice


def _plan_staged_if_faster(product: Product, runtime: Runtime, history: History, verify: bool) -> Choice:
    """Decode an expensive operand once, beside the result, where the plan would decode it over and over."""
    direct = _plan_scanned_if_faster(product, runtime, history, verify)
    plan = direct.plan
    result_store = product.form.destination.result_store
    is_long = plan.seconds >= TUNING.min_seconds_to_try_alternatives
    if not isinstance(plan, LocalPlan) or not is_long or not result_store:
        return direct
    assert isinstance(runtime, LocalRuntime)
    folder = result_store.temporary_location("")
    staging = staged(product, plan, runtime.hardware, folder) if isinstance(folder, Path) else None
    if not staging or staging.nbytes + plan.bytes_written > (result_store.free_bytes() or 0):
        return direct
    with suppress(BudgetError):
        chosen, from_copies = _plan_scanned_if_faster(staging.product, runtime, history, verify)
        seconds = from_copies.seconds + staging.seconds_to_copy
        if seconds < staging.seconds_without:
            return Choice(chosen, replace(from_copies, seconds=seconds, decoded_bytes=staging.nbytes))
    return direct


def _plan_scanned_if_faster(product: Product, runtime: Runtime, history: History, verify: bool) -> Choice:
    """Scan in the cheapest arithmetic that the devices have, if the form allows and the plan gains by it.

    The answer is the same either way, so unfinished work need not keep its choice.
    """
    plain = _plan_triangular_if_faster(product, runtime, history, verify)
    local = plain.plan.task_plan if isinstance(plain.plan, ClusterPlan) else plain.plan
    assert isinstance(local, LocalPlan)
    lane = local.machine.fastest
    units = [TUNING.forced_scan] if TUNING.forced_scan else lane.rates
    scans = [scanned for unit, scanned in plain.product.scanned().items() if unit in units]
    if not scans or history.summed_depth:
        return plain
    # The arithmetics are compared in the tiles that were just planned, so that only one more plan is made.
    step = local.tile[0], len(product.region.depth), local.tile[2], lane
    scanned = min(scans, key=lambda each: each.kernel.step_seconds(*step))
    working_seconds = plain.plan.seconds - local.machine.startup_seconds
    least_saving = max(_MIN_SECONDS_SAVED_BY_SCAN, _MIN_SHARE_SAVED_BY_SCAN * working_seconds)
    if working_seconds < least_saving and not TUNING.forced_scan:
        return plain
    with suppress(BudgetError):
        plan = _plan_or_shortfall(scanned, runtime, history, verify)
        if isinstance(plan, Plan) and (
            TUNING.forced_scan or plan.seconds <= plain.plan.seconds - least_saving
        ):
            return Choice(scanned, plan)
    return plain


def _plan_triangular_if_faster(product: Product, runtime: Runtime, history: History, verify: bool) -> Choice:
    """Compute one triangle of C where that is enough and fits. Unfinished work keeps its choice.

    `history.triangle` is that choice, or None if no run has begun. All of C is planned as well only where the
    triangle looks costly: it holds more, and is slow or holds over half of the budget.
    """
    triangular = product.on_triangle() if history.triangle is not False else None
    if triangular is None:
        return Choice(product, _plan_or_refuse(product, runtime, history, verify))
    # A triangle's tiles must be square, which forced chunks can make very large. Its writer may hold more.
    budget = runtime.budget.total_bytes
    holds_more = triangular.held_bytes(budget) > product.held_bytes(budget)
    may_not_fit = product.needs.chunks or holds_more
    if history.triangle or not may_not_fit:
        return Choice(triangular, _plan_or_refuse(triangular, runtime, history, verify))
    with suppress(BudgetError):
        plan = _plan_or_shortfall(triangular, runtime, history, verify)
        if isinstance(plan, Plan):
            # What is held may have left too little for the tiles, or take longer to keep than is saved.
            is_slow = not product.forced_tile and _is_far_from_floor(plan, margin=_MIN_GAIN_SECONDS)
            if holds_more and (is_slow or 2 * triangular.held_bytes(budget) > budget):
                whole = _plan_or_shortfall(product, runtime, history, verify)
                if isinstance(whole, Plan) and whole.seconds < plan.seconds:
                    return Choice(product, whole)
            return Choice(triangular, plan)
    return Choice(product, _plan_or_refuse(product, runtime, history, verify))


class _Shortfall(NamedTuple):
    """A host budget that is too small."""

    budget: int
    needed: int  # by an estimate, which may be too low
    hint: str  # what it is too small for, as a part of a sentence


def _plan_or_refuse(product: Product, runtime: Runtime, history: History, verify: bool) -> Plan:
    """Plan a product, or refuse it and name a host budget with which every stage works."""
    outcome = _plan_or_shortfall(product, runtime, history, verify)
    if isinstance(outcome, Plan):
        return outcome
    least = _least_working_budget(product, runtime, history, verify, outcome)
    hint = outcome.hint
    # The result is blamed if it would take over half of the budget.
    if not product.needs.on_disk and 2 * product.needs.held_bytes(least) > min(least, outcome.budget):
        hint += f"{' and' if hint else ''} to hold the result, unless you give an out path"
    raise BudgetError(
        f"host_memory is {format_bytes(outcome.budget)}, which is too small{hint}: "
        f"the least that works is {format_bytes(least)}"
    )


def _least_working_budget(
    product: Product, runtime: Runtime, history: History, verify: bool, shortfall: _Shortfall
) -> int:
    """Try rising estimates until one can be planned. A cluster's budgets cannot be tried, so one must do."""
    if not isinstance(runtime, LocalRuntime):
        return round_up_bytes(shortfall.needed)
    while True:
        budget = round_up_bytes(max(shortfall.needed, shortfall.budget + 1))
        outcome = _plan_or_shortfall(product, runtime.with_budget(budget), history, verify)
        if isinstance(outcome, Plan):
            return budget
        shortfall = outcome


def _plan_or_shortfall(
    product: Product, runtime: Runtime, history: History, verify: bool
) -> Plan | _Shortfall:
    """Plan a product, or estimate the host budget that it would need to be computed and verified."""

    def verifying_bytes(chunks: tuple[int, int]) -> int:
        return product.form.checking_bytes(product.claim(1), chunks) if verify else 0

    def taken_from(budget: int) -> int:
        """Return what is not free for buffers. It grows with the budget."""
        return runtime.budget.reserved_bytes + product.held_bytes(budget)

    try:
        plan = runtime.plan(product, history)
        budget = plan.host_budget
        buffer_bytes = verifying_bytes(plan.chunks)
        if buffer_bytes + taken_from(budget) <= budget:
            return plan
        hint = " to verify the result"
    except HostBudgetError as error:
        budget = runtime.budget.total_bytes
        buffer_bytes = max(error.buffer_bytes, verifying_bytes(product.needs.chunks or (1, 1)))
        hint = error.hint
    if verify:
        # Chunks grow with the budget, to a twelfth of it, and a few copies of one are held while it is read.
        buffer_bytes *= 2
    needed = buffer_bytes
    # What is taken grows with the budget, so the budget is raised until it covers both. The extra 1% ends
    # this in a few rounds.
    while needed < (total := buffer_bytes + taken_from(needed)):
        needed = total + total // 100
    return _Shortfall(budget, needed, hint)


def _is_far_from_floor(plan: Plan, min_seconds: float = 0, margin: float = 0) -> bool:
    """Tell whether a plan takes `min_seconds`, and another could take half as long, start-up aside.

    The *floor* is the time with unlimited memory and no overheads. The plan must exceed twice that by
    `margin`. A cluster's plan has no floor, and is judged by its length alone.
    """
    if not isinstance(plan, LocalPlan):
        return plan.seconds >= max(min_seconds, margin)
    floor = floor_seconds(plan.problem, plan.machine)
    return plan.seconds - plan.machine.startup_seconds >= max(min_seconds, 2 * floor + margin)


def _advise_more_memory(product: Product, runtime: Runtime, plan: Plan, verify: bool) -> str:
    """Name the smallest of some larger host budgets that would halve the time, if any would."""
    min_seconds = 2 * TUNING.min_seconds_to_try_alternatives
    if not isinstance(runtime, LocalRuntime) or not _is_far_from_floor(plan, min_seconds):
        return ""
    advice = ""
    # From the largest budget down, for as long as the time is still halved.
    for factor in reversed(TUNING.larger_budget_factors):
        budget = round_up_bytes(factor * runtime.budget.total_bytes)
        with suppress(BudgetError):
            roomier = runtime.with_budget(budget)
            seconds = _plan_staged_if_faster(product, roomier, History(), verify).plan.seconds
            if 2 * seconds > plan.seconds:
                break
            advice = _word_advice(f"a host_memory of {format_bytes(budget)}", seconds, plan)
    return advice


def _advise_emulation(product: Product, plan: Plan) -> str:
    """Suggest emulated float64 if it would be much faster.

    It is priced in this plan's tiles, since a second search would hold up the run.

    Emulation builds float64 products from several in narrower types, which many GPUs multiply far faster.
    """
    kernel = emulated_variant(product.kernel)
    local = plan.task_plan if isinstance(plan, ClusterPlan) else plan
    is_long = plan.seconds >= TUNING.min_seconds_to_try_alternatives
    if not kernel or not isinstance(local, LocalPlan) or not is_long:
        return ""
    seconds = plan.seconds * (1 - local.seconds_saved_by(kernel) / local.seconds)
    if TUNING.min_speedup_to_suggest_emulation * seconds > plan.seconds:
        return ""
    return _word_advice(f"precision {kernel.arithmetic.precision!r}, which is as accurate", seconds, plan)


def _word_advice(change: str, seconds: float, plan: Plan) -> str:
    return (
        f"with {change}, this would take about {format_seconds(seconds)} "
        f"instead of {format_seconds(plan.seconds)}"
    )
