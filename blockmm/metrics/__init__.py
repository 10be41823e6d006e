"""How a pair of vectors is scored: by their dot product, their cosine or correlation, or their distance."""
