"""Audit four of Liger-Kernel's operators with its own tests. See docs/pytest.md."""
