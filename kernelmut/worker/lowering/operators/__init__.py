"""How each PyTorch operator is put in terms of bundled substrates. Every module here is imported."""
