"""PyTorch models as targets: their files, and what lowering made of them. Nothing here needs torch."""
