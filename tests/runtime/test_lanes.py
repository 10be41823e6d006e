"""What tiles and passes share: interrupts, lost lanes, buffers that shrink, and notices."""

import json
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import zarr

import blockmm
from blockmm.algorithms.pass_setup import open_passes
from blockmm.formats.raw import RawSource
from blockmm.options import Options
from blockmm.runtime.device_lane import DeviceLane
from blockmm.runtime.hardware.discovery import Hardware
from blockmm.runtime.local import LocalRuntime
from blockmm.runtime.timeline import Timeline
from blockmm.util.tuning import TUNING
from tests.support.helpers import integers, product, saved
from virtual_cuda import VirtualCard

X, V = integers((310, 90), 1), integers((90, 5), 2)


@pytest.fixture
def small_bands(monkeypatch):
    monkeypatch.setattr(TUNING, "max_band_bytes", 16_000)
    monkeypatch.setattr(TUNING, "max_band_bytes_on_cpu", 16_000)


@pytest.fixture
def ctrl_c():
    """Sends this process a real SIGINT, which a shell may have told it to ignore."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("blockmm")}


@pytest.mark.skipif(os.name != "posix", reason="sends signals to a thread")
@pytest.mark.parametrize("scheduler", ["tiles", "passes"])
def test_no_number_of_interrupts_returns_while_a_lane_works(monkeypatch, small_bands, ctrl_c, scheduler):
    start, events = DeviceLane.start, []

    def start_amid_interrupts(*arguments):
        if not events:
            for _ in range(3):
                ctrl_c()
                time.sleep(0.05)
            events.append("the lane went on")
        start(*arguments)

    monkeypatch.setattr(DeviceLane, "start", start_amid_interrupts)
    with blockmm.operator(X) as op:
        multiply = op.matmat if scheduler == "passes" else lambda v: blockmm.matmul(X, v)
        with pytest.raises(KeyboardInterrupt):
            multiply(V)
        events.append("the call returned")
        assert events == ["the lane went on", "the call returned"]
        assert np.array_equal(multiply(V), X @ V)


@pytest.mark.parametrize("has_started", [False, True])
@pytest.mark.parametrize("use", ["many bands", "one band", "as an operand", "tiles"])
def test_an_interrupt_while_a_thread_starts_leaves_nothing_running(request, monkeypatch, use, has_started):
    if use == "many bands":
        request.getfixturevalue("small_bands")
    start, read, reads, before = threading.Thread.start, RawSource.read, [], our_threads()

    def interrupted_start(thread):
        monkeypatch.setattr(threading.Thread, "start", start)
        if has_started:
            start(thread)
        raise KeyboardInterrupt

    with blockmm.operator(saved("x", X)) as op:
        uses = {"as an operand": lambda v: blockmm.matmul(op, v), "tiles": lambda v: blockmm.matmul(X, v)}
        multiply = uses.get(use, op.matmat)
        monkeypatch.setattr(RawSource, "read", lambda *arguments: reads.append(read(*arguments)))
        monkeypatch.setattr(threading.Thread, "start", interrupted_start)
        with pytest.raises(KeyboardInterrupt):
            multiply(V + 1)
        for thread in our_threads() - before:
            thread.join(10)
        assert our_threads() <= before
        assert not reads
        assert np.array_equal(multiply(V), X @ V)


@pytest.mark.parametrize("free_bytes", [280_000, 90_000])
def test_a_gpu_with_too_little_memory_for_its_bands_takes_them_in_parts(
    virtual, trusting, notices, free_bytes
):
    card = virtual(1).cards[0]
    x, v, w = integers((900, 64), 1), integers((64, 100), 2), integers((900, 3), 3)
    with blockmm.operator(x, devices="0", device_memory="1MB") as op:
        card.taken_unseen = card.capacity - free_bytes
        assert np.array_equal(op @ v, x @ v)
        assert np.array_equal(op.T @ w, x.T @ w)
        assert np.array_equal(op.gram(v[:, 0]), product(x.T, x @ v[:, 0]))
        assert list(op.stats.devices) == ["cuda:0"]
    assert notices() == "cuda:0 has less free memory than planned, and takes fewer rows at a time"


def test_rows_are_still_right_when_the_cpu_takes_over_with_other_bands(virtual, monkeypatch):
    card = virtual(1).cards[0]
    monkeypatch.setattr(TUNING, "max_band_bytes", 16_000)
    monkeypatch.setattr(TUNING, "max_band_bytes_on_cpu", 25_000)
    runtime = LocalRuntime(Hardware(Options()))
    passes, _ = open_passes(blockmm.open_matrix(X), runtime, Options(), Timeline())
    band = passes.plan.band_rows
    assert np.array_equal(passes.run("forward", V, range(band)), X[:band] @ V)
    card.failure = "GPU is lost"
    for rows in (range(band, 3 * band), range(len(X)), range(band, 3 * band)):
        assert np.array_equal(passes.run("forward", V, rows), X[rows] @ V)
    assert passes.plan.band_rows % band
    passes.close()


def test_passes_say_once_that_a_precision_gains_nothing(virtual, trusting, small_bands, notices):
    virtual([VirtualCard(capability=(7, 5))])
    with blockmm.operator(X, precision="bf16") as op:
        op.gram(op.gram(V))
    assert notices() == "cuda:0 has no bf16 units: the inputs are still rounded to it, for no gain in speed"


@pytest.mark.parametrize(("dtype", "faster"), [("float32", "cuda:0"), ("float64", "cuda:1")])
def test_work_goes_to_the_gpu_that_is_faster_in_its_type(virtual, trusting, small_bands, dtype, faster):
    virtual([VirtualCard(), VirtualCard(model="NVIDIA A100", capability=(8, 0))])
    with blockmm.operator(X.astype(dtype), devices="all") as op:
        op @ V.astype(dtype)
        bands = {lane: figures["tiles"] for lane, figures in op.stats.devices.items()}
    assert bands[faster] > sum(bands.values()) / 2
    assert blockmm.plan(X.astype(dtype), V).devices == (faster,)


def traced_products(path):
    return sum(event["name"] == "multiply" for event in json.loads(Path(path).read_text())["traceEvents"])


def test_passes_write_a_trace(small_bands):
    with blockmm.operator(saved("x", X), trace="operator.json") as op:
        op.gram(op.gram(V))
    assert traced_products("operator.json") == op.stats.tiles_computed > 2
    factors = blockmm.svd("x.npy", k=2, trace="svd.json")
    assert traced_products("svd.json") >= factors.stats.tiles_computed > 2
    zarr.create_array("x.zarr", data=X)
    with pytest.raises(ValueError, match="over or into a matrix"):
        blockmm.operator("x.zarr", trace="x.zarr/trace.json")
