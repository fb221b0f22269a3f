"""Whether a problem in KernelBench's format can be judged at all, and what else passes its check."""
