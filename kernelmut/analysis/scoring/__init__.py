"""Score checkers against a kill matrix."""
