"""Checks of a whole result against its inputs."""
