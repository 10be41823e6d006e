"""Peak resident memory, measured in a process of its own."""

import json
import sys

import pytest

from tests.support.helpers import run_python

BUDGET = 60_000_000

PROLOGUE = f"""
import ctypes, json, re, shutil, numpy as np, zarr, blockmm
from functools import partial
from pathlib import Path

def resident(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

def sparse(name, shape):
    np.lib.format.open_memmap(name, "w+", np.float32, shape)
    return name

planned = []

def growth(call, budget={BUDGET}):
    # Memory that an earlier call left with malloc would hide as much of this one's.
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    if result := call(out="c.zarr", host_memory=budget):
        planned.append(getattr(result.plan, "host_bytes", None))
        shutil.rmtree("c.zarr")
    return resident("VmHWM") - before
"""
MEASURE = f"""{PROLOGUE}
def matmul(rows, depth, columns, **more):
    a, b = sparse("a.npy", (rows, depth)), sparse("b.npy", (depth, columns))
    return growth(lambda **options: blockmm.matmul(a, b, **options, **more))

def npz(**options):
    return blockmm.matmul("x.npz", np.ones(4000, np.float32), **options)

def topk(**options):
    return blockmm.topk(sparse("a.npy", (600, 64)), "x.npy", k=5, transpose_b=True, **options)

# Code is paged in on first use, and belongs to the imports.
matmul(600, 600, 600)
matmul(5000, 24, 24)  # oneDNN takes this one, on processors where it is the faster.
matmul(300, 300, 300, precision="fp64-emulated")
np.savez("x.npz", np.ones((8000, 4000), np.float32))
np.save("x.npy", np.random.default_rng(0).random((40_000, 64), np.float32))
blockmm.topk("x.npy", np.ones((64, 2000), np.float32), k=5)
print(json.dumps({{
    "inputs": [matmul(500, depth, 500) for depth in (20_000, 200_000)],
    "result": [matmul(side, 8, side) for side in (5000, 15_811)],
    "deep": [matmul(64, depth, 64, devices="cpu,cpu,cpu") for depth in (300_000, 3_000_000)],
    "operations": [growth(npz), growth(topk)],
    "options": [matmul(3000, 3000, 3000, verify=True), matmul(4000, 64, 4000, compressor="zstd")],
    "engines": [matmul(2500, 2500, 2500, strassen=2), matmul(1500, 400, 1500, precision="fp64-emulated")],
    "planned": planned[3:9],
}}))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_within_the_budget_and_flat_when_the_job_grows_tenfold():
    finished = run_python("-c", MEASURE)
    assert finished.returncode == 0, finished.stderr
    peaks = json.loads(finished.stdout)
    assert max(map(max, peaks.values())) <= BUDGET, peaks
    planned = iter(peaks["planned"])
    for name in ("inputs", "result", "deep"):
        # The larger job may be planned to use more of the budget, but takes nothing more beside that.
        small, large = (peak - next(planned) for peak in peaks[name])
        assert large <= max(small, 0) + BUDGET / 5, peaks


FORMS = f"""{PROLOGUE}
random = np.random.default_rng(0)
shapes = {{
    "warm-up": (600, 600, 600),
    "tall": (150_000, 64, 24),
    "wide": (24, 64, 150_000),
    "deep": (24, 600_000, 24),
}}
peaks = {{}}
for shape, (rows, depth, columns) in shapes.items():
    np.save("a.npy", random.random((rows, depth), np.float32))
    np.save("b.npy", random.random((depth, columns), np.float32))
    calls = {{
        "dense": blockmm.matmul,
        "correlation": partial(blockmm.matmul, metric="correlation"),
        "topk": partial(blockmm.topk, k=40_000 if shape == "wide" else 12),
        "threshold": partial(blockmm.threshold, minimum=depth / 4),
    }}
    for name, call in calls.items():
        peaks[f"{{shape}} {{name}}"] = growth(partial(call, "a.npy", "b.npy", verify=True), 100_000_000)
print(json.dumps({{case: peak for case, peak in peaks.items() if "warm-up" not in case}}))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_every_form_keeps_to_the_budget_with_its_statistics_and_its_check():
    finished = run_python("-c", FORMS)
    assert finished.returncode == 0, finished.stderr
    peaks = json.loads(finished.stdout)
    assert max(peaks.values()) <= 100_000_000, peaks


SOLVERS = f"""{PROLOGUE}
import scipy.sparse.linalg

def passes(out, host_memory):
    with blockmm.operator("x.npy", host_memory=host_memory) as op:
        for dtype in "fdf":
            op.gram(np.ones((op.shape[1], 8), dtype))

def pca(**options):
    return blockmm.svd(blockmm.open_matrix("x.npy").standardize(), k=10, tol=0.1, **options)

peaks = []
for shape in ((600, 600), (15_000, 2000), (300_000, 64)):
    np.save("x.npy", np.random.default_rng(0).random(shape, np.float32))
    peaks += [growth(passes), growth(pca)]
print(json.dumps(peaks[2:]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_operator_and_an_svd_keep_to_the_budget():
    finished = run_python("-c", SOLVERS)
    assert finished.returncode == 0, finished.stderr
    assert max(json.loads(finished.stdout)) <= BUDGET, finished.stdout


FORKED = """
import os, resource, signal, numpy as np, psutil, blockmm
np.lib.format.open_memmap("a.npy", "w+", "f4", (1500, 1500))
blockmm.matmul(np.eye(4), np.eye(4), devices="cpu")
for room, devices in ((300, "cpu"), (300, "cpu,cpu"), (70, "cpu"), (20, "cpu")):
    if not os.fork():
        signal.alarm(30)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room * 10**6,) * 2)
        try:
            blockmm.matmul("a.npy", "a.npy", "c.npy", devices=devices, overwrite=True)
        except MemoryError:
            os._exit(3)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_forked_worker_with_little_address_space_finishes_or_says_why_not():
    finished = run_python("-c", FORKED)
    roomy, two_lanes, tight, hopeless = map(int, finished.stdout.split())
    assert (roomy, two_lanes, hopeless) == (0, 0, 3), finished.stderr
    assert tight in (0, 3), finished.stderr
