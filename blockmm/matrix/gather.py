"""Read any selection of rows and columns from a source, which need only be able to read rectangles."""

import numpy as np

from blockmm.matrix.capabilities import Selective
from blockmm.matrix.selection import Selection, as_array
from blockmm.matrix.source import Source
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box


def read_selection(source: Source, selection: Selection, into: Array) -> None:
    """Fill `into` with the selected entries of a source."""
    if box := selection.box:
        source.read(box, into)
    elif isinstance(source, Selective):
        source.read_selection(selection, into)
    elif selection.area:
        rows, columns = map(as_array, selection)
        span = Box(range(rows.min(), rows.max() + 1), range(columns.min(), columns.max() + 1))
        for piece in source.layout.pieces(span, selection.area):
            own_rows = np.flatnonzero((rows >= piece.rows.start) & (rows < piece.rows.stop))
            own_columns = np.flatnonzero((columns >= piece.columns.start) & (columns < piece.columns.stop))
            if len(own_rows) and len(own_columns):
                values = np.empty(piece.shape, source.dtype)
                source.read(piece, values)
                wanted = np.ix_(rows[own_rows] - piece.rows.start, columns[own_columns] - piece.columns.start)
                into[np.ix_(own_rows, own_columns)] = values[wanted]
