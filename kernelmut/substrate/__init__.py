"""The records with which a file declares a substrate."""

from kernelmut.substrate.schema import Dim, Official, Problem, Substrate, Tensor

__all__ = ["Dim", "Official", "Problem", "Substrate", "Tensor"]
