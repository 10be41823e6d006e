"""PLINK genotypes, their labels, and several files as one matrix."""

from pathlib import Path

import numpy as np
import pytest
from bed_reader import open_bed, to_bed

import blockmm
from blockmm import open_matrix
from blockmm.errors import InputError
from tests.support.reading import assert_opens_as, standardised

CALLS = np.random.default_rng(0).choice([0, 1, 2, np.nan], (30, 18), p=[0.4, 0.3, 0.25, 0.05]).astype("f4")


@pytest.mark.parametrize("samples", [1, 7, 12])
def test_plink_genotypes_are_bed_readers(samples):
    calls = np.random.default_rng(0).choice([0, 1, 2, np.nan], (samples, 9)).astype(np.float32)
    to_bed("g.bed", calls)
    matrix = open_matrix("g.bed")
    with open_bed("g.bed") as bed:
        assert_opens_as(bed.read(), matrix)
        assert np.array_equal(matrix.row_labels, bed.iid)
        variants = zip(bed.sid, bed.allele_1, strict=True)
        assert matrix.column_labels.tolist() == [f"{name} allele {allele}" for name, allele in variants]
    assert_opens_as(calls[3:11, 2:], matrix[3:11, 2:])


def test_genotypes_reach_the_device_as_bytes(device):
    calls = np.random.default_rng(0).choice([0, 1, 2, np.nan], (40, 30), p=[0.4, 0.3, 0.28, 0.02])
    to_bed("g.bed", calls)
    matrix = open_matrix("g.bed")
    for view, expected in (
        (matrix, calls),
        (matrix.standardize(), standardised(calls)),
        (matrix[5:].standardize(), standardised(calls[5:])),
    ):
        result = blockmm.matmul(view, view.T, devices=device, verify=True)
        assert np.allclose(result, (expected[:, None] * expected).sum(2), atol=1e-4, equal_nan=True)
        assert result.plan.problem.a.panel_bytes == 1
    Path("g.fam").write_text("".join(Path("g.fam").read_text().splitlines(True)[:-4]))
    with pytest.raises(InputError, match="36 samples and 30 variants"):
        open_matrix("g.bed")


def write_chromosomes(widths):
    """Cut `CALLS` into a .bed file for each chromosome, whose variants have no ids."""
    Path("d").mkdir()
    parts = np.split(CALLS, np.cumsum(list(widths.values()))[:-1], axis=1)
    for (chromosome, width), calls in zip(widths.items(), parts, strict=True):
        variants = {"chromosome": [chromosome] * width, "sid": ["."] * width, "bp_position": range(width)}
        to_bed(f"d/chr{chromosome}.bed", calls.copy(), variants)


@pytest.mark.parametrize("widths", [{"9": 9, "10": 9}, {"1": 9, "2": 6, "X": 3}], ids=str)
def test_chromosomes_join_by_variant(notices, widths):
    write_chromosomes(widths)
    for source in ("d", "d/*.bed", [open_matrix(f"d/chr{chromosome}.bed") for chromosome in widths]):
        matrix = open_matrix(source)
        assert_opens_as(CALLS, matrix)
        assert matrix.row_labels.tolist() == [f"iid{number}" for number in range(1, 31)]
        assert matrix.column_labels[9] == f"{list(widths)[1]}:0 allele A1"
    assert "not taken" not in notices()


def test_joined_chromosomes_travel_as_bytes_and_are_known_again(device):
    write_chromosomes({"1": 11, "2": 7})
    z = open_matrix("d").standardize()
    result = blockmm.matmul(z, z.T, "c.zarr", devices=device, verify=True)
    assert np.allclose(result, standardised(CALLS) @ standardised(CALLS).T, atol=1e-4)
    assert result.plan.problem.a.panel_bytes == 1
    assert z.fingerprint()
    assert open_matrix("d").standardize().fingerprint() == z.fingerprint()
    assert open_matrix(["d/chr2.bed", "d/chr1.bed"]).standardize().fingerprint() != z.fingerprint()


def test_chromosomes_of_other_samples_are_refused():
    write_chromosomes({"1": 9, "2": 9})
    fam = Path("d/chr2.fam")
    fam.write_text("".join(fam.read_text().splitlines(True)[::-1]))
    with pytest.raises(InputError, match="same samples in the same order"):
        open_matrix("d")


def test_families_tell_samples_apart_where_ids_repeat():
    to_bed("both.bed", CALLS[:4], {"fid": [*"nnss"], "iid": [*"1212"]})
    to_bed("n.bed", CALLS[:2], {"fid": [*"nn"], "iid": [*"12"]})
    to_bed("s.bed", CALLS[2:4], {"fid": [*"ss"], "iid": [*"12"]})
    assert open_matrix("n.bed").row_labels.tolist() == ["1", "2"]
    for source in ("both.bed", ["n.bed", "s.bed"]):
        assert_opens_as(CALLS[:4], source)
        assert open_matrix(source).row_labels.tolist() == ["n_1", "n_2", "s_1", "s_2"]


@pytest.mark.parametrize(
    "use", [lambda *files: open_matrix(files), lambda *files: blockmm.matmul(*files, transpose_b=True)]
)
def test_swapped_alleles_are_caught(notices, use):
    to_bed("panel.bed", CALLS[:, :3].copy(), {"allele_1": [*"AAA"], "allele_2": [*"GGG"]})
    to_bed("study.bed", CALLS[:, :3].copy(), {"allele_1": [*"AGA"], "allele_2": [*"GAG"]})
    use("panel.bed", "study.bed")
    assert "'sid2 allele A' meets 'sid2 allele G'" in notices()
