"""Time a relationship matrix from a .bed file after the usual filters, against plink2 with the same filters.

Run it as `python -m benchmarks.analyses.genotypes FOLDER`, with `plink2` on the path. Debian's build needs
OpenBLAS installed to be at its best. The file is in the page cache, and both tools store their result.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.comparisons.formats import BED_SIGNATURE, bed_rows
from benchmarks.comparisons.ours import warm_blockmm
from benchmarks.comparisons.peers import CORES

MAX_MISSING_IN_SAMPLE = 0.1
MAX_MISSING_IN_VARIANT = 0.05
MIN_FREQUENCY = 0.05
_VARIANTS_AT_ONCE = 2000


def write_cohort(folder: Path, samples: int, variants: int) -> None:
    """Write genotypes of which about 3% of the samples and 20% of the variants fail the filters."""
    random = np.random.default_rng(0)
    sample_failures = np.where(random.random(samples) < 0.03, 0.2, 0).astype("f4")
    with (folder / "g.bed").open("wb") as file:
        file.write(BED_SIGNATURE)
        for first in range(0, variants, _VARIANTS_AT_ONCE):
            count = min(_VARIANTS_AT_ONCE, variants - first)
            frequencies = random.uniform(0, 0.5, (count, 1)).astype("f4")
            variant_failures = random.exponential(0.02, (count, 1)).astype("f4")
            counts = sum((random.random((count, samples), "f4") < frequencies).view("u1") for _ in range(2))
            is_missing = random.random((count, samples), "f4") < variant_failures + sample_failures
            file.write(bed_rows(counts, is_missing))
    (folder / "g.fam").write_text("".join(f"f{row} i{row} 0 0 1 -9\n" for row in range(samples)))
    (folder / "g.bim").write_text("".join(f"1 v{row} 0 {row + 1} A C\n" for row in range(variants)))


def with_blockmm(blockmm, folder: Path, host_memory: str) -> Path:
    """Filter the samples and then the variants, in plink2's order, and store the relationship matrix."""
    calls = blockmm.open_matrix(folder / "g.bed")
    samples = calls.describe(axis=1, host_memory=host_memory)
    calls = calls[(1 - samples["count"] / calls.shape[1] <= MAX_MISSING_IN_SAMPLE).to_numpy()]
    variants = calls.describe(host_memory=host_memory)
    p = variants["mean"].to_numpy() / 2
    missing = (calls.shape[0] - variants["count"].to_numpy()) / calls.shape[0]
    keep = (np.minimum(p, 1 - p) >= MIN_FREQUENCY) & (missing <= MAX_MISSING_IN_VARIANT)
    p = p[keep]
    z = calls[:, keep].standardize(mean=2 * p, scale=np.sqrt(2 * p * (1 - p)))
    out = folder / "c.npy"
    blockmm.matmul(z, z.T, out, alpha=1 / z.shape[1], host_memory=host_memory, overwrite=True)
    return out


def with_plink(folder: Path) -> Path:
    filters = ["--mind", MAX_MISSING_IN_SAMPLE, "--geno", MAX_MISSING_IN_VARIANT, "--maf", MIN_FREQUENCY]
    options = ["--make-rel", "meanimpute", "square", "bin4", "--threads", CORES]
    command = ["plink2", "--bfile", folder / "g", *filters, *options, "--out", folder / "c"]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return folder / "c.rel.bin"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--samples", type=int, default=3000)
    parser.add_argument("--variants", type=int, default=50_000)
    parser.add_argument("--host-memory", default="1GB")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    blockmm = warm_blockmm()
    import pandas  # noqa: F401 (its import must not be timed)

    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name)
        write_cohort(folder, arguments.samples, arguments.variants)
        contenders = {
            "blockmm": lambda: with_blockmm(blockmm, folder, arguments.host_memory),
            "plink2": lambda: with_plink(folder),
        }
        seconds = {name: [] for name in contenders}
        results = {}
        for _ in range(arguments.rounds):
            for name, run in contenders.items():
                os.sync()
                start = time.perf_counter()
                results[name] = run()
                os.sync()
                seconds[name].append(time.perf_counter() - start)
        ours = np.load(results["blockmm"])
        theirs = np.fromfile(results["plink2"], "f4").reshape(ours.shape)
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    if not error <= 1e-5:
        raise SystemExit(f"the results differ: their relative error is {error:.1e}")
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, times in seconds.items():
        print(f"{name}: {medians[name]:.2f} s, from {min(times):.2f} to {max(times):.2f}")
    ratio = medians["plink2"] / medians["blockmm"]
    print(f"{len(ours):,} samples are kept. blockmm is {ratio:.2f}× as fast, and agrees to {error:.0e}")


if __name__ == "__main__":
    main()
