"""Benchmarks. docs/performance.md gives their method and current figures."""
