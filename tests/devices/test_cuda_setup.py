"""GPUs that cannot be used, memory that torch or a neighbour holds, and what torch does behind a call."""

import gc

import numpy as np
import pytest
import torch

import blockmm
from blockmm.cli.inventory import describe_inventory, take_inventory
from blockmm.cluster.worker import why_no_gpu_is_usable
from blockmm.devices.cards import find_cards
from blockmm.errors import InputError
from blockmm.kernels import engine
from blockmm.kernels.tensors import reach, reduce_rows
from blockmm.runtime.hardware import speed_test
from blockmm.util.tuning import TUNING
from tests.support.helpers import integers, normal, product
from virtual_cuda import PacedCuda, VirtualCard
from virtual_cuda.hardware import H100

GB = 10**9
A, B = integers((150, 230), 1), integers((230, 140), 2)
EXPECTED = product(A, B)


@pytest.mark.parametrize(
    ("installation", "cause", "remedy"),
    [
        ({"driver_cuda": (12, 4)}, "supports only CUDA 12.4, and this torch needs CUDA 13.0", "for CUDA 12"),
        ({"driver_cuda": (12, 4), "has_nvml": False}, "driver is too old", "update the driver"),
        ({"torch_cuda": None}, "has 2 NVIDIA GPUs, but this torch is a CPU build", "for CUDA 13"),
    ],
    ids=["old driver", "old driver without NVML", "CPU build"],
)
def test_gpus_that_torch_cannot_see_are_explained_everywhere(virtual, notices, installation, cause, remedy):
    virtual(2, **installation)
    assert blockmm.matmul(A, B).plan.devices == ("cpu",)
    with pytest.raises(InputError) as refusal:
        blockmm.matmul(A, B, devices="0")
    for text in (
        notices(),
        str(refusal.value),
        describe_inventory(take_inventory()),
        why_no_gpu_is_usable(),
    ):
        assert cause in text
        assert remedy in text
    assert "no GPU was found" not in notices()


def test_hidden_gpus_are_put_down_to_the_variable(virtual, notices, monkeypatch):
    virtual(1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    blockmm.matmul(A, B)
    assert "has 1 NVIDIA GPU, but CUDA_VISIBLE_DEVICES is ''" in notices()


@pytest.mark.parametrize("installation", [{}, {"torch_cuda": None}, {"has_nvml": False}], ids=str)
def test_a_machine_without_gpus_gets_no_advice_to_install_anything(virtual, notices, installation):
    virtual(0, **installation)
    blockmm.matmul(A, B)
    assert notices() == "no GPU was found, so this runs on the CPU"
    assert why_no_gpu_is_usable() is None


@pytest.mark.parametrize(
    ("capability", "has_kernels"),
    [((6, 1), False), ((7, 0), False), ((7, 5), True), ((8, 9), True), ((11, 0), False), ((13, 0), True)],
)
def test_a_gpu_is_supported_by_machine_code_of_its_generation_or_by_older_ptx(
    virtual, capability, has_kernels
):
    virtual([VirtualCard(capability=capability)])
    assert find_cards()[0].is_usable == has_kernels


def test_an_unsupported_gpu_is_explained_before_it_is_touched(virtual, notices):
    cuda = virtual([VirtualCard(capability=(6, 1)), VirtualCard()])
    assert blockmm.matmul(A, B).plan.devices == ("cuda:1",)
    assert not cuda.cards[0].has_context
    for text in (notices(), describe_inventory(take_inventory())):
        assert any("cuda:0" in line and "cu126" in line for line in text.splitlines())


def test_taken_gpus_are_named_only_if_none_is_left(virtual, notices):
    def taken():
        return [VirtualCard(taken=98 * 10**8), VirtualCard(exclusive=True, taken=GB)]

    virtual([*taken(), VirtualCard()])
    blockmm.matmul(A, B)
    assert notices() == ""
    virtual(taken())
    blockmm.matmul(A, B)
    assert "cuda:0 is left out: it has only 200 MB free" in notices()
    assert "cuda:1 is left out: another process holds it" in notices()


def test_memory_in_torchs_cache_counts_as_free(virtual, notices):
    cuda = virtual([VirtualCard(taken=9 * GB)])
    card = cuda.cards[0]
    card.block_for(95 * 10**7, cuda.default_stream(card))  # as a forward pass leaves it
    weights = torch.empty(1 << 20, dtype=torch.uint8, device="cuda:0")
    assert find_cards()[0].free_memory == GB - weights.nbytes
    del weights
    for devices in (None, "0"):
        result = blockmm.matmul(A, B, devices=devices)
        assert np.array_equal(result, EXPECTED)
        assert list(result.stats.devices) == ["cuda:0"]
    assert notices() == ""


def test_the_virtual_cuda_refuses_waits_that_spin(virtual):
    virtual(1)
    values = torch.zeros(3, device="cuda:0")
    for wait in (values.nonzero, values[0].item, torch.cuda.current_stream("cuda:0").synchronize):
        with pytest.raises(AssertionError, match="spin a core"):
            wait()
    torch.cuda.synchronize()
    values.untyped_storage().resize_(0)


def best_three(**options):
    result = blockmm.topk(A, B, k=3, devices="0", **options)
    assert np.array_equal(result.indices, np.argsort(-EXPECTED, stable=True)[:, :3])
    return result


@pytest.mark.parametrize("share", [0.4, 0.55, 0.7, 0.85])
def test_a_search_shrinks_until_its_scratch_memory_fits_too(virtual, trusting, notices, share):
    card = virtual(1).cards[0]
    card.taken_unseen = card.capacity - int(share * best_three().plan.device_bytes)
    best_three()
    assert "uses smaller tiles" in notices()


def test_a_neighbour_cannot_take_a_searchs_scratch_memory(virtual, trusting):
    cuda = virtual(1)

    def take_all_that_is_free(card, func):
        torch.cuda.empty_cache()  # as another lane does when it ends
        card.taken_unseen = card.capacity - card.reserved

    cuda.before_operation = take_all_that_is_free
    best_three()
    assert cuda.cards[0].taken_unseen


@pytest.mark.parametrize("length", [1, 512, 513, 1024, 1500, 512 * 512 + 1])
def test_rows_are_reduced_in_stages_as_numpy_does_at_once(virtual, length):
    virtual(1)
    stored = integers((length, 3), length, np.float64) * np.arange(length)[:, None]
    matrix = torch.from_numpy(stored).to(torch.device("cuda:0")).T
    for ours, numpys in ((torch.amax, np.max), (torch.amin, np.min), (torch.sum, np.sum)):
        assert np.array_equal(reduce_rows(ours, matrix).cpu(), numpys(stored, 0))
    if length >= 1024:
        with pytest.raises(AssertionError, match="temporary"):
            matrix.amin(1)
    matrix.untyped_storage().resize_(0)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("sides", [(40, 1100, 36), (1100, 40, 36)], ids=["deep", "tall"])
def test_no_kernel_reduces_across_many_stored_rows(device, sides, order):
    a, b = (np.asarray(normal(shape, 5, np.float64), order=order) for shape in (sides[:2], sides[1:]))
    options = {"devices": device, "tile": sides}
    for mode in ({"precision": "fp64-emulated"}, {"strassen": 1}):
        assert np.allclose(blockmm.matmul(a, b, **options, **mode), a @ b, 0, 1e-10)
    distances = np.linalg.norm(a[:, None] - b.T, axis=2)
    assert np.allclose(blockmm.matmul(a, b, metric="euclidean", **options), distances, 1e-10, 0)
    with blockmm.operator(a, devices=device, precision="fp16") as operator:
        assert np.allclose(operator @ b, a @ b, 0, 0.2)


def test_memory_that_a_lost_card_cannot_unpin_stays_mapped(virtual, trusting, notices):
    cuda = virtual(2)
    lost = cuda.cards[0]
    cuda.after_product = lambda card, out: setattr(lost, "failure", "GPU has fallen off the bus")
    for devices in ("all", "1"):
        assert np.array_equal(blockmm.matmul(A, B, devices=devices, tile=(64, 32, 64)), EXPECTED)
        gc.collect()
    assert cuda.pinned
    assert cuda.violations == []
    assert "cannot be pinned" not in notices()


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("sides", [(150, 230, 140), (3, 5000, 2), (1, 3, 5000)], ids=str)
def test_a_product_that_is_cut_into_small_calls_is_the_same(device, monkeypatch, sides, orders):
    a, b = (
        np.asarray(integers(shape, 7), order=order)
        for shape, order in zip((sides[:2], sides[1:]), orders, strict=True)
    )
    spans, multiply_once = [], engine.Engine._multiply_once

    def measure_and_multiply(self, *arguments):
        spans.extend(reach(matrix.shape, matrix.stride()) for matrix in arguments[:3])
        multiply_once(self, *arguments)

    monkeypatch.setattr(TUNING, "max_operand_entries", 4000)
    monkeypatch.setattr(engine.Engine, "_multiply_once", measure_and_multiply)
    two_steps = sides[0], sides[1] // 2 + 1, sides[2]
    # A GPU's speed test multiplies matrices that are far too large to cut so finely. The virtual CUDA
    # patches the same function, so this patch must end before that one does.
    with monkeypatch.context() as patch:
        patch.setattr(speed_test, "time_gpu", lambda lane, unit: {})
        assert np.array_equal(blockmm.matmul(a, b, devices=device, tile=two_steps), product(a, b))
    assert 1000 < max(spans) <= 4000


def test_no_call_for_a_tile_of_an_h100_spans_two_billion_entries():
    with PacedCuda([VirtualCard(H100.card_bytes, H100.model, H100.capability)], H100).installed():
        lane = blockmm.plan(A, B, devices="0").machine.fastest
        out, a = (torch.empty(82_000, columns, device="cuda:0") for columns in (82_000, 16))
        with pytest.raises(AssertionError, match="64-bit offsets"):
            torch.addmm(out, a, a.T, out=out)
        engine.Engine(lane, "float32").multiply(out, a, a.T, False, engine.Arena(a))
