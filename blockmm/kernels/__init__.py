"""Arithmetic on tensors: products, precisions, Strassen, emulation and integers."""
