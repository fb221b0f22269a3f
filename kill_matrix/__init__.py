"""The shipped kill matrix."""
