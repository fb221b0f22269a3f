"""Run a PyTorch model on the bundled Triton kernels. Only workers import this package."""
