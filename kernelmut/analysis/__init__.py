"""Results computed from a stored kill matrix. Nothing here starts a worker."""
