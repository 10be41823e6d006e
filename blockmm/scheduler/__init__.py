"""Run given tiles of a job. It neither creates nor publishes a result."""
