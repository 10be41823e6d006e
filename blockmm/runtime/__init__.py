"""Run products on this machine: choose its devices, and drive the readers and lanes that do the work."""
