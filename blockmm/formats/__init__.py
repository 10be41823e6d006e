"""Read a rectangle of a matrix into a given buffer; one file a format."""
