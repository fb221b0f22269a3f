"""Run `mutate` over whole libraries, and check every mutant. See docs/real-code.md."""
