"""Run exported hidden tests through the loader and the check of a KernelBench-Verified checkout."""
