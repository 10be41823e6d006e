"""Arithmetic on tensors: products, precisions, Strassen, integers and selection."""
