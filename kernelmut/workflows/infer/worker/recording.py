"""Run the user's example with a recorder in the function's place, to learn the arguments that it passes."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self
from unittest import mock

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelmut.errors import InputError
from kernelmut.substrate.calls import MODULE_SETTINGS, Arguments, Construction
from kernelmut.worker.programs.user_functions import UserFunction
from kernelmut.worker.torch_compat.cuda_emulation import emulate_cuda

_MOST_DRAWN = 2**26
_SETTING_OF = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float32: "float"}


class _Recorder:
    """Stands for the function or class, and for whatever calling it returns."""

    def __init__(self, calls: list["_Recorder"], arguments: Arguments, parent: "_Recorder | None") -> None:
        self._calls, self.arguments, self.parent, self.settings = calls, arguments, parent, list[str]()

    def __call__(self, /, *args: Any, **kwargs: Any) -> "_Recorder":
        self._calls.append(_Recorder(self._calls, Arguments(list(args), kwargs), self))
        return self._calls[-1]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in (*MODULE_SETTINGS, "to", "cuda"):
            return functools.partial(self._set, name)
        # The method's name is part of the function's, as in `file.py:Class.method`.
        return self.__call__

    def _set(self, name: str, /, *args: Any, **kwargs: Any) -> Self:
        given = [*args, *kwargs.values()]
        self.settings += [_SETTING_OF[each] for each in given if isinstance(each, torch.dtype)]
        if name in MODULE_SETTINGS:
            self.settings.append("eval" if name == "train" and given == [False] else name)
        return self


def record_example(
    example: str, launcher: UserFunction, reference: UserFunction | None
) -> tuple[Arguments, Construction | None]:
    """The arguments of the example's call, and how it first builds a module, as `f(64)(x)` does.

    The example may use the names that the reference's and the launcher's files define.
    """

    def run(**replaced: Any) -> list[_Recorder]:
        calls: list[_Recorder] = []
        recorder, cpu = _Recorder(calls, Arguments([], {}), None), torch.device("cpu")
        scope = {**launcher.namespace, **(reference.namespace if reference else {})}
        scope |= {"torch": torch, "math": math, "TensorDescriptor": TensorDescriptor}
        torch.manual_seed(0)
        # `torch.empty` gives zeros here, or the inferred schema would depend on leftover memory.
        steady = mock.patch.multiple(torch, empty=torch.zeros, empty_like=torch.zeros_like, **replaced)
        with launcher.context(cpu), steady, emulate_cuda(cpu), torch.enable_grad():
            code = compile(example.strip(), "<example>", "exec", dont_inherit=True)
            exec(code, scope | {"f": recorder, launcher.name: recorder})
        return calls

    try:
        calls = run(rand=_repeating(torch.rand), randn=_repeating(torch.randn))
    except RuntimeError:
        # A repeated slice cannot be written to, or viewed in another shape.
        calls = run()
    match calls:
        case [call]:
            return call.arguments, None
        case [built, call] if call.parent is built:
            return call.arguments, Construction(built.arguments, built.settings)
    raise InputError(
        f"the example must call f once, as in f(torch.randn(64, 1000)), not {len(calls)} times. A module is"
        " built and then called, as in f(1000)(torch.randn(64, 1000))"
    )


def is_strided(x: torch.Tensor) -> bool:
    """Whether the example's tensor is not contiguous. A very large one is only a repeated slice."""
    return not x.is_contiguous() and x.numel() <= _MOST_DRAWN


def _repeating(draw: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap a random draw, so that a tensor of gigabytes repeats one slice and takes little memory."""

    def repeated(*size: Any, **kwargs: Any) -> torch.Tensor:
        shape = list(size[0] if len(size) == 1 and not isinstance(size[0], int) else size)
        if math.prod(shape) <= _MOST_DRAWN:
            return draw(*size, **kwargs)
        part = list(shape)
        for axis in range(len(shape) - 1):
            part[axis] = 1 if math.prod(part) > _MOST_DRAWN else part[axis]
        return draw(part, **kwargs).expand(shape)

    return repeated
