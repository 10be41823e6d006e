"""Describe operands lazily. A `Matrix` is a rectangle of a `Source`, with transforms and labels.

Start with `matrix.py` and `source.py`. The sources for particular formats are in `blockmm.formats`.
"""
