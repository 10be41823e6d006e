"""Seeded jobs for the planner: a problem, and the machines that it may be planned for."""

import math
import random
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from blockmm.forms.dense import DenseForm
from blockmm.forms.threshold import ThresholdForm
from blockmm.forms.topk import TopKForm
from blockmm.matrix.described import described
from blockmm.options import Options
from blockmm.planning.gpus import describe_machine
from blockmm.planning.layout import Access, StorageLayout
from blockmm.planning.machine import CPU, Machine, Processor
from blockmm.planning.problem import Problem
from blockmm.product import Product
from blockmm.store.journal import History

MB, GB = 10**6, 10**9
HARDWARE = "cpu", "gpus", "mixed"


class Job(NamedTuple):
    problem: Problem
    machines: list[Machine]  # the ways to divide the same hardware into lanes


def problem_of(sides, dtype="float32", form="dense", is_symmetric=False, **options):
    """Return the problem of a product of C-order files on the machine's usual disk, with a zarr result."""
    rows, depth, columns = sides
    a = described(f"{rows}x{depth}:{dtype}")
    b = a.T if is_symmetric else described(f"{depth}x{columns}:{dtype}")
    options = Options(**options)
    forms = {
        "dense": partial(DenseForm.of, options=options),
        "topk": partial(TopKForm.of, k=10, exclude_self=False),
        "threshold": partial(ThresholdForm.of, minimum=5, absolute=False, upper=False),
    }
    product = Product.of(a, b, "c.zarr", options, forms[form])
    return (product.on_triangle() or product).problem(History())


def cpu_machines(cores, host_memory, rate=140e9, **rates):
    """Return a CPU as one lane, and as a lane for each core."""
    lane = Processor("cpu", "CPU", CPU, host_memory, {"float32": rate, "float64": rate / 2, "int8": 4 * rate})
    whole = Machine((lane,), host_memory, cores, **rates)
    return [whole, whole.with_lane_per_core()]


def mixed_machine(*descriptions):
    """Return a machine with all the GPUs of several descriptions, such as "2xRTX3080" and "A100"."""
    machines = [describe_machine(description) for description in descriptions]
    return replace(machines[0], lanes=tuple(lane for machine in machines for lane in machine.lanes))


def with_operands(problem, **changes):
    return replace(problem, a=replace(problem.a, **changes), b=replace(problem.b, **changes))


def in_page_cache(problem, machine):
    """Return the problem with both operands in the page cache, from where CPU lanes may map them."""
    can_be_mapped = all(lane.traits.shares_host_memory for lane in machine.lanes)
    window = machine.host_memory // (2 * machine.cores)
    access = Access(is_cached=True, can_be_mapped=can_be_mapped, max_partial_window=window)
    return with_operands(problem, access=access)


def draw_job(seed):
    """Draw shapes, types, forms, storage and hardware, so that the jobs together reach all of the model."""
    chance = random.Random(seed)
    hardware = HARDWARE[seed % len(HARDWARE)]
    machines = _draw_machines(chance, hardware)
    problem = _draw_problem(chance, work=(1e10, 1e13) if hardware == "cpu" else (1e12, 3e15))
    storage = chance.choice(["disk", "disk", "page cache", "page cache", "chunks", "memory"])
    if storage == "page cache":
        problem = in_page_cache(problem, machines[0])
    elif storage == "chunks":
        chunk = chance.choice([(1024, 1024), (64, 20_000), (5000, 100)])
        problem = with_operands(problem, layout=StorageLayout("chunks", chunk, scratch_per_entry=8))
    elif storage == "memory":
        problem = with_operands(problem, layout=StorageLayout("memory", is_zero_copy=True))
    return Job(problem, machines)


def _log_uniform(chance, low, high):
    return round(math.exp(chance.uniform(math.log(low), math.log(high))))


def _draw_machines(chance, hardware):
    write_rate = _log_uniform(chance, 0.2 * GB, 6 * GB)
    if hardware == "cpu":
        cores = chance.choice([2, 2, 8])
        return cpu_machines(
            cores, _log_uniform(chance, 200 * MB, 8 * GB), 70e9 * cores, write_rate=write_rate
        )
    machine = describe_machine(chance.choice(["RTX3080", "2xRTX3080", "4xA100", "10xRTX3080", "H100"]))
    machine = replace(machine, host_memory=_log_uniform(chance, 2 * GB, 64 * GB), write_rate=write_rate)
    if hardware == "mixed":
        others = [describe_machine(name).lanes for name in ("GTX1080Ti", "2xRTX3080", "A100")]
        others.append(cpu_machines(16, machine.host_memory, 1e12)[0].lanes)
        machine = replace(machine, lanes=machine.lanes[:2] + chance.choice(others))
    return [machine]


def _draw_problem(chance, work):
    """Draw a problem whose number of multiply-adds lies within `work`."""
    is_symmetric = chance.random() < 0.3
    while True:
        rows, depth, columns = (_log_uniform(chance, 24, 2_000_000) for _ in range(3))
        columns = rows if is_symmetric else columns
        if work[0] <= rows * depth * columns <= work[1]:
            break
    form = chance.choice(["dense", "dense", "dense", "topk", "threshold"])
    arithmetic = [
        {},
        {},
        {"dtype": "float64"},
        {"dtype": "int8"},
        {"metric": "cosine"},
        {"precision": "bf16"},
        {"strassen": 1},
    ]
    if form != "threshold" and depth < 5000:
        arithmetic.append({"metric": "euclidean"})
    return problem_of(
        (rows, depth, columns), form=form, is_symmetric=is_symmetric, **chance.choice(arithmetic)
    )
