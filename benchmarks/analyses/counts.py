"""Write a synthetic .h5ad of single-cell counts, of any height, in little memory."""

from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
from scipy import optimize, sparse

GENES = 20_000
DENSITY = 0.06
_PROGRAMS = 60  # of genes that vary together, and so the number of components that stand out from the noise
_GENES_PER_PROGRAM = 30
_BLOCK_CELLS = 1000
_DISTINCT_CELLS = 20_000


def _distinct_cells(cells: int, random: np.random.Generator) -> sparse.csr_matrix:
    """Draw Poisson counts, in which cells differ in depth, genes in level and programs in strength."""
    levels = random.lognormal(0, 1.5, GENES)
    levels *= optimize.brentq(lambda factor: -np.expm1(-factor * levels).mean() - DENSITY, 1e-6, 1e3) * 0.9
    members = random.permutation(np.argsort(levels)[-2 * _PROGRAMS * _GENES_PER_PROGRAM :])
    members = members[: _PROGRAMS * _GENES_PER_PROGRAM]
    strengths = np.geomspace(1.2, 0.5, _PROGRAMS)
    blocks = []
    for top in range(0, cells, _BLOCK_CELLS):
        height = min(_BLOCK_CELLS, cells - top)
        rates = random.lognormal(0, 0.3, (height, 1)) * levels
        activities = random.lognormal(0, strengths, (height, _PROGRAMS))
        rates[:, members] *= np.repeat(activities, _GENES_PER_PROGRAM, axis=1)
        blocks.append(sparse.csr_matrix(random.poisson(rates).astype(np.float32)))
    return sparse.vstack(blocks, "csr")


def write_counts(path: Path, cells: int) -> None:
    """Write `cells` × `GENES` counts as anndata itself would: CSR, in uncompressed chunks of h5py's choice.

    Drawing every count would take far longer than the analysis, so cells are drawn from a pool of 20,000.
    """
    random = np.random.default_rng(0)
    pool = _distinct_cells(min(cells, _DISTINCT_CELLS), random)
    drawn = random.permutation(cells) % pool.shape[0]
    indptr = np.concatenate([[0], np.cumsum(np.diff(pool.indptr)[drawn])])
    if indptr[-1] <= np.iinfo(np.int32).max:
        indptr = indptr.astype(np.int32)  # as scipy would have it
    obs, var = (
        pd.DataFrame(index=pd.Index([f"{kind} {number}" for number in range(count)], dtype=object))
        for kind, count in (("cell", cells), ("gene", GENES))
    )
    anndata.AnnData(obs=obs, var=var).write_h5ad(path)
    with h5py.File(path, "r+") as file:
        group = file.create_group("X")
        group.attrs.update(
            {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": (cells, GENES)}
        )
        group.create_dataset("indptr", data=indptr, maxshape=(None,))
        vectors = {
            key: group.create_dataset(key, (indptr[-1],), getattr(pool, key).dtype, maxshape=(None,))
            for key in ("data", "indices")
        }
        for top in range(0, cells, _DISTINCT_CELLS):
            block = pool[drawn[top : top + _DISTINCT_CELLS]]
            for key, vector in vectors.items():
                vector[indptr[top] : indptr[top] + block.nnz] = getattr(block, key)
