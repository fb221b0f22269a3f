"""Tests as files: `hidden_*` for KernelBench-Verified's harness, and `pytest_*` for pytest."""
