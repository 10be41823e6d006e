"""Finished work, complete results and inputs are all checked before a run relies on them."""

import json
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import zarr

import blockmm
from blockmm.errors import RefusalError, StorageError
from blockmm.kernels.gemm import FloatGemm
from blockmm.results.selections import Entries, TopK
from blockmm.runtime.monitor import Monitor, Stopped
from blockmm.runtime.tiles import split_k
from blockmm.runtime.tiles.delivery import Delivery
from blockmm.store.journal import Journal
from blockmm.util import system
from blockmm.util.tuning import TUNING
from tests.recovery import mishaps
from tests.support.helpers import (
    Interruption,
    fail_on_call,
    integers,
    interrupt,
    interrupt_split_k,
    saved,
    saved_pair,
    snapshot,
)

TILE = (16, 64, 16)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[200] ^= 0x40
    path.write_bytes(content)


DAMAGES = {"deleted": Path.unlink, "shortened": lambda path: os.truncate(path, 150), "altered": flip_a_byte}
each_damage = pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
JOBS = {
    "zarr": (lambda: blockmm.matmul("a.npy", "b.npy", "c.zarr", tile=TILE), "c.zarr.partial/result/c.0.0"),
    "npy": (lambda: blockmm.matmul("a.npy", "b.npy", "c.npy", tile=TILE), "c.npy.partial/result"),
    "topk": (
        lambda: blockmm.topk("a.npy", "b.npy", "c.zarr", k=64, tile=TILE),
        "c.zarr.partial/result/values/c.0.0",
    ),
    "threshold": (
        lambda: blockmm.threshold("a.npy", "b.npy", "c.zarr", minimum=-1e9, tile=TILE),
        "c.zarr.partial/aside/found-0-*",
    ),
}


def whole(result):
    if isinstance(result, TopK):
        return np.take_along_axis(result.values[...], np.argsort(result.indices[...]), 1)
    return result.to_scipy().toarray() if isinstance(result, Entries) else np.asarray(result)


@each_damage
@pytest.mark.parametrize(("run", "pattern"), JOBS.values(), ids=JOBS)
def test_damaged_unfinished_work_is_computed_again(run, pattern, damage):
    expected = saved_pair(64, 64, 64)
    interrupt(run, after=3)
    for path in Path().glob(pattern):
        damage(path)
    assert np.array_equal(whole(result := run()), expected)
    assert result.stats.tiles_resumed < 3


def test_only_the_damaged_tile_is_computed_again():
    saved_pair(64, 64, 64)
    run, path = JOBS["zarr"]
    interrupt(run, after=5)
    os.remove(path)
    assert run().stats.tiles_resumed == 4


@each_damage
def test_work_that_is_lost_during_the_run_is_not_published(damage):
    expected = saved_pair(32, 64, 32)
    _, path = JOBS["zarr"]
    once = [damage]

    def purge(progress):
        if progress.done == progress.total and once:
            once.pop()(Path(path))

    assert np.array_equal(blockmm.matmul("a.npy", "b.npy", "c.zarr", tile=TILE, progress=purge), expected)
    assert not once


@each_damage
def test_damaged_sums_are_computed_again(damage):
    expected = saved_pair(20, 30_000, 20)
    options = {"devices": ["cpu"] * 4, "tile": (20, 1000, 20)}
    interrupt_split_k(lambda: blockmm.matmul("a.npy", "b.npy", "c.npy", **options), depth=15_000)
    (sums,) = Path("c.npy.partial/aside").iterdir()
    damage(sums)
    assert np.array_equal(blockmm.matmul("a.npy", "b.npy", "c.npy"), expected)


def test_a_sum_that_was_half_added_is_never_saved(monkeypatch):
    expected = saved_pair(20, 30_000, 20)
    add_into = split_k.add_into

    def add_half(total, more):
        add_into(total[:10], more[:10])
        raise Interruption

    def stop_late(self, error=None, stop=Monitor.stop):
        """Other lanes meet the spoilt sum before the run hears of the error."""
        time.sleep(0.3 if error else 0)
        stop(self, error)

    with monkeypatch.context() as patch:
        patch.setattr(split_k, "add_into", add_half)
        patch.setattr(Monitor, "stop", stop_late)
        with pytest.raises(Interruption):
            blockmm.matmul("a.npy", "b.npy", "c.npy", devices=["cpu"] * 4, tile=(20, 1000, 20))
    assert np.array_equal(blockmm.matmul("a.npy", "b.npy", "c.npy"), expected)


def test_a_run_that_stops_with_tiles_left_is_never_published(monkeypatch):
    saved_pair(64, 64, 64)
    fail_on_call(monkeypatch, Delivery, "commit", 2, Stopped)
    with pytest.raises(RuntimeError, match="tiles left"):
        blockmm.matmul("a.npy", "b.npy", "c.npy", tile=TILE)
    assert not Path("c.npy").exists()


@each_damage
@pytest.mark.parametrize("form", ["zarr", "topk", "threshold"])
def test_a_damaged_result_is_not_called_complete(form, damage, notices):
    expected = saved_pair(16, 64, 64)
    run, _ = JOBS[form]
    run()
    damage(max(Path("c.zarr").rglob("c.0*")))
    assert np.array_equal(whole(run()), expected)
    assert "already complete" not in notices()


@pytest.mark.parametrize("other", [np.zeros((3, 3), np.int8), np.zeros((64, 64), np.float32)])
def test_a_file_saved_over_a_result_is_neither_returned_nor_replaced(other):
    saved_pair(64, 64, 64)
    blockmm.matmul("a.npy", "b.npy", "c.npy")
    np.save("c.npy", other)
    with pytest.raises(FileExistsError, match="overwrite"):
        blockmm.matmul("a.npy", "b.npy", "c.npy", verify=True)
    assert np.array_equal(np.load("c.npy"), other)


def test_a_complete_result_has_entries_recomputed(monkeypatch):
    """Here the wrong bytes are the very ones that were written, so no checksum can tell."""
    expected, step = saved_pair(64, 64, 64), FloatGemm.step
    with monkeypatch.context() as patch:
        patch.setattr(FloatGemm, "step", lambda self, tile, *rest: step(self, tile, *rest) or tile.add_(9))
        patch.setattr("blockmm.runtime.tile_check.TileCheck.compare", lambda *arguments: 0.0)
        blockmm.matmul("a.npy", "b.npy", "c.zarr")
    with pytest.raises(blockmm.VerificationError):
        blockmm.matmul("a.npy", "b.npy", "c.zarr", verify=True)
    assert np.array_equal(blockmm.matmul("a.npy", "b.npy", "c.zarr"), expected)


def test_a_complete_result_still_gets_its_trace():
    saved_pair(8, 8, 8)
    blockmm.matmul("a.npy", "b.npy", "c.zarr")
    assert not blockmm.matmul("a.npy", "b.npy", "c.zarr", trace="trace.json").stats.tiles_computed
    assert "traceEvents" in json.loads(Path("trace.json").read_text())


def test_chunks_deleted_from_an_object_store_are_computed_again(s3):
    from s3fs import S3FileSystem

    expected, out = saved_pair(64, 64, 64), f"{s3.url}/c.zarr"
    interrupt(lambda: blockmm.matmul("a.npy", "b.npy", out, tile=(32, 64, 32)), after=2)
    S3FileSystem(use_listings_cache=False).rm(out, recursive=True)
    assert np.array_equal(blockmm.matmul("a.npy", "b.npy", out, tile=(32, 64, 32)), expected)
    S3FileSystem(use_listings_cache=False).rm(f"{out}/c.1.1")
    with pytest.raises(RefusalError, match="lost or changed chunks"):
        blockmm.matmul("a.npy", "b.npy", out)


def test_a_journal_names_its_fields():
    saved_pair(64, 64, 64)
    interrupt(JOBS["zarr"][0], after=1)
    lines = Path("c.zarr.partial/journal").read_bytes().split(b"\n")[1:]
    begun, finished = (json.loads(line[9:]) for line in lines)
    assert (begun["version"], begun["lane"]["rows"], begun["recipe"]["result"]) == (
        2,
        16,
        {"shape": [64, 64]},
    )
    assert (finished["files"][0]["name"], finished["files"][0]["size"]) == ("c.0.0", 1024)


def test_a_vector_result_is_not_taken_for_a_column():
    saved("a", integers((9, 5))), saved("b", integers(5))
    blockmm.matmul("a.npy", "b.npy", "c.zarr")
    with pytest.raises(FileExistsError):
        blockmm.matmul("a.npy", blockmm.open_matrix("b.npy", shape=(5, 1), dtype="f4", offset=128), "c.zarr")


def test_tiles_computed_after_an_input_changed_are_void(monkeypatch):
    expected = saved_pair(64, 64, 64)
    zarr.create_array("a.zarr", data=np.load("a.npy"), chunks=(16, 64))
    shutil.copytree("a.zarr", "backup.zarr")
    once = [lambda: zarr.open_array("a.zarr").__setitem__(slice(48, None), 0)]
    with pytest.raises(StorageError, match="changed"):
        blockmm.matmul("a.zarr", "b.npy", "c.zarr", tile=TILE, progress=lambda _: once and once.pop()())
    shutil.rmtree("a.zarr"), shutil.copytree("backup.zarr", "a.zarr")
    assert np.array_equal(blockmm.matmul("a.zarr", "b.npy", "c.zarr", tile=TILE), expected)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.zarr", lambda a, side: zarr.create_array("a.zarr", data=a, chunks=(side, side), overwrite=True)),
        ("a.npy", lambda a, side: np.save("a.npy", a[:side])),
        ("a.npz", lambda a, side: np.savez_compressed("a.npz", a[:side])),
    ],
)
def test_a_matrix_that_was_rewritten_after_opening_is_an_error(name, write):
    a = integers((64, 64))
    write(a, 16)
    matrix = blockmm.open_matrix(name)
    write(a, 32)
    before = snapshot()
    with pytest.raises(blockmm.BlockmmError, match="since it was opened"):
        blockmm.matmul(matrix, a, "c.zarr")
    assert snapshot() == before


def test_files_without_inode_numbers_are_told_apart(monkeypatch):
    expected, stat = saved_pair(8, 8, 8), Path.stat

    class Status:
        st_ino = st_ctime_ns = 0

        def __init__(self, status):
            self._status = status

        def __getattr__(self, name):
            return getattr(self._status, name)

    monkeypatch.setattr(Path, "stat", lambda path, **more: Status(stat(path, **more)))
    assert np.array_equal(blockmm.matmul("a.npy", "b.npy"), expected)


def test_macos_is_asked_to_empty_the_drives_cache(monkeypatch):
    calls = []
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", lambda descriptor, command: calls.append(command))
    system.write_durably(Path("file"), np.zeros(8, np.uint8))
    assert calls == [51]


def test_an_interruption_between_records_keeps_those_that_were_held_back(monkeypatch):
    saved_pair(64, 64, 64)
    monkeypatch.setattr(TUNING, "input_check_seconds", -1e9)
    with monkeypatch.context() as patch, suppress(Interruption):
        fail_on_call(patch, Journal, "record_finished", 6)
        JOBS["zarr"][0]()
    assert JOBS["zarr"][0]().stats.tiles_resumed >= 5


@pytest.mark.parametrize("first", [0, 40])
def test_random_jobs_that_are_cut_short_and_damaged_end_right_or_refused(first):
    outcomes = mishaps.run_mishaps(range(first, first + 40))
    assert sum(times for outcome, times in outcomes.items() if "right" in outcome) >= 24, outcomes


@pytest.mark.parametrize(("form", "member"), [("topk", "indices"), ("threshold", "rows")])
def test_a_result_with_a_member_that_does_not_open_is_computed_again(form, member):
    expected = saved_pair(16, 64, 64)
    run, _ = JOBS[form]
    run()
    metadata = Path("c.zarr", member, "zarr.json")
    metadata.write_text(metadata.read_text().replace("fill_value", "fill_valve"))
    assert np.array_equal(whole(result := run()), expected)
    assert result.stats.tiles_computed
