"""What becomes of the sums. One file for each form of result."""
