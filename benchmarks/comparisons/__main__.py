"""Compare blockmm with other tools on the fixed cases."""

from benchmarks.comparisons.runner import main

if __name__ == "__main__":
    main()
