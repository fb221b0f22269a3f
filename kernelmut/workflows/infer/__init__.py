"""Infer a substrate's schema from one example call, by trials of the kernel against its reference."""
