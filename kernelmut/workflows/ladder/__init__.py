"""The knowledge ladder: what a writer of tests gains from knowing the faults."""
