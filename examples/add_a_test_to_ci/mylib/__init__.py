from .ops import leaky_relu

__all__ = ["leaky_relu"]
