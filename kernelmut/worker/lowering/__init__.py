"""Run a PyTorch model on the bundled Triton kernels. Only workers import this package.

The forward pass is recorded on the meta device as a tape of ATen operators. An adapter in `operators/` puts
each in terms of a bundled substrate, and one with no adapter stays in PyTorch. What an adapter launches must
not depend on the sizes that a probe varies, since a call is known by its substrate and its count.

The reference of a lowered model is the model itself, so the validity gate checks the recording too. Dropout,
`rand` and `randn` get the same numbers on both sides, and other samplers are refused. Only the mutated call
runs in the arena, on copies of its arguments. A call that returns another shape ends the run.
"""
