"""The memory that code under test runs in: the guarded arena, poisoned allocations and limits."""
