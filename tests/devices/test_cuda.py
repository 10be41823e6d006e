"""The real CUDA back end on virtual cards: its waits, its budgets, its neighbours and its faults."""

import itertools
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import blockmm
from blockmm.devices.cards import find_cards
from blockmm.devices.cuda import CudaDevice
from blockmm.errors import DeviceError, StorageError
from blockmm.formats.memory import MemorySource
from blockmm.formats.raw import RawSource
from blockmm.forms.dense import DenseWriter
from blockmm.planning import candidates, memory, search
from blockmm.runtime.tiles import loader
from blockmm.util.tuning import TUNING
from tests.support.helpers import Interruption, fail_on_call, integers, product, saved_pair
from virtual_cuda import VirtualCard

GB = 10**9
A, B = integers((150, 230), 1), integers((230, 140), 2)
EXPECTED = product(A, B)


def multiply(**options):
    result = blockmm.matmul(A, B, **{"devices": "all", "tile": (64, 32, 64)} | options)
    assert np.array_equal(result, EXPECTED)
    return result


@pytest.fixture
def small_rings(monkeypatch):
    """Every panel takes several turns of its ring, and no strip fits an outbox."""
    monkeypatch.setattr(TUNING, "max_upload_buffer_bytes", 1024)
    monkeypatch.setattr(TUNING, "max_download_buffer_bytes", 2560)


WAITS = {
    ("multiply", "upload"),
    ("host", "multiply"),
    ("download", "multiply"),
    ("host", "upload"),
    ("host", "download"),
    ("host", "default"),
}


def test_work_that_was_queued_before_an_error_is_still_waited_for(virtual):
    def queue_and_fail():
        with device.compute.using(buffer):
            buffer.memory.zero_()
            raise Interruption

    cuda, device = virtual(1), CudaDevice("cuda:0", object(), lambda *span: None)
    device.start()
    buffer = device.allocate(64)
    with pytest.raises(Interruption):
        queue_and_fail()
    with device.upload.using(buffer):
        pass
    device.release()
    assert ("upload", "multiply") in cuda.waits


@pytest.mark.parametrize("seed", range(12))
def test_right_in_any_order_of_streams(virtual, seed):
    cuda = virtual(2, seed=seed)
    multiply()
    assert cuda.waits == WAITS
    assert cuda.transfers > 100
    assert cuda.synchronous_copies == 0


@pytest.mark.parametrize("wait", sorted(WAITS - {("host", "default")}))
def test_each_wait_is_needed_and_its_loss_is_seen(virtual, trusting, wait):
    def fails(seed):
        virtual(1, seed=seed, drop=wait)
        try:
            multiply()
        except (DeviceError, AssertionError):
            return True
        return False

    assert any(map(fails, range(16)))


@pytest.mark.parametrize("wait", [("host", "upload"), ("host", "download"), ("multiply", "upload")])
def test_the_rings_waits_are_needed_within_one_panel_and_one_strip(virtual, trusting, small_rings, wait):
    def is_right(seed, drop):
        virtual(1, seed=seed, drop=drop)
        with suppress(DeviceError):
            return np.array_equal(blockmm.matmul(A[:40, :50], B[:50, :60], tile=(40, 50, 60)), exact)

    exact = product(A[:40, :50], B[:50, :60])
    assert all(is_right(seed, None) for seed in range(8))
    assert not all(is_right(seed, wait) for seed in range(8))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("sides", [(150, 230, 140), (2, 3000, 3), (3, 2, 3000), (1, 1, 1)])
def test_what_is_pinned_does_not_grow_with_panels_or_strips(virtual, trusting, small_rings, sides, order):
    cuda = virtual(1, seed=sides[0])
    a, b = (np.asarray(integers(shape, 3), order=order) for shape in (sides[:2], sides[1:]))
    exact, scale = product(a, b), np.float32(2**20)
    assert np.array_equal(blockmm.matmul(a, b, tile=sides), exact)
    assert np.array_equal(blockmm.matmul(a * scale, b, tile=sides, precision="fp16"), exact * scale)
    assert 0 < cuda.most_pinned <= (rings := 3 * 1024 + 2 * 2560)
    assert np.array_equal(blockmm.threshold(a, b, minimum=0, tile=sides).values, exact[exact >= 0])
    assert cuda.most_pinned <= rings + 8 * (sides[0] + sides[2]) + 64  # a bar for each line, and counts
    assert cuda.synchronous_copies == 0


@pytest.mark.parametrize("machine", ["10xRTX3080", "H100"])
@pytest.mark.parametrize("options", [{}, {"chunks": 20_000}, {"tile": (20_000, 30_000, 20_000)}], ids=str)
def test_a_lane_pins_at_most_300_mb(machine, options):
    plan = blockmm.plan("70711x70711:bfloat16", "70711x70711:bfloat16", machine=machine, **options)
    lane = memory.lane_memory(plan.problem, plan.lanes[0], plan.machine.lanes[0])
    assert sum(number * size for number, size in (lane.upload_buffers, lane.download_buffers)) <= 300e6


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "options",
    [{}, {"precision": "bf16"}, {"precision": "tf32"}, {"precision": "fp16", "strassen": 2}],
    ids=str,
)
def test_no_product_has_an_odd_pitch(virtual, order, options):
    cuda = virtual(1)
    a, b = np.asarray(A[:77, :91], order=order), np.asarray(B[:91, :75], order=order)
    for left, right in ((a, b), (a, a.T), (a[:1], b), (a, b[:, :1]), (a[:, :1], b[:1])):
        assert np.array_equal(blockmm.matmul(left, right, tile=(71, 83, 69), **options), product(left, right))
    assert np.array_equal(blockmm.matmul(a.astype("i1"), b.astype("i1")), product(a, b))
    assert cuda.products
    assert cuda.odd_products == 0


def test_the_virtual_cuda_sees_odd_pitches_and_refuses_large_pins(virtual):
    cuda = virtual(1)
    even = torch.zeros(8, 8, device="cuda:0")
    for odd in (torch.zeros(8, 9, device="cuda:0")[:, :8], torch.zeros(8, 12, device="cuda:0")[:, 1:9]):
        torch.addmm(even, odd, even, out=even)
    torch.cuda.synchronize()
    assert cuda.odd_products == 2
    assert torch.cuda.cudart().cudaHostRegister(4096, 2 * GB + 1, 1)


def test_a_drain_waits_for_no_later_product(virtual):
    cuda = virtual(1)
    multiply()
    assert not cuda.kernels_by_stream["download"]
    priorities = {stream.role: stream.priority for stream in cuda.streams}
    assert priorities["download"] < priorities["multiply"]


def test_streams_last_and_contexts_are_made_without_pythons_lock(virtual):
    cuda = virtual(2)
    multiply(), multiply()
    assert len(cuda.streams) == 6
    assert cuda.contexts_made_under_pythons_lock == 0


def test_inputs_are_read_while_the_cards_start(virtual, monkeypatch):
    cuda, expected, has_read = virtual(2), saved_pair(64, 64, 64), threading.Event()
    read, make_context = RawSource.read, cuda.make_context
    monkeypatch.setattr(RawSource, "read", lambda *arguments: read(*arguments) or has_read.set())

    def start_after_a_read(*arguments):
        assert has_read.wait(30)
        make_context(*arguments)

    cuda.make_context = start_after_a_read
    assert np.array_equal(blockmm.matmul("a.npy", "b.npy", devices="all"), expected)


def test_an_operand_in_ram_goes_straight_into_the_ring(virtual, monkeypatch):
    virtual(1)
    frozen = A.copy()
    frozen.flags.writeable = False
    monkeypatch.delattr(MemorySource, "read")
    result = blockmm.matmul(frozen[:, 3:], np.asfortranarray(B[3:]), tile=(64, 32, 64))
    assert np.array_equal(result, product(A[:, 3:], B[3:]))
    assert result.plan.reading.cache_bytes == 0


def test_the_wait_before_release_is_needed_and_its_loss_is_seen(virtual, trusting, monkeypatch):
    def violations(seed):
        cuda = virtual(1, seed=seed, drop="nothing")
        with monkeypatch.context() as patch:
            fail_on_call(patch, loader, "as_tensor", 7)
            with pytest.raises(Interruption):
                multiply()
        return cuda.violations

    assert not any(map(violations, range(8)))
    monkeypatch.setattr("blockmm.devices.cuda.CudaStream.drain", lambda stream: None)
    assert any(map(violations, range(8)))


def test_the_virtual_cuda_counts_copies_that_would_block(virtual):
    cuda = virtual(1)
    torch.empty(4, 4, device="cuda:0").copy_(torch.ones(4, 4), non_blocking=True)
    assert cuda.synchronous_copies == 1


@pytest.mark.parametrize(
    "options",
    [{}, {"precision": "fp16"}, {"strassen": 2}, {"dtype": "float64"}, {"precision": "fp64-emulated"}],
    ids=str,
)
@pytest.mark.parametrize("budget", [120_000, 300_000])
def test_no_card_exceeds_its_budget(virtual, trusting, budget, options):
    cuda = virtual(3)
    found = blockmm.matmul(A[:70], B[:, :70], devices="all", device_memory=budget, **options)
    assert np.allclose(found, EXPECTED[:70, :70], 0, 1e-9)
    assert all(0 < card.peak <= budget for card in cuda.cards)


def test_selection_stays_within_the_budget(virtual, trusting):
    cuda = virtual(1)
    blockmm.topk(A, B, k=3, device_memory=150_000)
    blockmm.threshold(A, B, minimum=-1e9, absolute=True, device_memory=150_000)
    assert cuda.cards[0].peak <= 150_000


@pytest.mark.parametrize("side", "ab")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("cards", [2, 4])
def test_a_stationary_operand_is_uploaded_once_to_each_lane(virtual, monkeypatch, side, seed, cards):
    virtual(cards, seed=seed)
    multiply()
    only_stationary = lambda *args: (t for t in candidates.tilings(*args) if t.shape.stationary == side)  # noqa: E731
    monkeypatch.setattr(search, "tilings", only_stationary)
    result = multiply(tile=(75, 32, 16) if side == "a" else (16, 32, 70))
    stays, streams = (A, B) if side == "a" else (B, A)
    assert result.plan.tiling.shape.stationary == side
    assert result.stats.bytes_uploaded == cards // 2 * stays.nbytes + 2 * streams.nbytes


def test_a_card_with_little_memory_splits_the_tiles(virtual):
    cuda = virtual([VirtualCard(), VirtualCard(capacity=8 * GB), VirtualCard(capacity=GB)])
    result = multiply(device_memory=6e-5, tile=(128, 64, 128), out="c.zarr", chunks=16)
    assert result.plan.lanes[2].rows < result.plan.lanes[0].rows
    assert all(card.peak for card in cuda.cards)


def test_cards_and_the_cpu_together(virtual):
    virtual(2)
    assert set(multiply(devices="0,cpu,1,1").stats.devices) == {"cuda:0", "cpu", "cuda:1#1", "cuda:1#2"}


def test_the_least_budget_with_one_stalled_lane_finishes(virtual, trusting):
    cuda = virtual(3)
    saved_pair(64, 64, 64)
    with pytest.raises(blockmm.BlockmmError) as refusal:
        blockmm.matmul("a.npy", "b.npy", "c.zarr", devices="all", host_memory=1000)
    journal, deadline = Path("c.zarr.partial/journal"), time.monotonic() + 60

    def stall_until_the_others_have_done_most(card, func):
        while "addmm" in str(func) and card is cuda.cards[0] and journal.read_bytes().count(b"finished") < 12:
            assert time.monotonic() < deadline, "the other lanes wait for the stalled one"
            time.sleep(0.01)

    cuda.before_operation = stall_until_the_others_have_done_most
    least = str(refusal.value).rpartition("is ")[2]
    result = blockmm.matmul("a.npy", "b.npy", "c.zarr", devices="all", host_memory=least)
    assert np.array_equal(result, np.load("a.npy") @ np.load("b.npy"))
    assert result.stats.devices["cuda:0"]["tiles"] <= result.plan.tile_count - 12


def test_out_of_memory_at_each_allocation_in_turn(virtual, trusting):
    for failing in itertools.count():
        cuda, numbers = virtual(2, seed=failing), itertools.count()

        def before_allocation(card, failing=failing, numbers=numbers):
            if next(numbers) == failing:
                raise torch.OutOfMemoryError("CUDA out of memory")

        cuda.before_allocation = before_allocation
        multiply(tile=(80, 128, 80))
        if next(numbers) <= failing:
            break
    assert failing > 12


def test_a_neighbour_takes_memory_after_planning(virtual, trusting, notices):
    cuda = virtual(
        [VirtualCard(), VirtualCard(taken_unseen=10 * GB - 40_000), VirtualCard(taken_unseen=10 * GB)]
    )
    stats = multiply(out="c.zarr", chunks=16).stats
    assert set(stats.devices) == {"cuda:0", "cuda:1"}
    assert "cuda:1 has less free memory" in notices()
    assert "cuda:2 is left out" in notices()
    assert cuda.cards[1].peak <= 40_000


@pytest.mark.parametrize("operation", ["matmul", "deep", "topk", "threshold"])
def test_nine_of_ten_cards_are_lost_one_by_one(virtual, trusting, operation):
    cuda = virtual(10)
    counts = {card: itertools.count() for card in cuda.cards}

    def before_operation(card, func):
        if (index := cuda.cards.index(card)) < 9 and next(counts[card]) == 2 + 2 * index:
            card.failure = "GPU has fallen off the bus"

    cuda.before_operation = before_operation
    options = {"devices": "all", "tile": (32, 64, 32)}
    if operation == "matmul":
        multiply(out="c.zarr", **options)
    elif operation == "deep":
        a, b = integers((8, 40_000), 1), integers((40_000, 8), 2)
        assert np.array_equal(blockmm.matmul(a, b, devices="all", tile=(8, 256, 8)), product(a, b))
    elif operation == "topk":
        assert np.array_equal(
            blockmm.topk(A, B, k=5, **options).indices, np.argsort(-EXPECTED, stable=True)[:, :5]
        )
    else:
        assert np.array_equal(blockmm.threshold(A, B, minimum=50, **options).values, EXPECTED[EXPECTED >= 50])
    assert sum(bool(card.failure) for card in cuda.cards) == 9


@pytest.mark.parametrize("failure", ["an illegal memory access was encountered", "GPU is lost"])
def test_when_cuda_is_dead_the_run_stops_resumably(virtual, failure):
    cuda, expected = virtual(1), saved_pair(128, 64, 128)
    multiply()

    def before_operation(card, func):
        if b"finished" in Path("c.zarr.partial/journal").read_bytes():
            card.failure = failure

    cuda.before_operation = before_operation
    with pytest.raises(DeviceError, match=failure) as error:
        blockmm.matmul("a.npy", "b.npy", "c.zarr", devices="0", tile=(32, 32, 32))
    assert "same command again" in error.value.__notes__[0]
    result = blockmm.matmul("a.npy", "b.npy", "c.zarr", devices="cpu")
    assert result.stats.tiles_resumed
    assert np.array_equal(result, expected)


def test_cards_that_fail_their_trial_are_named_and_not_used(virtual, notices):
    old = VirtualCard(failure="no kernel image is available for execution on the device")
    cuda = virtual([old, VirtualCard(forces_tf32=True), VirtualCard(), VirtualCard()])
    cuda.after_product = lambda card, out: card is cuda.cards[2] and out[-1, -1].add_(1)
    assert set(multiply().stats.devices) == {"cuda:3"}
    for name, remedy in (
        ("cuda:0", "cu126"),
        ("cuda:1", "NVIDIA_TF32_OVERRIDE"),
        ("cuda:2", "known product wrong"),
    ):
        assert any(name in line and remedy in line for line in notices().splitlines())
    assert "cuda:1" in multiply(precision="tf32").stats.devices


def test_the_trial_runs_once_a_process(virtual):
    cuda = virtual(1)
    multiply()
    first = cuda.transfers
    multiply()
    assert cuda.transfers - first < first


def test_a_writers_error_is_not_blamed_on_the_cards(virtual, monkeypatch, notices):
    virtual(3)
    fail_on_call(monkeypatch, DenseWriter, "put", 2, RuntimeError("the writer broke"))
    with pytest.raises(RuntimeError, match=r"^the writer broke$"):
        multiply()
    assert "left out" not in notices()


def test_a_card_that_was_out_of_memory_in_its_trial_is_tried_again(virtual):
    cuda = virtual([VirtualCard(), VirtualCard(taken_unseen=10 * GB - 1024)])
    assert set(multiply().stats.devices) == {"cuda:0"}
    cuda.cards[1].taken_unseen = 0
    assert set(multiply().stats.devices) == {"cuda:0", "cuda:1"}


def test_our_own_context_is_no_strangers_in_a_container(virtual):
    cuda = virtual([VirtualCard(exclusive=True), VirtualCard(taken=GB)])
    multiply()
    cuda.cards[0].load = cuda.cards[1].load = 80
    assert [(card.is_held, card.load) for card in find_cards()] == [(False, 0), (False, 80)]


def test_the_tf32_override_is_read_and_not_only_probed(virtual, monkeypatch, notices):
    virtual([VirtualCard(), VirtualCard(capability=(7, 5))])
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    assert multiply().plan.devices == ("cuda:1",)
    assert "NVIDIA_TF32_OVERRIDE" in notices()
    assert multiply(dtype="float64").plan.devices == ("cuda:0", "cuda:1")
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    multiply(devices="0", precision="tf32")
    assert "cuda:0 has no tf32 units" in notices()


@pytest.mark.parametrize("seed", range(6))
def test_a_card_tensor_is_filled_after_what_the_caller_queued_on_it(virtual, seed):
    virtual(1, seed=seed)
    out, callers = torch.empty(EXPECTED.shape, device="cuda:0"), torch.cuda.Stream("cuda:0")
    torch.cuda.set_stream(callers)
    out.fill_(7)
    blockmm.matmul(A, B, out)
    assert np.array_equal(out.cpu(), EXPECTED)


def test_a_failure_to_fill_a_tensor_names_out(virtual):
    cuda = virtual(2)
    out = torch.empty(EXPECTED.shape, device="cuda:1")
    cuda.after_product = lambda card, sums: setattr(cuda.cards[1], "failure", "GPU is lost")
    with pytest.raises(StorageError, match=r"cannot write to out.*GPU is lost"):
        blockmm.matmul(A, B, out, devices="0")
    out.untyped_storage().resize_(0)


@pytest.mark.parametrize("nan", [np.nan, -np.nan])
def test_a_nan_of_either_sign_displaces_no_number(virtual, nan):
    virtual(1)
    scores = np.array([[1, nan, 3, 2, nan, 0]], np.float32)
    assert blockmm.topk(np.ones((1, 1), np.float32), scores, k=3).indices.tolist() == [[2, 3, 0]]


def test_a_named_card_never_becomes_the_cpu(virtual, notices):
    virtual([VirtualCard(failure="unknown error")])
    with pytest.raises(DeviceError, match="cuda:0: CUDA error: unknown error"):
        multiply(devices="0", out="c.zarr")
    assert list(Path().iterdir()) == []
    assert list(multiply(devices=None).stats.devices) == ["cpu"]
    assert "runs on the CPU" in notices()


def test_a_wrong_tile_fails_the_run_before_it_is_stored(virtual, trusting, monkeypatch):
    cuda, stored = virtual(1), []
    cuda.after_product = lambda card, out: out.mul_(1.01)
    monkeypatch.setattr(DenseWriter, "put", lambda *arguments: stored.append(arguments))
    with pytest.raises(DeviceError, match=r"cuda:0 got the tile C\[0:64, 0:64\]"):
        multiply()
    assert stored == []


def test_without_pinning_the_run_goes_on(virtual, notices):
    virtual(1).can_pin = False
    multiply()
    assert "cannot be pinned" in notices()


def test_looking_and_planning_leave_no_context_and_a_run_touches_only_its_cards(virtual):
    from blockmm.cli.inventory import describe_inventory, take_inventory

    cuda = virtual([VirtualCard(), VirtualCard(load=90, taken=GB, capability=(7, 5)), VirtualCard()])
    lines = describe_inventory(take_inventory()).splitlines()
    blockmm.plan(A, B, devices="all")
    assert not any(card.has_context for card in cuda.cards)
    assert lines[1].split()[:2] == ["cuda:0", "2"]
    assert lines[2].split()[-9:] == ["9", "GB", "10", "GB", "90%", "busy", "full", "fp16", "fp64-emulated"]
    multiply(devices=f"GPU-{cuda.cards[2].uuid}")
    assert [card.has_context for card in cuda.cards] == [False, False, True]


def test_the_default_is_idle_cards_and_few_for_a_small_job(virtual):
    busy, full, held = (
        VirtualCard(load=95, taken=GB),
        VirtualCard(taken=97 * 10**8),
        VirtualCard(exclusive=True, taken=10**8),
    )
    large = "100000x100000", "100000x100000"
    virtual([busy, full, VirtualCard(), held, VirtualCard()])
    assert blockmm.plan(*large).devices == ("cuda:2", "cuda:4")
    small = blockmm.plan(A, B)
    assert small.devices == ("cuda:2",)
    assert small.device_bytes < 10**6
    assert blockmm.plan(*large, device_memory=0.3).device_bytes <= 3 * GB
    virtual([full, busy, held])
    assert blockmm.plan(*large).devices == ("cuda:1",)


@pytest.mark.parametrize(
    ("devices", "numbers"),
    [
        ("all", [0, 1, 2, 3]),
        ("3,0", [3, 0]),
        ("1-3", [1, 2, 3]),
        ("cuda:1", [1]),
        ([2, "cuda:2"], [2, 2]),
        (torch.device("cuda", 3), [3]),
    ],
)
def test_ways_to_name_devices(virtual, devices, numbers):
    virtual(4)
    assert blockmm.plan(A, B, devices=devices).devices == tuple(f"cuda:{number}" for number in numbers)


def test_calls_from_several_threads_take_turns(virtual):
    virtual(2)
    results = []
    threads = [
        threading.Thread(target=lambda p=p: results.append(multiply(precision=p)))
        for p in ("tf32", "full", "bf16")
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 3


@pytest.mark.gpu
def test_tensors_on_a_card_as_operands_and_result():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    out = torch.empty(EXPECTED.shape, device="cuda")
    a, b = torch.from_numpy(A).to(out.device), torch.from_numpy(B).bfloat16().to(out.device)
    blockmm.matmul(a, b, out, tile=(64, 32, 64))
    assert np.array_equal(out.cpu(), EXPECTED)
