"""Dask as a second runtime, whose workers each hold a local one."""
