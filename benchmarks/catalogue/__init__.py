"""Thirty public Triton bugs, and the edits that put them back. See README.md."""
