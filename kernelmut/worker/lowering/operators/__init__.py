"""Adapters that express PyTorch operators as calls of bundled substrates. Every module here is imported."""
