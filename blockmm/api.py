"""The public functions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

from blockmm import arguments
from blockmm.calls import Chain, execute, executor_for
from blockmm.dtypes import as_dtype, widened
from blockmm.errors import InputError
from blockmm.kernels.choice import require_known_mode
from blockmm.operations.freivalds import Making, Verification, check_product
from blockmm.options import DenseOptions, MatmulOptions, PairOptions, VerifyOptions, require_known
from blockmm.planning.plan import Plan
from blockmm.results import Entries, Result, TopK
from blockmm.sinks.journal import History
from blockmm.sources.imagined import imagined
from blockmm.sources.matrix import Matrix
from blockmm.sources.opening import open_matrix
from blockmm.units import format_shape


def matmul(a: object, b: object, out: object = None, **options: Unpack[MatmulOptions]) -> Result:
    """Compute `a @ b`, within memory budgets, on every idle GPU or else on the CPU.

    `a` and `b` are whatever `open_matrix` takes. `out` is the path or URL of a zarr array, a path that
    ends in .npy, an array or tensor to fill, or None for a new array. A stored result appears only once it
    is complete, and a run that was cut short goes on where it stopped.
    """
    require_known(options, MatmulOptions, "matmul")
    order = arguments.dense_order(arguments.pair_of(a, b, options), out, options)
    array, plan, stats = execute(order, options)
    return Result(plan, stats, order.sink.place.location, array, order.provenance({}, plan))


def topk(
    a: object,
    b: object,
    out: object = None,
    *,
    k: int,
    exclude_self: bool = False,
    **options: Unpack[PairOptions],
) -> TopK:
    """The `k` largest entries of each row of `a @ b`, sorted, and their columns."""
    require_known(options, PairOptions, "topk")
    order = arguments.topk_order(arguments.pair_of(a, b, options), out, options, k, exclude_self)
    arrays, plan, stats = execute(order, options)
    return TopK(plan, stats, order.sink.place.location, **arrays)


def threshold(
    a: object,
    b: object,
    out: object = None,
    *,
    minimum: float,
    absolute: bool = False,
    upper: bool = False,
    **options: Unpack[PairOptions],
) -> Entries:
    """The entries of `a @ b` that reach `minimum`. `upper` keeps only those above the diagonal."""
    require_known(options, PairOptions, "threshold")
    order = arguments.threshold_order(
        arguments.pair_of(a, b, options), out, options, minimum, absolute, upper
    )
    arrays, plan, stats = execute(order, options)
    return Entries(plan, stats, order.sink.place.location, order.job.whole.box.shape, **arrays)


def chain(matrices: Sequence[object], out: object = None, **options: Unpack[DenseOptions]) -> Result:
    """The product of several matrices, in the order that takes the least arithmetic."""
    require_known(options, DenseOptions, "chain")
    if not isinstance(matrices, list | tuple) or len(matrices) < 2:
        raise InputError("chain takes a list of two or more matrices")
    return Chain([open_matrix(matrix) for matrix in matrices], out, options).run()


def plan(
    a: object,
    b: object,
    out: object = None,
    *,
    machine: str | None = None,
    k: int | None = None,
    minimum: float | None = None,
    exclude_self: bool = False,
    absolute: bool = False,
    upper: bool = False,
    **options: Unpack[MatmulOptions],
) -> Plan:
    """What `matmul` would do; or `topk`, given `k`; or `threshold`, given `minimum`. Only headers are read.

    An operand may be a description such as "70711x70711:float32", and `machine` one such as "10xRTX3080".
    Without `out`, the plan is for a zarr result.
    """
    require_known(options, MatmulOptions if k is None and minimum is None else PairOptions, "plan")
    if k is not None and minimum is not None:
        raise InputError("k plans topk and minimum plans threshold: give one of them")
    if machine and (options.get("devices") or options.get("client")):
        raise InputError("machine stands in for the devices and the cluster: leave those out")
    pair = arguments.pair_of(imagined(a), imagined(b), options)
    out = "result.zarr" if out is None else out
    if k is not None:
        order = arguments.topk_order(pair, out, options, k, exclude_self)
    elif minimum is not None:
        order = arguments.threshold_order(pair, out, options, minimum, absolute, upper)
    else:
        order = arguments.dense_order(pair, out, options)
    with executor_for(options, imagined_machine=machine) as executor:
        return executor.plan(order, History())


def verify(a: object, b: object, c: object, **options: Unpack[VerifyOptions]) -> Verification:
    """Check in O(n²) that `c` is the product, or raise `VerificationError`.

    A result of blockmm's says how it was made. For another tool's, give `precision` and `strassen` if
    it was not computed in full.
    """
    require_known(options, VerifyOptions, "verify")
    made = arguments.provenance_of(c)
    recorded: dict[str, Any] = {
        name: made[name] for name in ("metric", "precision", "strassen") if name in made
    }
    recorded |= {name: complex(made[name]) for name in ("alpha", "beta") if name in made}
    settings: dict[str, Any] = recorded | dict(options)
    precision, strassen = settings.get("precision", "full"), settings.get("strassen", 0)
    require_known_mode(precision, strassen)
    result = open_matrix(c)
    pair = arguments.pair_of(a, b, settings | {"dtype": "float64"})
    if result.shape != pair.shape.shape:
        raise InputError(
            f"C is {format_shape(result.shape)}, and the product {format_shape(pair.shape.shape)}"
        )
    if result.is_vector:
        result = Matrix(result.source, transposed=pair.shape.kept[0])
    if made.get("addend") and options.get("addend") is None:
        raise InputError(f"{result.source.name} was made with an addend: give it here too")
    epilogue = replace(arguments.epilogue_of(pair, settings, None), dtype=result.dtype)
    summed = as_dtype(made["summed_in"]) if made else widened(result.dtype)
    making = Making(summed, precision, strassen, made.get("longest_sum", Making.assumed_sum(pair.a.sides[1])))
    memory = arguments.resources_of(options).host_budget()
    for source in {id(m.source): m.source for m in (pair.a, pair.b, result, epilogue.addend) if m}.values():
        source.prepare(memory)
        memory -= source.resident_bytes
    return check_product(pair.a, pair.b, result, epilogue, making, memory)
