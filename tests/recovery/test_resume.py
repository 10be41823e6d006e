"""Whatever happens, a result is complete and right or plainly unfinished, and finished work is kept."""

import errno
import fcntl
import gc
import os
import shutil
import signal
import threading
import zlib
from pathlib import Path

import numpy as np
import psutil
import pytest
import zarr

import blockmm
from blockmm.errors import RefusalError, StorageError
from blockmm.formats.raw import RawSource
from blockmm.kernels.gemm import FloatGemm
from blockmm.runtime import link
from blockmm.runtime.tiles import loader
from blockmm.store.folder import Folder
from blockmm.store.journal import Journal, parse_journal
from blockmm.util import system
from tests.support.helpers import (
    Interruption,
    fail_on_call,
    integers,
    interrupt,
    interrupt_split_k,
    normal,
    relative_error,
    run_python,
    saved,
    saved_pair,
    snapshot,
)

FILES, TILE = ("a.npy", "b.npy", "c.zarr"), (32, 32, 32)
JOURNAL = Path("c.zarr.partial/journal")


def unfinished_bytes(entries):
    finished = parse_journal(JOURNAL.read_bytes(), "").finished
    assert len(finished) == 5
    return 4 * (entries - sum(box.area for box in finished))


@pytest.fixture
def begun():
    """A product of 4 × 4 tiles, of which five are done."""
    expected = saved_pair(128, 100, 120)
    interrupt(lambda: blockmm.matmul(*FILES, tile=TILE))
    return expected


def test_an_unfinished_result_opens_nowhere(begun):
    for path in ("c.zarr", "c.zarr.partial", "c.zarr.partial/result"):
        with pytest.raises(FileNotFoundError):
            zarr.open(path, mode="r")
    with pytest.raises(RefusalError, match="unfinished"):
        blockmm.open_matrix("c.zarr")


def test_the_same_call_goes_on(begun, notices):
    result = blockmm.matmul(*FILES, tile=TILE)
    assert (result.stats.tiles_resumed, result.stats.tiles_computed) == (5, 11)
    assert np.array_equal(result, begun)
    assert "resuming" in notices()


@pytest.mark.parametrize(
    "options", [{}, {"device_memory": "60kB"}, {"tile": (70, 9, 50), "overwrite": True}], ids=str
)
def test_other_devices_and_budgets_tile_what_remains(begun, devices, options):
    unfinished = unfinished_bytes(begun.size)
    result = blockmm.matmul(*FILES, devices=devices, **options)
    assert result.stats.bytes_written == unfinished
    assert np.array_equal(result, begun)


@pytest.mark.parametrize("out", ["c.npy", "c.zarr"])
@pytest.mark.parametrize("second_tile", [TILE, (64, 20, 64), None])
def test_a_gram_product_resumes(out, second_tile):
    x = integers((150, 40))
    saved("x", x)
    interrupt(lambda: blockmm.matmul("x.npy", "x.npy", out, transpose_b=True, tile=TILE), after=7)
    result = blockmm.matmul("x.npy", "x.npy", out, transpose_b=True, tile=second_tile)
    assert result.stats.tiles_resumed == 7
    assert np.array_equal(result, x @ x.T)


@pytest.mark.parametrize("second_tile", [TILE, (50, 50, 70)])
def test_selections_resume(second_tile):
    expected = saved_pair(128, 100, 120)
    interrupt(lambda: blockmm.topk("a.npy", "b.npy", "top.zarr", k=4, tile=TILE), after=2)
    top = blockmm.topk("a.npy", "b.npy", "top.zarr", k=4, tile=second_tile)
    assert top.stats.tiles_resumed == 2
    assert np.array_equal(top.indices, np.argsort(-expected, stable=True)[:, :4])
    interrupt(lambda: blockmm.threshold("a.npy", "b.npy", "over.zarr", minimum=40, tile=TILE))
    over = blockmm.threshold("a.npy", "b.npy", "over.zarr", minimum=40, tile=second_tile)
    assert over.stats.tiles_resumed == 5
    assert np.array_equal(over.to_scipy().toarray(), np.where(expected >= 40, expected, 0))


@pytest.mark.parametrize("second_devices", ["cpu,cpu,cpu,cpu", "cpu,cpu", "cpu"])
def test_partial_sums_are_saved(second_devices):
    expected = saved_pair(8, 60_000, 8, normal)
    whole = blockmm.matmul("a.npy", "b.npy", "whole.zarr", devices="cpu,cpu,cpu,cpu")
    interrupt_split_k(lambda: blockmm.matmul(*FILES, devices="cpu,cpu,cpu,cpu"), depth=30_000)
    result = blockmm.matmul(*FILES, devices=second_devices)
    assert result.stats.tiles_resumed >= 2
    assert result.stats.bytes_read <= whole.stats.bytes_read * 0.6
    if result.plan.devices == whole.plan.devices:
        assert np.array_equal(result, whole)
    assert relative_error(result, expected) < 1e-5


def test_an_all_zero_tile_counts_as_done():
    saved("a", np.zeros((64, 8), np.float32)), saved("b", integers((8, 64)))
    interrupt(lambda: blockmm.matmul(*FILES, tile=TILE), after=3)
    assert blockmm.matmul(*FILES, tile=TILE).stats.tiles_computed == 1


@pytest.mark.parametrize("out", ["c.zarr", "c.npy"])
def test_a_complete_result_is_left_alone_unless_overwritten(out, notices):
    expected = saved_pair(40, 40, 40)
    blockmm.matmul("a.npy", "b.npy", out)
    if out == "c.npy" and not system.attached_note(Path(out)):
        pytest.skip("this file system has no extended attributes")
    before = snapshot()
    again = blockmm.matmul("a.npy", "b.npy", out, host_memory="1MB")
    assert (again.stats.tiles_computed, snapshot()) == (0, before)
    assert np.array_equal(again, expected)
    assert "already complete" in notices()
    with pytest.raises(FileExistsError):
        blockmm.matmul("a.npy", "b.npy", out, alpha=2)
    assert blockmm.matmul("a.npy", "b.npy", out, overwrite=True).stats.tiles_computed


def test_inputs_may_be_copied_elsewhere(begun):
    Path("node").mkdir()
    a, b = (shutil.copy2(name, "node") for name in FILES[:2])
    assert blockmm.matmul(a, b, "c.zarr").stats.tiles_resumed == 5


def rewrite_keeping_times():
    times = os.stat("a.npy")
    np.save("a.npy", -np.load("a.npy"))
    os.utime("a.npy", ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda: os.utime("b.npy", (1, 1)), {}, "B differs in modification time"),
        (rewrite_keeping_times, {}, "A differs in content"),
        (lambda: None, {"precision": "tf32"}, "precision was 'full' and is 'tf32'"),
        (lambda: None, {"chunks": 16}, "chunks was None"),
        (lambda: None, {"a": integers((128, 100), 1)}, "A is or was in memory"),
    ],
)
def test_stale_work_is_neither_mixed_in_nor_thrown_away(begun, change, options, message):
    change()
    before, arguments = snapshot(), dict(zip(("a", "b", "out"), FILES, strict=True)) | options
    with pytest.raises(RefusalError, match=f"{message}.*overwrite"):
        blockmm.matmul(**arguments)
    assert snapshot() == before
    result = blockmm.matmul(**arguments, overwrite=True)
    assert result.stats.tiles_resumed == 0
    assert np.array_equal(result, np.load("a.npy") @ np.load("b.npy"))


def test_a_torn_last_record_is_dropped(begun):
    JOURNAL.write_bytes(JOURNAL.read_bytes()[:-3])
    interrupt(lambda: blockmm.matmul(*FILES, tile=TILE), after=2)
    result = blockmm.matmul(*FILES, tile=TILE)
    assert result.stats.tiles_resumed == 4 + 2
    assert np.array_equal(result, begun)


def test_a_newer_journal_is_never_discarded(begun):
    JOURNAL.write_bytes(b"%08x %s" % (zlib.crc32(b'{"version":3}'), b'{"version":3}'))
    with pytest.raises(RefusalError, match="newer blockmm"):
        blockmm.matmul(*FILES, overwrite=True)


def test_a_second_run_is_refused_while_the_first_lives():
    expected, refusals = saved_pair(40, 40, 40), []

    def try_again(progress):
        with pytest.raises(FileExistsError, match="another run is writing") as refusal:
            blockmm.matmul(*FILES, overwrite=True)
        refusals.append(refusal)

    assert np.array_equal(blockmm.matmul(*FILES, progress=try_again), expected)
    assert refusals


def test_platforms_and_file_systems_that_lack_calls(monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    for name in ("preadv", "O_DIRECT", "O_DIRECTORY", "setxattr", "getxattr", "sched_getaffinity"):
        monkeypatch.delattr(os, name)
    for name in ("MAP_PRIVATE", "MADV_HUGEPAGE"):
        monkeypatch.delattr(f"mmap.{name}")
    expected = saved_pair(600, 20, 600)
    for out in ("c.zarr", "c.npy"):
        assert np.array_equal(blockmm.matmul("a.npy", "b.npy", out), expected)


def test_a_full_disk_keeps_what_is_done(monkeypatch):
    expected = saved_pair(128, 100, 120)
    with monkeypatch.context() as patch:
        fail_on_call(patch, system, "write_durably", 4, OSError(errno.ENOSPC, "No space left on device"))
        with pytest.raises(StorageError, match=r"c.zarr.partial.*No space left"):
            blockmm.matmul(*FILES, tile=TILE)
    result = blockmm.matmul(*FILES, tile=TILE)
    assert result.stats.tiles_resumed >= 3
    assert np.array_equal(result, expected)


@pytest.mark.parametrize(
    "change", [lambda: os.truncate("a.npy", 1000), lambda: np.save("a.npy", -np.load("a.npy"))]
)
@pytest.mark.parametrize("host_memory", ["100kB", "1GB"])
def test_an_input_that_changes_mid_run_is_an_error(monkeypatch, change, host_memory):
    saved_pair(128, 300, 120)
    record, changes = Journal.record_finished, iter([change])
    monkeypatch.setattr(
        Journal, "record_finished", lambda self, box: record(self, box) or next(changes, int)()
    )
    with pytest.raises(StorageError, match="changed"):
        blockmm.matmul(*FILES, tile=TILE, host_memory=host_memory)
    assert not Path("c.zarr").exists()
    assert b"finished" in JOURNAL.read_bytes()


@pytest.mark.parametrize("out", ["c.zarr", "c.npy"])
@pytest.mark.parametrize(
    ("owner", "name", "number"),
    [(Folder, "publish", 1), (Path, "rename", 1), (Path, "rename", 2), (shutil, "rmtree", 1)],
)
def test_the_old_result_survives_until_the_new_one_is_whole(monkeypatch, out, owner, name, number):
    old = saved_pair(40, 40, 40)
    blockmm.matmul("a.npy", "b.npy", out)
    with monkeypatch.context() as patch:
        fail_on_call(patch, owner, name, number)
        with pytest.raises(Interruption):
            blockmm.matmul("a.npy", "b.npy", out, alpha=2, overwrite=True)
    survivor = out if Path(out).exists() else f"{out}.partial/replaced"
    assert np.array_equal(
        np.load(survivor) if "npy" in out else zarr.load(survivor), old * (2 if name == "rmtree" else 1)
    )
    assert np.array_equal(blockmm.matmul("a.npy", "b.npy", out, alpha=2, overwrite=True), 2 * old)
    assert not Path(f"{out}.partial").exists()


def test_bytes_are_durable_before_the_journal_speaks_of_them(monkeypatch):
    saved_pair(64, 8, 32)
    events, fsync = [], os.fsync

    def recording_fsync(descriptor):
        fsync(descriptor)
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}")).relative_to(Path.cwd())
        events.append(f"sync {'file' if path.parent.name == 'incoming' else path.name or '.'}")

    monkeypatch.setattr(os, "fsync", recording_fsync)
    for name in ("rename", "replace"):
        real = getattr(Path, name)
        monkeypatch.setattr(
            Path, name, lambda path, to, real=real: events.append(f"move to {to.name}") or real(path, to)
        )
    blockmm.matmul(*FILES, tile=TILE)
    stored = lambda key: ["sync file", f"move to {key}", "sync result"]  # noqa: E731
    assert events == [
        *("sync c.zarr.partial", "sync journal", "sync c.zarr.partial", "sync ."),
        *(*stored("c.0.0"), "sync journal", *stored("c.1.0"), "sync journal"),
        *(*stored("zarr.json"), "move to c.zarr", "sync ."),
    ]


def resources_held():
    gc.collect()
    return [thread for thread in threading.enumerate() if "blockmm" in thread.name], {
        file.path for file in psutil.Process().open_files()
    }


STAGES = [
    (RawSource, "read"),
    (loader, "as_tensor"),
    (link.PinnedRings, "upload"),
    (FloatGemm, "step"),
    (link.PinnedRings, "download"),
    (system, "write_durably"),
    (Journal, "record_finished"),
]


@pytest.mark.parametrize(("owner", "name"), STAGES)
def test_an_error_at_any_stage_stops_all_and_leaves_nothing_behind(virtual, monkeypatch, owner, name):
    cuda, expected = virtual(3), saved_pair(128, 100, 120)
    blockmm.matmul("a.npy", "b.npy", devices="all")
    before, handlers = (
        resources_held(),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
    )
    fail_on_call(monkeypatch, owner, name, 5)
    with pytest.raises(Interruption) as kept_by_the_caller:
        blockmm.matmul(*FILES, devices="all", tile=TILE)
    assert resources_held() == before, kept_by_the_caller
    cuda.assert_clean()
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert np.array_equal(blockmm.matmul(*FILES), expected)


def test_repeated_calls_leak_nothing(virtual):
    virtual(1)
    saved_pair(300, 8, 300)

    def memory_after(calls):
        for index in range(calls):
            blockmm.matmul(*FILES, devices="cpu" if index % 2 else "0", overwrite=True)
        return resources_held(), psutil.Process().memory_info().rss

    held_before, rss_before = memory_after(20)
    held, rss = memory_after(80)
    assert held == held_before
    assert rss - rss_before < 10e6  # one leaked tile a call would be 29 MB


def test_real_processes_killed_at_random_moments():
    finished = run_python("-m", "tests.recovery.kills", "20")
    assert finished.returncode == 0, finished.stderr
    assert "20 kills" in finished.stdout
