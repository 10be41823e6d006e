"""Checks of a result against its inputs: of all of it by Freivalds' method, or of a sample of its entries."""
