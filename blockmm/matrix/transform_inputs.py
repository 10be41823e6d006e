"""Cut a matrix between two of its transforms, so that what comes before can be read from a staged copy."""

import copy
from dataclasses import replace

from blockmm.matrix.matrix import Matrix
from blockmm.matrix.selection import Selection
from blockmm.matrix.source import Source
from blockmm.matrix.view import view_of


def input_of_transform(matrix: Matrix, number: int) -> Source:
    """Return the entries that enter `matrix.transforms[number]`. One past the last gives the whole view."""
    if number == len(matrix.transforms):
        return matrix.view
    domain = matrix.transforms[number].domain
    return view_of(matrix.source, domain, matrix.transforms[:number], matrix.subsets[:number])


def with_input_of_transform(matrix: Matrix, number: int, source: Source) -> Matrix:
    """Return the same matrix, read from a copy of `input_of_transform(matrix, number)`."""
    selection = Selection.of(source.shape)
    transforms = tuple(map(copy.copy, matrix.transforms[number:]))
    subsets = matrix.subsets[number:]
    # A domain is in the source's positions, so each must now be counted within the copy.
    for transform, subset in zip(transforms, subsets, strict=True):
        transform.domain = selection
        selection = selection.pick(subset)
    rows, columns = selection
    return replace(matrix, source=source, rows=rows, columns=columns, transforms=transforms, subsets=subsets)
