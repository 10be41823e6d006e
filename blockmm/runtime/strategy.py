"""Which of the equal ways to a product is taken: on one triangle, or from operands that are decoded once."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from blockmm.errors import BudgetError, HostBudgetError, log
from blockmm.formats.decoded import DecodedSource, spilling
from blockmm.kernels.advice import emulated_variant
from blockmm.matrix.queries import resident_bytes, stored_source
from blockmm.matrix.source import Source
from blockmm.planning.bound import floor_seconds
from blockmm.planning.cluster import ClusterPlan
from blockmm.planning.cost import streaming_seconds
from blockmm.planning.plan import LocalPlan, Plan
from blockmm.product import Product
from blockmm.runtime.base import Runtime
from blockmm.runtime.local import LocalRuntime
from blockmm.store.journal import History
from blockmm.util.geometry import SIDES
from blockmm.util.tuning import TUNING
from blockmm.util.units import format_bytes, format_seconds, round_up_bytes


def choose_plan(product: Product, runtime: Runtime, history: History, verify: bool) -> tuple[Product, Plan]:
    if (result_store := product.form.destination.result_store) and isinstance(runtime, LocalRuntime):
        product = product.with_stored(
            spilling(result_store.temporary_location(""), runtime.budget.total_bytes)
        )
    chosen, plan = _most_accurate(product, runtime, history, verify)
    if history.has_work or product.forced_tile:
        return chosen, plan
    advice = _more_memory(product, runtime, plan, verify) or _emulation(product, plan)
    return chosen, replace(plan, advice=advice)


def _most_accurate(
    product: Product, runtime: Runtime, history: History, verify: bool
) -> tuple[Product, Plan]:
    """A form that can do without whole vectors does so where they do not fit, or k is half summed."""
    form = product.form.without_rescoring()
    if form is None:
        return _quickest(product, runtime, history, verify)
    if not history.summed_depth:
        with suppress(BudgetError):
            return _quickest(product, runtime, history, verify)
    found = _quickest(replace(product, form=form), runtime, history, verify)
    log.warning(
        "no entry is recomputed from whole vectors, so rounding may hide duplicates: give more memory"
    )
    return found


def _is_far_from_floor(plan: Plan, least_seconds: float = 0.1) -> bool:
    """Whether another plan could take half as long. Start-up is the same for all."""
    if not isinstance(plan, LocalPlan):
        return plan.seconds >= least_seconds
    startup = plan.machine.startup_seconds
    return plan.seconds - startup >= max(least_seconds, 2 * floor_seconds(plan.problem, plan.machine))


def _more_memory(product: Product, runtime: Runtime, plan: Plan, verify: bool) -> str:
    if not isinstance(runtime, LocalRuntime) or not _is_far_from_floor(
        plan, 2 * TUNING.min_seconds_to_try_alternatives
    ):
        return ""
    advice = ""
    for factor in reversed(TUNING.larger_budget_factors):
        budget = round_up_bytes(factor * runtime.budget.total_bytes)
        with suppress(BudgetError):
            seconds = _quickest(product, runtime.with_budget(budget), History(), verify)[1].seconds
            if 2 * seconds > plan.seconds:
                break
            advice = _instead(f"a host_memory of {format_bytes(budget)}", seconds, plan)
    return advice


def _emulation(product: Product, plan: Plan) -> str:
    """Priced in this plan's tiles, since a second search would hold up the run."""
    kernel, local = (
        emulated_variant(product.kernel),
        plan.task_plan if isinstance(plan, ClusterPlan) else plan,
    )
    if (
        not kernel
        or not isinstance(local, LocalPlan)
        or plan.seconds < TUNING.min_seconds_to_try_alternatives
    ):
        return ""
    seconds = plan.seconds * (1 - local.seconds_saved_by(kernel) / local.seconds)
    if TUNING.min_speedup_to_suggest_emulation * seconds > plan.seconds:
        return ""
    return _instead(f"precision {kernel.arithmetic.precision!r}, which is as accurate", seconds, plan)


def _instead(change: str, seconds: float, plan: Plan) -> str:
    then, now = format_seconds(seconds), format_seconds(plan.seconds)
    return f"with {change}, this would take about {then} instead of {now}"


def _quickest(product: Product, runtime: Runtime, history: History, verify: bool) -> tuple[Product, Plan]:
    """Decode chunks once, beside the result, where the budget would have them decoded over and over."""
    direct = _on_least_of_c(product, runtime, history, verify)
    plan, result_store = direct[1], product.form.destination.result_store
    if (
        not isinstance(plan, LocalPlan)
        or plan.seconds < TUNING.min_seconds_to_try_alternatives
        or not result_store
    ):
        return direct
    decoding_seconds = {
        source: streaming_seconds(plan.problem.operand(side), source.nbytes, plan.machine)
        for side in SIDES
        if (source := stored_source(product.streamed(side))).layout.medium == "chunks"
        and not resident_bytes(source)
    }
    nbytes, folder = sum(source.nbytes for source in decoding_seconds), result_store.temporary_location("")
    if (
        not decoding_seconds
        or not isinstance(folder, Path)
        or nbytes + plan.bytes_written > (result_store.free_bytes() or 0)
    ):
        return direct
    copies: dict[Source, Source] = {
        source: DecodedSource(source, folder / f"decoded-{index}")
        for index, source in enumerate(decoding_seconds)
    }
    with suppress(BudgetError):
        decoded, other = _on_least_of_c(
            product.with_stored(lambda s: copies.get(s, s)), runtime, history, verify
        )
        seconds = other.seconds + sum(decoding_seconds.values())
        if seconds < plan.seconds:
            return decoded, replace(other, seconds=seconds, decoded_bytes=nbytes)
    return direct


def _on_least_of_c(
    product: Product, runtime: Runtime, history: History, verify: bool
) -> tuple[Product, Plan]:
    """One triangle where that is enough and fits the budgets. Unfinished work keeps its choice."""
    half = product.on_triangle() if history.triangle is not False else None
    # A triangle's tiles must be square, which unlike chunks can make very large. Its writer may hold more.
    budget = runtime.budget.total_bytes
    holds_more = half is not None and half.held_bytes(budget) > product.held_bytes(budget)
    if half and (product.needs.chunks or holds_more) and not history.triangle:
        with suppress(BudgetError):
            if isinstance(plan := _plan_or_shortfall(half, runtime, history, verify), Plan):
                # What is held may have left too little for the tiles, or take longer to keep than is saved.
                is_slow = not product.forced_tile and _is_far_from_floor(plan)
                is_in_doubt = holds_more and (is_slow or 2 * half.held_bytes(budget) > budget)
                rival = _plan_or_shortfall(product, runtime, history, verify) if is_in_doubt else None
                return (
                    (product, rival)
                    if isinstance(rival, Plan) and rival.seconds < plan.seconds
                    else (half, plan)
                )
        half = None
    return half or product, _plan_within_budget(half or product, runtime, history, verify)


class _Shortfall(NamedTuple):
    budget: int  # of host memory
    least: int  # by an estimate
    hint: str


def _plan_within_budget(product: Product, runtime: Runtime, history: History, verify: bool) -> Plan:
    """Or a refusal that names a host budget with which every stage works."""
    first = outcome = _plan_or_shortfall(product, runtime, history, verify)
    if isinstance(first, Plan):
        return first
    while isinstance(outcome, _Shortfall):
        least = round_up_bytes(outcome.least)
        if not isinstance(runtime, LocalRuntime):
            break
        least = max(least, round_up_bytes(outcome.budget + 1))
        outcome = _plan_or_shortfall(product, runtime.with_budget(least), history, verify)
    hint = first.hint
    if not product.needs.on_disk and 2 * product.needs.held_bytes(least) > min(least, first.budget):
        hint += f"{' and' if hint else ''} to hold the result, unless you give an out path"
    raise BudgetError(
        f"host_memory is {format_bytes(first.budget)}, which is too small{hint}: "
        f"the least that works is {format_bytes(least)}"
    )


def _plan_or_shortfall(
    product: Product, runtime: Runtime, history: History, verify: bool
) -> Plan | _Shortfall:
    def checking_bytes(chunks: tuple[int, int]) -> int:
        return product.form.checking_bytes(product.claim(1), chunks) if verify else 0

    try:
        plan = runtime.plan(product, history)
        needed, hint, budget = checking_bytes(plan.chunks), " to verify the result", plan.host_budget
        if needed + runtime.budget.reserved_bytes + product.held_bytes(budget) <= budget:
            return plan
    except HostBudgetError as error:
        needed = max(error.buffer_bytes, checking_bytes(product.needs.chunks or (1, 1)))
        hint, budget = error.hint, runtime.budget.total_bytes
    if verify:
        # Chunks grow with the budget, to a twelfth of it, and a few copies of one are held while it is read.
        needed *= 2
    least = needed
    while least < (total := needed + runtime.budget.reserved_bytes + product.held_bytes(least)):
        least = total + total // 100
    return _Shortfall(budget, least, hint)
