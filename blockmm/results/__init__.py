"""Define what the public functions return. Nothing here needs torch."""
