"""Chooses how an SVD is computed: by Lanczos or the Gram product, and from the input or a staged copy of it.

To stage a view is to decode it once into a plain scratch file, by the rules of `runtime/staging.py`.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from blockmm.algorithms.svd.gram import GramMethod
from blockmm.algorithms.svd.oriented import OrientedMatrix
from blockmm.errors import BudgetError
from blockmm.formats.decoded import DecodedSource
from blockmm.matrix.transform_inputs import input_of_transform, with_input_of_transform
from blockmm.planning.cost import streaming_seconds
from blockmm.planning.svd import SvdPlan
from blockmm.runtime.local import LocalRuntime
from blockmm.runtime.passes.opening import parts_for_passes
from blockmm.runtime.staging import as_measured, is_worth_timing

# A copy takes room on the disk, and the passes are only a guess, so it must save a tenth of the time.
_MAX_SHARE_OF_TIME_WITH_COPY = 0.9


class Choice(NamedTuple):
    """A matrix whose passes are open, and the plan for it."""

    oriented: OrientedMatrix
    plan: SvdPlan


def choose_method(oriented: OrientedMatrix, may_transpose: bool, folder: object, free_bytes: int) -> Choice:
    """Open the passes and plan the quickest way. A copy of up to `free_bytes` may go in a local `folder`."""
    runtime = oriented.runtime
    budget = runtime.budget.total_bytes
    oriented.open_for_lanczos(may_transpose)
    passes = oriented.passes.plan
    gram_seconds = GramMethod(oriented).seconds()
    matrix = oriented.original
    # A last centring and scaling stays out of a copy, since devices apply it.
    transform_count = len(matrix.transforms) - (matrix.normalization is not None)
    view = input_of_transform(matrix, transform_count)
    if not isinstance(runtime, LocalRuntime) or parts_for_passes(matrix) or not is_worth_timing(view):
        return Choice(oriented, oriented.eigenproblem.plan(passes, budget, gram_seconds))

    # Both methods were priced at the rate of what is stored, but a subset or a map of it may be far slower.
    operand = as_measured(passes.problem.a, view, runtime.hardware, passes.machine)
    decoding_seconds = streaming_seconds(operand, view.nbytes, passes.machine)
    gram_seconds += decoding_seconds - streaming_seconds(passes.problem.a, view.nbytes, passes.machine)
    passes = replace(passes, problem=replace(passes.problem, a=operand))
    direct = Choice(oriented, oriented.eigenproblem.plan(passes, budget, gram_seconds))
    if not isinstance(folder, Path) or view.nbytes > free_bytes:
        return direct

    copy = DecodedSource(view, folder / "decoded")
    staged = oriented.reading(with_input_of_transform(matrix, transform_count, copy))
    with suppress(BudgetError):
        staged.open_for_lanczos(may_transpose)
        plan = staged.eigenproblem.plan(staged.passes.plan, budget, GramMethod(staged).seconds())
        if plan.seconds + decoding_seconds < _MAX_SHARE_OF_TIME_WITH_COPY * direct.plan.seconds:
            oriented.close()
            return Choice(staged, replace(plan, seconds=plan.seconds + decoding_seconds, is_staged=True))
        staged.close()
    return direct
