"""The public functions. Each parses its options, says what is wanted as a `Product`, and executes that."""

import difflib
import inspect
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from blockmm.algorithms.chain import Chain
from blockmm.algorithms.pass_setup import open_two_dimensional
from blockmm.algorithms.svd import Svd
from blockmm.algorithms.tabulate import tabulate
from blockmm.algorithms.verify import options_for, provenance_of, verify_result
from blockmm.errors import InputError, log
from blockmm.execute import execute
from blockmm.formats.opening import open_matrix
from blockmm.forms.base import Form
from blockmm.forms.dense import DenseForm
from blockmm.forms.threshold import ThresholdForm
from blockmm.forms.topk import TopKForm
from blockmm.matrix.described import described
from blockmm.options import Options, options_of
from blockmm.planning.machine import describe_machine
from blockmm.planning.plan import LocalPlan, Plan
from blockmm.planning.search import runners_up
from blockmm.product import Product
from blockmm.results.dense import Result
from blockmm.results.factors import Factors
from blockmm.results.selections import Entries, TopK
from blockmm.runtime.base import Runtime
from blockmm.runtime.hardware.discovery import Hardware
from blockmm.runtime.local import LocalRuntime
from blockmm.runtime.progress import ProgressOption
from blockmm.runtime.strategy import choose_plan
from blockmm.store.journal import History
from blockmm.store.opening import is_table
from blockmm.util.units import Budget
from blockmm.verification.freivalds import Verification

if TYPE_CHECKING:
    from blockmm.algorithms.operator import Operator

Location = str | os.PathLike[str]
P = ParamSpec("P")
R = TypeVar("R")


def _public(function: Callable[P, R]) -> Callable[P, R]:
    """Add its options' help to a function's docstring, and suggest a keyword in place of a misspelt one."""
    name, known = function.__name__, inspect.signature(function).parameters

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        for keyword in keywords.keys() - known.keys():
            hint = "".join(
                f". Did you mean {close!r}?" for close in difflib.get_close_matches(keyword, known, 1)
            )
            raise TypeError(f"{name}() got an unexpected keyword argument {keyword!r}{hint}")
        return function(*arguments, **keywords)

    lines = (f"    {option}: {declared.help}" for option, declared in options_of(name).items())
    call.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Options:", *lines])
    return call


def open_runtime(options: Options, machine: str | None = None) -> AbstractContextManager[Runtime]:
    if options.client is None:
        return nullcontext(LocalRuntime(Hardware(options, describe_machine(machine) if machine else None)))
    from blockmm.cluster.runtime import connected

    return connected(options)


def _select(a: object, b: object, out: object, options: Options, form: Callable[..., Form]) -> Any:
    if not is_table(out):
        return _run(a, b, out, options, form)
    with open_runtime(options) as runtime:
        return tabulate(partial(Product.of, a, b, options=options, form=form), out, runtime, options)


def _run(a: object, b: object, out: object, options: Options, form: Callable[..., Form]) -> Any:
    product = Product.of(a, b, out, options, form)
    with open_runtime(options) as runtime:
        return execute(product, runtime, options)


@_public
def matmul(
    a: object,
    b: object,
    out: object = None,
    *,
    devices: str | Sequence[object] | None = None,
    device_memory: Budget | None = None,
    host_memory: Budget | None = None,
    storage_rate: Budget | None = None,
    tile: tuple[int, int, int] | None = None,
    client: Any = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: str = "full",
    strassen: int = 0,
    dtype: Any = None,
    metric: str = "dot",
    alpha: complex = 1,
    beta: complex = 1,
    addend: object = None,
    chunks: int | tuple[int, ...] | None = None,
    compressor: Any = None,
    zarr_format: int = 3,
    overwrite: bool = False,
    verify: bool = False,
    trace: Location | None = None,
    progress: ProgressOption = None,
) -> Result:
    """Compute `a @ b`, within memory budgets, on every idle GPU or else on the CPU.

    `a` and `b` are whatever `open_matrix` takes. `out` is the path or URL of a zarr array, a path that
    ends in .npy, an array or tensor to fill, or None for a new array. A stored result appears only once it
    is complete, and a run that was cut short goes on where it stopped.
    """
    options = Options.parse(locals())
    result: Result = _run(a, b, out, options, partial(DenseForm.of, options=options))
    return result


@_public
def topk(
    a: object,
    b: object,
    out: object = None,
    *,
    k: int,
    exclude_self: bool = False,
    absolute: bool = False,
    devices: str | Sequence[object] | None = None,
    device_memory: Budget | None = None,
    host_memory: Budget | None = None,
    storage_rate: Budget | None = None,
    tile: tuple[int, int, int] | None = None,
    client: Any = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: str = "full",
    strassen: int = 0,
    dtype: Any = None,
    metric: str = "dot",
    compressor: Any = None,
    zarr_format: int = 3,
    overwrite: bool = False,
    verify: bool = False,
    trace: Location | None = None,
    progress: ProgressOption = None,
) -> TopK:
    """The `k` largest entries of each row of `a @ b`, sorted, and their columns; of distances, the least.

    `exclude_self` never chooses the diagonal or, for a slice of the corpus, the query itself. `absolute`
    compares magnitudes. `out` is the path or URL of a zarr group, a .csv, .tsv or .parquet file, or None.
    """
    result: TopK = _select(
        a,
        b,
        out,
        Options.parse(locals()),
        partial(TopKForm.of, k=k, exclude_self=exclude_self, absolute=absolute),
    )
    return result


@_public
def threshold(
    a: object,
    b: object,
    out: object = None,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    absolute: bool = False,
    upper: bool = False,
    devices: str | Sequence[object] | None = None,
    device_memory: Budget | None = None,
    host_memory: Budget | None = None,
    storage_rate: Budget | None = None,
    tile: tuple[int, int, int] | None = None,
    client: Any = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: str = "full",
    strassen: int = 0,
    dtype: Any = None,
    metric: str = "dot",
    compressor: Any = None,
    zarr_format: int = 3,
    overwrite: bool = False,
    verify: bool = False,
    trace: Location | None = None,
    progress: ProgressOption = None,
) -> Entries:
    """The entries of `a @ b` that reach `minimum`; or the distances of `maximum` at most.

    `absolute` compares magnitudes, and `upper` keeps only entries above the diagonal. `out` is as in
    `topk`.
    """
    options = Options.parse(locals())
    result: Entries = _select(
        a,
        b,
        out,
        options,
        partial(ThresholdForm.of, minimum=minimum, maximum=maximum, absolute=absolute, upper=upper),
    )
    return result


@_public
def chain(
    matrices: Sequence[object],
    out: object = None,
    *,
    devices: str | Sequence[object] | None = None,
    device_memory: Budget | None = None,
    host_memory: Budget | None = None,
    storage_rate: Budget | None = None,
    tile: tuple[int, int, int] | None = None,
    client: Any = None,
    precision: str = "full",
    strassen: int = 0,
    dtype: Any = None,
    alpha: complex = 1,
    beta: complex = 1,
    addend: object = None,
    chunks: int | tuple[int, ...] | None = None,
    compressor: Any = None,
    zarr_format: int = 3,
    overwrite: bool = False,
    verify: bool = False,
    trace: Location | None = None,
    progress: ProgressOption = None,
) -> Result:
    """The product of `matrices`, in the order that takes the least arithmetic. `out` is as in `matmul`."""
    options = Options.parse(locals())
    if not isinstance(matrices, list | tuple) or len(matrices) < 2:
        raise InputError("chain takes a list of two or more matrices")
    factors = [open_matrix(matrix) for matrix in matrices]
    with open_runtime(options) as runtime:
        return Chain(factors, out, runtime, options).run()


@_public
def operator(
    x: object,
    *,
    devices: str | Sequence[object] | None = None,
    device_memory: Budget | None = None,
    host_memory: Budget | None = None,
    storage_rate: Budget | None = None,
    precision: str = "full",
) -> "Operator":
    """`x` as a `scipy.sparse.linalg.LinearOperator`, which keeps as much of it as the budgets allow.

    `x` is whatever `open_matrix` takes. `gram(v)` gives Aᴴ (A v) in one read of A. Use it in a `with`
    block, or `close` it, to free its memory and its cards.
    """
    options = Options.parse(locals())
    from blockmm.algorithms.operator import Operator

    return Operator.of(open_two_dimensional(x), LocalRuntime(Hardware(options)), options)


@_public
def svd(
    x: object,
    out: object = None,
    *,
    k: int,
    tol: float | None = None,
    seed: int = 0,
    devices: str | Sequence[object] | None = None,
    device_memory: Budget | None = None,
    host_memory: Budget | None = None,
    storage_rate: Budget | None = None,
    client: Any = None,
    precision: str = "full",
    dtype: Any = None,
    compressor: Any = None,
    zarr_format: int = 3,
    overwrite: bool = False,
    progress: ProgressOption = None,
) -> Factors:
    """The `k` largest singular values of `x` and their vectors: `x ≈ u * s @ vt`.

    It stops when each residual is under `tol` times its value; the default makes the values right to about
    rounding. `seed` fixes the starting block. `out` is the path or URL of a zarr group, or None.
    """
    options, matrix = Options.parse(locals()), open_two_dimensional(x)
    with open_runtime(options) as runtime:
        return Svd(matrix, out, k, tol, seed, runtime, options).run()


@_public
def plan(
    a: object,
    b: object,
    out: object = None,
    *,
    machine: str | None = None,
    k: int | None = None,
    minimum: float | None = None,
    maximum: float | None = None,
    exclude_self: bool = False,
    absolute: bool = False,
    upper: bool = False,
    devices: str | Sequence[object] | None = None,
    device_memory: Budget | None = None,
    host_memory: Budget | None = None,
    storage_rate: Budget | None = None,
    tile: tuple[int, int, int] | None = None,
    client: Any = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: str = "full",
    strassen: int = 0,
    dtype: Any = None,
    metric: str = "dot",
    alpha: complex = 1,
    beta: complex = 1,
    addend: object = None,
    chunks: int | tuple[int, ...] | None = None,
    compressor: Any = None,
    zarr_format: int = 3,
    overwrite: bool = False,
    verify: bool = False,
    trace: Location | None = None,
    progress: ProgressOption = None,
) -> Plan:
    """What `matmul` would do. Only headers are read, and a sample of a large input, to time its storage.

    Given `k` it plans `topk`, and given `minimum` or `maximum`, `threshold`; with their `exclude_self`,
    `absolute` and `upper`.
    An operand may be a description such as "70711x70711:float32", and `machine` one such as "10xRTX3080".
    Without `out`, the plan is for a zarr result.
    """
    options = Options.parse(locals())
    has_bound = minimum is not None or maximum is not None
    if k is not None and has_bound:
        raise InputError("k plans topk and minimum plans threshold: give one of them")
    if machine and (options.devices or options.client):
        raise InputError("machine stands in for the devices and the cluster: leave those out")
    form: Callable[..., Form] = partial(DenseForm.of, options=options)
    if k is not None:
        form = partial(TopKForm.of, k=k, exclude_self=exclude_self, absolute=absolute)
    elif has_bound:
        form = partial(ThresholdForm.of, minimum=minimum, maximum=maximum, absolute=absolute, upper=upper)
    for name in options_of("plan").keys() - options_of("topk").keys():
        if (k is not None or has_bound) and getattr(options, name) != getattr(Options, name):
            raise InputError(f"{name} is for matmul, and k or minimum plans a selection: leave it out")
    unused = {"exclude_self": exclude_self and k is None, "trace": trace}
    for name, is_unused in (
        unused | {"absolute": absolute and k is None and not has_bound, "upper": upper and not has_bound}
    ).items():
        if is_unused:
            log.warning("%s does not apply to this plan, and is ignored", name)
    is_zarr = out is None or (is_table(out) and (k is not None or has_bound))
    product = Product.of(described(a), described(b), "result.zarr" if is_zarr else out, options, form)
    with open_runtime(options, machine) as runtime:
        _, decided = choose_plan(product, runtime, History(), options.verify)
    if isinstance(decided, LocalPlan) and log.isEnabledFor(logging.INFO):
        for rival in runners_up(decided):
            log.info("runner-up: %s", rival)
    return decided


@_public
def verify(
    a: object,
    b: object,
    c: object,
    *,
    host_memory: Budget | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: str | None = None,
    strassen: int | None = None,
    metric: str | None = None,
    alpha: complex | None = None,
    beta: complex | None = None,
    addend: object = None,
) -> Verification:
    """Check in O(n²) that `c` is the product of `a` and `b`, or raise `VerificationError`.

    A result of blockmm's says how it was made. For another tool's, give `precision` and `strassen` if
    it was not computed in full.
    """
    given, made = dict(locals()), provenance_of(c)
    options = options_for(made, given)
    with open_runtime(options) as runtime:
        return verify_result(a, b, c, made, runtime, options)
