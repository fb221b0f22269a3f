"""Guarded execution: running code under test where its stray writes are seen and undone."""
