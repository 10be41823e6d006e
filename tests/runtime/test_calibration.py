"""What is measured of the machine, and how runs correct it."""

import ctypes
import json
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import blockmm
from blockmm.devices import calibration_cache
from blockmm.forms.dense import DenseForm
from blockmm.kernels import calibration
from blockmm.kernels.engine import Engine
from blockmm.kernels.libraries import available_libraries
from blockmm.options import Options
from blockmm.planning.gpus import describe_machine
from blockmm.planning.search import make_plan
from blockmm.product import Product
from blockmm.results.stats import Tally
from blockmm.runtime.device_lane import lane_names
from blockmm.runtime.hardware import disks, rate_updates, speed_test
from blockmm.store.journal import History
from blockmm.util import system
from blockmm.util.tuning import TUNING
from tests.support.helpers import integers, saved_pair, snapshot
from virtual_cuda import PacedCuda, VirtualCard
from virtual_cuda.hardware import Hardware


@pytest.fixture(autouse=True)
def kept(tmp_path_factory, monkeypatch):
    """The calibration cache's file, which is new for each test."""
    folder = tmp_path_factory.mktemp("record")
    monkeypatch.setenv("BLOCKMM_CACHE_DIR", str(folder))
    return folder / "hardware.json"


def sparse(name, shape):
    np.lib.format.open_memmap(name, "w+", np.float32, shape)
    return name


def test_the_processor_is_measured_once_and_remembered(kept, monkeypatch):
    measured = calibration.calibrate(1)
    assert measured.single_library in available_libraries()
    again = measured._replace(rates={"float32": 2.0, "float64": 1.0})
    monkeypatch.setattr(calibration, "measure_processor", lambda cores: again)
    calibration_cache._known.cache_clear()
    assert calibration.calibrate(1) == measured
    for damage in ("{ torn", "[1]", json.dumps({calibration.processor_name(1): {"float32": -1}})):
        kept.write_text(damage)
        calibration_cache._known.cache_clear()
        assert calibration.calibrate(1) == again


def test_a_calibration_cache_that_cannot_be_written_serves_its_process(kept, monkeypatch):
    kept.touch()
    monkeypatch.setenv("BLOCKMM_CACHE_DIR", str(kept / "within a file"))
    calibration_cache.remember("disk", {"read": 5.0})
    assert calibration_cache.recall("disk") == {"read": 5.0}


@pytest.mark.parametrize(
    ("name", "fact"),
    [
        ("probed", "2026-12-01"),
        ("float32", "1.2e11"),
        ("float32", 1e-300),
        ("single library", 7),
        ("int8", []),
    ],
)
def test_a_damaged_calibration_cache_is_ignored_with_one_notice_and_replaced(
    kept, notices, monkeypatch, name, fact
):
    good = calibration.Calibration("torch", "torch", {"float32": 2e11, "float64": 1e11})
    monkeypatch.setattr(calibration, "measure_processor", lambda cores: good)
    calibration.calibrate(1)
    kept.write_text(
        json.dumps({part: facts | {name: fact} for part, facts in json.loads(kept.read_text()).items()})
    )
    for _ in range(2):
        calibration_cache._known.cache_clear()
        assert calibration.calibrate(1) == good
    assert notices().count("is damaged") == 1
    assert str(kept) in notices()
    assert name in notices()


def test_a_cpu_clock_that_counts_in_ticks_is_not_used(monkeypatch):
    real = time.thread_time
    monkeypatch.setattr(time, "thread_time", lambda: real() // 0.01 * 0.01)
    rates = calibration.rates_by_cpu_time({"nap": lambda: time.sleep(0.002)}, (100, 100, 100))
    assert rates["nap"] <= 2e6 / 0.002


def fake_library(cpu_seconds, waiting_seconds):
    """Return a product that runs for some time, and also waits for a core as if beside a neighbour."""

    def gemm(*operands):
        time.sleep(waiting_seconds)
        end = time.thread_time() + cpu_seconds
        while time.thread_time() < end:
            pass

    return gemm


@pytest.mark.parametrize(("quick", "slow"), [("torch", "openblas"), ("openblas", "torch")])
def test_a_busy_machine_changes_neither_the_library_nor_its_rate_and_is_measured_again_soon(
    monkeypatch, quick, slow
):
    libraries = {quick: fake_library(0.002, 0.012), slow: fake_library(0.006, 0)}
    monkeypatch.setattr(calibration, "LIBRARIES", libraries)
    monkeypatch.setattr(calibration, "available_libraries", lambda: [*libraries])
    found = calibration.calibrate(2)
    assert (found.single_library, found.double_library, found.was_busy) == (quick, quick, True)
    assert found.rates["float32"] == pytest.approx(2 * 2 * 640**3 / 0.002, rel=0.25)

    quiet = found._replace(was_busy=False)
    monkeypatch.setattr(calibration, "measure_processor", lambda cores: quiet)
    assert calibration.calibrate(2) == found
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 2 * 3600)
    assert calibration.calibrate(2) == quiet
    monkeypatch.setattr(calibration, "measure_processor", None)
    monkeypatch.setattr(time, "time", lambda: now + 6 * 86_400)
    assert calibration.calibrate(2) == quiet


@pytest.mark.parametrize(
    ("model", "rates", "chosen"),
    [
        ("AMD EPYC", {"torch": 52, "openblas": 50}, "openblas"),
        ("AMD EPYC", {"torch": 60, "openblas": 50}, "torch"),
        ("Intel(R) Xeon(R)", {"torch": 50, "openblas": 52}, "torch"),
        ("Intel(R) Xeon(R)", {"torch": 50, "openblas": 60}, "openblas"),
        ("AMD EPYC", {"torch": 50}, "torch"),
    ],
)
def test_a_near_tie_goes_to_the_library_that_suits_the_processor(monkeypatch, model, rates, chosen):
    monkeypatch.setattr(calibration, "processor_description", lambda: [f"model name : {model}"])
    assert calibration.choose_library(rates) == chosen


@pytest.mark.parametrize(
    ("flags", "slowdown", "units"),
    [
        ("avx2 fma", 1, []),
        ("avx512_vnni", 1, ["int8"]),
        ("avx512_vnni avx512_bf16", 1, ["bf16", "int8"]),
        ("amx_bf16", 30, []),
    ],
)
def test_narrow_units_follow_the_instruction_sets_if_torch_uses_them(monkeypatch, flags, slowdown, units):
    def narrow_product(dtype, sides):
        work = fake_library(0.0005 * (1 if dtype == torch.float32 else slowdown), 0.004)
        return lambda: work() or torch.tensor([127 * 127 * sides[1]])

    monkeypatch.setattr(calibration, "processor_description", lambda: [f"flags : {flags}"])
    monkeypatch.setattr(calibration, "torch_product_call", narrow_product)
    assert calibration.usable_narrow_units() == units


@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu"])
@pytest.mark.parametrize("is_contended", [False, True])
def test_a_slow_run_lowers_the_processors_rate_only_if_it_had_the_cores(devices, is_contended):
    plan = blockmm.plan("4000x4000", "4000x4000", devices=devices, tile=(2000, 4000, 2000))
    product, tally = Product.of(integers((1, 1)), integers((1, 1)), None, Options(), DenseForm), Tally()
    for name in lane_names(plan.devices):
        tally.tiles_by_lane[name], tally.modelled[name]["multiply"] = 1, 1.0
        tally.add_busy(name, "multiply", 2.0)
    cores = plan.machine.cores
    before = calibration.calibrate(cores).rates["float32"]
    rate_updates.update_device_rates(
        product, plan, tally, 2.1, cpu_seconds=cores * (1 if is_contended else 2)
    )
    assert calibration.calibrate(cores).rates["float32"] == pytest.approx(before / (1 if is_contended else 2))


@pytest.mark.parametrize("load", [0, 90])
def test_a_gpu_that_a_neighbour_is_using_is_not_timed(virtual, monkeypatch, load):
    card = virtual([VirtualCard(load=load, taken=10**9)]).cards[0]
    x = integers((9, 9))
    with monkeypatch.context() as patch:
        patch.setattr(speed_test, "time_gpu", lambda lane, unit: {unit: 5e12})
        blockmm.matmul(x, x, devices="0")
    assert calibration_cache.recall(rate_updates.gpu_cache_key(card.uuid)) == (
        {} if load else {"float32": 5e12}
    )


def test_a_run_corrects_a_rate_that_was_measured_on_a_busy_day(monkeypatch):
    monkeypatch.setattr(TUNING, "min_seconds_to_measure", 0)
    monkeypatch.setattr("blockmm.util.host.usable_cores", lambda: 1)
    busy = calibration.Calibration("torch", "torch", {"float32": 1e7, "float64": 1e7})
    with monkeypatch.context() as patch:
        patch.setattr(calibration, "measure_processor", lambda cores: busy)
        x = integers((512, 512))
        assert blockmm.matmul(x, x.copy(), tile=(512, 512, 512)).plan.seconds > 20
    assert calibration_cache.recall(calibration.processor_name(1))["float32"] > 2e8
    assert blockmm.plan(x, x.copy()).seconds < 5


def test_an_unknown_machine_is_known_after_one_run():
    hardware = replace(Hardware(), model="Unheard Of", float32=3e12, link=3e9, disk=0.3e9, context_seconds=0)
    a, b = sparse("a.npy", (6000, 6000)), sparse("b.npy", (6000, 6000))
    with PacedCuda([VirtualCard(10**10, hardware.model)], hardware).installed() as cuda:
        before = snapshot()
        first = blockmm.plan(a, b, devices="0")
        assert snapshot() == before
        assert not cuda.cards[0].has_context
        blockmm.matmul(a, b, "c.zarr", devices="0")
        second = blockmm.plan(a, b, devices="0")
    # The simulated clock is the real one, so a busy machine can only make the disk seem slower.
    assert 0.03e9 < first.problem.a.access.rate < 0.4e9
    assert 0.03e9 < second.machine.write_rate < 0.4e9
    assert first.machine.fastest.rates["float32"] > 2 * hardware.product_rate("float32")
    assert second.machine.fastest.rates["float32"] == pytest.approx(
        hardware.product_rate("float32"), rel=0.25
    )
    assert second.machine.fastest.link_rate == pytest.approx(hardware.link, rel=0.25)


@pytest.mark.parametrize(
    ("is_starting", "slowdown", "gain"), [(False, 1.3, 1 / 1.3), (True, 1.3, 1), (True, 3, 1 / 3)]
)
def test_a_disk_is_not_blamed_for_gpus_that_are_starting(is_starting, slowdown, gain):
    a, b = sparse("a.npy", (20_000, 20_000)), sparse("b.npy", (20_000, 20_000))
    product = Product.of(a, b, "c.zarr", Options(), DenseForm)
    machine = describe_machine("RTX3080")
    machine = (
        machine if is_starting else replace(machine, lanes=(replace(machine.lanes[0], startup_seconds=0),))
    )
    plan = make_plan(product.problem(History()), machine)
    busy = {stage: slowdown * plan.estimate.stage_seconds[stage] for stage in ("read", "write")}
    figures = Counter(
        busy, disk=sum(busy.values()), bytes_read=plan.bytes_read, bytes_written=plan.bytes_written
    )
    rate_updates.update_storage_rates(product, plan, figures, figures["disk"])
    facts = calibration_cache.recall(disks.reading_key(product.a.view))
    assert facts.get("write", machine.write_rate) == pytest.approx(gain * machine.write_rate)


@pytest.mark.parametrize("unit", ["float32", "float64", "tf32", "bf16"])
def test_the_speed_test_keeps_to_the_rules_of_streams(virtual, unit):
    cuda = virtual(1, is_timed=True)
    lane = describe_machine("RTX3080").lanes[0]
    assert speed_test.time_gpu(replace(lane, rates={unit: 1e9}, uuid=cuda.cards[0].uuid), unit).keys() == {
        unit,
        "link",
    }
    assert cuda.synchronous_copies == cuda.odd_products == 0


def test_a_slow_disk_is_probed_once(monkeypatch):
    reads = []
    monkeypatch.setattr(system, "is_cached", lambda file, offset: False)
    monkeypatch.setattr(system, "read_run", lambda *given: reads.append(time.sleep(len(given[-1]) / 1e7)))
    a, b = sparse("a.npy", (5000, 5000)), sparse("b.npy", (5000, 5000))
    assert blockmm.plan(a, b).seconds > 200e6 / 8e7
    reads.clear()
    assert blockmm.plan(b, a).limited_by == "read"
    assert not reads


def test_storage_rate_stands_in_for_the_measurement(kept, monkeypatch):
    monkeypatch.setattr(disks, "probe_read_rate", None)
    a, b = sparse("a.npy", (5000, 5000)), sparse("b.npy", (5000, 5000))
    for rate in ("1MB", "1 MB/s", 1e6, 1_000_000):
        assert blockmm.plan(a, b, storage_rate=rate).seconds == pytest.approx(300, rel=0.1)
    described = blockmm.plan("70711x70711", "70711x70711", machine="10xRTX3080", storage_rate="200MB")
    assert described.seconds == pytest.approx(300, rel=0.05)
    expected = saved_pair(20, 30, 40)
    assert np.array_equal(blockmm.matmul("a.npy", "b.npy", "c.zarr", storage_rate="200MB"), expected)
    assert not [part for part in json.loads(kept.read_text()) if part.startswith("storage")]


@pytest.mark.parametrize("rate", [0, -1, 0.5, "fast", float("nan"), float("inf"), True, [1]])
def test_a_bad_storage_rate_is_refused(rate):
    with pytest.raises(blockmm.BlockmmError, match="storage_rate"):
        blockmm.plan("9x9", "9x9", storage_rate=rate)
    assert not [*Path().iterdir()]


def test_the_lack_of_a_gpu_is_told_once(notices):
    for _ in range(3):
        blockmm.matmul(np.eye(2), np.eye(2))
    assert notices().count("no GPU was found") == 1


def test_a_suspended_run_teaches_nothing(monkeypatch):
    monkeypatch.setattr(TUNING, "min_seconds_to_measure", 0)
    x, multiply = integers((512, 512)), Engine.multiply

    def stop_every_thread(*arguments):
        time.sleep(0.05)  # until the run's own thread waits
        ctypes.PyDLL(None).sleep(2)
        multiply(*arguments)

    before = blockmm.plan(x, x.copy()).machine.fastest.rates
    monkeypatch.setattr(Engine, "multiply", stop_every_thread)
    blockmm.matmul(x, x.copy(), tile=(512, 512, 512))
    assert blockmm.plan(x, x.copy()).machine.fastest.rates == before
