"""What the public functions return. Nothing here needs torch."""
