"""Benchmarks, each run with `python -m`. docs/performance.md gives their method and current figures.

- `comparisons` times blockmm and other tools on this machine.
- `growth` shows how each function's and each format's costs grow with its input.
- `simulations` runs blockmm at full size on simulated GPUs.
- `gpu` is the check for a machine with real GPUs.

Beside them, `inputs` writes matrices, `trial` times and checks one run, and `timeline` draws a trace.
"""
