"""Recording a function, evaluating it with NumPy and with torch, and what can be proved of it."""

import math
import pickle
import random
import re
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

from blockmm.errors import InputError
from blockmm.expressions import host
from blockmm.expressions.operations import OPERATIONS
from blockmm.expressions.properties import is_symmetric, keeps_zeros, library_difference
from blockmm.kernels import elementwise
from blockmm.kernels.tensors import Arena
from blockmm.planning.machine import CPU, Processor
from blockmm.util.arrays import torch_dtype
from blockmm.util.dtypes import bfloat16
from tests.support.functions import DTYPES, UFUNCS, random_function, random_values, recorded

SPECIALS = np.nan, np.inf, -np.inf
LANE = Processor("cpu", "CPU", replace(CPU, cached_entries=2000), 1 << 30, {"float32": 1e11})
X, COLUMN, ROW = np.ones((3, 3), "f4"), np.array([[1.0], [2], [4]]), np.array([[1.0, 2, 4]])


def by_numpy(function, arrays):
    """The function's value, or None if NumPy refuses it."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            return np.broadcast_to(function(*arrays), arrays[0].shape)
        except (TypeError, OverflowError, ValueError):
            return None


def by_torch(expression, arrays, in_place=False):
    tensors = {number: torch.from_numpy(array.copy(order="K")) for number, array in arrays.items()}
    out = tensors[0] if in_place else torch.empty_like(tensors[0], dtype=torch_dtype(expression.dtype))
    memory = torch.empty(elementwise.scratch_bytes(expression, *out.shape, LANE), dtype=torch.uint8)
    elementwise.evaluate(expression, tensors, out, LANE, Arena(memory))
    return out.numpy()


def assert_torch_is_within_its_bound(expression, arrays, expected, in_place=False):
    found = by_torch(expression, arrays, in_place)
    if difference := library_difference(expression):
        np.testing.assert_allclose(
            found, expected, difference, np.finfo(found.dtype).tiny, err_msg=expression.text
        )
    else:
        np.testing.assert_array_equal(found, expected, expression.text)


def has_unspecified_values(expression):
    """Whether NumPy's own values may depend on the processor, or on the length of an array."""
    is_cast_out_of_range = any(
        node.operation == "astype"
        and node.dtype.kind in "iu"
        and expression.arguments_of(node)[0].dtype.kind in "fc"
        for node in expression.nodes
    )
    # The larger of 0.0 and -0.0 may be either.
    sees_sign_of_zero = re.search("(max|min|clip).*(divide|reciprocal|sign|arctan2|power)", expression.text)
    return is_cast_out_of_range or sees_sign_of_zero


def test_random_functions_give_numpys_types_and_values(monkeypatch):
    monkeypatch.setattr(host, "_PIECE_BYTES", 1500)
    monkeypatch.setattr(host, "_BY_TORCH", {})  # so that every bit is NumPy's
    on_host = with_torch = 0
    for seed in range(1500):
        chance = random.Random(seed)
        shape = chance.choice([(23, 17), (2, 400)])
        shapes = shape, (shape[0], 1), (1, shape[1]), shape
        dtypes = chance.choice([DTYPES, ["int8", "f4", "f8"]])
        arrays = [random_values(chance, each, chance.choice(dtypes), SPECIALS) for each in shapes]
        function = random_function(chance, 4, chance.randint(1, 6), dtypes=dtypes)
        expected = by_numpy(function, arrays)
        if expected is None:
            continue
        expression, inputs = recorded(function, *arrays)
        assert expression.dtype == expected.dtype, seed
        assert pickle.loads(pickle.dumps(expression)) == expression
        if has_unspecified_values(expression):
            continue
        in_place = seed % 2 and expected.dtype == arrays[0].dtype
        out = arrays[0].copy() if in_place else np.empty_like(expected, order="C")
        host.evaluate(expression, inputs | {0: out if in_place else arrays[0]}, out)
        np.testing.assert_array_equal(out, expected, f"{seed}: {expression.text}")
        on_host += 1
        if elementwise.torch_agrees(expression) and library_difference(expression) < math.inf:
            inputs[0] = np.asarray(inputs[0], order=chance.choice("CF"))
            assert_torch_is_within_its_bound(expression, inputs, expected, in_place)
            with_torch += 1
    assert on_host > 1000
    assert with_torch > 400


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int64", "f2", "f4", "f8"])
def test_each_of_torchs_functions_agrees_where_the_table_says_so(dtype):
    chance = random.Random(0)
    arrays = [
        random_values(chance, (40, 50), dtype, (*SPECIALS, 80, -80, 1e-4, 0.999, 6e4)) for _ in range(3)
    ]
    compared = 0
    for function, count in [*((ufunc, ufunc.nin) for ufunc in UFUNCS), (np.where, 3), (np.clip, 3)]:
        expected = by_numpy(function, arrays[:count])
        if expected is not None:
            expression, inputs = recorded(function, *arrays[:count])
            if elementwise.torch_agrees(expression):
                assert_torch_is_within_its_bound(expression, inputs, expected)
                compared += 1
    assert compared > 40


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("ufunc", "extreme", "errors"),
    [
        (np.log1p, np.inf, set()),
        (np.log1p, -1, {"divide by zero"}),
        (np.log1p, -2, {"invalid value"}),
        (np.expm1, -np.inf, set()),
        (np.expm1, 1000, {"overflow"}),
    ],
)
def test_the_hosts_quicker_functions_keep_numpys_values_and_errors(dtype, ufunc, extreme, errors):
    values = np.geomspace(1e-30, 80, 3000, dtype=dtype).reshape(30, 100)[::-1]
    values[3, :2] = np.nan, extreme
    expression, inputs = recorded(ufunc, values)
    found, part = np.empty_like(values), np.empty((30, 7), dtype)
    assert host.evaluate(expression, inputs, found) == errors
    np.testing.assert_allclose(found, by_numpy(ufunc, [values]), 4 * np.finfo(dtype).eps)
    # An entry's bits do not depend on the block in which it is read.
    host.evaluate(expression, {0: values[:, 3:10]}, part)
    np.testing.assert_array_equal(part, found[:, 3:10])


def test_every_elementwise_ufunc_of_numpy_is_in_the_table():
    ufuncs = {each for each in vars(np).values() if isinstance(each, np.ufunc)}
    missing = {each.__name__ for each in ufuncs if each.nout == 1 and not each.signature} - OPERATIONS.keys()
    assert missing == {"isnat"}


def doubled_in_place(v):
    alias = v
    v *= 2
    return alias + 1


@pytest.mark.parametrize("dtype", ["int8", "uint64", "f4", "bfloat16"])
@pytest.mark.parametrize(
    "function",
    [
        doubled_in_place,
        lambda v: v,
        lambda v: v**2 + v**0.5 + v**3 + 2**v,
        lambda v: (v < 300) & (v > -(2**70)) & ~(v == -1),
        lambda v: v.clip(max=2) + np.clip(v, -1000, 1000) + np.clip(v, a_min=1, a_max=None),
        lambda v: np.log1p(v, dtype=np.float32),
        lambda v: np.astype(abs(v), v.dtype) * np.array(2.0),
    ],
)
def test_operators_and_keywords_follow_numpy(function, dtype):
    values = np.arange(6).reshape(2, 3).astype(bfloat16() if dtype == "bfloat16" else dtype)
    expected = function(values.copy())
    expression, inputs = recorded(function, values)
    found = np.empty(values.shape, expression.dtype)
    host.evaluate(expression, inputs, found)
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda v: v if v > 0 else 0, "np.where"),
        (lambda v: max(v, 0), "np.maximum"),
        (lambda v: math.exp(v), "np.exp for math.exp"),
        (lambda v: v[0], "index"),
        (lambda v: v - v.mean(), r"no \.mean"),
        (lambda v: np.sum(v), "np.sum"),
        (lambda v: sum(v), "go through"),
        (lambda v: np.add.accumulate(v), "combines entries"),
        (lambda v: v @ v, "matmul"),
        (lambda v: np.modf(v)[0], "one result"),
        (lambda v: np.asarray(v), "into an array"),
        (lambda v: np.log(v, where=v > 0), "where="),
        (lambda v: v + 300, "300 does not fit int8"),
        (lambda v: v**-1, "negative powers"),
        (lambda v: ~(v / 2), "no invert of float64"),
        (lambda v: v.astype(str), "has type"),
        (lambda v: v.__itruediv__(2), "new name"),
        (lambda v: (v, v), "returned tuple"),
    ],
)
def test_what_cannot_be_recorded_is_a_clear_error(function, message):
    with pytest.raises(InputError, match=message):
        recorded(function, np.ones((2, 2), "int8"))


def test_equal_subexpressions_are_shared_and_a_chain_needs_no_temporary():
    twice, _ = recorded(lambda v: np.exp(v) * np.exp(v), X)
    assert len(twice.passes) == 2
    gaussian, _ = recorded(lambda d, r: np.exp(-0.5 * d**2 / (2 * r)), X, COLUMN.astype("f4"))
    assert len(gaussian.passes) == 4
    assert gaussian.buffers(in_place=True).temporary_bytes == 0


def test_the_text_tells_functions_apart():
    functions = [lambda v: v * 0.0, lambda v: v * -0.0, lambda v: v * np.float64(0), lambda v: 0.0 * v]
    assert len({recorded(function, X)[0].text for function in functions}) == len(functions)
    # Stored fingerprints hold the digest of this text.
    assert recorded(lambda v, r: np.log1p(v / r) * 2, X, COLUMN)[0].text == (
        "0: float32 input 0 BY_ENTRY; 1: float64 input 1 BY_ROW; 2: float64 astype(0); "
        "3: float64 divide(2, 1); "
        "4: float64 log1p(3); 5: float64 constant 2.0; 6: float64 multiply(4, 5)"
    )


@pytest.mark.parametrize(
    ("function", "column", "expected"),
    [
        (lambda v, r, c: np.log1p(v / r * 1e4) * c, COLUMN, True),
        (lambda v, r, c: v / np.sqrt(r * c), COLUMN, True),
        (lambda v, r, c: v / r, COLUMN - 1, False),
        (lambda v, r, c: np.where(r > 0, v / r, 0), COLUMN - 1, True),
        (lambda v, r, c: v * r, COLUMN * np.inf, False),
        (lambda v, r, c: v / (r - c), COLUMN, False),
        (lambda v, r, c: v - c, COLUMN, False),
        (lambda v, r, c: np.signbit(v * r * c), COLUMN - 2, False),
    ],
)
def test_whether_zeros_are_kept(function, column, expected):
    assert (not by_numpy(function, [0 * X, column, ROW]).any()) == expected
    assert keeps_zeros(*recorded(function, X, column, ROW)) == expected


def test_random_functions_that_are_said_to_keep_zeros_do():
    kept = 0
    for seed in range(400):
        chance = random.Random(seed)
        arrays = [np.zeros((5, 4), "f4"), *(random_values(chance, each, "f4") for each in ((5, 1), (1, 4)))]
        function = random_function(chance, 3, chance.randint(1, 4), dtypes=["f4", "f8", "bool"])
        expected = by_numpy(function, arrays)
        if expected is not None and keeps_zeros(*recorded(function, *arrays)):
            assert not expected.any(), seed
            kept += 1
    assert kept > 50


@pytest.mark.parametrize(
    ("function", "row", "expected"),
    [
        (lambda v, r, c: np.exp(-v), ROW + 1, True),
        (lambda v, r, c: v / (np.sqrt(r) * np.sqrt(c)), ROW, True),
        (lambda v, r, c: np.where(r != c, v, np.nan), ROW, True),
        (lambda v, r, c: v / (r * c), ROW + 1, False),
        (lambda v, r, c: v + (r - c), ROW, False),
        (lambda v, r, c: v * r, ROW, False),
        (lambda v, r, c: v * (r + 2 * c), ROW, False),
    ],
)
def test_whether_an_expression_is_symmetric(function, row, expected):
    values = function(X, COLUMN, row)
    assert np.array_equal(values, values.T, equal_nan=True) == expected
    assert is_symmetric(*recorded(function, X, COLUMN, row)) == expected


def test_zeros_of_opposite_signs_spoil_symmetry():
    column = COLUMN - 1
    assert is_symmetric(*recorded(lambda v, r, c: v / r + v / c, X, column, column.T))
    assert not is_symmetric(*recorded(lambda v, r, c: v / r + v / c, X, column, np.array([[-0.0, 1, 3]])))
