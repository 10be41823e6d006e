"""The check for a machine with real GPUs: `python -m benchmarks.gpu`, which scripts/gpu_check.sh runs."""
