"""Score an existing pytest suite. Only `inside/` runs in the suite's own interpreter."""
