"""Run a PyTorch model on the bundled Triton kernels. Only workers import this package.

The forward pass is recorded on the meta device as a tape of ATen operators. A tape is a flat list of steps.
An adapter in `operators/` replaces an operator with calls of bundled substrates, and an operator with no
adapter stays in PyTorch. An adapter's choice of kernels must not depend on the sizes that a probe varies,
since a call is named by its position, as in `linear.2`.

The lowered model is compared with the model itself, so a bad recording shows as a wrong original. Dropout,
`rand` and `randn` get the same numbers on both sides, and other samplers are refused.
"""
