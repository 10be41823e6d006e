"""Every view and wrapper of a matrix behaves as what it wraps."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from bed_reader import to_bed

from blockmm import BlockmmError, open_matrix
from blockmm.formats.decoded import DecodedSource
from blockmm.matrix import queries
from blockmm.matrix.kept import KeptSource
from blockmm.matrix.view import View
from blockmm.util.geometry import Box
from tests.support.inputs import FORMS, write_zarr
from tests.support.reading import sample, standardised

X = sample((14, 9))
GAPPY = np.where(X > 85, np.nan, X % 3).astype(np.float32)
MEMORY = 1 << 24


def kept(matrix):
    """Hold the first rows in memory, as an operator does."""
    source = matrix.source
    box = Box(range(3), range(source.shape[1]))
    values = np.empty(box.shape, source.dtype)
    source.read(box, values)
    return matrix.with_source(KeptSource(source, box, values, "an operator"))


def decoded(matrix):
    """Read from a plain copy, as a run does with a compressed input."""
    copy = DecodedSource(matrix.source, Path(f"copy-{len(os.listdir())}").absolute())
    copy.prepare(MEMORY)
    return matrix.with_source(copy)


def unchanged(values):
    return values


# Each entry gives what is done to the matrix, and what that does to an array.
WRAPPERS = {
    "rows": (lambda x: x[2:-1], lambda x: x[2:-1]),
    "columns": (lambda x: x[:, 1:], lambda x: x[:, 1:]),
    "a slice of a transposed slice": (lambda x: x[1:].T[2:, :-1], lambda x: x[1:].T[2:, :-1]),
    "scattered": (lambda x: x[[9, 2, 2, -1, 5], ::-2], lambda x: x[[9, 2, 2, -1, 5], ::-2]),
    "scattered shards": (lambda x: open_matrix([x[:5], x[5:]])[::-3, 1::2], lambda x: x[::-3, 1::2]),
    "one shard": (lambda x: open_matrix([x]), unchanged),
    "two shards": (lambda x: open_matrix([x[:5], x[5:]]), unchanged),
    "kept": (kept, unchanged),
    "kept shards": (lambda x: kept(open_matrix([x[:5], x[5:]])), unchanged),
    "a slice of kept": (lambda x: kept(x)[1:], lambda x: x[1:]),
    "decoded": (decoded, unchanged),
    "decoded shards": (lambda x: decoded(open_matrix([x[:5], x[5:]])), unchanged),
}
VIEWS = WRAPPERS | {
    "standardised": (lambda x: x.standardize(), standardised),
    "a slice of standardised": (lambda x: x.standardize()[3:, 1:], lambda x: standardised(x)[3:, 1:]),
    "standardised twice": (
        lambda x: x[1:].standardize()[:, 2:].standardize(1)[1:],
        lambda x: standardised(standardised(x[1:])[:, 2:].T).T[1:],
    ),
    "standardised between subsets": (
        lambda x: x[[7, 1, 1, 4]].standardize(1)[[3, 0, 2], ::2],
        lambda x: standardised(x[[7, 1, 1, 4]].T).T[[3, 0, 2], ::2],
    ),
    "mapped": (lambda x: x.map(np.subtract, X[:, :1])[::-2], lambda x: (x - X[:, :1])[::-2]),
    "mapped with a matrix": (lambda x: x.map(np.subtract, x.map(np.negative))[3:], lambda x: 2 * x[3:]),
    "shards of standardised": (
        lambda x: open_matrix([x.standardize()[:5], x[5:].standardize()]),
        lambda x: np.vstack([standardised(x)[:5], standardised(x[5:])]),
    ),
}
# Between them, these forms have every capability that a source can have.
WRAPPED = ["npy, Fortran order", "npz, compressed", "csv", "shards, by glob", "ndarray", "sliceable"]

every_view = pytest.mark.parametrize("view", VIEWS)
every_wrapped = pytest.mark.parametrize("form", WRAPPED)


def opened(form, folder, values=X):
    folder.mkdir()
    return open_matrix(FORMS[form](values, folder))


@every_view
@every_wrapped
def test_a_view_has_the_right_entries_however_it_is_read(form, view, tmp_path):
    wrap, reference = VIEWS[view]
    matrix, expected = wrap(opened(form, tmp_path / "x")), reference(X)
    assert not isinstance(matrix.source, View)
    scanned = np.full(expected.shape, np.nan)
    for box, values in matrix.scan(20):
        scanned[box.slices] = values
    whole = Box.of(matrix.view.shape)
    with_margin = np.full(np.add(whole.shape, 2), -7, matrix.dtype)
    matrix.view.read(whole, with_margin[1:-1, 1:-1])
    as_stored = expected.T if matrix.transposed else expected
    assert np.allclose(with_margin, np.pad(as_stored, 1, constant_values=-7), atol=1e-5)
    for found in (matrix, scanned, pickle.loads(pickle.dumps(matrix))):
        assert np.allclose(found, expected, atol=1e-5)
    if matrix.view.layout.is_zero_copy or queries.can_be_mapped(matrix.view):
        with queries.zero_copy_view(matrix.view, whole) as values:
            assert np.array_equal(values, as_stored)


@every_view
@every_wrapped
def test_a_view_answers_for_what_it_wraps(form, view, tmp_path):
    plain, other = opened(form, tmp_path / "x"), opened(form, tmp_path / "other", X + 1)
    wrap, _ = VIEWS[view]
    matrix = wrap(plain)
    assert set(queries.patterns_of(matrix.view)) == set(queries.patterns_of(plain.view))
    assert set(queries.foreign_objects(matrix.view)) == set(queries.foreign_objects(plain.view))
    assert queries.overlaps(matrix.view, plain.view)
    assert not queries.overlaps(matrix.view, other.view)
    assert matrix.view.identity == wrap(plain).view.identity != wrap(other).view.identity
    assert (matrix.fingerprint() is None) == (plain.fingerprint() is None)
    if "shard" not in view:
        assert queries.notes_of(matrix.view) == queries.notes_of(plain.view)
    if "decoded" not in view:
        assert queries.locations_of(matrix.view) == queries.locations_of(plain.view)
    if "decoded" not in view and "kept" not in view:
        # A copy's original is prepared by whoever makes the copy.
        assert queries.resident_bytes(matrix.view) >= queries.resident_bytes(plain.view)
        assert queries.preparing_bytes(matrix.view) >= queries.preparing_bytes(plain.view)


@every_view
def test_a_view_notices_that_its_file_has_changed(view, tmp_path):
    wrap, _ = VIEWS[view]
    matrix = wrap(opened("npy", tmp_path / "x"))
    assert queries.check_unchanged_quickly(matrix.view)
    os.utime(tmp_path / "x" / "x.npy", (1, 1))
    for check in (matrix.fingerprint, lambda: queries.check_unchanged_quickly(matrix.view)):
        with pytest.raises(BlockmmError, match="since it was opened"):
            check()


@pytest.mark.parametrize("view", WRAPPERS)
def test_a_view_keeps_the_labels(view, tmp_path):
    plain = opened("csv", tmp_path / "x")
    wrap, reference = WRAPPERS[view]
    matrix = wrap(plain)
    row_labels, column_labels = np.meshgrid(plain.row_labels, plain.column_labels, indexing="ij")
    if "transposed" in view:
        row_labels, column_labels = column_labels, row_labels
    assert np.array_equal(matrix.row_labels, reference(row_labels)[:, 0])
    assert np.array_equal(matrix.column_labels, reference(column_labels)[0])


def with_fill_value():
    write_zarr("x.zarr", np.nan_to_num(GAPPY, nan=-9), attributes={"missing_value": -9.0})
    return "x.zarr"


def as_genotypes():
    to_bed("x.bed", GAPPY)
    return "x.bed"


@pytest.mark.parametrize("view", WRAPPERS)
@pytest.mark.parametrize("write", [with_fill_value, as_genotypes])
def test_declared_missing_values_count_as_missing_through_a_wrapper(write, view):
    wrap, reference = WRAPPERS[view]
    matrix, expected = wrap(open_matrix(write())), reference(GAPPY)
    assert np.isnan(expected).any()
    assert np.array_equal(matrix, expected, equal_nan=True)
    assert np.allclose(matrix.standardize(), standardised(expected), atol=1e-5)
