"""Check a published result, or another tool's, against its inputs."""

import os
from collections.abc import Mapping
from typing import Any

from blockmm.errors import InputError
from blockmm.formats.opening import open_matrix
from blockmm.forms.dense import addend_of, as_result
from blockmm.matrix.queries import prepare_sources, resident_bytes
from blockmm.options import Options
from blockmm.product import open_operands, reference_for
from blockmm.results.dense import Result
from blockmm.runtime.base import Runtime
from blockmm.store.opening import result_store_at
from blockmm.store.result_store import Provenance
from blockmm.util.dtypes import FLOAT64, as_dtype, widened
from blockmm.verification.claim import Claim, Rounding
from blockmm.verification.freivalds import Verification, check_product


def provenance_of(result: Any) -> Provenance:
    """How blockmm made a result; empty if it did not."""
    if isinstance(result, Result):
        return result.provenance
    if isinstance(result, str | os.PathLike):
        return result_store_at(result).provenance() or {}
    return dict(getattr(result, "attrs", {}).get("blockmm", {}))


def options_for(made: Provenance, given: Mapping[str, Any]) -> Options:
    """As recorded, except where the caller says otherwise."""
    recorded = {name: made.get(name) for name in ("metric", "precision", "strassen")}
    recorded |= {name: complex(made[name]) for name in ("alpha", "beta") if name in made}
    return Options.parse(recorded | {name: value for name, value in given.items() if value is not None})


def verify_result(
    a: object, b: object, c: object, made: Provenance, runtime: Runtime, options: Options
) -> Verification:
    left, right, shape, _ = open_operands(a, b, options, FLOAT64)
    result = as_result(open_matrix(c), shape, "C")
    if made.get("addend") and options.addend is None:
        raise InputError(f"{result.name} was made with an addend: give it here too")
    summed = as_dtype(made["summed_in"]) if made else widened(result.dtype)
    longest_sum = made.get("longest_sum", Rounding.assumed_sum(left.sides[1]))
    rounding = Rounding(summed, options.precision, options.strassen, longest_sum)
    claim = Claim(
        left,
        right,
        rounding,
        options.alpha,
        options.beta,
        addend_of(options, shape),
        reference_for(options.metric),
    )
    sources = {
        id(matrix.view): matrix.view for matrix in (left, right, result, claim.addend) if matrix
    }.values()
    prepare_sources(sources, runtime.budget.total_bytes)
    return check_product(
        claim, result, runtime.budget.total_bytes - sum(resident_bytes(source) for source in sources)
    )
