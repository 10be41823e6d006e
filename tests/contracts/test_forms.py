"""The contract that every form of result passes."""

import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest

import blockmm
from blockmm.forms.needs import Needs
from blockmm.options import Options
from blockmm.product import Product
from blockmm.runtime.hardware import self_test
from blockmm.store.result_store import is_chunk
from blockmm.store.zarr import ZarrDestination
from tests.support.forms import FORMS
from tests.support.helpers import integers, interrupt, product, saved, saved_pair

pytestmark = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
TILE = 32, 16, 32


@pytest.mark.parametrize("out", [None, "c.zarr"])
@pytest.mark.parametrize("is_gram", [False, True])
def test_it_is_right_on_every_back_end(form, device, out, is_gram):
    a = integers((75, 40), 1)
    b = a.T if is_gram else integers((40, 90), 2)
    form.check(form.run(a, b, out, devices=device, tile=TILE), product(a, b))


def test_it_is_right_where_k_is_split(form):
    a, b = integers((12, 30_000), 1), integers((30_000, 12), 2)
    result = form.run(a, b, devices="cpu,cpu,cpu")
    assert result.plan.is_split_k
    form.check(result, product(a, b))


def test_in_memory_it_does_not_go_through_zarr(form, monkeypatch):
    monkeypatch.delattr(ZarrDestination, "array_in_memory")
    expected = saved_pair(40, 20, 40)
    result = form.run("a.npy", "b.npy")
    assert all(type(array) is np.ndarray for array in form.found(result))
    form.check(result, expected)


def test_a_lane_may_be_lost_between_any_two_strips(form, virtual, monkeypatch):
    monkeypatch.setattr(self_test, "check_lane", lambda kernel, lane: lane)
    for kind in (Needs, *Needs.__subclasses__()):
        monkeypatch.setattr(kind, "chunks_and_strip_rows", lambda self, rows, columns, *_: ((8, columns), 8))
    expected = saved_pair(64, 16, 64)
    for downloads in range(5):
        cuda, counter = virtual(2, seed=downloads), itertools.count()

        def fail_in_a_drain(card, func, cuda=cuda, counter=counter, downloads=downloads):
            is_download = "copy_" in str(func) and cuda.stream_on(card).role == "download"
            if card is cuda.cards[0] and is_download and next(counter) == 2 * downloads:
                card.failure = "GPU is lost"

        cuda.before_operation = fail_in_a_drain
        form.check(form.run("a.npy", "b.npy", f"{downloads}.zarr", devices="all", tile=TILE), expected)
        assert cuda.cards[0].failure or downloads > 2


@pytest.mark.parametrize("is_interrupted", [False, True], ids=["whole", "interrupted"])
@pytest.mark.parametrize("is_symmetric", [False, True], ids=["general", "symmetric"])
def test_it_is_stored_whole_with_nothing_left_over(form, place, is_symmetric, is_interrupted):
    a = integers((96, 16), 1)
    b = a if is_symmetric else integers((70, 16), 2)
    operands = saved("a", a), "a.npy" if is_symmetric else saved("b", b)
    expected = product(a, b.T)
    out = place / "c.zarr"

    def run():
        return form.run(*operands, out, transpose_b=True, tile=TILE)

    if is_interrupted:
        interrupt(run, after=2)
        with pytest.raises(blockmm.BlockmmError, match="unfinished"):
            blockmm.open_matrix(out)
    result = run()
    assert result.stats.tiles_resumed == (2 if is_interrupted else 0)
    form.check(result, expected)
    assert place.entries() == ["c.zarr"]
    assert all(is_chunk(key) or key.endswith("/zarr.json") for key in place.files())

    again = run()
    assert again.stats.tiles_computed == 0
    form.check(again, expected)


def test_it_resumes_with_other_tiles_and_can_be_overwritten(form):
    expected = saved_pair(128, 30, 100)
    interrupt(lambda: form.run("a.npy", "b.npy", "c.zarr", tile=TILE), after=2)
    result = form.run("a.npy", "b.npy", "c.zarr", tile=(50, 50, 70))
    assert result.stats.tiles_resumed == 2
    form.check(result, expected)
    replaced = form.run("a.npy", "b.npy", "c.zarr", overwrite=True)
    assert replaced.stats.tiles_computed
    form.check(replaced, expected)


def test_it_verifies_or_says_at_once_that_it_cannot(form):
    expected = saved_pair(40, 20, 40)
    if form is FORMS["logsumexp"]:
        with pytest.raises(blockmm.BlockmmError, match="cannot be verified"):
            form.run("a.npy", "b.npy", "c.zarr", verify=True)
        assert not list(Path().glob("c.*"))
    else:
        form.check(form.run("a.npy", "b.npy", "c.zarr", verify=True), expected)


def test_its_product_pickles_with_its_paths_resolved(form, monkeypatch, tmp_path_factory):
    original = Product.of(saved("a", integers((8, 8))), "a.npy", "c.zarr", Options(), form.make)
    job_key, out = original.job_key(), Path("c.zarr").resolve()
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    copy = pickle.loads(pickle.dumps(original))
    assert (copy.job_key(), copy.form.destination.result_store.location) == (job_key, out)
