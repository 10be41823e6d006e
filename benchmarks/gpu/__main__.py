"""Check blockmm on this machine's GPUs."""

from benchmarks.gpu.check import main

if __name__ == "__main__":
    main()
