"""The lazy `Matrix`: a rectangle of a source, with transforms and labels."""
