"""Writes docs/results.md and benchmarks/README.md, from the shipped matrix and benchmarks/results/."""
