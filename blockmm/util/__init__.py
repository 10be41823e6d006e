"""Small helpers that know nothing of products: types, ranges, units and system calls."""
