"""The executor: worker processes that compile mutants, and run them where they can do no harm."""
