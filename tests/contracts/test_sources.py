"""What every source promises. `test_views.py` holds views and wrappers to the same promises."""

import json
import os
import pickle
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from blockmm import BlockmmError
from blockmm.formats.opening import open_matrix
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import locations_of, notes_of, prepare_sources, resident_bytes
from blockmm.matrix.source import Source
from blockmm.util.geometry import Box
from tests.support.inputs import FORMS, STORED
from tests.support.reading import assert_opens_as, sample

X = sample((71, 29))
every_form = pytest.mark.parametrize("form", FORMS)
stored_forms = pytest.mark.parametrize("form", STORED)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Each form of X, and its folder. Tests that change files build their own."""
    forms = {}

    def build(form):
        if form not in forms:
            folder = tmp_path_factory.mktemp("form")
            forms[form] = FORMS[form](X, folder), folder
        return forms[form]

    return build


def random_boxes(shape, count):
    random = np.random.default_rng(1)
    for _ in range(count):
        yield Box(*(range(*sorted(random.integers(0, side + 1, 2).tolist())) for side in shape))


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_source_has_at_most_twelve_members():
    """What only some sources need belongs in a capability, and what follows from children in a query."""
    members = {name for name in (*dir(Source), *Source.__annotations__) if not name.startswith("_")}
    assert {"shape", "read"} <= members
    assert len(members) <= 12


@every_form
def test_boxes_fill_a_strided_buffer_and_nothing_around_it(built, form):
    matrix = open_matrix(built(form)[0])
    assert (matrix.shape, matrix.dtype) == (X.shape, X.dtype)
    stored = X.T if matrix.transposed else X
    rows, columns = stored.shape
    edges = [Box.of(stored.shape), Box(range(rows - 1, rows), range(columns - 1, columns)), Box.of((0, 0))]
    for box in [*edges, *random_boxes(stored.shape, 10)]:
        buffer = np.full((box.shape[0] + 2, box.shape[1] + 2), -1, X.dtype)
        matrix.view.read(box, buffer[1:-1, 1:-1])
        assert np.array_equal(buffer, np.pad(stored[box.slices], 1, constant_values=-1))


@every_form
def test_threads_read_at_once(built, form):
    matrix = open_matrix(built(form)[0]).T
    boxes = list(random_boxes(X.T.shape, 12))
    with ThreadPoolExecutor(4) as pool:
        for box, values in zip(boxes, pool.map(matrix.read, boxes), strict=True):
            assert np.array_equal(values, X.T[box.slices])


@every_form
def test_identity_tells_the_same_matrix_from_another(built, form, tmp_path):
    operand = built(form)[0]
    first, again, other = (
        open_matrix(operand),
        open_matrix(operand),
        open_matrix(FORMS[form](X + 1, tmp_path)),
    )
    assert other.view.identity != first.view.identity
    # A list is copied each time that it is opened.
    assert len({first.view.identity, again.view.identity}) == (2 if form == "list of rows" else 1)


@every_form
def test_only_stored_forms_have_locations_and_a_fingerprint(built, form):
    operand, folder = built(form)
    matrix = open_matrix(operand)
    assert bool(locations_of(matrix.view)) == (matrix.fingerprint() is not None) == (form in STORED)
    assert all(
        location.exists() and location.is_relative_to(folder) for location in locations_of(matrix.view)
    )
    assert folder.name not in json.dumps([matrix.fingerprint(), notes_of(matrix.view)])
    assert len(json.dumps(matrix.fingerprint())) < 1000


@every_form
@pytest.mark.parametrize("shape", [(1, 4), (4, 1)])
def test_single_rows_and_columns(form, shape, tmp_path):
    assert_opens_as(sample(shape), FORMS[form](sample(shape), tmp_path))


@stored_forms
def test_a_prepared_source_pickles_small(form, tmp_path):
    matrix = open_matrix(FORMS[form](X, tmp_path))
    assert prepare_sources([matrix.view], X.nbytes) == resident_bytes(matrix.view)
    data = pickle.dumps(matrix)
    assert len(data) < X.nbytes * 0.75
    copy = pickle.loads(data)
    assert_opens_as(X, copy)
    assert (copy.view.identity, copy.fingerprint()) == (matrix.view.identity, matrix.fingerprint())


@stored_forms
def test_nothing_stays_open(built, form):
    operand, folder = built(form)

    def held():
        return [file for file in psutil.Process().open_files() if Path(file.path).is_relative_to(folder)]

    before = held()
    matrix = open_matrix(operand)
    assert_opens_as(X, matrix)
    assert held() == before


@pytest.mark.parametrize(
    "form", [form for form in STORED if not form.startswith(("h5py", "memmap", "zarr, flat"))]
)
def test_the_fingerprint_follows_content_and_times_but_not_the_path(built, form, tmp_path):
    def copy_of(values, name):
        (tmp_path / name).mkdir()
        operand = FORMS[form](values, tmp_path / name)
        if values is X:
            shutil.copytree(built(form)[1], tmp_path / name, dirs_exist_ok=True)
        else:
            for path in files_in(tmp_path / name):
                shutil.copystat(built(form)[1] / path.relative_to(tmp_path / name), path)
        return operand

    original = open_matrix(built(form)[0]).fingerprint()
    copy = copy_of(X, "copy")
    if isinstance(copy, Matrix):
        # It was opened before the copy was made, and holds that identity.
        with pytest.raises(BlockmmError, match="since it was opened"):
            copy.fingerprint()
        return
    assert open_matrix(copy).fingerprint() == original
    assert open_matrix(copy_of(X + 1, "edited")).fingerprint()["content"] != original["content"]
    for path in files_in(tmp_path / "copy"):
        os.utime(path, (1, 1))
    assert [key for key, value in open_matrix(copy).fingerprint().items() if value != original[key]] == [
        "modification time"
    ]


@every_form
def test_a_read_holds_no_more_than_its_declared_scratch(form, tmp_path):
    x = np.random.default_rng(0).random((600, 400), np.float32)
    source = open_matrix(FORMS[form](x, tmp_path)).view
    prepare_sources([source], x.nbytes)
    box = next(source.layout.pieces(Box.of(source.shape), x.size // 2))
    into = np.empty(box.shape, x.dtype)
    source.read(box, into)
    tracemalloc.start()
    try:
        source.read(box, into)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    touched = max(x.size // 2, source.layout.chunk[0] * source.layout.chunk[1])
    assert peak <= touched * source.layout.scratch_per_entry + 150_000
