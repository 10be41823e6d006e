"""Find on a CPU the few entries of a matrix that reach their cutoffs, in as few passes as NumPy allows."""

from collections.abc import Iterator

import numpy as np

from blockmm.kernels.tensors import bands
from blockmm.util.dtypes import Array
from blockmm.util.geometry import round_up

_MARKS_PER_WORD = 8
_LEAST_BUFFER_ENTRIES = 16


class Marks:
    """Marks each entry with a byte, and then passes over eight of those at a time, as one *word*."""

    def __init__(self, scores: Array, cutoffs: Array, nan_passes: bool = False) -> None:
        """Compare `scores`, which are best stored by rows, with `cutoffs`, which are broadcast to them."""
        # NaN fails every comparison. If it is to pass, the entries that fail are marked instead.
        compare, failed = (np.less, True) if nan_passes else (np.greater_equal, False)
        marks = np.empty(round_up(scores.size, _MARKS_PER_WORD), bool)
        marks[scores.size :] = failed
        with np.errstate():
            # With a buffer that holds several rows, NumPy would copy the cutoffs once for each entry.
            np.setbufsize(_LEAST_BUFFER_ENTRIES)
            compare(scores, cutoffs, out=marks[: scores.size].reshape(scores.shape))
        words = marks.view(np.uint64)
        all_failed = int.from_bytes(bytes([failed] * _MARKS_PER_WORD))
        self._words = (words != all_failed).nonzero()[0]  # the numbers of those in which an entry passes
        self._passes = words.take(self._words).view(bool)
        if nan_passes:
            np.logical_not(self._passes, out=self._passes)
        self.count = int(np.count_nonzero(self._passes))

    def positions(self, max_count: int) -> Iterator[Array]:
        """Yield the ascending flat positions of the entries that pass, at most `max_count` at a time."""
        if not self.count:
            return
        length = len(self._passes)
        for part in bands(length, max_count if self.count > max_count else length):
            places = self._passes[part].nonzero()[0] + part.start
            words = places // _MARKS_PER_WORD
            yield places + (self._words.take(words) - words) * _MARKS_PER_WORD


def rows_and_columns(positions: Array, width: int) -> tuple[Array, Array]:
    """Return what `divmod` does in a third of its time, since only the division is vectorised."""
    rows = positions // width
    return rows, positions - rows * width
