"""Whole runs: plan, journal, run, publish. Also verification, chains and the Dask driver."""
