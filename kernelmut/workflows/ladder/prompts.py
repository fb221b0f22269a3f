"""The prompts. Each rung adds one section to the prompt of the rung below, and differs in nothing else."""

import ast
from collections.abc import Sequence

from kernelmut.matrix.rows import MutantRow
from kernelmut.spec.targets.target import Target
from kernelmut.substrate import Tensor
from kernelmut.substrate.sizes import substituted
from kernelmut.support import syntax
from kernelmut.workflows.ladder.recipes import (
    DISTRIBUTIONS,
    LARGEST_MAGNITUDE,
    most_bulk,
    offered_distributions,
    size_range,
    size_rules,
)

_FAMILIES = """\
Faults come in six families:
- arithmetic: a swapped operator, or a dropped term, factor or sign. Values of 0 or 1 can hide it.
- indexing: a wrong stride, axis, extent or offset. Equal sizes, a single tile and alike values hide it.
- semantic: a dropped clamp, case or rescaling, a wrong initial value or threshold, a flipped tie. \
It may need negative values, values all of one sign, ties, or weights other than the initial ones.
- boundary: a dropped or shifted mask, a skipped first or last step, a wrong fill for masked lanes. \
Sizes that are multiples of the tile hide it.
- synchronization: a lost atomic update or barrier, or an unset buffer. It needs many programs at work.
- precision: a half-precision step, a short constant, a lost epsilon or a lost shift by the maximum. \
It may need tiny values, large ones, or a large offset.

An input is discarded if correct fp32 code is itself inaccurate on it. Scales from 1e-3 to 1e5 are \
generally safe, and so are offsets up to 200 times the scale. A larger offset, or a constant tensor, \
can make a normalisation ill-conditioned."""
_DOMAINS = {
    "real": "",
    "positive": ", made positive",
    "sign": ", random signs that a recipe leaves out",
    "index": ", random indices that a recipe leaves out",
    "mask": ", random booleans that a recipe leaves out",
    "zero": ", zeros that a recipe leaves out",
    **{kind: f", random {kind} that a recipe leaves out" for kind in ("offsets", "lengths", "counts")},
    "code": ", random quantised codes that a recipe leaves out",
}
_STRUCTURES = {
    None: "",
    "upper": ", then set to zero below the diagonal",
    "lower": ", then set to zero above the diagonal",
    "symmetric": ", then averaged with its transpose",
    "softmax": ", then replaced by its softmax along the last axis",
    "sorted": ", sorted along the last axis",
}


def prompts_for(target: Target, inputs: int, shown: Sequence[MutantRow]) -> dict[str, str]:
    """The prompt of each rung. Their common part comes first, for servers that cache a prefix."""
    generic = [_job(target), _recipes(target)]
    sections = {"R1": generic, "R2": [*generic, _FAMILIES], "R3": [*generic, _FAMILIES, _mutants(shown)]}
    return {rung: "\n\n".join([*parts, _request(target, inputs)]) for rung, parts in sections.items()}


def _job(target: Target) -> str:
    substrate = target.substrate
    arguments = [*substrate.tensors, *(f"{name}={target.options[name]!r}" for name in substrate.options)]
    return (
        f"You are choosing test inputs for a GPU kernel. `{substrate.launcher}({', '.join(arguments)})` must"
        f" compute in fp32 what `{substrate.reference}` does. This code is correct:\n\n"
        f"```python\n{_code(target)}\n```\n\n"
        "Your inputs will test faulty versions of it. An input catches a fault if the output differs from"
        " the exact answer by more than rounding explains."
    )


def _code(target: Target) -> str:
    """A target's source without comments and docstrings, which tend to name the mistakes that it avoids."""
    module = syntax.parse(target.source, str(target.path))
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
            node.body = node.body[1:] or [ast.Pass()]
    in_play = syntax.statements_in_play(module, [target.substrate.launcher, target.substrate.reference])
    return "\n".join(map(ast.unparse, in_play))


def _recipes(target: Target) -> str:
    fixed = {name: value for name, value in target.options.items() if name not in target.substrate.dims}

    def tensor_line(name: str, tensor: Tensor) -> str:
        shape = ", ".join(substituted(size, fixed) for size in tensor.shape)
        weight = ", a weight" if tensor.initialiser else ""
        return f"- {name}: shape [{shape}]{weight}{_DOMAINS[tensor.domain]}{_STRUCTURES[tensor.structure]}"

    def size_line(name: str) -> str:
        return ", ".join(
            ["- {}: {} to {}".format(name, *size_range(target, name)), *size_rules(target, name)]
        )

    offered = {each for names in offered_distributions(target).values() for each in names}
    return "\n".join(
        [
            "An input is a recipe that gives sizes and values. The sizes:",
            *map(size_line, target.substrate.dims),
            f"Neither their product nor the tensors' elements in all may exceed {most_bulk(target)}."
            " The tensors:",
            *(tensor_line(name, tensor) for name, tensor in target.substrate.tensors.items()),
            f"An element is offset + scale * draw, with both numbers within {LARGEST_MAGNITUDE:g} of zero."
            " The distributions to draw from:",
            *(f"- {name}: {meaning}" for name, meaning in DISTRIBUTIONS.items() if name in offered),
        ]
    )


def _mutants(shown: Sequence[MutantRow]) -> str:
    def diff(mutant: MutantRow) -> str:
        removed = [f"- {line.strip()}" for line in (mutant.before or "").splitlines()]
        added = [f"+ {line.strip()}" for line in (mutant.after or "").splitlines()]
        return "\n".join([f"In {mutant.function or 'the constants'} ({mutant.family}):", *removed, *added])

    introduction = "Each of these edits is a real fault of this code. Your inputs are scored on other faults."
    return "\n\n".join([introduction, *map(diff, shown)])


def _request(target: Target, inputs: int) -> str:
    sizes = ", ".join(f'"{name}": INTEGER' for name in target.substrate.dims)
    values = ", ".join(
        f'"{name}": {{"distribution": NAME, "scale": NUMBER, "offset": NUMBER}}'
        for name in offered_distributions(target)
    )
    return (
        f"Choose the inputs that together catch the most faults. Give exactly {inputs}, as JSON of this form"
        f' with no other keys:\n{{"inputs": [{{"sizes": {{{sizes}}}, "values": {{{values}}}}}, ...]}}'
    )
