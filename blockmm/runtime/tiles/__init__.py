"""Compute a product tile by tile on this machine."""
