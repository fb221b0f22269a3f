"""Hidden tests in the format of KernelBench-Verified, chosen from measured margins."""
