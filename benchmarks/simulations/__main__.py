"""Simulate products on GPUs."""

from benchmarks.simulations.matmul import main

if __name__ == "__main__":
    main()
