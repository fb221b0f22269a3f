"""The records with which a file declares a substrate."""

from kernelmut.substrate.schema import Backward, Dim, Official, Problem, Substrate, Tensor

__all__ = ["Backward", "Dim", "Official", "Problem", "Substrate", "Tensor"]
