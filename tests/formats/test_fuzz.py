"""Whatever a file holds, it opens and reads, or gives one of blockmm's errors with printable text."""

import json
import math
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockmm.errors import RefusalError, StorageError
from blockmm.formats import npy, safetensors
from blockmm.formats.opening import open_matrix
from blockmm.formats.request import Request
from tests.support.inputs import FORMS, mapped
from tests.support.reading import assert_opens_as, contents, sample

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
numbers = st.integers(-1, 4) | st.sampled_from([2**31, 2**64, True, 1.5])
values = st.recursive(
    numbers | st.text(max_size=3) | st.none(), lambda inner: st.lists(inner, max_size=3), max_leaves=4
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "x"


def check(path, opener=open_matrix):
    try:
        matrix = opener(path)
    except RefusalError as error:
        message = str(error)
    else:
        message = repr(matrix)
        assert math.prod(matrix.shape) <= 1032 * path.stat().st_size
        if all(matrix.shape):
            with suppress(StorageError):
                assert contents(matrix).shape == matrix.shape
    assert message.isprintable()


@pytest.mark.parametrize("form", ["npy", "npz", "npz, compressed", "safetensors", "matlab 6", "matlab 7"])
def test_damaged_files(path, tmp_path, form):
    FORMS[form](sample((3, 2)), tmp_path)
    (original,) = (file.read_bytes() for file in tmp_path.iterdir())
    places = st.integers(0, len(original) - 1)

    @seeded
    @given(st.dictionaries(places, st.integers(0, 255), max_size=4), st.none() | places)
    def damage(edits, length):
        path.write_bytes(bytes(edits.get(index, byte) for index, byte in enumerate(original))[:length])
        check(path, lambda path: open_matrix(path, key="x" if form == "npz" else None))

    damage()


@seeded
@given(
    descr=st.sampled_from(["<f4", ">i2", "|b1", "|O", "<U1", "V0", "(2,)f4", "f4,f4"]) | values,
    order=st.booleans() | values,
    shape=st.lists(numbers, max_size=3).map(tuple) | values,
)
def test_npy_headers(path, descr, order, shape):
    text = ascii({"descr": descr, "fortran_order": order, "shape": shape}).encode()
    path.write_bytes(npy.MAGIC + b"\x01\x00" + len(text).to_bytes(2, "little") + text + bytes(32))
    # The parser itself, without the net that `open_matrix` spreads under it.
    check(path, lambda path: npy.open_file(path, Request()))


@seeded
@given(
    key=st.text(max_size=3),
    dtype=st.sampled_from(["F32", "BF16", "BOOL", "F4"]) | values,
    shape=st.lists(numbers, max_size=3) | values,
    offsets=st.lists(st.sampled_from([0, 4, 8, 16, 64]) | numbers, min_size=2, max_size=2) | values,
)
def test_safetensors_tables(path, key, dtype, shape, offsets):
    text = json.dumps({key: {"dtype": dtype, "shape": shape, "data_offsets": offsets}}).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(32))
    check(path, lambda path: safetensors.open_file(path, Request()))


@seeded
@given(st.text("ab:*?[]\0\n1", min_size=1, max_size=8))
def test_path_texts(path, text):
    with pytest.raises(RefusalError) as refusal:
        open_matrix(f"{path.parent}/absent/{text}")
    assert str(refusal.value).isprintable()


def test_any_view_of_a_memmap(tmp_path):
    x = sample((9, 9000))
    array = mapped(x, tmp_path)

    @seeded
    @given(st.slices(9), st.slices(9000), st.sampled_from([np.asarray, np.transpose]))
    def view(rows, columns, turn):
        assert_opens_as(turn(x[rows, columns]), turn(array[rows, columns]))

    view()
