"""Lanes take turns at queueing, and one that is stuck does not stop the others."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from blockmm.devices.bursts import burst, is_in_burst, out_of_turn
from blockmm.util.tuning import TUNING


def test_bursts_do_not_overlap_and_an_error_ends_one(monkeypatch):
    monkeypatch.setattr(TUNING, "burst_lease_seconds", 600)
    seen = []

    def queue_and_fail(lane):
        with burst():
            for _ in range(3):
                seen.append(lane)
                time.sleep(0.001)
            raise KeyError(lane)

    with ThreadPoolExecutor(8) as lanes:
        for future in [lanes.submit(queue_and_fail, lane) for lane in range(8)]:
            with pytest.raises(KeyError):
                future.result()
    assert seen == [lane for lane in seen[::3] for _ in range(3)]


def test_a_lane_that_is_stuck_loses_its_turn_and_cannot_end_anothers():
    is_stuck, is_overtaken = threading.Event(), threading.Event()

    def stick():
        with burst():
            is_stuck.set()
            return is_overtaken.wait(30), is_in_burst()

    with ThreadPoolExecutor(1) as lanes:
        stuck = lanes.submit(stick)
        is_stuck.wait()
        with burst():
            is_overtaken.set()
            assert stuck.result() == (True, False)
            assert is_in_burst()
    assert not is_in_burst()


def test_others_have_their_turns_during_a_wait_and_an_inner_burst_ends_nothing(monkeypatch):
    monkeypatch.setattr(TUNING, "burst_lease_seconds", 600)

    def queue():
        with burst():
            return is_in_burst()

    with ThreadPoolExecutor(1) as lanes, burst():
        assert queue()
        assert is_in_burst()
        with out_of_turn():
            assert lanes.submit(queue).result(30)
        assert is_in_burst()
    with out_of_turn():
        pass
    assert not is_in_burst()
