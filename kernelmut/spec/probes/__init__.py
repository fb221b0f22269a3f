"""Probes: readable recipes for inputs, and the tensors drawn from them."""
