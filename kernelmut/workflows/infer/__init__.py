"""Infer a substrate's schema from one example call, by trials of the kernel against its reference.

A worker makes 30 to 100 small trials in guarded memory. They find the dimensions and their legal sizes, the
tiles, each tensor's domain, the summed axes, the written arguments, the precision, and whether half types,
strides and gradients work. Whatever cannot be varied stays as the example has it.

Nobody has declared which inputs are legal, so an input on which the kernel raises is left out of the schema.
An input on which the kernel is silently wrong is left out too, and is reported as a suspected bug.
"""
