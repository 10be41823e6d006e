"""Run the README and the tutorial as they are written, on small files."""

import re
import signal
import threading

import numpy as np
import pytest
from click.testing import CliRunner

import blockmm
from blockmm.cli.commands import app
from blockmm.store.journal import Journal
from tests.support.helpers import ROOT, product, saved_pair
from virtual_cuda import VirtualCard

FENCED_BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)


def blocks_of(page):
    """Return the language and the text of each fenced block."""
    return FENCED_BLOCK.findall((ROOT / page).read_text())


def run(command, code=0):
    finished = CliRunner().invoke(app, command.removeprefix("$ ").split()[1:])
    assert finished.exit_code == code, finished.output
    return finished.output


def wording(output):
    """Return the words of some output, without what depends on the machine or on the size of the job."""
    output = re.sub(r"(?m)^(Limited by|blockmm: no GPU).*|, at .*FLOP/s", "", output)
    output = re.sub(r"'/[^']*'", "PATH", output)
    output = re.sub(r"\d[\d,.]*(e[-+]\d+)?( ([kMGT]?B|[mµ]?s)\b)?", "N", output)
    return [word.removesuffix("s") for word in re.findall(r"\w+", output)]


@pytest.fixture
def run_until_ctrl_c(monkeypatch):
    """Runs a command, and sends a real SIGINT once its first tile is finished."""
    record_finished = Journal.record_finished
    first_time = threading.Lock()

    def record_and_interrupt(journal, finished):
        record_finished(journal, finished)
        if first_time.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def run_interrupted(command):
        with monkeypatch.context() as patch:
            patch.setattr(Journal, "record_finished", record_and_interrupt)
            # So small a job would be one tile, with nothing left to resume.
            return run(f"{command} --tile 32,256,32", code=128 + signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may have it ignored.
    yield run_interrupted
    signal.signal(signal.SIGINT, handler)


def test_the_readme_shows_what_its_example_prints():
    expected = saved_pair(200, 100, 300)
    blocks = dict(blocks_of("README.md"))
    command, shown = blocks["console"].split("\n", 1)
    assert wording(run(command)) == wording(shown)
    names = {}
    exec(blocks["python"], names)
    assert np.array_equal(names["corner"], expected[:3, :3])


@pytest.mark.usefixtures("self_tests_once")
def test_the_tutorial(virtual, run_until_ctrl_c):
    virtual([*(VirtualCard() for _ in range(4)), VirtualCard(taken=7 * 10**9, load=97)])
    names = {}
    printed = []
    for language, text in blocks_of("docs/tutorial.md"):
        if language == "python":
            exec(text.replace("side = 10_000", "side = 256"), names)
            continue
        command, shown = text.split("\n", 1)
        printed.append(run_until_ctrl_c(command) if "^C" in shown else run(command))
        # The page shows the resumed run on a CPU, and the values that `info` prints depend on the size.
        if shown and "resuming" not in shown and "values" not in shown:
            assert wording(printed[-1]) == wording(shown.replace("^C", ""))

    assert any("resuming" in output for output in printed)
    expected = product(np.load("a.npy"), np.load("b.npy"))
    assert np.allclose(np.load("c.npy"), expected)
    assert np.allclose(names["first_rows"], expected[:100])
    assert np.allclose(names["column_means"], expected.mean(axis=0))
    assert names["c"].stats.tiles_computed == 0


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"](docs/{page.name})" not in readme] == []


def test_the_changelog_begins_with_this_version():
    versions = re.findall(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text())
    assert versions[0] == blockmm.__version__
