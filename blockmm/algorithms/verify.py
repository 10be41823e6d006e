"""Checks a published product, blockmm's or another tool's, against its inputs.

A provenance is the record that blockmm stores with a result, of how it was made.
"""

import os
from collections.abc import Mapping
from typing import Any

from blockmm.algorithms.one_matrix import fused_product
from blockmm.errors import InputError
from blockmm.formats.opening import open_matrix
from blockmm.forms.dense import DenseForm, addend_of, as_result
from blockmm.forms.mapped import MappedForm
from blockmm.lazy.factored import Factored, factored
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import prepare_sources, resident_bytes
from blockmm.options import Options
from blockmm.product import open_operands, score_check_for
from blockmm.results.dense import Result
from blockmm.runtime.base import Runtime
from blockmm.store.opening import result_store_at
from blockmm.store.result_store import Provenance
from blockmm.util.dtypes import FLOAT64, as_dtype, widened
from blockmm.verification.claim import Claim, Rounding
from blockmm.verification.contraction import check_contraction
from blockmm.verification.freivalds import check_product
from blockmm.verification.report import Verification


def provenance_of(result: Any) -> Provenance:
    """Return how blockmm made a `Result`, a stored result or a zarr array, or nothing if it did not."""
    if isinstance(result, Result):
        return result.provenance
    if isinstance(result, str | os.PathLike):
        return result_store_at(result).provenance() or {}
    return dict(getattr(result, "attrs", {}).get("blockmm", {}))


def options_for(provenance: Provenance, given: Mapping[str, Any]) -> Options:
    """Return the options that a result was made with, except where the caller has given others."""
    recorded = {name: provenance.get(name) for name in ("metric", "precision", "strassen")}
    recorded |= {name: complex(provenance[name]) for name in ("alpha", "beta") if name in provenance}
    return Options.parse(recorded | {name: value for name, value in given.items() if value is not None})


def verify_result(
    a: object, b: object, c: object, provenance: Provenance, runtime: Runtime, options: Options
) -> Verification:
    """Check that `c` is the product of `a` and `b` within rounding, or raise a `VerificationError`."""
    left, right, shape, _ = open_operands(a, b, options, FLOAT64)
    result = as_result(open_matrix(c), shape, "C")
    if provenance.get("addend") and options.addend is None:
        raise InputError(f"{result.name} was made with an addend: give it here too")

    # Another tool's result does not say how it was summed, so the usual way is assumed.
    summed_dtype = as_dtype(provenance["summed_in"]) if provenance else widened(result.dtype)
    # This is the most additions that any term went through, which bounds the rounding error.
    longest_sum = provenance.get("longest_sum", Rounding.assumed_sum(left.sides[1]))
    rounding = Rounding(summed_dtype, options.precision, options.strassen, longest_sum)
    addend = addend_of(options, shape)
    claim = Claim(left, right, rounding, options.alpha, options.beta, addend, score_check_for(options.metric))

    # Two matrices may share a source, which is then prepared and counted once.
    matrices = [matrix for matrix in (left, right, result, addend) if matrix]
    sources = {id(matrix.view): matrix.view for matrix in matrices}.values()
    budget = runtime.budget.total_bytes
    prepare_sources(sources, budget)
    memory = budget - sum(resident_bytes(source) for source in sources)
    if options.metric == "dot" and all(result.sides):
        for oriented, oriented_result in ((claim, result), (claim.T, result.T)):
            if parts := factored(oriented.a):
                return _check_lazy(parts, oriented, oriented_result, memory, options)
    return check_product(claim, result, memory)


def _check_lazy(parts: Factored, claim: Claim, result: Matrix, memory: int, options: Options) -> Verification:
    """Check a sample of a product whose A is lazy, and allow for the rounding of A's own entries."""
    lazy = fused_product(parts, None, options, DenseForm)
    assert isinstance(lazy.form, MappedForm)
    prepare_sources(lazy.sources, memory)
    entries = lazy.form.through_map(lazy.claim(max(1, len(lazy.region.depth))))
    entries = entries._replace(alpha=claim.alpha, beta=claim.beta, addend=claim.addend)
    # Unless the two were fused, the precision has applied to their own product too.
    weighting = claim.rounding._replace(longest_sum=Rounding.assumed_sum(claim.b.sides[0]))
    return check_contraction(entries, claim.b, weighting, result, memory, is_thorough=True)
