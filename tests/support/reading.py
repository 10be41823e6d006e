import numpy as np

from blockmm.formats.opening import open_matrix
from blockmm.util.geometry import Box


def sample(shape=(7, 5), dtype="float32", seed=0) -> np.ndarray:
    """Small whole numbers, which every type holds exactly."""
    random = np.random.default_rng(seed)
    values = random.integers(0, 100, shape).astype(dtype)
    if values.dtype.kind == "c":
        values.imag = random.integers(1, 100, shape)
    return values


def contents(source, **options) -> np.ndarray:
    matrix = open_matrix(source, **options)
    return matrix.read(Box.of(matrix.sides)).reshape(matrix.shape)


def assert_opens_as(expected: np.ndarray, source, **options) -> None:
    actual = contents(source, **options)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert np.array_equal(actual, expected, equal_nan=expected.dtype.kind == "f")


def standardised(x: np.ndarray) -> np.ndarray:
    """Each column centred and scaled, with zeros for NaN."""
    return np.nan_to_num((x - np.nanmean(x, 0)) / np.nanstd(x, 0))
