"""Write the generators of an inferred schema, for tensors that no domain describes."""

import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from kernelmut.substrate import Tensor
from kernelmut.substrate.tensors import SAVED
from kernelmut.support.python_text import WIDTH
from kernelmut.worker.dtypes import dtype_name
from kernelmut.worker.related.roles import Derived, Role, Roles
from kernelmut.workflows.infer.draft import SHAPE

_LEAST_TELLING, _MOST_EXAMINED = 3, 2**26
_FRACTIONS = re.compile(r"uniform|coin|(^|_)(rand\w*|u|top_?ps?|min_?ps?)$", re.IGNORECASE)
"""The names of tensors that a kernel may rely on being below 1, if they are so in the example."""
_FROM_LENGTHS = {
    "counts": "lengths",
    "offsets": "[0, *lengths.cumsum(0).tolist()]",
    "starts": "lengths.cumsum(0) - lengths",
    "ends": "lengths.cumsum(0)",
    "segment ids": "[at for at, length in enumerate(lengths.tolist()) for _ in range(length)]",
    "positions": "[at for length in lengths.tolist() for at in range(length)]",
    "zeros": "0 * lengths",
}


def generated(function: str, x: torch.Tensor, *lines: str) -> Tensor:
    """A tensor of the dtype of `x`, whose generator has this name and body."""
    code = f"def {function}(sizes, tensors, rng):\n" + "".join(f"    {line}\n" for line in lines)
    return Tensor((), dtype=dtype_name(x.dtype), generator=function, generator_code=code)


def _written_out(values: object) -> str:
    indent = " " * 8
    text = textwrap.fill(str(values), WIDTH, initial_indent=indent, subsequent_indent=indent)
    return f"(\n{text}\n    )" if "\n" in text else text.strip()


def as_given(name: str, x: torch.Tensor) -> Tensor:
    """A tensor that always has the example's values."""
    return generated(f"example_{name}", x, f"return {_written_out(x.tolist())}")


def in_the_range_of(name: str, x: torch.Tensor) -> Tensor:
    """A tensor of random integers between the example's least and greatest.

    It has no 0 if the example has none, since it may be a divisor.
    """
    low, high = int(x.min()), int(x.max())
    draw = f"drawn = torch.randint({low}, {high + 1}, {SHAPE}, generator=rng)"
    result = f"drawn.masked_fill(drawn == 0, {high})" if low < 0 < high and x.all() else "drawn"
    return generated(f"codes_{name}", x, "import torch", draw, f"return {result}")


def one_of(name: str, choices: Sequence[torch.Tensor], chooser: str) -> Tensor:
    """A tensor that has the values which the index tensor `chooser` picks."""
    listed = _written_out([x.tolist() for x in choices])
    return generated(f"choose_{name}", choices[0], f'return {listed}[int(tensors["{chooser}"])]')


def computed(name: str, x: torch.Tensor, roles: Roles) -> Tensor:
    """A tensor that is computed from earlier ones, as its `Derived` role says."""

    def lengths(source: object) -> str:
        return f'tensors["{source}"]' + ".diff()" * (roles[str(source)][0] == "offsets")

    role = roles[name]
    assert isinstance(role, Derived)
    source = roles[role.source]
    assert isinstance(source, Role)
    if role.how == "same":
        lines = [f'return tensors["{role.source}"]']
    elif role.how == "prefix":
        lines = [f"return {lengths(role.source)} - {lengths(source.beside)}"]
    else:
        lines = [f"lengths = {lengths(role.source)}.long()", f"return {_FROM_LENGTHS[role.how]}"]
    return generated(f"compute_{name}", x, *lines)


def saved_in(file: Path, name: str, x: torch.Tensor) -> Tensor:
    """A tensor that always has the values which `file` holds under its name."""
    tensor = generated(
        f"{SAVED}{name}", x, "import torch", f'return torch.load({str(file)!r}, mmap=True)["{name}"]'
    )
    return replace(tensor, domain="mask", dtype=None) if x.dtype == torch.bool else tensor


def _strict_triangle(x: torch.Tensor) -> str | None:
    """The call that keeps all of a tensor's several values, if they lie to one side of the diagonal."""
    if x.dim() < 2 or min(x.shape[-2:]) < _LEAST_TELLING or x.count_nonzero() < _LEAST_TELLING:
        return None
    return "tril(-1)" if x.equal(x.tril(-1)) else "triu(1)" if x.equal(x.triu(1)) else None


def constrained_like(name: str, x: torch.Tensor) -> Tensor | None:
    """A tensor of floats that are never positive, as log decays are, or that keep another property of `x`.

    The others are fractions, rows of length 1, and a strict triangle. A kernel may rely on any of these.
    """
    if not x.is_floating_point() or x.itemsize == 1 or not _LEAST_TELLING <= x.numel() <= _MOST_EXAMINED:
        return None
    values = x.detach().float()
    low, high = float(values.min()), float(values.max())
    if -math.inf < low < 0 and high <= 0:
        draw = f"torch.empty({SHAPE}).uniform_({low:.4g}, {high:.4g}, generator=rng)"
    elif 0 <= low < high < 1 and _FRACTIONS.search(name):
        draw = f"torch.rand({SHAPE}, generator=rng)"
    elif low < high and (triangle := _strict_triangle(values)):
        draw = f"{float(values[values != 0].std()):.2g} * torch.randn({SHAPE}, generator=rng).{triangle}"
    elif x.shape[-1] >= _LEAST_TELLING and low < 0 and (values.norm(dim=-1) - 1).abs().max() < 0.01:
        draw = f"torch.nn.functional.normalize(torch.randn({SHAPE}, generator=rng), dim=-1)"
    else:
        return None
    return generated(f"draw_{name}", x, "import torch", f"return {draw}")
