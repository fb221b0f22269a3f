"""The command line: a thin layer over `kernelmut.api`."""
