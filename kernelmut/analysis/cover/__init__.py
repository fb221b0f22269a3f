"""Choose the few probes that catch the most faults."""
