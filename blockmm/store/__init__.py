"""Stores results so that each is either whole or plainly unfinished, and so that finished work is kept.

Start with `writer.py`, which holds the life cycle of anything stored. Beneath it, a `ResultStore` (a folder
or a bucket) holds files, and a `Destination` (zarr, .npy or memory) lays arrays out in them.
"""
