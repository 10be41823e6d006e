"""Bad input is refused before any work, with the cause named and nothing created or changed."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import zarr
from numpy.lib import format as npy_format

import blockmm
from blockmm.errors import RefusalError
from tests.support.helpers import integers, saved, saved_pair, snapshot


@pytest.fixture(autouse=True)
def _files(_work_in_a_new_folder):
    saved_pair(30, 40, 50)
    Path("short.npy").write_bytes(Path("a.npy").read_bytes()[:-5])
    Path("text.npy").write_text("1,2\n3,4\n")
    zarr.save("old.zarr", np.ones((3, 3)))
    zarr.save("annotated.zarr", np.ones((3, 3)))
    Path("annotated.zarr/notes.txt").write_text("mine")
    zarr.save_group("group.zarr", x=np.ones(3))
    Path("things").mkdir()
    Path("things/thesis.tex").write_text("years of work")
    shutil.copy("a.npy", "things/a.npy")
    Path("link.npy").symlink_to("a.npy")
    Path("taken.zarr.partial").mkdir()
    Path("taken.zarr.partial/download").write_text("someone else's")
    saved("whole", integers((30, 40), dtype=np.int32)), saved("whole_b", integers((40, 5), dtype=np.int8))


REFUSALS = [
    ({"a": "nowhere.npy"}, FileNotFoundError, "nowhere.npy"),
    ({"a": "short.npy"}, ValueError, "truncated"),
    ({"a": "text.npy"}, ValueError, "text"),
    ({"b": "a.npy"}, ValueError, "30 × 40.*30 × 40.*transpose_b"),
    ({"devices": "tpu"}, ValueError, "unknown device 'tpu'"),
    ({"devices": "0"}, ValueError, "unknown device '0'"),
    ({"devices": 2}, ValueError, "count or one GPU"),
    ({"host_memory": "1kB"}, ValueError, "least that works"),
    ({"host_memory": "lots"}, ValueError, "'8GB'"),
    ({"host_memory": 8e9}, ValueError, "share"),
    ({"out": "old.zarr"}, FileExistsError, "overwrite"),
    ({"out": "a.npy", "overwrite": True}, ValueError, "is the input"),
    ({"out": "link.npy", "overwrite": True}, ValueError, "is the input"),
    ({"a": "things/a.npy", "out": "things", "overwrite": True}, ValueError, "holds it"),
    ({"out": "things", "overwrite": True}, FileExistsError, "other than one array"),
    ({"out": "things/thesis.tex", "overwrite": True}, FileExistsError, "other than one array"),
    ({"out": "annotated.zarr", "overwrite": True}, FileExistsError, "other than one array"),
    ({"out": "group.zarr", "overwrite": True}, FileExistsError, "other than one array"),
    ({"out": "taken.zarr", "overwrite": True}, FileExistsError, "not blockmm's"),
    ({"out": "text.npy/c.zarr"}, ValueError, "not a writable folder"),
    ({"out": "c.h5"}, ValueError, "does not write .h5 files"),
    ({"out": ""}, ValueError, "name a new file"),
    ({"out": np.zeros((3, 3))}, ValueError, "3 × 3.*30 × 50"),
    ({"out": None, "host_memory": 5000}, ValueError, "give an out path"),
    ({"out": "c.npy", "chunks": 8}, ValueError, "for a zarr result"),
    ({"tile": (0, 1, 1)}, ValueError, "positive ints"),
    ({"chunks": (1, 2, 3)}, ValueError, "positive ints"),
    ({"compressor": "zip"}, ValueError, "'zstd'"),
    ({"zarr_format": 4}, ValueError, "2 or 3"),
    ({"precision": "half"}, ValueError, "bf16"),
    ({"strassen": 3}, ValueError, "0, 1 or 2"),
    ({"metric": "l2"}, ValueError, "cosine"),
    ({"dtype": "int32"}, ValueError, "cannot hold"),
    ({"dtype": "bfloat16"}, ValueError, "cannot be"),
    ({"alpha": float("nan")}, ValueError, "finite"),
    ({"beta": 2}, ValueError, "addend"),
    ({"addend": "a.npy"}, ValueError, "30 × 40.*30 × 50"),
    ({"trace": "a.npy"}, ValueError, "not a trace"),
    ({"a": "whole.npy", "b": "whole_b.npy", "strassen": 1}, ValueError, "exact"),
    ({"a": "whole.npy", "b": "whole_b.npy", "precision": "bf16"}, ValueError, "exact"),
]


@pytest.mark.parametrize(("arguments", "builtin", "message"), REFUSALS, ids=lambda value: str(value)[:50])
def test_refused(arguments, builtin, message):
    before = snapshot()
    with pytest.raises(builtin, match=message) as refusal:
        blockmm.matmul(**{"a": "a.npy", "b": "b.npy", "out": "new/c.zarr"} | arguments)
    assert isinstance(refusal.value, RefusalError)
    assert snapshot() == before


def test_an_unknown_option_is_never_ignored():
    with pytest.raises(TypeError, match="chunks"):
        blockmm.topk("a.npy", "b.npy", k=1, chunks=4)


def test_a_result_too_large_for_the_disk_is_refused_from_the_headers(monkeypatch):
    npy_format.open_memmap("x.npy", "w+", np.float32, (203_743, 58))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**10))
    with pytest.raises(RefusalError, match=r"166 GB.*10 GB free.*topk and threshold"):
        blockmm.matmul("x.npy", "x.npy", "c.zarr", transpose_b=True)
    assert not list(Path().glob("c.zarr*"))


def test_a_compressed_chunk_over_2_gib_is_refused():
    npy_format.open_memmap("x.npy", "w+", np.float32, (30_000, 2))
    with pytest.raises(RefusalError, match="2 GiB"):
        blockmm.matmul("x.npy", "x.npy", "c.zarr", transpose_b=True, chunks=30_000, compressor="blosc")


def test_an_input_chunk_larger_than_the_budget_is_named():
    zarr.create_array("x.zarr", shape=(1000, 1000), chunks=(1000, 1000), dtype="f4")
    with pytest.raises(RefusalError, match=r"one chunk of . is 4 MB"):
        blockmm.matmul("x.zarr", "x.zarr", "c.zarr", host_memory="2MB")


def test_a_compressed_npz_over_the_budget_says_how_to_unpack_it():
    np.savez_compressed("x.npz", x=np.zeros((1000, 1000), np.float32))
    with pytest.raises(RefusalError, match="unpack it"):
        blockmm.matmul("x.npz", "x.npz", "c.zarr", host_memory="2MB")


def test_out_may_not_be_an_operand_in_memory():
    a = integers((8, 8))
    for operand in (a, a.T, blockmm.open_matrix(a).standardize()):
        with pytest.raises(RefusalError, match="shares memory"):
            blockmm.matmul(operand, integers((8, 8)), a)


def test_control_characters_in_a_path_are_escaped():
    with pytest.raises(RefusalError) as refusal:
        blockmm.matmul("\x1b[2J.npy", "b.npy", "c.zarr")
    assert "\x1b" not in str(refusal.value)
