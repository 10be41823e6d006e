"""A real scheduler and real worker processes on loopback."""

import fcntl
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import dask.array
import distributed
import numpy as np
import pytest

import blockmm
from blockmm.algorithms.pass_setup import open_passes
from blockmm.cluster.roster import share_gpus
from blockmm.cluster.runtime import ClusterRuntime, connected
from blockmm.options import Options
from blockmm.runtime.local import LocalRuntime
from blockmm.runtime.timeline import Timeline
from blockmm.util.tuning import TUNING
from tests.algorithms.test_svd import TALL, assert_agrees
from tests.recovery.test_resume import unfinished_bytes
from tests.support.forms import FORMS
from tests.support.helpers import (
    child_environment,
    integers,
    interrupt,
    normal,
    product,
    relative_error,
    saved,
    saved_pair,
)
from tests.support.inputs import write_sparse_hdf5

# One cluster serves them all, so they stay on one pytest worker. Dask closes its sockets lazily.
pytestmark = [
    pytest.mark.xdist_group("cluster"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning"),
]
FILES = "a.npy", "b.npy", "c.zarr"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "local_directory": tmp_path_factory.mktemp("dask"),
    }
    options["env"] = {"PYTHONPATH": child_environment()["PYTHONPATH"], "CUDA_VISIBLE_DEVICES": ""}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, memory_limit="2GB", **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(autouse=True)
def _several_tasks_for_each_worker(monkeypatch):
    monkeypatch.setattr(TUNING, "min_task_seconds", 1e-9)


def test_equal_to_a_local_run(client):
    saved_pair(300, 200, 260, normal)
    progress = []
    result = blockmm.matmul(*FILES, client=client, verify=True, progress=progress.append, trace="t.json")
    assert relative_error(result, np.asarray(blockmm.matmul("a.npy", "b.npy"))) < 1e-6
    assert len(result.stats.devices) == 2
    assert result.stats.bytes_written == 300 * 260 * 4
    assert 0 < result.stats.sampled_error < 1e-6
    assert any(0 < event.done < event.total for event in progress)
    assert all(worker.host_memory < 0.8 * 2e9 for worker in result.plan.workers)
    assert "8 tasks" in repr(result.plan)


def test_subsets_and_their_diagonal_travel_to_the_workers(client):
    x, rows = integers((150, 40)), np.random.default_rng(0).integers(150, size=120)
    subset = blockmm.open_matrix(saved("x", x))[rows, ::2]
    scores = product(x[rows, ::2], x[rows, ::2].T)
    top = blockmm.topk(subset, subset.T, "top.zarr", k=3, exclude_self=True, client=client)
    others = np.where(rows == rows[:, None], -np.inf, scores)
    assert np.array_equal(top.indices, np.argsort(-others, stable=True)[:, :3])
    over = blockmm.threshold(subset, subset.T, "over.zarr", minimum=30, upper=True, client=client)
    assert np.array_equal([over.rows, over.columns], np.nonzero((scores >= 30) & (rows > rows[:, None])))


def test_a_mapped_sparse_file_travels_to_the_workers(client):
    x = np.maximum(integers((150, 40)), 0)
    doubled = blockmm.open_matrix(write_sparse_hdf5(Path("x.h5ad"), x)).map(lambda v: 2 * v)[::2]
    gram = blockmm.matmul(doubled, doubled.T, "gram.zarr", client=client)
    assert np.array_equal(gram, 4 * product(x[::2], x[::2].T))


def test_the_other_operations_and_options(client):
    x, addend = integers((150, 40)), integers((150, 150), 1)
    scores, matrix = product(x, x.T), blockmm.open_matrix(saved("x", x))
    options = {"client": client.scheduler.address}
    gram = blockmm.matmul(
        matrix, matrix.T, "gram.zarr", chunks=(10, 15), alpha=2, addend=saved("d", addend), **options
    )
    assert np.array_equal(gram, 2 * scores + addend)
    assert np.allclose(
        blockmm.matmul(matrix, matrix.T, "r.npy", metric="correlation", **options), np.corrcoef(x), atol=1e-5
    )
    top = blockmm.topk(matrix, matrix.T, "top.zarr", k=3, precision="bf16", verify=True, **options)
    assert np.array_equal(top.indices, np.argsort(-scores, stable=True)[:, :3])
    over = blockmm.threshold(matrix, matrix.T, "over.zarr", minimum=60, **options)
    assert np.array_equal(over.values, scores[scores >= 60])
    assert np.array_equal(blockmm.chain([matrix, matrix.T, matrix], "chain.zarr", **options), scores @ x)
    assert not list(Path().glob("*.partial*"))


def test_a_self_search_is_shared_out_as_a_triangle_and_resumes(client):
    x = integers((400, 12))
    options = {"k": 4, "metric": "euclidean", "exclude_self": True, "transpose_b": True, "tile": (64, 12, 64)}
    interrupt(lambda: blockmm.topk(saved("x", x), "x.npy", "top.zarr", client=client, **options), after=3)
    top = blockmm.topk("x.npy", "x.npy", "top.zarr", client=client, verify=True, **options)
    assert top.plan.problem.coverage.is_triangular
    assert len(list(top.plan.tiles())) > 2
    assert top.stats.tiles_resumed == 3
    squares = np.square(x[:, None] - x).sum(2) + 1e9 * np.eye(400)
    assert np.array_equal(top.indices, np.argsort(squares, stable=True)[:, :4])


def test_a_small_result_is_split_along_k_and_resumes_from_its_sums(client, monkeypatch):
    monkeypatch.setattr(TUNING, "work_per_save", 0)
    expected = saved_pair(16, 20_000, 16)
    result = blockmm.matmul(*FILES, client=client)
    assert len(list(result.plan.tiles())) == 8
    assert np.array_equal(result, expected)

    def stop_once_a_sum_is_saved(progress):
        if b'"summed"' in Path("d.zarr.partial/journal").read_bytes():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        blockmm.matmul("a.npy", "b.npy", "d.zarr", client=client, progress=stop_once_a_sum_is_saved)
    resumed = blockmm.matmul("a.npy", "b.npy", "d.zarr")
    assert resumed.stats.tiles_resumed
    assert np.array_equal(resumed, expected)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("sides", [(100, 30, 90), (12, 2000, 12)], ids=["tiles", "split k"])
def test_every_form(client, form, sides):
    expected = saved_pair(*sides)
    result = form.run(*FILES, client=client)
    assert result.plan.is_split_k == (sides[1] == 2000)
    form.check(result, expected)


def test_a_dask_array_is_stored_once_beside_the_result(client):
    x = integers((90, 40))
    lazy = dask.array.from_array(x, chunks=((50, 10, 30), 40)) + 1
    result = blockmm.matmul(lazy, lazy, "c.zarr", transpose_b=True, client=client)
    assert np.array_equal(result.to_dask().compute(), (x + 1) @ (x + 1).T)
    assert [path.name for path in Path().iterdir()] == ["c.zarr"]


def test_a_local_run_resumes_on_the_cluster(client):
    expected = saved_pair(128, 100, 120)
    interrupt(lambda: blockmm.matmul(*FILES, tile=(32, 32, 32)))
    unfinished = unfinished_bytes(expected.size)
    result = blockmm.matmul(*FILES, client=client)
    assert result.stats.bytes_written == unfinished
    assert np.array_equal(result, expected)


def test_a_chain_is_complete_on_a_rerun(client):
    x = integers((40, 40))
    names = [saved("x", x)] * 3
    assert blockmm.chain(names, "c.zarr", client=client).stats.tiles_computed
    for options in ({"client": client}, {}):
        result = blockmm.chain(names, "c.zarr", **options)
        assert not result.stats.tiles_computed
        assert np.array_equal(result, x @ x @ x)


def test_workers_write_a_npy_file_only_under_its_lock(client):
    expected, seen = saved_pair(64, 8, 64), []

    def hold_the_lock_for_a_while(progress):
        if not seen:
            file = open("c.npy.partial/result", "rb", buffering=0)  # noqa: SIM115
            fcntl.flock(file, fcntl.LOCK_EX)
            seen.append(threading.Timer(1.5, lambda: (seen.append(any(file.read())), file.close())))
            seen[0].start()

    result = blockmm.matmul("a.npy", "b.npy", "c.npy", client=client, progress=hold_the_lock_for_a_while)
    assert seen[1:] == [False]
    assert np.array_equal(result, expected)


def test_memory_cannot_reach_a_cluster(client):
    saved_pair(4, 4, 4)
    with pytest.raises(ValueError, match="an array in memory cannot be used on a cluster"):
        blockmm.matmul(np.eye(4), "b.npy", "c.zarr", client=client)
    with pytest.raises(ValueError, match="a result in memory"):
        blockmm.matmul("a.npy", "b.npy", client=client)


@contextmanager
def patched_on_workers(client, target, value, workers=None):
    def start(dask_worker):
        from unittest import mock

        dask_worker.patch = (
            mock.patch.dict(target, value) if isinstance(value, dict) else mock.patch(target, value)
        )
        dask_worker.patch.start()

    def stop(dask_worker):
        if patch := vars(dask_worker).pop("patch", None):  # One that has joined since has none.
            patch.stop()

    client.run(start, workers=workers)
    try:
        yield
    finally:
        client.run(stop)


@pytest.mark.parametrize(
    ("target", "value", "message"),
    [
        ("blockmm.__version__", "0.0", "has blockmm 0.0"),
        ("os.path.getsize", lambda path: 0, "cannot see .*a.npy"),
    ],
)
def test_an_unfit_worker_is_named_before_the_work(client, target, value, message):
    saved_pair(4, 4, 4)
    address = min(client.nthreads())
    with (
        patched_on_workers(client, target, value, [address]),
        pytest.raises(ValueError, match=f"{address} {message}"),
    ):
        blockmm.matmul(*FILES, client=client)
    assert not list(Path().glob("c.*"))


def test_an_object_store(client, s3):
    expected = saved_pair(90, 40, 70)
    a = blockmm.matmul("a.npy", np.eye(40, dtype="f4"), f"{s3.url}/a.zarr")
    environment = {
        name: value for name, value in os.environ.items() if name.lower().startswith(("aws_", "no_proxy"))
    }
    with patched_on_workers(client, "os.environ", environment):
        s3.fail_once("PUT")
        assert np.array_equal(blockmm.matmul(a, "b.npy", f"{s3.url}/c.zarr", client=client), expected)


@pytest.mark.parametrize("is_rotated", [False, True])
def test_workers_on_one_node_never_share_a_gpu(client, is_rotated):
    def install(dask_worker):
        from virtual_cuda import AdversarialCuda, VirtualCard

        turn = int(dask_worker.name) * is_rotated
        cards = [VirtualCard(uuid=f"{is_rotated:07d}{(index + turn) % 4}") for index in range(4)]
        dask_worker.installed = AdversarialCuda(cards).installed()
        dask_worker.cuda = dask_worker.installed.__enter__()

    def remove(dask_worker):
        dask_worker.installed.__exit__(None, None, None)
        dask_worker.cuda.assert_clean()
        return [(index, card.uuid) for index, card in enumerate(dask_worker.cuda.cards) if card.has_context]

    expected = saved_pair(200, 100, 200)
    client.run(install)
    try:
        assert np.array_equal(blockmm.matmul(*FILES, client=client), expected)
    finally:
        used = [card for cards in client.run(remove).values() for card in cards]
    assert len({uuid for _, uuid in used}) == len(used) == (2 if is_rotated else 4)
    assert not is_rotated or {index for index, _ in used} == {0}


def test_gpus_are_shared_out():
    def cards(**visible):
        return {
            name: "".join(share.gpus)
            for name, share in share_gpus({k: list(v) for k, v in visible.items()}).items()
        }

    assert cards(a="012") == {"a": "012"}
    assert cards(a="01", b="23") == {"a": "01", "b": "23"}
    assert cards(a="01", b="01", c="01") == {"a": "0", "b": "1"}
    assert cards(a="", b="") == {"a": "", "b": ""}


def tasks_running(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executing_count).values())


@pytest.fixture
def stall(client):
    """Holds up every task but that for C's first corner, until the file that it gives is removed."""
    flag, compute = Path("stall").resolve(), LocalRuntime.compute
    flag.touch()

    def stall_and_compute(runtime, product, *arguments):
        heartbeat = arguments[-1]
        while flag.exists() and (product.region.rows.start or product.region.columns.start):
            heartbeat()
            time.sleep(0.01)
        compute(runtime, product, *arguments)

    with patched_on_workers(client, "blockmm.runtime.local.LocalRuntime.compute", stall_and_compute):
        yield flag
        flag.unlink(missing_ok=True)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_client_that_is_stopped_ends_its_tasks_and_resumes(client, stall, number):
    expected = saved_pair(128, 32, 128)
    script = """
import signal
from blockmm.cli import main
from blockmm.util.tuning import TUNING
TUNING.min_task_seconds = 1e-9
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""
    arguments = "matmul", *FILES, "--tile", "32,32,32", "--client", client.scheduler.address
    with subprocess.Popen([sys.executable, "-c", script, *arguments], env=child_environment()) as process:
        journal = Path("c.zarr.partial/journal")
        while process.poll() is None and not (journal.exists() and b"finished" in journal.read_bytes()):
            time.sleep(0.01)
        process.send_signal(number)
    assert process.returncode == (130 if number == signal.SIGINT else -9)
    deadline = time.monotonic() + 60
    while tasks_running(client):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    stall.unlink()
    result = blockmm.matmul(*FILES, client=client if number == signal.SIGKILL else None)
    assert result.stats.tiles_resumed
    assert result.stats.tiles_computed
    assert np.array_equal(result, expected)


def test_a_worker_that_is_killed_mid_task_or_joins_late_changes_nothing(client, stall):
    expected = saved_pair(128, 32, 128)
    processes = client.run(os.getpid)
    victims = [min(processes)]

    def kill_once(progress):
        if victims and progress.done and client.processing()[victims[0]]:
            os.kill(processes[victims.pop()], signal.SIGKILL)
            # Its nanny starts another, which is the one that joins late.
            while not client.nthreads().keys() - processes.keys():
                time.sleep(0.05)
            stall.unlink()

    result = blockmm.matmul(*FILES, client=client, tile=(32, 32, 32), progress=kill_once)
    assert not victims
    assert np.array_equal(result, expected)


def test_svd_of_a_lazy_product(client):
    x = blockmm.open_matrix(saved("x", TALL[:120]))
    sums = product(TALL[:120], TALL[:120].T)
    assert_agrees(blockmm.svd(x @ x.T, k=3, client=client), sums)
    norms = np.sqrt(sums.diagonal())
    cubes = x.pairwise(metric="cosine").map(lambda c: c**3)
    assert_agrees(blockmm.svd(cubes, k=3, client=client), (sums / np.outer(norms, norms)) ** 3)
    assert not lanes_alive(client)


@pytest.mark.parametrize("out", [None, "f.zarr"])
def test_svd(client, out):
    x = TALL * 9 + 1
    factors = blockmm.svd(
        blockmm.open_matrix(saved("x", x)).standardize(), out, k=4, client=client, trace="t.json"
    )
    assert_agrees(factors, (x - x.mean(0, float)) / x.std(0, float))
    assert len(factors.stats.devices) == 2
    assert all(f"{lane} multiply" in Path("t.json").read_text() for lane in factors.stats.devices)
    # For the statistics, for all the passes that follow, and for the long vectors.
    assert factors.stats.bytes_read <= 4 * x.nbytes
    assert not lanes_alive(client)


def test_a_map_travels_to_workers_with_the_statistics_beneath_it(client):
    x = TALL * 9 + 1
    weights = np.arange(len(x), dtype=np.float32)[:, None]
    y = blockmm.open_matrix(saved("x", x)).standardize().map(lambda z, w: np.tanh(z) * w, weights)
    expected = np.tanh((x - x.mean(0, float)) / x.std(0, float)) * weights
    result = blockmm.matmul(y.T, y, "c.zarr", client=client, verify=True)
    assert np.allclose(result, expected.T @ expected, atol=1e-5 * np.square(expected).sum(0).max())
    # The statistics were measured once, on a worker, and the run counted that read. A cluster's plan takes
    # all its tasks to be alike, so it is only nearly exact.
    assert result.stats.bytes_read == pytest.approx(result.plan.bytes_read, rel=0.1)


def lanes_alive(client):
    names = client.run(lambda: [thread.name for thread in threading.enumerate()]).values()
    return sum(name.startswith("blockmm cpu") for name in itertools.chain(*names))


class Solver:
    """A call that makes passes over a file on the cluster, when it is asked to."""

    def __init__(self, runtime, name, seed):
        self.x, self.timeline = integers((200, 30), seed), Timeline()
        matrix = blockmm.open_matrix(saved(name, self.x))
        self.passes, _ = open_passes(matrix, runtime, Options(), self.timeline)

    def reads_in_a_pass(self):
        before, v = self.timeline.tally.counts["bytes_read"], self.x[:2].T
        assert np.array_equal(self.passes.run("forward", v), self.x @ v)
        return (self.timeline.tally.counts["bytes_read"] - before) / self.x.nbytes


def test_two_calls_keep_their_bands_beside_each_other(client):
    expected, options = saved_pair(40, 30, 20), Options(client=client)
    with connected(options) as first_runtime:
        first = Solver(first_runtime, "x", 1)
        assert [first.reads_in_a_pass() for _ in range(2)] == [1, 0]
        with connected(options) as second_runtime:
            second = Solver(second_runtime, "y", 2)
            # The first had planned for all of the memory, so it makes room once.
            assert [solver.reads_in_a_pass() for solver in (second, first) * 2] == [1, 1, 0, 0]
        assert np.array_equal(blockmm.matmul(*FILES, client=client), expected)
        assert first.reads_in_a_pass() == 0
    assert not lanes_alive(client)


def test_the_next_call_frees_the_bands_of_a_client_that_died(client):
    with distributed.Client(client.scheduler.address, set_as_default=False) as doomed:
        Solver(ClusterRuntime(doomed, Options()), "x", 1).reads_in_a_pass()
    assert lanes_alive(client)
    while doomed.id in client.cluster.scheduler.clients:
        time.sleep(0.01)
    blockmm.plan("x.npy", "x.npy", "c.zarr", transpose_b=True, client=client)
    assert not lanes_alive(client)


def test_one_matrix_is_searched(client):
    saved("x", rows := normal((300, 20)))
    x = blockmm.open_matrix("x.npy")
    classes = np.arange(300) % 4
    masked = (x @ x.T).map(lambda v, a, b: np.where(a == b, np.nan, v), classes[:, None], classes)
    expected = np.argsort(np.where(classes[:, None] == classes, np.inf, -product(rows, rows.T)))[:, :3]
    masked.save("stored.npy")
    for number, matrix in enumerate([masked, "stored.npy"]):
        options = {"k": 3, "tile": (100, 20, 100), "verify": True, "client": client}
        assert np.array_equal(blockmm.topk(matrix, out=f"{number}.zarr", **options).indices, expected)


def test_a_lazy_product_is_multiplied(client):
    x, weights = integers((150, 20)), integers((150, 3), 1)
    points = blockmm.open_matrix(saved("x", x))
    for rows in (150, 100):  # symmetric, and not
        lazy = (points[:rows] @ points.T).map(np.square)
        options = {"tile": (40, 20, 40), "verify": True, "client": client}
        found = blockmm.matmul(lazy, saved("w", weights), f"{rows}.zarr", **options)
        assert np.array_equal(found, product(x[:rows], x.T) ** 2 @ weights)
