"""Where a product runs: budgets, devices, and the pipeline of readers and lanes."""
