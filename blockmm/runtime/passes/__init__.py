"""Multiply one matrix by many thin blocks, band by band, on this machine."""
