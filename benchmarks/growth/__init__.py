"""Show how the cost of each function and each format grows when its input grows tenfold.

    python -m benchmarks.growth [JOB ...]

Every job does work in proportion to its input's rows, within one small `host_memory`. So its CPU time and its
bytes read should grow about tenfold at most, and its peak memory should stay within that budget.
"""
