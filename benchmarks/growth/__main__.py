"""Run the benchmark of growth."""

from benchmarks.growth.runner import main

if __name__ == "__main__":
    main()
