"""Attach the code of a user's own input generators to the tensors that name them."""

import ast
from collections.abc import Mapping
from dataclasses import replace

from kernelmut.errors import InputError
from kernelmut.substrate import Substrate, Tensor
from kernelmut.support import syntax


def with_generator_code(substrate: Substrate, module: ast.Module, place: str) -> Substrate:
    """The substrate, with `generator_code` set from the declaring module. `place` starts an error message.

    The code then travels to every worker with the schema, and is part of each result's key.
    """

    def completed(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: _completed(tensor, module, place) for name, tensor in tensors.items()}

    backward = substrate.backward
    if not any(tensor.generator for tensor in substrate.tensors_for(backward=bool(backward)).values()):
        return substrate
    backward = backward and replace(backward, upstream=completed(backward.upstream))
    return replace(substrate, tensors=completed(substrate.tensors), backward=backward)


def _completed(tensor: Tensor, module: ast.Module, place: str) -> Tensor:
    if not tensor.generator:
        return tensor
    if not (statements := syntax.statements_in_play(module, [tensor.generator])):
        raise InputError(f"{place}: the file does not define {tensor.generator!r}")
    return replace(tensor, generator_code="\n".join(map(ast.unparse, statements)))
