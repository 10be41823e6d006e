"""Time blockmm and other tools on the same jobs, on this machine.

    python -m benchmarks.comparisons            the fixed cases of `cases.py`, against their targets
    python -m benchmarks.comparisons.sweep      random shapes and budgets, against NumPy
    python -m benchmarks.comparisons.accuracy   the error of each precision

A *contender* is a function that does a case's job once, and times and checks it through its `Trial`. They are
in `ours`, `peers`, `neighbours`, `solvers`, `formats` and `gpu_ceilings`. Each imports its libraries itself,
before its time starts, so that no process holds the memory or the threads of another contender's libraries.
"""
