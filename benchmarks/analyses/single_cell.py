"""Time a single-cell PCA from a sparse .h5ad, in blockmm within a budget and in scanpy in RAM.

Both normalise each cell's counts, take log1p, keep the 2,000 genes of the highest variance, scale them and
find 50 components. Each run has a process of its own, which first warms up on a tiny file, so that neither
imports nor numba's compiling are timed. The file starts in the page cache.
"""

import argparse
import importlib.util
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.analyses.counts import GENES, write_counts
from benchmarks.inputs import set_page_cache, temporary_folder
from benchmarks.trial import resident_bytes

KEPT_GENES = 2000
COMPONENTS = 50
_WARM_UP_CELLS = 300
# scanpy's default solver, and its quickest for a tall matrix.
_SOLVERS = {"scanpy": "arpack", "scanpy-covariance": "covariance_eigh"}
_MAX_ERROR = 1e-2  # of any component's scores, relative to their norm


def scores_by_blockmm(path: Path, host_memory: str, kept_genes: int) -> np.ndarray:
    import blockmm

    options = {"host_memory": host_memory, "devices": "cpu", "progress": False}
    counts = blockmm.open_matrix(path)
    totals = counts.describe(axis=1, **options)["sum"].to_numpy("float32")
    logged = counts.map(lambda count, total: np.log1p(count / total * 1e4), totals[:, None])
    genes = logged.describe(axis=0, **options)["var"].nlargest(kept_genes).index
    pca = blockmm.svd(logged[:, genes].standardize(), k=COMPONENTS, **options)
    return np.asarray(pca.u) * pca.s


def scores_by_scanpy(path: Path, solver: str, kept_genes: int) -> np.ndarray:
    import scanpy
    from sklearn.utils.sparsefuncs import mean_variance_axis

    cells = scanpy.read_h5ad(path)
    scanpy.pp.normalize_total(cells, target_sum=1e4)
    scanpy.pp.log1p(cells)
    # `highly_variable_genes` ranks by dispersion instead, and takes longer.
    _, variances = mean_variance_axis(cells.X, axis=0)
    cells = cells[:, np.sort(np.argsort(variances)[-kept_genes:])].copy()
    # Left sparse, the matrix would be made dense in float64, which doubles the time of all that follows.
    cells.X = cells.X.toarray()
    scanpy.pp.scale(cells)
    scanpy.pp.pca(cells, n_comps=COMPONENTS, svd_solver=solver)
    return cells.obsm["X_pca"]


def _bytes_read() -> int:
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def run_here(contender: str, folder: Path, host_memory: str) -> None:
    """Run one contender in this process, save its scores, and print its figures as JSON."""
    find_scores = scores_by_blockmm if contender == "blockmm" else scores_by_scanpy
    setting = _SOLVERS.get(contender, host_memory)
    find_scores(folder / "tiny.h5ad", setting, 2 * COMPONENTS)
    path = folder / "cells.h5ad"
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak of resident memory.
    idle_bytes = resident_bytes("VmRSS")
    read_before = _bytes_read()
    start = time.perf_counter()
    scores = find_scores(path, setting, KEPT_GENES)
    figures = {
        "seconds": time.perf_counter() - start,
        "peak_bytes": resident_bytes() - idle_bytes,
        "reads": (_bytes_read() - read_before) / path.stat().st_size,
    }
    np.save(folder / f"{contender}.npy", scores)
    print(json.dumps(figures))


def _run_apart(python: str, contender: str, folder: Path, host_memory: str) -> dict[str, float]:
    command = [
        python,
        "-m",
        __spec__.name,
        "--run",
        contender,
        "--folder",
        folder,
        "--host-memory",
        host_memory,
    ]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def _difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Return the largest relative difference in any component's scores, whose sign is arbitrary."""
    # scanpy's standard deviations have one degree of freedom fewer.
    theirs = theirs.astype(np.float64) * np.sqrt(len(theirs) / (len(theirs) - 1))
    theirs *= np.sign((ours * theirs).sum(0))
    return float((np.linalg.norm(ours - theirs, axis=0) / np.linalg.norm(theirs, axis=0)).max())


def compare(folder: Path, pythons: dict[str, str], host_memory: str, rounds: int) -> None:
    """Run the contenders in turn on the folder's files, check their components, and print the medians."""
    runs: dict[str, list[dict[str, float]]] = {contender: [] for contender in pythons}
    for _ in range(rounds):
        for contender, python in pythons.items():
            set_page_cache(folder, is_cold=False)
            runs[contender].append(_run_apart(python, contender, folder, host_memory))
    print(f"{'':<20}{'seconds':>8}{'ratio':>7}{'peak MB':>9}{'reads':>7}{'difference':>12}")
    our_seconds = statistics.median(run["seconds"] for run in runs["blockmm"])
    for contender, own in runs.items():
        seconds, peak_bytes, reads = (statistics.median(run[key] for run in own) for key in own[0])
        difference = _difference(np.load(folder / "blockmm.npy"), np.load(folder / f"{contender}.npy"))
        shown = "" if contender == "blockmm" else f"{difference:.1e}"
        print(
            f"{contender:<20}{seconds:>8.1f}{seconds / our_seconds:>7.2f}{peak_bytes / 1e6:>9.0f}"
            f"{reads:>7.2f}{shown:>12}"
        )
        if shown and not difference <= _MAX_ERROR:
            raise SystemExit(f"{contender} and blockmm give different components")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cells", type=int, default=200_000)
    parser.add_argument("--host-memory", default="512MB", help="blockmm's budget")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scanpy-python", help="a Python that has scanpy; by default this one, if it does")
    parser.add_argument("--alone", action="store_true", help="leave scanpy out, as a large file requires")
    parser.add_argument("--folder", type=Path, default=Path(), help="where the input is written")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.run:
        run_here(given.run, given.folder, given.host_memory)
        return
    pythons = {"blockmm": sys.executable}
    if not given.alone and (given.scanpy_python or importlib.util.find_spec("scanpy")):
        pythons |= dict.fromkeys(_SOLVERS, given.scanpy_python or sys.executable)
    elif not given.alone:
        print("scanpy is not installed, so blockmm runs alone: see --scanpy-python")
    with temporary_folder(given.folder) as folder:
        write_counts(folder / "tiny.h5ad", _WARM_UP_CELLS)
        write_counts(folder / "cells.h5ad", given.cells)
        size = (folder / "cells.h5ad").stat().st_size
        print(
            f"{given.cells:,} × {GENES:,} counts in {size / 1e9:.2f} GB, and {given.host_memory} for blockmm"
        )
        compare(folder, pythons, given.host_memory, given.rounds)


if __name__ == "__main__":
    main()
