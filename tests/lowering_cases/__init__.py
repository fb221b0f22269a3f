"""Functions of tensors that must give PyTorch's answer when lowered. Each module here has a dict `CASES`."""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Case(NamedTuple):
    function: Callable
    shapes: Sequence[Sequence[int]]
    """Of its arguments, which are drawn from N(0, 1)."""
    calls: Sequence[str]
    """The substrates that it is lowered to, in order."""


def all_cases():
    modules = (each.name for each in pkgutil.iter_modules(__path__) if each.name != "__main__")
    return {
        f"{module}/{name}": case
        for module in modules
        for name, case in importlib.import_module(f"{__name__}.{module}").CASES.items()
    }
