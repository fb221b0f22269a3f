"""Measure how good a correctness check for GPU kernels is. The public functions are in `kernelmut.api`."""

__version__ = "0.1.0"
