"""Every kind of job can be run again after an interruption, in a folder or a bucket, and leaves nothing."""

from pathlib import Path

import numpy as np
import pytest

import blockmm
from blockmm.algorithms.convert import convert
from blockmm.errors import RefusalError
from blockmm.options import Options
from blockmm.planning.svd import SvdPlan
from blockmm.store.bucket import Bucket
from blockmm.store.folder import Folder
from blockmm.store.zarr import ZarrArray
from blockmm.util import system
from tests.support.helpers import Interruption, fail_on_call, integers, interrupt, saved, saved_pair

X = integers((40, 30))


def run_convert(x, out, **options):
    convert(blockmm.open_matrix(x), out, Options.parse({"chunks": 16, **options}))
    assert np.array_equal(blockmm.open_matrix(out), X)


def run_svd(x, out, **options):
    factors = blockmm.svd(x, out, k=2, **options)
    np.testing.assert_allclose(factors.s, np.linalg.svd(X, compute_uv=False)[:2], rtol=1e-4)


@pytest.fixture(params=["convert", "svd by passes", "svd by gram"])
def run(request, monkeypatch):
    """A job that takes a matrix and `out`, and checks its own result."""
    if request.param == "convert":
        return run_convert
    monkeypatch.setattr(SvdPlan, "starts_with_gram", request.param == "svd by gram")
    return run_svd


def interrupt_last_write(call, monkeypatch, is_killed):
    """Stop a job while it writes its result's arrays. A killed run clears nothing away."""
    with monkeypatch.context() as patch:
        # The Gram product of an SVD is one chunk, so the third belongs to the result in every job.
        fail_on_call(patch, ZarrArray, "write", 3)
        if is_killed:
            for store in (Folder, Bucket):
                patch.setattr(store, "discard_work", lambda self: None)
        with pytest.raises(Interruption):
            call()


@pytest.mark.parametrize(("is_killed", "overwrite"), [(False, False), (True, False), (True, True)])
def test_a_job_that_was_stopped_while_it_wrote_runs_again(run, place, monkeypatch, is_killed, overwrite):
    out = place / "c.zarr"
    x = saved("x", X)
    interrupt_last_write(lambda: run(x, out), monkeypatch, is_killed)
    with pytest.raises((RefusalError, FileNotFoundError)):
        blockmm.open_result(out)
    run(x, out, overwrite=overwrite)
    assert place.entries() == ["c.zarr"]


def test_a_job_that_cannot_resume_leaves_nothing_when_interrupted(run, place, monkeypatch):
    interrupt_last_write(lambda: run(X, place / "c.zarr"), monkeypatch, is_killed=False)
    assert not place.entries()


def test_another_jobs_unfinished_work_is_kept_unless_overwritten(run, place):
    saved_pair(32, 8, 32)
    out = place / "c.zarr"
    interrupt(lambda: blockmm.matmul("a.npy", "b.npy", out, tile=(16, 8, 16)), after=2)
    before = place.files()
    with pytest.raises(FileExistsError, match=r"unfinished work from another job.*overwrite"):
        run(saved("x", X), out)
    assert place.files() == before
    run("x.npy", out, overwrite=True)
    assert place.entries() == ["c.zarr"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_chain_keeps_its_stored_intermediate(place, overwrite):
    factors = [integers((200, 200), seed) for seed in range(3)]
    paths = [saved(name, factor) for name, factor in zip("abc", factors, strict=True)]
    options = {"host_memory": "450kB", "tile": (100, 50, 100), "overwrite": overwrite}
    interrupt(lambda: blockmm.chain(paths, place / "c.zarr", **options), after=4 + 1)
    result = blockmm.chain(paths, place / "c.zarr", **options)
    assert (result.stats.tiles_resumed, result.stats.tiles_computed) == (1, 3)
    assert np.array_equal(result, np.linalg.multi_dot(factors))
    assert place.entries() == ["c.zarr"]


def test_a_step_that_another_job_left_is_replaced(place, monkeypatch):
    monkeypatch.setattr(SvdPlan, "starts_with_gram", True)
    out = place / "c.zarr"
    interrupt_last_write(lambda: run_svd(saved("other", 2 * X), out), monkeypatch, is_killed=False)
    assert "c.zarr.partial/steps/gram/zarr.json" in place.files()
    run_svd(saved("x", X), out)
    assert place.entries() == ["c.zarr"]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("key", ["c.zarr/notes.txt", "c.zarr/2020", "c.zarr.partial/aside/notes.txt"])
def test_a_users_own_objects_are_left_alone(bucket, key, overwrite):
    bucket.write(key)
    with pytest.raises(RefusalError):
        run_convert(X, bucket / "c.zarr", overwrite=overwrite)
    assert bucket.files() == [key]


def test_a_scratch_file_of_any_name_counts_as_work_beside_its_journal(bucket):
    expected = saved_pair(32, 8, 32)
    out = bucket / "c.zarr"
    interrupt(lambda: blockmm.matmul("a.npy", "b.npy", out, tile=(16, 8, 16)), after=2)
    bucket.write("c.zarr.partial/aside/State of a new form")
    assert np.array_equal(blockmm.matmul("a.npy", "b.npy", out), expected)
    assert bucket.entries() == ["c.zarr"]


def test_a_claim_outlasts_the_previous_run_removing_the_folder(monkeypatch):
    expected = saved_pair(8, 8, 8)
    mkdir, removed = Path.mkdir, []

    def make_and_lose_once(path, *arguments, **options):
        mkdir(path, *arguments, **options)
        if path.name == "c.zarr.partial" and not removed:
            removed.append(path)
            path.rmdir()

    monkeypatch.setattr(Path, "mkdir", make_and_lose_once)
    assert np.array_equal(blockmm.matmul("a.npy", "b.npy", "c.zarr"), expected)
    assert removed


def test_an_arrays_folder_is_durable_before_its_first_chunk(monkeypatch):
    saved_pair(8, 8, 8)
    synced = []
    monkeypatch.setattr(system, "sync_folder", lambda folder: synced.append(folder.name))
    blockmm.topk("a.npy", "b.npy", "c.zarr", k=2)
    assert synced.index("result") < synced.index("indices")
