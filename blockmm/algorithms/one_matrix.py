"""Describe the job of giving one matrix, lazy or stored, a form of result."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from blockmm.errors import InputError
from blockmm.formats.opening import open_matrix
from blockmm.forms.base import Form, Sums
from blockmm.forms.mapped import MappedForm
from blockmm.lazy.factored import Factored, as_side_input, factored
from blockmm.matrix.matrix import Matrix
from blockmm.options import Options
from blockmm.product import Product
from blockmm.store.destination import Destination
from blockmm.util.dtypes import DType, is_bfloat16, product_dtype

MakeForm = Callable[[Sums, Destination], Form]


def fused_product(
    parts: Factored,
    out: object,
    options: Options,
    form: MakeForm,
    dtype: DType | None = None,
    masks_nan: bool = False,
) -> Product:
    """Return the product that hands a lazy matrix's entries to a form, a strip at a time, on the device.

    The form sees them as the sums of a plain product, of `dtype` if that is given. Of `options`, those that
    choose the arithmetic apply to the lazy product, and those that describe operands or a result do not.
    """
    own = replace(
        options,
        metric=parts.metric.name,
        transpose_a=False,
        transpose_b=False,
        dtype=None,
        alpha=1,
        beta=1,
        addend=None,
    )
    wrapped = partial(MappedForm.of, entry_map=parts.entry_map, form=form, dtype=dtype, masks_nan=masks_nan)
    return Product.of(parts.a, parts.b, out, own, wrapped, uses_every_score=True)


def selecting_product(a: object, b: object, out: object, options: Options, form: MakeForm) -> Product:
    """Return the product from which a form selects: that of two operands, or the entries of `a` alone."""
    if b is None:
        return product_of_one(open_matrix(a), out, options, form, is_selection=True)
    return Product.of(a, b, out, options, form)


def product_of_one(
    matrix: Matrix, out: object, options: Options, form: MakeForm, is_selection: bool
) -> Product:
    """Return the product whose form gets one matrix's entries. `is_selection` says that it ranks them.

    A lazy product without a map is just the product of its operands, and one with a map is fused with the
    form. Any other matrix is read by the host, and reaches the form beside a product of zeros.
    """
    if options.transpose_b or options.metric != "dot":
        raise InputError(
            "metric and transpose_b need a second matrix: to compare the rows of one, give it twice with "
            "transpose_b (--transpose-b), or use x.pairwise(metric=…)"
        )
    if matrix.is_vector:
        raise InputError(f"{matrix.name} is a vector: give a matrix, or a second operand")
    if options.transpose_a:
        matrix = matrix.T
    parts = factored(matrix)
    if parts and parts.entry_map is None:
        unmapped = replace(options, metric=parts.metric.name, transpose_a=False)
        return Product.of(parts.a, parts.b, out, unmapped, form)
    # Only the types of sums can be ranked, and NumPy has no bfloat16 of its own to store.
    must_widen = is_selection or is_bfloat16(matrix.dtype)
    dtype = options.dtype or (product_dtype(matrix.dtype) if must_widen else matrix.dtype)
    if options.dtype and (dtype != product_dtype(dtype) or not np.can_cast(matrix.dtype, dtype, "same_kind")):
        raise InputError(f"entries of {matrix.dtype} cannot be ranked in {dtype}: leave dtype out")
    if matrix.dtype == "uint64" and dtype == "int64":
        raise InputError(f"{matrix.name} is uint64, and integers are ranked in int64: give dtype='float64'")
    if parts is None:
        # Nothing is multiplied on a device, so there is no precision to choose.
        options = replace(options, precision="full", strassen=0)
    return fused_product(parts or as_side_input(matrix), out, options, form, dtype, masks_nan=is_selection)
