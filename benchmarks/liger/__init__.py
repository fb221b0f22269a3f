"""Audit four of Liger-Kernel's operators with its own tests. See README.md."""
