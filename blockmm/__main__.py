"""Run the command line, as `python -m blockmm`."""

from blockmm.cli import main

if __name__ == "__main__":
    main()
