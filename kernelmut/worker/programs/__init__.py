"""Loading the code under test, and its mutants, into a worker."""
