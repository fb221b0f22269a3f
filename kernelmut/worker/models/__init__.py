"""Building and calling a model from a problem file in KernelBench's format."""
