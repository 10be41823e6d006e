"""Check a call's arguments, and resolve them into an order."""

import math
import numbers
import operator
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blockmm.dtypes import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    DType,
    as_dtype,
    is_exact,
    native_numeric,
    product_dtype,
)
from blockmm.errors import InputError, quoted
from blockmm.kernels.base import Kernel
from blockmm.kernels.choice import choose_kernel
from blockmm.kernels.selection import AtLeast, Everything, Largest
from blockmm.operations.order import Epilogue, Order
from blockmm.operations.resources import Resources
from blockmm.operations.run import Conduct
from blockmm.remote import is_url
from blockmm.results import Result
from blockmm.scheduler.job import Job
from blockmm.sinks.base import Sink
from blockmm.sinks.bucket import Bucket
from blockmm.sinks.dense import ArraySink, NpySink, ResultShape, ZarrSink
from blockmm.sinks.folder import Folder
from blockmm.sinks.place import MemoryPlace, Place, Provenance
from blockmm.sinks.selected import AtLeastSink, LargestSink
from blockmm.sinks.zarr_array import Encoding
from blockmm.sources.matrix import Matrix
from blockmm.sources.opening import open_matrix
from blockmm.sources.standardized import standardized
from blockmm.units import format_shape

_ZARR_OPTIONS = ("chunks", "compressor", "zarr_format")
_UNWRITTEN_SUFFIXES = {
    ".h5",
    ".hdf5",
    ".nc",
    ".npz",
    ".mat",
    ".pt",
    ".safetensors",
    ".csv",
    ".txt",
    ".parquet",
    ".zip",
}


class Pair(NamedTuple):
    """Two operands as matrices that can be multiplied."""

    a: Matrix
    b: Matrix
    shape: ResultShape


def resources_of(options: Any, **more: Any) -> Resources:
    return Resources(options.get("devices"), options.get("device_memory"), options.get("host_memory"), **more)


def conduct_of(options: Any) -> Conduct:
    trace = Path(options["trace"]).expanduser() if options.get("trace") else None
    if trace and (trace.is_dir() or not trace.absolute().parent.is_dir()):
        raise InputError(
            f"the trace cannot be written to {quoted(trace)}: name a file in a folder that exists"
        )
    if trace and trace.is_file() and trace.stat().st_size:
        with trace.open("rb") as file:
            if not file.read(16).startswith(b'{"traceEvents"'):
                raise InputError(
                    f"the trace would replace {quoted(trace)}, which is not a trace: choose another name"
                )
    return Conduct(
        bool(options.get("overwrite")), bool(options.get("verify")), options.get("progress"), trace
    )


def pair_of(a: object, b: object, options: Any) -> Pair:
    left, right = open_matrix(a), open_matrix(b)
    left, right = (
        m.T if options.get(flag) else m for m, flag in ((left, "transpose_a"), (right, "transpose_b"))
    )
    if left.shape[-1] != right.shape[0]:
        could_transpose = len(right.shape) == 2 and left.shape[-1] == right.shape[1]
        hint = "; transpose_b (--transpose-b) would make them" if could_transpose else ""
        raise InputError(
            f"A is {format_shape(left.shape)} ({left.source.name}) and B is {format_shape(right.shape)} "
            f"({right.source.name}): A's columns must match B's rows{hint}"
        )
    kept = not left.is_vector, not right.is_vector
    left = replace(left, is_vector=False)
    right = replace(right, transposed=right.transposed or right.is_vector, is_vector=False)
    metric = options.get("metric", "dot")
    if metric not in ("dot", "cosine", "correlation"):
        raise InputError(f"metric is {metric!r}: give 'dot', 'cosine' or 'correlation'")
    if metric != "dot":
        dtype = FLOAT64 if str(asked_dtype(options)) == "float64" else FLOAT32
        left, right = (standardized(m, axis, kind=metric, dtype=dtype) for m, axis in ((left, 1), (right, 0)))
    if left.source.identity == right.source.identity:
        right = replace(right, source=left.source)
    return Pair(left, right, ResultShape((left.sides[0], right.sides[1]), kept))


def asked_dtype(options: Any) -> DType | None:
    if options.get("dtype") is None:
        return None
    dtype = native_numeric(as_dtype(options["dtype"]), "dtype")
    if dtype == BFLOAT16 or dtype.kind == "b":
        raise InputError(
            f"a result cannot be {dtype}: ask for an integer, float or complex type that NumPy has"
        )
    return dtype


def _factor(options: Any, name: str) -> complex:
    """As the plainest Python number that equals it."""
    value = options.get(name, 1)
    if not isinstance(value, numbers.Number | np.bool_) or not np.isfinite(number := complex(value)):  # type: ignore[arg-type]
        raise InputError(f"{name} is {value!r}: give a finite number")
    if number.imag:
        return number
    is_whole = number.real.is_integer() and abs(number.real) < 2**63
    return int(value.real) if is_whole else number.real  # type: ignore[union-attr]


def epilogue_of(pair: Pair, options: Any, asked: DType | None) -> Epilogue:
    alpha, beta = _factor(options, "alpha"), _factor(options, "beta")
    addend = None if options.get("addend") is None else open_matrix(options["addend"])
    if addend is None and beta not in (0, 1):
        raise InputError("beta scales the addend, and there is none: give one, or leave beta out")
    if addend and addend.shape != pair.shape.shape:
        raise InputError(
            f"the addend is {format_shape(addend.shape)}, and the product {format_shape(pair.shape.shape)}"
        )
    if addend and addend.is_vector:
        addend = Matrix(addend.source, transposed=pair.shape.kept[0])
    if not beta:
        addend, beta = None, 1

    natural = product_dtype(pair.a.dtype, pair.b.dtype, *([addend.dtype] if addend else []))
    if isinstance(alpha + beta, complex):
        natural = product_dtype(FLOAT64 if is_exact(natural) else natural, np.dtype(np.complex64))
    elif is_exact(natural) and isinstance(alpha + beta, float):
        natural = FLOAT64
    elif options.get("precision", "full") != "full" and natural == FLOAT64:
        natural = FLOAT32
    if asked and not np.can_cast(natural, asked, "same_kind") and not (is_exact(natural) and is_exact(asked)):
        raise InputError(f"dtype {asked} cannot hold this product: leave it out to get {natural}")
    return Epilogue(asked or natural, alpha, beta, addend)


def kernel_of(pair: Pair, options: Any, asked: DType | None, result: DType) -> Kernel:
    a, b = pair.a.dtype, pair.b.dtype
    summed = result
    if asked is None and is_exact(product_dtype(a, b)):
        summed = product_dtype(a, b)
    elif result.kind == "c" and product_dtype(a, b).kind != "c":
        summed = np.finfo(result).dtype
    elif asked is None and options.get("precision", "full") != "full":
        summed = product_dtype(a, b)
    return choose_kernel(a, b, summed, options.get("precision", "full"), options.get("strassen", 0))


def _sides(value: Any, count: int, option: str, meaning: str) -> tuple[int, ...]:
    try:
        sides = tuple(map(operator.index, value))
    except TypeError:
        sides = ()
    if len(sides) != count or any(side < 1 for side in sides):
        raise InputError(f"{option} is {value!r}: give {count} positive ints, {meaning}")
    return sides


def _order(job: Job, epilogue: Epilogue, sink: Sink, options: Any, **selecting: Any) -> Order:
    numbers = {
        "dtype": sink.dtype.name,
        "summed_in": job.kernel.accumulator_dtype.name,
        "precision": job.kernel.precision,
        "strassen": job.kernel.strassen_levels,
        "metric": options.get("metric", "dot"),
        "alpha": repr(epilogue.alpha),
        "beta": repr(epilogue.beta),
        "addend": epilogue.addend is not None,
        "triangle": job.triangle,
    }
    tile = None
    if options.get("tile") is not None:
        rows, depth, columns = _sides(options["tile"], 3, "tile", "(rows, depth, columns)")
        tile = rows, depth, columns
    return Order(job, epilogue, sink, numbers | selecting, tile)


def is_location(out: object) -> bool:
    return isinstance(out, str | os.PathLike)


def place_of(out: Any) -> Place:
    text = os.fsdecode(out)
    if not text or "\0" in text:
        raise InputError(f"out is {quoted(text)}: name a new file or folder")
    if Path(text).suffix.lower() in _UNWRITTEN_SUFFIXES:
        raise InputError(f"{quoted(text)} names a format that is not written: use .zarr or .npy")
    return Bucket(text) if is_url(text) else Folder(Path(text))


def provenance_of(result: Any) -> Provenance:
    """How blockmm made a result, if it did."""
    if isinstance(result, Result):
        return result.provenance
    if is_location(result):
        text = os.fsdecode(result)
        return (Bucket(text) if is_url(text) else Folder(Path(text))).provenance() or {}
    return dict(getattr(result, "attrs", {}).get("blockmm", {}))


def _is_npy(out: Any) -> bool:
    return os.fsdecode(out).lower().endswith(".npy")


def _encoding(options: Any) -> Encoding:
    compressor = options.get("compressor")
    return Encoding(None if compressor == "none" else compressor, options.get("zarr_format", 3))


def _refuse_zarr_options(options: Any, result: str) -> None:
    for name in _ZARR_OPTIONS:
        if options.get(name) is not None and (name, options[name]) != ("zarr_format", 3):
            raise InputError(f"{name} is for a zarr result, and this one is {result}: leave it out")


def dense_order(pair: Pair, out: Any, options: Any) -> Order:
    asked = asked_dtype(options)
    if out is not None and not is_location(out):
        asked = _target_dtype(out, pair.shape, asked)
    epilogue = epilogue_of(pair, options, asked)
    kernel = kernel_of(pair, options, asked, epilogue.dtype)
    job = Job(pair.a, pair.b, kernel, Everything(kernel.accumulator_bytes))
    order = _order(
        replace(job, triangle=job.is_gram),
        epilogue,
        _dense_sink(out, pair.shape, epilogue.dtype, options),
        options,
    )
    if out is not None and not is_location(out):
        _require_apart(out, order)
    return order


def _dense_sink(out: Any, shape: ResultShape, dtype: DType, options: Any) -> Sink:
    if not is_location(out):
        _refuse_zarr_options(options, "in memory")
        return ArraySink(shape, dtype, out)
    place = place_of(out)
    if _is_npy(out):
        _refuse_zarr_options(options, "a .npy file")
        if not isinstance(place, Folder):
            raise InputError(f"{place.name} is on an object store, where only zarr is written")
        return NpySink(place, shape, dtype)
    chunks = None
    if (asked := options.get("chunks")) is not None:
        count = len(shape.shape)
        given = iter(
            _sides([asked] * count if isinstance(asked, int) else asked, count, "chunks", "one for each side")
        )
        rows, columns = (
            min(next(given), side or 1) if kept else 1 for side, kept in zip(*shape, strict=True)
        )
        chunks = rows, columns
    return ZarrSink(place, shape, dtype, _encoding(options), chunks)


def _target_dtype(out: Any, shape: ResultShape, asked: DType | None) -> DType | None:
    is_tensor = isinstance(out, getattr(sys.modules.get("torch"), "Tensor", ()))
    if not is_tensor and not isinstance(out, np.ndarray):
        raise InputError(
            f"out is a {type(out).__name__}: give a path, a URL, a NumPy array or a torch tensor"
        )
    if tuple(out.shape) != shape.shape:
        raise InputError(
            f"out is {format_shape(tuple(out.shape))}, and the product {format_shape(shape.shape)}"
        )
    if out.requires_grad if is_tensor else not out.flags.writeable:
        raise InputError("out is read-only, or requires gradients: give one that may be written")
    dtype = asked_dtype({"dtype": out.dtype})
    if asked and asked != dtype:
        raise InputError(f"out holds {dtype}, and dtype is {asked}: leave dtype out")
    return dtype


def _require_apart(out: Any, order: Order) -> None:
    target = open_matrix(out.reshape(1) if not out.ndim else out).source
    for name, matrix in order.operands.items():
        if matrix.source.overlaps(target):
            raise InputError(
                f"out shares memory or a file with {name}, which it would overwrite: give another array"
            )


def _selecting(pair: Pair, out: Any, options: Any, room: int) -> tuple[Kernel, Epilogue, Place]:
    asked = asked_dtype(options)
    epilogue = epilogue_of(pair, options, asked)
    kernel = kernel_of(pair, options, asked, epilogue.dtype)
    if kernel.accumulator_dtype.kind == "c":
        raise InputError("complex entries have no order, so none can be selected")
    if epilogue.dtype != kernel.accumulator_dtype:
        raise InputError(
            f"entries are selected in {kernel.accumulator_dtype}, so dtype cannot be {epilogue.dtype}"
        )
    if out is None:
        _refuse_zarr_options(options, "in memory")
        return kernel, epilogue, MemoryPlace(room)
    if not is_location(out) or _is_npy(out):
        raise InputError("the result is several arrays: give the path of a zarr group as out, or none")
    return kernel, epilogue, place_of(out)


def topk_order(pair: Pair, out: Any, options: Any, k: Any, exclude_self: bool) -> Order:
    kernel, epilogue, place = _selecting(pair, out, options, sys.maxsize)
    most = pair.shape.sides[1] - bool(exclude_self)
    if not isinstance(k, int | np.integer) or isinstance(k, bool) or not 1 <= k <= most:
        raise InputError(
            f"k is {k!r}, and each row has {most:,} entries to choose from: give an int from 1 to that"
        )
    # One more is selected, in case the diagonal is among them.
    job = Job(pair.a, pair.b, kernel, Largest(kernel.accumulator_bytes, int(k) + bool(exclude_self)))
    sink = LargestSink(
        place, pair.shape.sides, epilogue.dtype, _encoding(options), int(k), bool(exclude_self)
    )
    return _order(job, epilogue, sink, options, k=int(k), exclude_self=bool(exclude_self))


def threshold_order(pair: Pair, out: Any, options: Any, minimum: Any, absolute: bool, upper: bool) -> Order:
    memory = resources_of(options).host_budget()
    kernel, epilogue, place = _selecting(pair, out, options, memory // 2)
    if not isinstance(minimum, numbers.Real) or math.isnan(minimum):
        raise InputError(f"minimum is {minimum!r}: give a number")
    minimum = int(minimum) if isinstance(minimum, numbers.Integral) else float(minimum)
    if upper and pair.shape.sides[0] != pair.shape.sides[1]:
        raise InputError(f"upper is for square products, and this one is {format_shape(pair.shape.sides)}")
    selection = AtLeast(kernel.accumulator_bytes, minimum, bool(absolute), None)
    job = Job(pair.a, pair.b, kernel, selection)
    if upper or job.is_gram:
        job = replace(job, selection=replace(selection, least_offset=int(bool(upper))), triangle=True)
    mirrors = job.triangle and not upper
    sink = AtLeastSink(place, pair.shape.sides, epilogue.dtype, _encoding(options), mirrors, memory)
    return _order(job, epilogue, sink, options, minimum=minimum, absolute=bool(absolute), upper=bool(upper))
