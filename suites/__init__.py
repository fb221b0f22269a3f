"""The suites synthesised from the shipped kill matrix."""
