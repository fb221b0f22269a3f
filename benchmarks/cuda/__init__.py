"""Measurements of CUDA C++: the published study repeated, cheap builds against full ones, and speed."""
