"""Checkers described as data: benchmark protocols, and suites of probes."""
