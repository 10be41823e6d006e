"""How one worker divides its memory and its GPU among calls. The worker is a stand-in, in this process."""

from types import SimpleNamespace

import numpy as np
import pytest

import blockmm
from blockmm.cluster.tenants import Assignment, Share, Tenants
from blockmm.errors import BudgetError
from blockmm.forms.dense import DenseForm
from blockmm.options import Options
from blockmm.product import Product
from blockmm.util.tuning import TUNING
from tests.support.helpers import integers

X, V = integers((310, 90), 1), integers((90, 5), 2)
MEMORY = 10**9


@pytest.fixture
def worker(virtual, trusting, monkeypatch):
    """A worker with one GPU, and a function that has a call of some name make a pass there."""
    monkeypatch.setattr(TUNING, "max_band_bytes", 64_000)
    monkeypatch.setattr("blockmm.util.host.usable_memory", lambda: MEMORY * 5 // 3 + 1)
    gpu = virtual(1).cards[0]
    limits = {"memory_manager": SimpleNamespace(memory_limit=None), "state": SimpleNamespace(nthreads=1)}
    tenants = Tenants(SimpleNamespace(address="here", **limits))

    def call(name):
        return Assignment(name, "client", Options(), {"here": Share((tenants.gpus()[0].uuid,), 1)})

    def multiply(name):
        kept = tenants.passes(
            call(name), range(310), lambda: Product.of(X, V, None, Options(), DenseForm), True
        )
        assert np.array_equal(kept.passes.run("forward", V), X @ V)
        return kept.passes

    yield SimpleNamespace(tenants=tenants, gpu=gpu, call=call, multiply=multiply)
    tenants.forget_dead_clients([])


def test_two_calls_get_half_each_of_what_was_free_before_either_came(worker):
    alone = worker.multiply("first").plan.machine
    worker.gpu.taken = worker.gpu.capacity - 10**8  # as if the first call's bands had filled it
    second, first = worker.multiply("second"), worker.multiply("first")
    for machine in (first.plan.machine, second.plan.machine):
        assert machine.host_memory == pytest.approx(alone.host_memory / 2, rel=0.01)
        assert 0.45 < machine.fastest.memory / alone.fastest.memory <= 0.5
    assert (worker.multiply("second"), worker.multiply("first")) == (second, first)


def test_a_task_that_needs_more_than_its_part_gets_everything(worker):
    def needing(nbytes):
        def use(runtime):
            if runtime.budget.total_bytes < nbytes:
                raise BudgetError("too small")
            return runtime.budget.total_bytes

        return worker.tenants.with_room(worker.call("task"), use)

    assert needing(1) == MEMORY
    solver = worker.multiply("solver")
    assert needing(1) == MEMORY // 2
    assert worker.multiply("solver") is solver
    assert needing(MEMORY) == MEMORY
    assert not worker.gpu.allocated
    with pytest.raises(blockmm.BlockmmError, match="too small"):
        needing(2 * MEMORY)


def test_a_task_that_starts_after_its_call_has_left_holds_nothing(worker):
    alone = worker.multiply("first").plan.machine
    worker.tenants.leave("first")
    worker.multiply("first").close()
    assert worker.multiply("second").plan.machine.host_memory == alone.host_memory
