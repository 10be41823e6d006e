"""A plan's traffic is what the run then moves."""

import os
import random
from contextlib import suppress

import h5py
import numpy as np
import pytest

import blockmm
from blockmm.errors import BudgetError
from blockmm.planning import search
from blockmm.planning.schedules import OperandStationary, Schedule, SplitK, schedules
from blockmm.runtime.hardware import self_test
from tests.support.helpers import integers, saved

KINDS = Schedule, OperandStationary, SplitK
CASES = int(os.environ.get("BLOCKMM_TEST_CASES", "30"))


def stored_somehow(chance, values):
    """Return an operand in memory, in chunks, or in a file in either order."""
    medium = chance.choice(["memory", "chunks", "file", "file"])
    if medium == "chunks":
        chunks = tuple(side // chance.randint(2, 6) + 1 for side in values.shape)
        with h5py.File(name := f"b{chance.getrandbits(32)}.h5", "w") as file:
            file.create_dataset("b", data=values, chunks=chunks, compression="lzf")
        return name
    values = np.asarray(values, order=chance.choice("CF"))
    return values if medium == "memory" else saved("b", values)


def draw(chance, kind):
    """Draw a function, its operands and its options, for which a schedule of this kind may be possible."""
    rows, depth, columns = (chance.randint(*span) for span in ((60, 260), (40, 300), (60, 260)))
    if kind is SplitK:
        rows, depth, columns = rows // 6, depth * 20, columns // 6
    is_gram = chance.random() < 0.4
    a = blockmm.open_matrix(saved("a", np.asarray(integers((rows, depth), 1), order=chance.choice("CF"))))
    b = a.T if is_gram else stored_somehow(chance, integers((depth, columns), 2))
    options = {
        "host_memory": int(2 ** chance.uniform(17, 21)),
        "metric": chance.choice(["dot", "dot", "cosine", "correlation"]),
    }
    if kind is not SplitK:
        options["tile"] = tuple(side // chance.randint(2, 5) + 1 for side in (rows, depth, columns))
    function, own = chance.choice(
        [("matmul", {}), ("matmul", {}), ("topk", {"k": 2}), ("threshold", {"minimum": 200})]
    )
    return getattr(blockmm, function), (a, b, "c.zarr"), options | own


@pytest.mark.parametrize("seed", range(CASES))
def test_a_run_reads_and_uploads_exactly_the_planned_bytes(virtual, monkeypatch, seed):
    chance, kind = random.Random(seed), KINDS[seed % 3]
    monkeypatch.setattr(self_test, "check_lane", lambda kernel, lane: lane)
    monkeypatch.setattr(search, "schedules", lambda *given: (s for s in schedules(*given) if type(s) is kind))
    while True:
        lanes = chance.randint(2 if kind is SplitK else 1, 4)
        on_gpus = kind is OperandStationary or chance.random() < 0.5
        virtual(lanes, seed=seed)
        function, operands, options = draw(chance, kind)
        options["devices"] = "all" if on_gpus else ["cpu"] * lanes
        with suppress(BudgetError):
            if type(blockmm.plan(*operands, **options).schedule) is kind:
                break
    result = function(*operands, **options)
    plan, stats = result.plan, result.stats
    assert type(plan.schedule) is kind
    assert stats.bytes_read == pytest.approx(plan.bytes_read, rel=1e-6), plan
    assert stats.bytes_uploaded == pytest.approx(plan.bytes_uploaded, rel=1e-6), plan
