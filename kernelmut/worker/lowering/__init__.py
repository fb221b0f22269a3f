"""Run a PyTorch model on the bundled Triton kernels. Only workers import this package.

The forward pass is recorded on the meta device as a tape of ATen operators. An adapter in `operators/` puts
each in terms of a bundled substrate, and one with no adapter stays in PyTorch. What an adapter launches must
not depend on the sizes that a probe varies, since a call is named by its place, as in `linear.2`.

The lowered model is compared with the model itself, so a bad recording shows as a wrong original. Dropout,
`rand` and `randn` get the same numbers on both sides, and other samplers are refused.
"""
