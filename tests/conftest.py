import gc
import json
import logging
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from blockmm.runtime.hardware import self_test
from blockmm.runtime.hardware.discovery import explain_running_on_cpu
from tests.support.s3 import s3
from tests.support.stores import bucket, place
from virtual_cuda import AdversarialCuda, VirtualCard

__all__ = ["bucket", "place", "s3"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk every library and every test.


@pytest.fixture(scope="session", autouse=True)
def _environment_of_our_own(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BLOCKMM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        if "PYTEST_XDIST_WORKER" in os.environ:
            # BLAS threads spin while they wait, which starves the other workers.
            patch.setenv("SLURM_CPUS_PER_TASK", "1")
        yield


@pytest.fixture(autouse=True)
def _no_test_teaches_another(request, monkeypatch):
    """Rates that were learnt on a busy machine would change later tests' plans."""
    if request.path.name != "test_calibration.py":
        monkeypatch.setattr("blockmm.runtime.hardware.rate_updates.correct_rate", lambda *given: None)
    # Child processes do learn. They keep only the processor's probe, which would cost each a second.
    file = Path(os.environ["BLOCKMM_CACHE_DIR"], "hardware.json")
    before = json.loads(file.read_text()) if file.exists() else {}
    yield
    monkeypatch.undo()  # The test shares this fixture, and may have made files unreadable with it.
    if file.exists():
        probes = {part: facts for part, facts in json.loads(file.read_text()).items() if "probed" in facts}
        file.write_text(json.dumps(probes | before))


@pytest.fixture(autouse=True)
def _work_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _real_cards_only_when_asked(request, monkeypatch):
    """The tests behave alike on every machine, and leave a shared server's GPUs alone."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)


@pytest.fixture
def virtual():
    """Installs virtual cards, given or counted, in place of any before. They must be left clean."""
    with ExitStack() as installed:

        def install(cards=1, **options):
            installed.close()
            cuda = AdversarialCuda(
                [VirtualCard() for _ in range(cards)] if isinstance(cards, int) else cards, **options
            )
            installed.enter_context(cuda.installed())
            if not options.get("drop"):
                installed.callback(cuda.assert_clean)
            return cuda

        yield install


@pytest.fixture
def trusting(monkeypatch):
    """Skips the GPUs' self-tests, so that their time, their memory and any fault are the run's own."""
    monkeypatch.setattr(self_test, "check_lane", lambda kernel, lane: lane)


_PASSED_SELF_TESTS = set()


@pytest.fixture
def self_tests_once(monkeypatch):
    """Healthy virtual GPUs are all alike, so only the first one runs the self-test for each arithmetic."""
    check_lane = self_test.check_lane

    def check_unless_passed(kernel, lane):
        if lane.name == "cpu" or (case := (kernel.arithmetic, kernel.unit(lane))) in _PASSED_SELF_TESTS:
            return lane
        checked = check_lane(kernel, lane)
        if checked == lane:
            _PASSED_SELF_TESTS.add(case)
        return checked

    monkeypatch.setattr(self_test, "check_lane", check_unless_passed)


def _lanes(request, virtual):
    kind, count = request.param
    if kind == "cpu":
        yield ",".join(["cpu"] * count)
    elif kind == "virtual":
        request.getfixturevalue("self_tests_once")
        cuda = virtual(count, seed=request.node.name)
        yield "all"
        assert cuda.synchronous_copies == 0
    else:
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")
        yield ",".join(str(index % torch.cuda.device_count()) for index in range(count))


def _kinds(*lanes):
    return [
        pytest.param((kind, count), id=f"{count}-{kind}", marks=[pytest.mark.gpu] * (kind == "gpu"))
        for kind, count in lanes
    ]


@pytest.fixture(
    params=_kinds(
        ("cpu", 1), ("cpu", 3), ("virtual", 1), ("virtual", 3), ("virtual", 10), ("gpu", 1), ("gpu", 3)
    )
)
def devices(request, virtual):
    """The `devices` option for each back end, with one lane and with several."""
    yield from _lanes(request, virtual)


@pytest.fixture(params=_kinds(("cpu", 1), ("virtual", 1), ("gpu", 1)))
def device(request, virtual):
    """The `devices` option for one lane of each back end."""
    yield from _lanes(request, virtual)


@pytest.fixture
def notices(caplog):
    explain_running_on_cpu.cache_clear()
    caplog.set_level(logging.WARNING, "blockmm")
    return lambda: "\n".join(record.getMessage() for record in caplog.records if record.name == "blockmm")
