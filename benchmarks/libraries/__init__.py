"""Run `mutate` over whole libraries, and check every mutant. See README.md."""
