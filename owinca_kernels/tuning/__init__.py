"""Verifies and times the kernels on the device that runs them. `autotune.py` is the entry point."""
