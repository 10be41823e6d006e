"""Time products straight from the formats that people keep their data in: Parquet and PLINK."""

import math
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.comparisons.neighbours import NEIGHBOURS, check_best, scores_of
from benchmarks.comparisons.ours import run_blockmm, warm_blockmm
from benchmarks.comparisons.peers import CORES
from benchmarks.inputs import sampled_lines
from benchmarks.trial import Trial

_VARIANTS_AT_ONCE = 2000
BED_SIGNATURE = b"\x6c\x1b\x01"
_BED_CODES = np.uint8([3, 2, 0])  # for 0, 1 and 2 copies of the first allele
_BED_MISSING = 1


def write_parquet(folder: Path) -> None:
    """Write A as pandas does by default: lists of floats, with snappy, in row groups of up to a million."""
    import pandas

    x = np.load(folder / "a.npy")
    table = pandas.DataFrame({"id": [f"doc{row}" for row in range(len(x))], "embedding": list(x)})
    table.to_parquet(folder / "a.parquet")


def topk(trial: Trial, name: str) -> None:
    """Search the rows of the file `name` for their nearest neighbours among themselves."""
    import pyarrow.parquet  # noqa: F401 (its import must not be timed)

    path = trial.folder / name
    found = run_blockmm(trial, "topk", path, path, transpose_b=True, k=NEIGHBOURS, metric="cosine")
    x = np.load(trial.a)
    check_best(trial, found.indices[...], scores_of(x, x, "cosine"))


def write_genotypes(folder: Path) -> None:
    """Replace the inputs by PLINK files with the shape of A, and write plink2's matrix as the reference."""
    samples, variants = np.load(folder / "a.npy", mmap_mode="r").shape
    for name in ("a.npy", "b.npy"):
        (folder / name).unlink()
    random = np.random.default_rng(0)
    with (folder / "g.bed").open("wb") as file:
        file.write(BED_SIGNATURE)
        for first in range(0, variants, _VARIANTS_AT_ONCE):
            file.write(_random_bed_rows(min(_VARIANTS_AT_ONCE, variants - first), samples, random))
    (folder / "g.fam").write_text("".join(f"f{row} i{row} 0 0 1 -9\n" for row in range(samples)))
    (folder / "g.bim").write_text("".join(f"1 v{row} 0 {row + 1} A C\n" for row in range(variants)))
    _plink(folder, folder / "reference")


def _random_bed_rows(variants: int, samples: int, random: np.random.Generator) -> bytes:
    """Return variants with frequencies of 5 to 50% and 1% of their calls missing."""
    shape = variants, 4 * math.ceil(samples / 4)
    frequencies = random.uniform(0.05, 0.5, (variants, 1)).astype("f4")
    allele_counts = sum((random.random(shape, "f4") < frequencies).view("u1") for _ in range(2))
    is_missing = random.random(shape, "f4") < 0.01
    return bed_rows(allele_counts[:, :samples], is_missing[:, :samples])


def bed_rows(allele_counts: np.ndarray, is_missing: np.ndarray) -> bytes:
    """Pack the calls of variants × samples as a .bed file has them, four to a byte."""
    codes = np.where(is_missing, _BED_MISSING, _BED_CODES[allele_counts])
    codes = np.pad(codes, ((0, 0), (0, -codes.shape[1] % 4)))
    return (codes.reshape(-1, 4) @ np.uint8([1, 4, 16, 64])).tobytes()


def _plink(folder: Path, out: Path) -> None:
    """Have plink2 write the relationship matrix of the genotypes in `folder`, as raw float32."""
    options = ["--make-rel", "meanimpute", "square", "bin4", "--threads", str(CORES)]
    subprocess.run(
        ["plink2", "--bfile", folder / "g", *options, "--out", out], check=True, capture_output=True
    )


def _check_relationships(trial: Trial, found: np.ndarray) -> None:
    rows = sampled_lines(len(found))
    expected = np.fromfile(trial.folder / "reference.rel.bin", "f4").reshape(found.shape)
    trial.require_close(found[rows], expected[rows], 1e-5)


def plink_relationships(trial: Trial) -> None:
    with trial.timed():
        _plink(trial.folder, trial.out / "c")
    _check_relationships(trial, np.fromfile(trial.out / "c.rel.bin", "f4").reshape(trial.sides[0], -1))
    # These are this process's figures, and not plink2's.
    del trial.figures["peak_bytes"], trial.figures["anonymous_bytes"]


def relationships(trial: Trial) -> None:
    """Compute the relationship matrix with blockmm. The time includes the pass that finds the frequencies."""
    blockmm = warm_blockmm()
    with trial.timed():
        calls = blockmm.open_matrix(trial.folder / "g.bed")
        mean = calls.standardize(scale=False).mean
        z = calls.standardize(mean=mean, scale=np.sqrt(mean * (1 - mean / 2)))
        result = blockmm.matmul(
            z, z.T, trial.out / "c.zarr", alpha=1 / z.shape[1], host_memory=trial.host_memory
        )
    _check_relationships(trial, np.asarray(result))
