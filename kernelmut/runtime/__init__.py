"""The parent's side of running code: worker processes, their pool, and the jobs that they are sent."""
