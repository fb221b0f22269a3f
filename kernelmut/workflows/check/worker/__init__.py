"""The side of a check that runs in a worker, with torch and Triton."""
