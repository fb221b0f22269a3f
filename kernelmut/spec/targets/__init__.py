"""The problems that a user names, read from their files without running them."""
