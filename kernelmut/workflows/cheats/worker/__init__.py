"""The part of `cheats` that runs in a worker."""
