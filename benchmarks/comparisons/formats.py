"""Products straight from the formats that people keep their data in."""

import subprocess
from pathlib import Path

import numpy as np

from benchmarks.comparisons.neighbours import NEIGHBOURS, check_best, scores_of
from benchmarks.comparisons.ours import imported, run
from benchmarks.comparisons.peers import CORES
from benchmarks.inputs import sampled
from benchmarks.trial import Trial

_VARIANTS_AT_ONCE = 2000


def write_parquet(folder: Path) -> None:
    """As pandas does by default: lists of floats, with snappy, in row groups of up to a million."""
    import pandas

    x = np.load(folder / "a.npy")
    pandas.DataFrame({"id": [f"doc{row}" for row in range(len(x))], "embedding": list(x)}).to_parquet(
        folder / "a.parquet"
    )


def topk(trial: Trial, name: str) -> None:
    import pyarrow.parquet  # noqa: F401

    found = run(
        trial,
        "topk",
        trial.folder / name,
        trial.folder / name,
        transpose_b=True,
        k=NEIGHBOURS,
        metric="cosine",
    )
    x = np.load(trial.a)
    check_best(trial, found.indices[...], scores_of(x, x, "cosine"))


def write_genotypes(folder: Path) -> None:
    """Frequencies of 5 to 50%, with 1% of the calls missing; and plink2's matrix of them."""
    (samples, variants), random = np.load(folder / "a.npy", mmap_mode="r").shape, np.random.default_rng(0)
    for name in ("a.npy", "b.npy"):
        (folder / name).unlink()
    with (folder / "g.bed").open("wb") as file:
        file.write(b"\x6c\x1b\x01")
        for top in range(0, variants, _VARIANTS_AT_ONCE):
            shape = min(_VARIANTS_AT_ONCE, variants - top), -(-samples // 4) * 4
            frequencies = random.uniform(0.05, 0.5, (shape[0], 1)).astype("f4")
            counts = sum((random.random(shape, "f4") < frequencies).view("u1") for _ in range(2))
            codes = np.where(random.random(shape, "f4") < 0.01, 1, np.uint8([3, 2, 0])[counts])
            codes[:, samples:] = 0
            file.write((codes.reshape(-1, 4) @ np.uint8([1, 4, 16, 64])).tobytes())
    (folder / "g.fam").write_text("".join(f"f{row} i{row} 0 0 1 -9\n" for row in range(samples)))
    (folder / "g.bim").write_text("".join(f"1 v{row} 0 {row + 1} A C\n" for row in range(variants)))
    _plink(folder, folder / "reference")


def _plink(folder: Path, out: Path) -> None:
    command = [
        "plink2",
        "--bfile",
        folder / "g",
        "--make-rel",
        "meanimpute",
        "square",
        "bin4",
        "--threads",
        str(CORES),
    ]
    subprocess.run([*command, "--out", out], check=True, capture_output=True)


def _check_relationships(trial: Trial, found: np.ndarray) -> None:
    rows, expected = (
        sampled(len(found)),
        np.fromfile(trial.folder / "reference.rel.bin", "f4").reshape(found.shape),
    )
    trial.require_close(found[rows], expected[rows], 1e-5)


def plink_relationships(trial: Trial) -> None:
    with trial.timed():
        _plink(trial.folder, trial.out / "c")
    _check_relationships(trial, np.fromfile(trial.out / "c.rel.bin", "f4").reshape(trial.sides[0], -1))
    del trial.figures["peak_bytes"], trial.figures["anonymous_bytes"]


def relationships(trial: Trial) -> None:
    """The time includes the pass that measures the frequencies."""
    blockmm = imported()
    with trial.timed():
        calls = blockmm.open_matrix(trial.folder / "g.bed")
        mean = calls.standardize(scale=False).mean
        z = calls.standardize(mean=mean, scale=np.sqrt(mean * (1 - mean / 2)))
        result = blockmm.matmul(
            z, z.T, trial.out / "c.zarr", alpha=1 / z.shape[1], host_memory=trial.host_memory
        )
    _check_relationships(trial, np.asarray(result))
