"""The part of `referee` that runs in a worker."""
