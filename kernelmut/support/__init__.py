"""General helpers for files, text, hashes and limits, which know nothing of kernels."""
