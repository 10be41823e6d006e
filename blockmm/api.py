"""Define the public functions.

Each checks its keywords by passing `locals()` to `Options.parse`. `matmul`, `topk` and `threshold` then
describe the job as a `Product` and execute it. They differ only in the product's form, which decides what is
kept of the result. The others hand over to a module in algorithms/.
"""

import difflib
import inspect
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from blockmm.algorithms.chain import Chain
from blockmm.algorithms.lazy_operands import is_lazy_product
from blockmm.algorithms.one_matrix import selecting_product
from blockmm.algorithms.pass_setup import open_two_dimensional
from blockmm.algorithms.svd.driver import Svd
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
from blockmm.planning.gpus import describe_machine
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
from blockmm.verification.report import Verification

if TYPE_CHECKING:
    from blockmm.algorithms.operator import Operator

Location = str | os.PathLike[str]
P = ParamSpec("P")
R = TypeVar("R")


def _public(function: Callable[P, R]) -> Callable[P, R]:
    """Add its options' help to a function's docstring, and suggest a keyword in place of a misspelt one."""
    name = function.__name__
    parameters = inspect.signature(function).parameters

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        if unknown := [keyword for keyword in keywords if keyword not in parameters]:
            similar = difflib.get_close_matches(unknown[0], parameters, n=1)
            hint = f". Did you mean {similar[0]!r}?" if similar else ""
            raise TypeError(f"{name}() got an unexpected keyword argument {unknown[0]!r}{hint}")
        return function(*arguments, **keywords)

    option_lines = (f"    {option}: {declared.help}" for option, declared in options_of(name).items())
    call.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Options:", *option_lines])
    return call


def open_runtime(options: Options, machine: str | None = None) -> AbstractContextManager[Runtime]:
    """Open the runtime that the options ask for: a Dask cluster, or else this machine.

    `machine` names an imaginary machine to plan for, such as "10xRTX3080".
    """
    if options.client is None:
        imaginary = describe_machine(machine) if machine else None
        return nullcontext(LocalRuntime(Hardware(options, imaginary)))
    from blockmm.cluster.runtime import connected

    return connected(options)


def _select(a: object, b: object, out: object, options: Options, form: Callable[..., Form]) -> Any:
    """Run `topk` or `threshold`, whose result may also be written as a table."""
    if not is_table(out):
        return run(selecting_product(a, b, out, options, form), options)
    with open_runtime(options) as runtime:
        return tabulate(partial(selecting_product, a, b, options=options, form=form), out, runtime, options)


def run(product: Product, options: Options) -> Any:
    """Compute a product where the options say."""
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

    Either may be a lazy product, such as a map of `x.pairwise()`, which is not stored if the other is thin.
    """
    options = Options.parse(locals())
    if is_lazy_product(a) or is_lazy_product(b):
        with open_runtime(options) as runtime:
            return Chain.of_two(a, b, out, runtime, options).run_as_matmul()
    result: Result = run(Product.of(a, b, out, options, partial(DenseForm.of, options=options)), options)
    return result


@_public
def topk(
    a: object,
    b: object = None,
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
    """Find the `k` largest entries of each row of `a @ b`, sorted, and their columns.

    With `metric="euclidean"` it finds the smallest distances instead. `exclude_self` never chooses the
    diagonal or, if `a` is a subset of the corpus, the query itself. `absolute` compares magnitudes. `out` is
    the path or URL of a zarr group, a .csv, .tsv or .parquet file, or None.

    Without `b`, it searches the one matrix `a`, which may be stored or a lazy product. It then keeps the
    largest entries, or the least of `x.pairwise()`'s unmapped distances, and NaN marks those to leave out.
    """
    options = Options.parse(locals())
    form = partial(TopKForm.of, k=k, exclude_self=exclude_self, absolute=absolute)
    result: TopK = _select(a, b, out, options, form)
    return result


@_public
def threshold(
    a: object,
    b: object = None,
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
    """Find the entries of `a @ b` that are at least `minimum`, or the distances that are at most `maximum`.

    `absolute` compares magnitudes, and `upper` keeps only entries above the diagonal or, for two subsets
    of one matrix, the pairs whose second vector comes later in it. `out`, and one matrix without `b`,
    are as in `topk`.
    """
    options = Options.parse(locals())
    form = partial(ThresholdForm.of, minimum=minimum, maximum=maximum, absolute=absolute, upper=upper)
    result: Entries = _select(a, b, out, options, form)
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
    """Multiply `matrices` in the order that takes the least arithmetic. `out` is as in `matmul`."""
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
    trace: Location | None = None,
) -> "Operator":
    """Wrap `x` as a `scipy.sparse.linalg.LinearOperator`, which caches as much of it as the budgets allow.

    `x` is whatever `open_matrix` takes. `gram(v)` gives Aᴴ (A v) in one read of A. Use it in a `with`
    block, or `close` it, to free its memory and its GPUs, and to write any trace.

    Of a lazy product it caches the operands, and computes the entries again for each vector. Where reading
    them would be quicker, it stores them once instead, and gives a notice.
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
    trace: Location | None = None,
) -> Factors:
    """Find the `k` largest singular values of `x` and their vectors: `x ≈ u * s @ vt`.

    It stops when each residual is under `tol` times its value; the default makes the values right to about
    rounding. `seed` fixes the starting block. `out` is the path or URL of a zarr group, or None.

    Of a standardised matrix this is PCA, and the result has its `mean`, `scale` and
    `explained_variance_ratio`.
    """
    options = Options.parse(locals())
    matrix = open_two_dimensional(x)
    with open_runtime(options) as runtime:
        return Svd(matrix, out, k, tol, seed, runtime, options).run()


@_public
def plan(
    a: object,
    b: object = None,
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
    """Return the plan that `matmul` would follow, without computing anything.

    Only headers are read, and a sample of a large input to time its storage. Given `k`, this plans `topk`
    instead, and given `minimum` or `maximum` it plans `threshold`. Those take `exclude_self`, `absolute` and
    `upper` as usual, and one matrix without `b`.

    An operand may be a description such as "70711x70711:float32", and `machine` one such as "10xRTX3080".
    Without `out`, the plan is for a zarr result.
    """
    options = Options.parse(locals())
    is_topk = k is not None
    is_threshold = minimum is not None or maximum is not None
    is_selection = is_topk or is_threshold
    if is_topk and is_threshold:
        raise InputError("k plans topk and minimum plans threshold: give one of them")
    if b is None and not is_selection:
        raise InputError("give b to plan a product, or k, minimum or maximum to plan a search of one matrix")
    if machine and (options.devices or options.client):
        raise InputError("machine stands in for the devices and the cluster: leave those out")
    if is_selection:
        _refuse_dense_options(options)
    is_ignored = {
        "exclude_self": exclude_self and not is_topk,
        "trace": bool(trace),
        "absolute": absolute and not is_selection,
        "upper": upper and not is_threshold,
    }
    for name in is_ignored:
        if is_ignored[name]:
            log.warning("%s does not apply to this plan, and is ignored", name)

    form: Callable[..., Form]
    if is_topk:
        form = partial(TopKForm.of, k=k, exclude_self=exclude_self, absolute=absolute)
    elif is_threshold:
        form = partial(ThresholdForm.of, minimum=minimum, maximum=maximum, absolute=absolute, upper=upper)
    else:
        form = partial(DenseForm.of, options=options)
    # A table is made from a zarr result, so that is what gets planned.
    if out is None or (is_selection and is_table(out)):
        out = "result.zarr"
    if not is_selection and (is_lazy_product(a) or is_lazy_product(b)):
        with open_runtime(options, machine) as runtime:
            return Chain.of_two(described(a), described(b), out, runtime, options).plan().merged()
    make_product = selecting_product if is_selection else Product.of
    product = make_product(described(a), None if b is None else described(b), out, options, form)
    with open_runtime(options, machine) as runtime:
        # An empty history plans the whole product, whatever an earlier run may have finished.
        _, decided = choose_plan(product, runtime, History(), options.verify)
    if isinstance(decided, LocalPlan) and log.isEnabledFor(logging.INFO):
        for rival in runners_up(decided):
            log.info("runner-up: %s", rival)
    return decided


def _refuse_dense_options(options: Options) -> None:
    """Raise `InputError` if an option is set that `matmul` takes and the selections do not."""
    for name in options_of("plan").keys() - options_of("topk").keys():
        if getattr(options, name) != getattr(Options, name):
            raise InputError(f"{name} is for matmul, and k or minimum plans a selection: leave it out")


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

    A result that blockmm wrote records the options that it was made with. For another tool's result, give
    `precision` and `strassen` unless it is a classical product in full precision.
    """
    arguments = dict(locals())
    provenance = provenance_of(c)
    options = options_for(provenance, arguments)
    with open_runtime(options) as runtime:
        return verify_result(a, b, c, provenance, runtime, options)
