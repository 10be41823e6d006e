"""Add up arrays so that every bit of the total is the same in whatever order they arrive.

This is Demmel and Nguyen's binned summation. The exponents of float64 are divided into fixed *bins*. Each
term is cut into one whole-numbered *digit* for each bin, and whole numbers add up exactly, in any order. Only
the highest few bins that any term has reached are kept, and those do not depend on the order either.
"""

import numpy as np

from blockmm.util.dtypes import Array, DType

_BIN_BITS = 32  # With digits of this size, float64 adds up 2²² terms exactly.
_BIN_COUNT = 2048 // _BIN_BITS
# Multiplying by a bin's scale turns a number of that bin into one from 1/2 up to 2³¹.
_SCALES = np.ldexp(1.0, 1022 - _BIN_BITS * np.arange(_BIN_COUNT))
_PIECE_ENTRIES = 1 << 15  # are worked on at a time, so that the temporaries stay small and in the cache
_TEMPORARY_BYTES = 32  # for each of them


class ReproducibleSum:
    """The running total of matrices of a floating-point type. Each may cover only some of its rows."""

    def __init__(self, shape: tuple[int, int], dtype: DType) -> None:
        self._top_bins = np.zeros(shape, np.uint8)
        self._digits = np.zeros((_kept_bins(dtype), *shape))  # from the top bin down
        self._piece_rows = max(1, _PIECE_ENTRIES // max(1, shape[1]))

    @staticmethod
    def bytes_per_entry(dtype: DType) -> int:
        """Return the memory that each entry of a total takes."""
        return 8 * _kept_bins(dtype) + 1

    @staticmethod
    def adding_bytes(rows: int, width: int) -> int:
        """Return the temporary memory that adding terms of this shape takes."""
        return _TEMPORARY_BYTES * min(rows * width, max(width, _PIECE_ENTRIES))

    def add(self, first_row: int, terms: Array) -> None:
        """Add a matrix to as many rows of the total, from `first_row` on."""
        for top in range(0, len(terms), self._piece_rows):
            piece = np.array(terms[top : top + self._piece_rows], np.float64)
            rows = slice(first_row + top, first_row + top + len(piece))
            with np.errstate(all="ignore"):
                _add(piece, self._top_bins[rows], self._digits[:, rows])

    def total(self) -> Array:
        """Return the total so far, in float64."""
        with np.errstate(all="ignore"):
            total: Array = self._digits[-1]
            for digits in self._digits[-2::-1]:
                total = total / 2**_BIN_BITS + digits
            total /= _SCALES[self._top_bins]
        # Inf and NaN add up among the top digits as they should, but leave NaN in the others.
        np.copyto(total, self._digits[0], where=~np.isfinite(self._digits[0]))
        return total


def _kept_bins(dtype: DType) -> int:
    """Return how many bins keep all the bits of the largest term, even if the top one has next to none."""
    return 2 if np.finfo(dtype).nmant < _BIN_BITS else 3


def _add(terms: Array, top_bins: Array, digits: Array) -> None:
    """Add float64 terms, which are overwritten, to the digits, whose top bins are raised if need be."""
    # These are the six high bits of the exponent. Zero is in the lowest bin, and Inf and NaN in the highest.
    bins = (terms.view(np.int64) >> 57).astype(np.uint8) & (_BIN_COUNT - 1)
    # Where a term lies above the top bin, shift the digits down a bin at a time. The lowest drop out.
    for step in range(len(digits)):
        is_raised = bins > top_bins + step
        if not is_raised.any():
            break
        for lower in reversed(range(1, len(digits))):
            np.copyto(digits[lower], digits[lower - 1], where=is_raised)
        np.copyto(digits[0], 0, where=is_raised)
    np.maximum(top_bins, bins, out=top_bins)

    # Cut each term into whole digits from the top bin down, carrying the remainder to the next bin.
    terms *= _SCALES.take(top_bins)
    for totals in digits:
        digit = np.rint(terms)
        totals += digit
        terms -= digit
        terms *= 2**_BIN_BITS
