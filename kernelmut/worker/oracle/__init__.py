"""The oracle: how far from the fp64 answer a correct implementation may be."""
