"""Products that are never stored: the source that stands for one, and how it is taken apart to be fused."""
