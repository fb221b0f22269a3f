"""The `check` command: one candidate against one reference, judged by the fp64 oracle."""
