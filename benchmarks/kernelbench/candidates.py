"""A program as a KernelBench candidate: one file with its Triton code and a `ModelNew`."""

import ast
from typing import NamedTuple

from kernelmut.spec.targets.target import Target
from kernelmut.support import syntax


class Signature(NamedTuple):
    """How KernelBench builds and calls a problem's model, and how that reaches our launcher."""

    inputs: str
    launch: str
    constructor: str = ""
    layer: str = ""
    """The reference's layer, kept only for its weights: after the same seed, it makes the same draws."""


_MATMUL = Signature("A, B", "A, B")
SIGNATURES = {
    "L1/1": _MATMUL,
    "L1/2": _MATMUL,
    "L1/8": _MATMUL,
    "L1/40": Signature(
        "x",
        "x, self.layer.weight, self.layer.bias, eps=self.layer.eps",
        "normalized_shape",
        "LayerNorm(normalized_shape)",
    ),
    "L1/50": Signature(
        "x",
        "x, self.layer.weight, self.layer.bias, stride=4, padding=2",
        "num_classes",
        "Conv2d(3, 96, 11)",
    ),
    "L1/62": Signature(
        "x",
        "x, self.layer.weight, stride=1, padding=0",
        "in_channels, out_channels, kernel_size",
        "Conv2d(in_channels, out_channels, kernel_size, bias=False)",
    ),
    "L1/88": Signature("x", "x"),
}


def launcher_statements(target: Target, source: str) -> list[ast.stmt]:
    return syntax.statements_in_play(syntax.parse(source, target.path.name), [target.substrate.launcher])


def candidate_source(target: Target, source: str) -> str:
    """`source` is the target's file or a mutant of it. All that its launcher does not use is left out."""
    lines = source.splitlines()
    parts = []
    for statement in launcher_statements(target, source):
        first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
        text = "\n".join(lines[first - 1 : statement.end_lineno])
        parts.append(f"\n\n{text}" if isinstance(statement, ast.FunctionDef) else text)
    return "\n".join([*parts, "\n", *_model_lines(target), ""])


def _model_lines(target: Target) -> list[str]:
    signature = SIGNATURES[target.id]
    constructor = [
        f"    def __init__(self, {signature.constructor}):",
        "        super().__init__()",
        f"        self.layer = torch.nn.{signature.layer}",
        "",
    ]
    return [
        "class ModelNew(torch.nn.Module):",
        *(constructor if signature.layer else []),
        f"    def forward(self, {signature.inputs}):",
        f"        return {target.substrate.launcher}({signature.launch})",
    ]
