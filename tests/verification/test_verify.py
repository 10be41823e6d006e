"""The check of a whole result against its inputs."""

from pathlib import Path

import numpy as np
import pytest
import zarr

import blockmm
from blockmm.formats.raw import RawSource
from blockmm.forms.dense import DenseWriter
from blockmm.forms.threshold import ThresholdWriter
from blockmm.forms.topk import TopKWriter
from tests.support.helpers import integers, normal, product, saved, saved_pair


def failure(*arguments, **options):
    with pytest.raises(blockmm.VerificationError) as error:
        blockmm.verify(*arguments, **options)
    return error.value


def test_damage_to_a_result_of_several_blocks_is_found_and_located():
    saved("a", normal((768, 256), 1))
    saved("b", normal((256, 4096), 2))
    files = "a.npy", "b.npy", "c.zarr"
    blockmm.matmul(*files, chunks=(256, 512))
    typical_entry = 16
    assert 0 < blockmm.verify(*files).sensitivity < typical_entry
    c = zarr.open_array("c.zarr", mode="r+")

    c[345, 3210] += typical_entry
    found = failure(*files)
    assert (found.rows, found.columns) == ((345,), (3210,))
    saved("foreign", c[...])
    assert failure("a.npy", "b.npy", "foreign.npy").rows == (345,)
    c[345, 3210] -= typical_entry

    first, second = c[:256, :512], c[256:512, 1024:1536]
    c[:256, :512], c[256:512, 1024:1536] = second, first
    assert "rows 0–511 and columns 0–511, 1024–1535" in str(failure(*files))
    c[:256, :512], c[256:512, 1024:1536] = first, second

    Path("c.zarr/c.2.2").unlink()
    assert "rows 512–767 and columns 1024–1535" in str(failure(*files))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.int32])
def test_another_tools_result(dtype):
    a, b = (normal((60, 500), 1) * 9).astype(dtype), (normal((500, 70), 2) * 9).astype(dtype)
    c = a @ b
    blockmm.verify(a, b, c)
    blockmm.verify(a, b[:, 0], c[:, 0])
    c[7, 8] += 1 if dtype in (np.int32, np.float64) else 500
    assert failure(a, b, c).rows == (7,)


def test_the_tolerance_follows_how_the_result_was_made():
    saved_pair(200, 300, 200, normal)
    for out in ("c.zarr", None):
        result = blockmm.matmul("a.npy", "b.npy", out, precision="bf16", alpha=-2.5, metric="cosine")
        blockmm.verify("a.npy", "b.npy", result)
    blockmm.verify("a.npy", "b.npy", "c.zarr")
    blockmm.verify("a.npy", "b.npy", zarr.open_array("c.zarr"))
    assert len(failure("a.npy", "b.npy", "c.zarr", precision="full").rows) > 100


def test_a_lost_chunk_is_found_where_the_rounding_of_a_wide_row_would_hide_it():
    a, b = normal((16, 32), 1), normal((32, 60_000), 2)
    c = np.array(blockmm.matmul(a, b, precision="bf16"))
    c[8:12, 1000:1002] = 0
    found = failure(a, b, c, precision="bf16")
    assert found.rows == (8, 9, 10, 11)
    assert {1000, 1001} <= set(found.columns)


def test_an_addend_must_be_given_again():
    saved_pair(20, 30, 40)
    addend = integers((20, 40))
    blockmm.matmul("a.npy", "b.npy", "c.zarr", addend=addend, beta=3, verify=True)
    blockmm.verify("a.npy", "b.npy", "c.zarr", addend=addend)
    with pytest.raises(ValueError, match="made with an addend"):
        blockmm.verify("a.npy", "b.npy", "c.zarr")


def test_lines_that_are_not_finite_are_masked_and_reported():
    a, b = normal((50, 60), 1), normal((60, 40), 2)
    a[3, 4], b[5, 6] = np.nan, np.inf
    c = np.array(blockmm.matmul(a, b))
    report = blockmm.verify(a, b, c)
    assert (report.masked_rows, report.masked_columns) == ((3,), (6,))
    for damage in (np.nan, 99):
        c[10, 11] = damage
        found = failure(a, b, c)
        assert (found.rows, found.columns) == ((10,), (11,))


def test_b_is_streamed_twice_and_the_others_once(monkeypatch):
    c = saved_pair(300, 400, 200, normal).astype(np.float32)
    saved("c", c)
    read, entries = RawSource.read, []
    monkeypatch.setattr(
        RawSource,
        "read",
        lambda self, box, into: entries.append((self.name, box.area)) or read(self, box, into),
    )
    blockmm.verify("a.npy", "b.npy", "c.npy", host_memory="400kB")
    passes = {
        name: sum(n for source, n in entries if name in source) / np.load(name).size
        for name in ("a.npy", "b.npy", "c.npy")
    }
    assert passes == {"a.npy": 1, "b.npy": 2, "c.npy": 1}
    assert max(count for _, count in entries) * 8 < 100_000


@pytest.mark.parametrize(
    "options", [{"out": "c.npy"}, {"out": None}, {"out": "c.zarr", "compressor": "zstd"}], ids=str
)
def test_every_form_can_be_verified_before_it_is_published(options):
    expected = saved_pair(70, 50, 90)
    assert np.array_equal(
        blockmm.matmul("a.npy", "b.npy", tile=(32, 32, 32), verify=True, **options), expected
    )


def test_a_failed_check_publishes_nothing_and_only_the_damage_is_done_again(monkeypatch):
    expected = saved_pair(64, 50, 64)
    put = DenseWriter.put
    with monkeypatch.context() as patch:
        patch.setattr(
            DenseWriter,
            "put",
            lambda self, box, parts: put(self, box, (parts[0] * (box != (range(32), range(32))),)),
        )
        with pytest.raises(blockmm.VerificationError):
            blockmm.matmul("a.npy", "b.npy", "c.zarr", tile=(32, 32, 32), verify=True)
    assert not Path("c.zarr").exists()
    result = blockmm.matmul("a.npy", "b.npy", "c.zarr", tile=(32, 32, 32))
    assert (result.stats.tiles_computed, result.stats.tiles_resumed) == (1, 3)
    assert np.array_equal(result, expected)


@pytest.mark.parametrize(
    ("writer", "call"),
    [
        (
            TopKWriter,
            lambda x: blockmm.topk(x, x.T, k=3, exclude_self=True, tile=(16, 16, 16), verify=True),
        ),
        (
            ThresholdWriter,
            lambda x: blockmm.threshold(
                x, x.T, minimum=3, upper=True, absolute=True, tile=(16, 16, 16), verify=True
            ),
        ),
    ],
)
def test_selections_are_checked_by_brute_force(monkeypatch, writer, call):
    x = normal((64, 20))
    assert np.abs(call(x).values).max() == pytest.approx(np.abs(np.triu(product(x, x.T), 1)).max(), rel=0.5)
    put = writer.put
    monkeypatch.setattr(
        writer, "put", lambda self, box, parts: box.columns.start == 48 or put(self, box, parts)
    )
    with pytest.raises(blockmm.VerificationError, match="sampled rows"):
        call(x)


MODES = [{}, {"precision": "tf32"}, {"precision": "bf16"}, {"precision": "fp16"}, {"strassen": 2}]


@pytest.mark.parametrize("depth", [16, 65_536])
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_one_zeroed_chunk_is_found_in_every_mode_and_at_any_depth(mode, depth):
    a, b = normal((32, depth), 1), normal((depth, 64), 2)
    report = blockmm.verify(a, b, blockmm.matmul(a, b, "c.zarr", chunks=(8, 8), **mode))
    assert "The result is right" in repr(report)
    assert report.typical_entry == pytest.approx(depth**0.5, rel=0.3)
    if not mode:
        # In full precision, a single wrong entry of the typical size would show even in a row of 4,096.
        assert report.sensitivity * (4096 / 64) ** 0.5 < report.typical_entry
    Path("c.zarr/c.3.5").unlink()
    assert failure(a, b, "c.zarr").rows == tuple(range(24, 32))


@pytest.mark.parametrize(("dtype", "exponent"), [(np.float32, 15), (np.float64, 140)])
def test_extreme_magnitudes_raise_no_false_alarm_and_hide_no_damage(dtype, exponent):
    scales = np.logspace(-exponent, exponent, 40).astype(dtype)
    a, b = normal((40, 300), 1, dtype) * scales[:, None], normal((300, 40), 2, dtype) * scales
    c = np.array(blockmm.matmul(a, b, verify=True))
    blockmm.verify(a, b, c)
    c[1, 2] *= 2
    assert failure(a, b, c).rows == (1,)


def test_a_check_that_could_not_have_seen_damage_does_not_say_right():
    half = normal((30, 500), 1) + 1000
    a, b = np.hstack([half, -half]), np.ones((1000, 30), np.float32)
    a[:, 0] += 1
    report = blockmm.verify(a, b, blockmm.matmul(a, b, precision="bf16"))
    assert "Inconclusive" in repr(report)
    assert "right" not in repr(report)


def test_a_selection_whose_sums_overflow_raises_no_false_alarm():
    x = normal((20, 30)) * np.float32(1e19)
    assert np.isinf(blockmm.topk(x, x.T, k=2, verify=True).values).any()
