"""What is left to compute, given the rectangles that are finished."""

from collections.abc import Iterable, Iterator

import numpy as np

from blockmm.planning.problem import Problem
from blockmm.util.geometry import Box, Tile


def _join_sideways(boxes: Iterable[Box]) -> list[Box]:
    joined: list[Box] = []
    for box in sorted(boxes, key=lambda box: (box.rows.start, box.rows.stop, box.columns.start)):
        if joined and joined[-1].rows == box.rows and joined[-1].columns.stop == box.columns.start:
            box = Box(box.rows, range(joined.pop().columns.start, box.columns.stop))
        joined.append(box)
    return joined


class Remainder:
    def __init__(self, finished: Iterable[Box]) -> None:
        # Tiles finish more or less in order, so that even a million join into a few rectangles.
        self._finished = [box.T for box in _join_sideways(box.T for box in _join_sideways(finished))]
        bounds = [
            (box.rows.start, box.rows.stop, box.columns.start, box.columns.stop) for box in self._finished
        ]
        self._bounds = np.array(bounds, np.int64).reshape(-1, 4).T

    def finished_in(self, box: Box) -> list[Box]:
        top, bottom, left, right = self._bounds
        rows, columns = box
        touches = (top < rows.stop) & (bottom > rows.start) & (left < columns.stop) & (right > columns.start)
        return [self._finished[index] for index in np.flatnonzero(touches)]

    def of(self, box: Box) -> list[Box]:
        parts = [box] if box.area else []
        for finished in self.finished_in(box):
            parts = [rest for part in parts for rest in part.without(finished)]
        return parts

    def tiles(self, tiles: Iterable[Tile], problem: Problem) -> Iterator[Tile]:
        for tile in tiles:
            yield from filter(problem.work, (Tile(*box, tile.depth) for box in self.of(tile.box)))
