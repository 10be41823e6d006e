"""Multiply dense matrices too large for a GPU or for RAM, file to file."""

__version__ = "0.1.0"
