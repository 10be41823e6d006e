"""Runs in one process take turns, and the caller's code may still start runs of its own."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blockmm
from blockmm.util.tuning import TUNING
from blockmm.util.turns import callers_code, progress_callback, turn


@pytest.fixture
def quick_stall(monkeypatch):
    monkeypatch.setattr(TUNING, "callback_stall_seconds", 0.01)


def start_run_on_another_thread():
    """Return the thread, and an event that it sets once it has its turn."""
    has_turn = threading.Event()

    def run():
        with turn():
            has_turn.set()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread, has_turn


def test_a_progress_function_does_not_admit_an_unrelated_run(monkeypatch):
    monkeypatch.setattr(TUNING, "callback_stall_seconds", 60)
    outcomes = []

    class Operand:
        """Lets the run last until the progress function has been called in the middle of it."""

        shape = (4, 4)
        dtype = np.dtype(float)

        def __getitem__(self, key):
            if threading.current_thread() is not threading.main_thread():
                is_being_read.set()
                was_reported.wait(30)
            return np.eye(4)[key]

    def progress(_):
        if is_being_read.is_set() and not was_reported.is_set():
            thread, has_turn = start_run_on_another_thread()
            outcomes.append((thread, has_turn.wait(0.05)))
            blockmm.matmul(np.eye(2), np.eye(2))  # its own run does not wait
            was_reported.set()

    is_being_read = threading.Event()
    was_reported = threading.Event()
    blockmm.matmul(Operand(), np.eye(4), progress=progress)
    ((thread, was_admitted),) = outcomes
    thread.join()
    assert not was_admitted


def test_a_product_reports_nothing_before_its_turn():
    blockmm.matmul(np.eye(2), np.eye(2))  # measuring the CPU takes a turn too, and would hide the fault
    was_reported = threading.Event()
    with ThreadPoolExecutor(1) as pool, turn():
        waiting = pool.submit(blockmm.matmul, np.eye(2), np.eye(2), progress=lambda _: was_reported.set())
        assert not was_reported.wait(0.2)
    waiting.result()
    assert was_reported.is_set()


def test_a_progress_function_outside_its_runs_turn_admits_nobody(quick_stall):
    def report():
        with progress_callback():
            _, has_turn = start_run_on_another_thread()
            return has_turn.wait(0.05)

    with ThreadPoolExecutor(1) as pool, turn():
        assert not pool.submit(report).result()


def test_a_long_nested_run_does_not_admit_an_unrelated_one(quick_stall):
    with turn(), callers_code(), turn():
        thread, has_turn = start_run_on_another_thread()
        assert not has_turn.wait(0.05)
    thread.join()
    assert has_turn.is_set()


def test_a_thread_may_nest_its_own_turns():
    with turn():
        with turn():
            thread, has_turn = start_run_on_another_thread()
        assert not has_turn.wait(0.02)
    thread.join()


def test_a_callback_that_waits_for_other_threads_admits_them_one_at_a_time(quick_stall):
    events = []

    def run(_):
        with turn():
            events.append("start")
            time.sleep(0.01)
            events.append("end")

    with turn(), callers_code(), ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))
    assert events == ["start", "end"] * 3


def test_an_operand_may_call_blockmm_from_a_thread_of_its_own(quick_stall):
    a = np.arange(16.0).reshape(4, 4)

    class Doubled:
        shape = a.shape
        dtype = a.dtype

        def __getitem__(self, key):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(blockmm.matmul, a, 2 * np.eye(4)).result()[key]

    assert np.array_equal(blockmm.matmul(Doubled(), a), 2 * a @ a)


def test_an_admitted_run_that_needs_the_stalled_operand_does_not_block_the_nested_run(quick_stall):
    is_armed = threading.Event()
    nested_had_turn = []

    class Operand:
        shape = (4, 4)
        dtype = np.dtype(float)

        def __getitem__(self, key):
            if is_armed.is_set():
                is_armed.clear()
                rival.start()
                rival_has_turn.wait(30)
                _, has_turn = start_run_on_another_thread()
                nested_had_turn.append(has_turn.wait(10))
            return np.eye(4)[key]

    def read_the_same_operand():
        with turn():
            rival_has_turn.set()
            np.asarray(matrix)

    matrix = blockmm.open_matrix(Operand())
    rival = threading.Thread(target=read_the_same_operand, daemon=True)
    rival_has_turn = threading.Event()
    is_armed.set()
    with turn():
        np.asarray(matrix)
    rival.join()
    assert nested_had_turn == [True]
