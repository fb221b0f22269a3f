"""The part of schema inference that runs in a worker."""
