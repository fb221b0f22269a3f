"""Whole-solution tricks, run against protocols in their own order of calls."""
