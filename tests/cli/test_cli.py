"""The command line, in this process where that will do and in real ones where signals matter."""

import json
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import zarr
from click.testing import CliRunner

from blockmm import matmul
from blockmm.cli.commands import app
from blockmm.util.tuning import TUNING
from tests.support.helpers import child_environment, integers, run_python, saved, saved_pair, snapshot


def blockmm(command, code=0):
    finished = CliRunner().invoke(app, command.split())
    assert finished.exit_code == code, finished.output
    return finished


def test_matmul():
    expected = saved_pair(70, 50, 60)
    finished = blockmm(
        "matmul a.npy b.npy c.zarr --devices cpu,cpu --host-memory 8MB --tile 32,32,32 --json --verbose"
    )
    assert np.array_equal(zarr.load("c.zarr"), expected)
    assert json.loads(finished.stdout)["tiles_computed"] == finished.stderr.count(" takes C[") == 6
    assert "cpu#2 takes" in finished.stderr
    assert finished.stderr.startswith("blockmm: starting matmul")
    assert "Limited by" not in finished.stderr
    assert "already complete" in blockmm("matmul a.npy b.npy c.zarr").stderr


def test_every_kind_of_flag():
    a, b, addend = integers((20, 30), 1), integers((40, 30), 2), integers((20, 40), 3)
    Path("a.bin").write_bytes(b"skip" + a.tobytes("F"))
    blockmm(
        f"matmul a.bin {saved('b', b)} c.zarr --a-shape -1,30 --a-dtype float32 --a-offset 4 --a-order F "
        "--transpose-b "
        f"--alpha 0.5 --beta -2 --addend {saved('d', addend)} --chunks 8 --compressor zstd --zarr-format 2 "
        "--dtype float64 --strassen 1 --verify --trace t.json --no-progress"
    )
    result = zarr.open_array("c.zarr")
    assert (result.chunks, result.dtype, result.metadata.zarr_format) == ((8, 8), np.float64, 2)
    assert np.array_equal(result, 0.5 * a @ b.T - 2 * addend)


def test_plan():
    command = "plan 70711x70711:float32 70711x70711:float32 --machine 10xRTX3080"
    assert "reads 40 GB" in blockmm(command).stdout
    assert json.loads(blockmm(f"{command} --json").stdout)["seconds"] == pytest.approx(20, rel=0.1)
    assert "RTX3080" in blockmm("plan 9x9 9x9 --machine 2xVoodoo", code=2).stderr


def test_verify_chain_topk_threshold_and_devices():
    expected = saved_pair(20, 30, 20)
    blockmm("chain a.npy b.npy a.npy c.npy")
    assert np.array_equal(np.load("c.npy"), expected @ np.load("a.npy"))
    assert "is right" in blockmm(f"verify a.npy b.npy {saved('good', expected)}").stdout
    assert "wrong in rows 0–19" in blockmm(f"verify a.npy b.npy {saved('bad', expected + 1)}", code=1).stderr
    blockmm("topk a.npy b.npy top.zarr -k 1")
    assert np.array_equal(zarr.load("top.zarr/values")[:, 0], expected.max(1))
    blockmm("threshold a.npy a.npy near.zarr --transpose-b --metric euclidean --maximum 0")
    assert np.array_equal(zarr.open_group("near.zarr")["rows"], zarr.open_group("near.zarr")["columns"])
    assert "maximum" in blockmm("info near.zarr").stdout
    blockmm("threshold a.npy b.npy over.zarr --minimum 20 --absolute --upper")
    assert len(zarr.load("over.zarr/rows")) == np.triu(np.abs(expected) >= 20, 1).sum()
    assert json.loads(blockmm("devices --json").stdout)["gpus"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("[bold]no.npy b.npy c.zarr", "'[bold]no.npy'"),
        ("a.npy a.npy c.zarr", "20 × 30"),
        ("a.npy b.npy c.zarr --devices 0-9", "unknown device"),
        ("a.npy b.npy c.zarr --host-memory 1kB", "least that works"),
        ("a.npy b.npy c.zarr --tile big", "--tile cannot be 'big'"),
        ("a.npy b.npy . --overwrite", "holds it"),
    ],
)
def test_a_refusal_is_one_message_and_exit_code_2(arguments, message):
    saved_pair(20, 30, 20)
    before = snapshot()
    stderr = blockmm(f"matmul {arguments}", code=2).stderr
    assert message in stderr.splitlines()[-1]
    assert "Traceback" not in stderr
    assert "Traceback" in blockmm(f"matmul {arguments} --debug", code=2).stderr
    assert snapshot() == before


def test_demo_cleans_up(monkeypatch):
    monkeypatch.setattr(TUNING, "demo_side", 256)
    monkeypatch.setattr(TUNING, "demo_budget_bytes", 600_000)
    assert "The result is right" in blockmm("demo").stderr
    assert snapshot() == {}


def test_python_m_blockmm():
    assert "threshold" in run_python("-m", "blockmm", "--help").stdout


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGHUP under nohup"])
def test_signals_stop_the_run_with_the_journal_sound(name):
    expected = saved_pair(640, 512, 640)
    number, is_ignored = getattr(signal, name.split()[0]), "nohup" in name
    start = f"import signal; signal.signal({number}, signal.{'SIG_IGN' if is_ignored else 'SIG_DFL'});"
    start += "signal.signal(2, signal.default_int_handler); from blockmm.cli import main; main()"
    command = [sys.executable, "-c", start, "matmul", "a.npy", "b.npy", "c.zarr", "--tile", "64,8,64"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=child_environment()) as process:
        journal = Path("c.zarr.partial/journal")
        while process.poll() is None and not (journal.exists() and b"finished" in journal.read_bytes()):
            time.sleep(0.005)
        process.send_signal(number)
        stderr = process.communicate(timeout=60 if is_ignored else 5)[1]
    assert process.returncode == (0 if is_ignored else 128 + number), stderr
    if not is_ignored:
        assert "run the same command again" in stderr
        assert "an earlier run had finished" in blockmm("matmul a.npy b.npy c.zarr").stderr
    assert np.array_equal(zarr.load("c.zarr"), expected)


def test_advice_follows_only_a_run_that_is_long_enough_to_matter():
    stats = matmul(np.eye(2), np.eye(2)).stats
    assert "Limited by" not in repr(replace(stats, seconds=1))
    assert "Limited by" in repr(replace(stats, seconds=60))


def test_a_command_answers_before_it_imports_torch():
    code = "import sys; sys.modules['torch'] = None; from blockmm.cli import main; main()"
    finished = run_python("-c", code, "matmul", "a.npy", "b.npy", "c.zarr")
    assert finished.stderr.startswith("blockmm: starting matmul\n")
    assert "torch" in finished.stderr


def test_a_command_leaves_nothing_for_the_last_collection():
    code = "import atexit, gc; atexit.register(lambda: print(gc.get_freeze_count()));"
    finished = run_python("-c", code + "from blockmm.cli import main; main()", "--help")
    assert int(finished.stdout.split()[-1]) > 0


def test_svd_and_standardising():
    x = integers((80, 30), 1, np.int8)
    called = np.where(x == -4, np.nan, x)
    z = np.nan_to_num((called - np.nanmean(called, 0)) / np.nanstd(called, 0))
    finished = blockmm(f"svd {saved('x', x)} f.zarr -k 3 --a-standardize --a-missing -4 --json")
    assert np.allclose(json.loads(finished.stdout)["s"], np.linalg.svd(z).S[:3], 1e-5)
    assert blockmm("svd x.npy g.zarr -k 2").stdout.count("±") == 2
    both = "--a-standardize --a-missing -4 --b-standardize --b-missing -4"
    blockmm(f"matmul x.npy x.npy c.zarr --transpose-b {both}")
    assert np.allclose(zarr.load("c.zarr"), z @ z.T, atol=1e-4)
    assert "--a-standardize" in blockmm("svd x.npy h.zarr -k 2 --a-missing nan", 2).stderr
