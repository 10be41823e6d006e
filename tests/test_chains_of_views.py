"""Random chains of lazy operations, on every format and through every function, agree with NumPy."""

import pickle
import random
from typing import NamedTuple

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import blockmm
from blockmm.matrix.matrix import Matrix
from tests.support.inputs import FORMS

SHAPE = 31, 23
MIN_SIDE = 6
TOLERANCE = 2e-4  # as a share of the largest entry; float32's rounding grows through a chain


class Pair(NamedTuple):
    """A lazy matrix, the same entries from NumPy in float64, and the steps that led to them."""

    lazy: Matrix
    values: np.ndarray
    steps: str = "x"

    def then(self, lazy, values, step):
        return Pair(lazy, values, self.steps + step)


def assert_close(found, expected, pair, slack=1):
    tolerance = slack * TOLERANCE * max(1, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(np.asarray(found), expected, rtol=0, atol=tolerance, err_msg=pair.steps)


# Operations. Each takes a pair and a generator, and gives a pair.


def transpose(pair, rng):
    return pair.then(pair.lazy.T, pair.values.T, ".T")


def subset(pair, rng):
    axis = rng.integers(2)
    side = pair.values.shape[axis]
    count = rng.integers(max(MIN_SIDE, side // 2), side + 1)
    start = int(rng.integers(side - count + 1))
    distinct = rng.permutation(side)[:count]
    keys = [
        slice(start, start + int(count)),
        slice(None, None, -2 if side >= 2 * MIN_SIDE else -1),
        np.isin(np.arange(side), distinct),
        distinct,
        [*(distinct - side).tolist(), int(distinct[0])],  # from the end, and with a repeat
    ]
    key = keys[rng.integers(len(keys))]
    index = (slice(None), key) if axis else key
    return pair.then(pair.lazy[index], pair.values[index], f"[{index}]")


def standardize(pair, rng):
    axis = int(rng.integers(2))
    deviation = pair.values.std(axis, keepdims=True)
    if deviation.min() < 0.05 * np.abs(pair.values).max():
        return pair  # Dividing would magnify float32's rounding beyond the tolerance.
    values = (pair.values - pair.values.mean(axis, keepdims=True)) / deviation
    return pair.then(pair.lazy.standardize(axis), values, f".standardize({axis})")


def mapped(pair, rng):
    rows, columns = pair.values.shape
    by_row, by_column = rng.uniform(1, 2, (rows, 1)), rng.uniform(1, 2, columns).astype(np.float32)
    maps = {
        "log1p": (lambda v, total: np.log1p(abs(v) / total), by_row),
        "weights": (lambda v, weight: v * weight, by_column),
        "clip": (lambda v: np.clip(v, -1, 3) - 0.5,),
        "where": (lambda v, a, b: np.where(a > b, v, -v / 2), by_row, by_column),
        "matrix": (lambda v, other: v + other, rng.standard_normal((rows, columns)).astype(np.float32)),
    }
    name = rng.choice(list(maps))
    function, *others = maps[name]
    return pair.then(pair.lazy.map(function, *others), function(pair.values, *others), f".map({name})")


def multiplied(pair, rng):
    """Multiply by a lazy matrix on either side, or by its own transpose. The scale stays about the same."""
    rows, columns = pair.values.shape
    if rng.random() < 0.3:
        scale = float(1 / max(1, np.abs(pair.values).max()) / columns)
        gram = (pair.lazy @ pair.lazy.T).map(np.multiply, scale)
        return pair.then(gram, pair.values @ pair.values.T * scale, " @ itself.T")
    if rng.random() < 0.5:
        left = vectors(rng, 17, rows) / rows**0.5
        return pair.then(blockmm.open_matrix(left) @ pair.lazy, left @ pair.values, ".after(w @)")
    right = vectors(rng, columns, 19) / columns**0.5
    return pair.then(pair.lazy @ blockmm.open_matrix(right), pair.values @ right, " @ w")


def pairwise(pair, rng):
    metric = str(rng.choice(["euclidean", "cosine", "correlation"]))
    if pair.values.std(1).min() < 0.05 * np.abs(pair.values).max():
        metric = "euclidean"  # Normalising would magnify float32's rounding.
    other = vectors(rng, 21, pair.values.shape[1]) if rng.random() < 0.5 else None
    distances = cdist(pair.values, pair.values if other is None else other, metric)
    values = distances if metric == "euclidean" else 1 - distances
    return pair.then(pair.lazy.pairwise(other, metric), values, f".pairwise({metric})")


OPERATIONS = [transpose, subset, subset, standardize, mapped, mapped, multiplied, pairwise]


# Functions. Each takes a pair, a generator and the options, and checks what it gives.


def vectors(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def check_matmul(pair, rng, options):
    rows, columns = pair.values.shape
    right, left = vectors(rng, columns, 3), vectors(rng, 4, rows)
    found = blockmm.matmul(pair.lazy, right, tile=(8, 8, 3), verify=True, **options)
    assert_close(found, pair.values @ right, pair)
    assert_close(blockmm.matmul(left, pair.lazy, **options), left @ pair.values, pair)


def check_gram(pair, rng, options):
    found = blockmm.matmul(pair.lazy, pair.lazy.T, **options)
    assert_close(found, pair.values @ pair.values.T, pair)


def check_chain(pair, rng, options):
    right = vectors(rng, len(pair.values), 2)
    found = blockmm.chain([pair.lazy, pair.lazy.T, right], **options)
    assert_close(found, pair.values @ pair.values.T @ right, pair)


def check_topk(pair, rng, options):
    found = blockmm.topk(pair.lazy, pair.lazy.T, k=3, metric="euclidean", verify=True, **options)
    distances = cdist(pair.values, pair.values)
    assert_close(found.values, np.sort(distances)[:, :3], pair)
    assert_close(found.values, np.take_along_axis(distances, np.asarray(found.indices), 1), pair)


def check_threshold(pair, rng, options):
    right = vectors(rng, pair.values.shape[1], 9)
    product = pair.values @ right
    minimum = float(np.median(product))
    found = blockmm.threshold(pair.lazy, right, minimum=minimum, **options).to_scipy().toarray()
    is_clear = np.abs(product - minimum) > TOLERANCE * max(1, np.abs(product).max())
    assert_close(found[is_clear], np.where(product >= minimum, product, 0)[is_clear], pair)


def check_search_of_one(pair, rng, options):
    negated = pair.lazy.map(np.negative)
    found = blockmm.topk(negated, k=3, tile=(8, 64, 8), verify=True, **options)
    assert_close(found.values, np.sort(-pair.values)[:, :-4:-1], pair)
    assert_close(found.values, np.take_along_axis(-pair.values, np.asarray(found.indices), 1), pair)
    everything = blockmm.threshold(negated, minimum=-np.inf, verify=True, **options)
    assert_close(everything.values, -pair.values.ravel(), pair)


def check_operator(pair, rng, options):
    right = vectors(rng, pair.values.shape[1], 2)
    with blockmm.operator(pair.lazy, **options) as operator:
        assert_close(operator @ right, pair.values @ right, pair)
        assert_close(operator.gram(right), pair.values.T @ pair.values @ right, pair)


def check_svd(pair, rng, options):
    found = blockmm.svd(pair.lazy, k=2, **options)
    assert_close(found.s, np.linalg.svd(pair.values, compute_uv=False)[:2], pair)


def check_describe(pair, rng, options):
    axis = int(rng.integers(2))
    found = pair.lazy.describe(axis, **options)
    for name in ("sum", "mean", "var", "min", "max"):
        assert_close(found[name], getattr(pair.values, name)(axis), pair)


def check_at_and_save(pair, rng, options):
    rows, columns = pair.values.shape
    right, left = vectors(rng, columns), vectors(rng, rows)
    assert_close(pair.lazy @ right, pair.values @ right, pair)
    assert_close(left @ pair.lazy, left @ pair.values, pair)
    assert_close(pair.lazy.save("saved.npy", overwrite=True), pair.values, pair)


CHECKS = [
    check_matmul,
    check_gram,
    check_chain,
    check_topk,
    check_threshold,
    check_search_of_one,
    check_operator,
    check_svd,
    check_describe,
    check_at_and_save,
]


def random_chain(form, rng, folder):
    """Store counts, of which half are zero, in a form, and apply one to five operations to them."""
    counts = (rng.integers(1, 9, SHAPE) * (rng.random(SHAPE) < 0.5)).astype(np.float32)
    pair = Pair(blockmm.open_matrix(FORMS[form](counts, folder)), counts.astype(np.float64), repr(form))
    for _ in range(rng.integers(1, 6)):
        pair = rng.choice(OPERATIONS)(pair, rng)
    return pair


def generator(request):
    return np.random.default_rng(random.Random(request.node.name).getrandbits(64))


@pytest.mark.parametrize("form", FORMS)
def test_every_format_takes_a_chain(form, request, tmp_path):
    rng = generator(request)
    pair = random_chain(form, rng, tmp_path)
    assert_close(pair.lazy, pair.values, pair)
    if pair.lazy.fingerprint():
        assert_close(pickle.loads(pickle.dumps(pair.lazy)), pair.values, pair)
    rng.choice(CHECKS)(pair, rng, {"devices": "cpu"})


@pytest.mark.parametrize("product", [multiplied, pairwise])
@pytest.mark.parametrize("check", CHECKS)
def test_every_function_takes_a_lazy_product_that_can_be_fused(check, product, device, request, tmp_path):
    rng = generator(request)
    pair = product(random_chain(str(rng.choice(list(FORMS))), rng, tmp_path), rng)
    for operation in rng.permutation([transpose, subset, mapped, mapped])[:3]:
        pair = operation(pair, rng)
    check(pair, rng, {"devices": device})


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("check", CHECKS)
def test_every_function_takes_a_chain(check, seed, device, request, tmp_path):
    rng = generator(request)
    pair = random_chain(str(rng.choice(list(FORMS))), rng, tmp_path)
    check(pair, rng, {"devices": device})
