"""Everything that uses PyTorch's private names. tests/test_contracts.py has a test for each of them."""
