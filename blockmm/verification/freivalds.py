"""Check every entry of a product in O(n²), by Freivalds' method, and say where it is wrong.

`row_check.py` compares C·X with A·(B·X) for a few random vectors X, which judges each row of C. This module
runs that check, again on suspect columns if need be, and on the transposes to find the wrong columns.
"""

import numpy as np

from blockmm.errors import BudgetError, VerificationError
from blockmm.matrix.matrix import Matrix
from blockmm.util.units import format_bytes
from blockmm.verification.claim import Claim
from blockmm.verification.reader import Reader
from blockmm.verification.report import Verification, name_lines
from blockmm.verification.row_check import MIN_VECTORS, RowCheck, vector_bytes


def least_memory(claim: Claim, c: Matrix) -> int:
    """Return the smallest budget with which `check_product` works."""
    # The vectors and one decoded chunk get half of the memory. Blocks and bands of rows get the rest.
    # The constant is a margin for the smallest blocks.
    least = 2 * (vector_bytes(claim, MIN_VECTORS) + Reader(claim, 0, c).chunk_bytes + 8192)
    if claim.score_check:
        # Other scores are checked as a plain product of matrices that are derived from the inputs. Those
        # need more memory to read, for which half as much again is allowed, and hold some of their own.
        least += least // 2 + claim.score_check.held_bytes(claim)
    return least


def check_product(claim: Claim, c: Matrix, memory: int) -> Verification:
    """Check a whole result within `memory`, and raise `VerificationError` with the lines that are wrong."""
    least = least_memory(claim, c)
    if memory < least:
        raise BudgetError(
            "host_memory is too small to verify: "
            f"the least that works is {format_bytes(least, at_least=True)}"
        )
    with np.errstate(all="ignore"):
        if claim.score_check:
            # A result that holds other scores than dot products is first restated as a plain product.
            memory -= claim.score_check.held_bytes(claim)
            claim, c = claim.score_check.as_product(claim, c, memory)
        findings = RowCheck(claim, c, memory).run()
        rows = findings.wrong_rows

        # A lost chunk reads as zeros, and in a wide row it could hide in the rounding of all the rest.
        # So the columns that have zeros are checked again by themselves, if they are few.
        suspects = findings.columns_with_zeros
        if not rows and 0 < np.count_nonzero(suspects) <= len(suspects) // 2:
            rows = RowCheck(claim, c, memory, only_columns=suspects).run().wrong_rows
        if not rows:
            return findings.report

        # The wrong columns are the wrong rows of the transpose. Only the wrong rows need to be included.
        is_wrong_row = np.zeros(c.sides[0], bool)
        is_wrong_row[list(rows)] = True
        columns = RowCheck(claim.T, c.T, memory, only_columns=is_wrong_row).run().wrong_rows
    and_columns = f" and columns {name_lines(columns)}" if columns else ""
    raise VerificationError(
        f"{c.name} is not the product: it is wrong in rows {name_lines(rows)}{and_columns}", rows, columns
    )
