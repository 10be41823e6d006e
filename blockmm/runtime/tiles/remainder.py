"""Work out what is left to compute of C, given the rectangles that earlier runs finished."""

from collections.abc import Iterable, Iterator

import numpy as np

from blockmm.planning.problem import Problem
from blockmm.util.geometry import Box, Tile


class Remainder:
    """The part of C that lies outside some finished rectangles."""

    def __init__(self, finished: Iterable[Box]) -> None:
        """Join the rectangles side by side, and then, by transposing them, one above another."""
        # Tiles finish more or less in order, so even a million of them join into a few rectangles.
        joined_across = _join_sideways(finished)
        self._finished = [box.T for box in _join_sideways(box.T for box in joined_across)]
        edges = [(rows.start, rows.stop, columns.start, columns.stop) for rows, columns in self._finished]
        self._edges = np.array(edges, np.int64).reshape(-1, 4).T

    def finished_in(self, box: Box) -> list[Box]:
        """Return the finished rectangles that overlap `box`, without cutting them to it."""
        top, bottom, left, right = self._edges
        rows, columns = box
        overlaps = (top < rows.stop) & (bottom > rows.start) & (left < columns.stop) & (right > columns.start)
        return [self._finished[index] for index in np.flatnonzero(overlaps)]

    def of(self, box: Box) -> list[Box]:
        """Return disjoint rectangles that cover what is left of `box`."""
        parts = [box] if box.area else []
        for finished in self.finished_in(box):
            parts = [rest for part in parts for rest in part.without(finished)]
        return parts

    def tiles(self, tiles: Iterable[Tile], problem: Problem) -> Iterator[Tile]:
        """Yield what is left of each tile, except for parts in which the problem computes no entry.

        A tile is a rectangle of C with a range of the inner dimension. Of a symmetric C, only the upper
        triangle may be computed, so parts below the diagonal have no work.
        """
        for tile in tiles:
            for box in self.of(tile.box):
                if problem.work(part := Tile(*box, tile.depth)):
                    yield part


def _join_sideways(boxes: Iterable[Box]) -> list[Box]:
    """Merge rectangles that have the same rows and lie side by side."""
    joined: list[Box] = []
    for box in sorted(boxes, key=lambda box: (box.rows.start, box.rows.stop, box.columns.start)):
        if joined and joined[-1].rows == box.rows and joined[-1].columns.stop == box.columns.start:
            joined[-1] = Box(box.rows, range(joined[-1].columns.start, box.columns.stop))
        else:
            joined.append(box)
    return joined
