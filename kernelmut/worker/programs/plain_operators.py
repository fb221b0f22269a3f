"""Turn one program's `torch.library` custom operators into plain function calls.

A registered operator would have one definition for all mutants, and would hide its allocations from the
arena. On meta tensors it would also run its fake implementation, so no kernel would be compiled.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch


class PlainOperator:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function, self.default = function, self
        self._differentiable: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._differentiable is None or not torch.is_grad_enabled():
            return self._function(*args, **kwargs)
        bound = inspect.signature(self._function).bind(*args, **kwargs)
        bound.apply_defaults()
        return self._differentiable(bound.kwargs).apply(*bound.args)

    def register_autograd(self, backward: Any, /, *, setup_context: Any = None) -> None:
        def differentiable(keywords: dict[str, Any]) -> type:
            def forward(ctx: Any, *inputs: Any) -> Any:
                output = self._function(*inputs, **keywords)
                if setup_context:
                    further = {"keyword_only_inputs": keywords} if keywords else {}
                    setup_context(ctx=ctx, inputs=inputs, output=output, **further)
                return output

            methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
            return type("Operator", (torch.autograd.Function,), methods)

        self._differentiable = differentiable

    def register_fake(self, function: Any, /) -> Any:
        return function


class PlainOperators(dict[str, PlainOperator]):
    """One program's custom operators as plain functions, by names such as `library::operator`."""

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        def define(name: str, function: Any = None, /, **_: object) -> Any:
            if function is None:
                return functools.partial(define, name)
            self[name] = PlainOperator(function)
            publish(name)
            return self[name]

        def publish(name: str) -> None:
            library, _, own = name.partition("::")
            stack.enter_context(mock.patch.dict(vars(getattr(torch.ops, library)), {own: self[name]}))

        def register_autograd(operator: Any, backward: Any, /, *, setup_context: Any = None) -> None:
            self.get(operator, operator).register_autograd(backward, setup_context=setup_context)

        replaced: dict[str, Any] = {
            "custom_op": define,
            "triton_op": define,
            "wrap_triton": lambda kernel: kernel,
            "register_fake": lambda _, function=None, **__: function or (lambda later: later),
            "register_autograd": register_autograd,
        }
        # PyTorch imports some of its own modules lazily, and they must get the real functions.
        patches = {
            name: _unless_from_pytorch(getattr(torch.library, name), own) for name, own in replaced.items()
        }
        with contextlib.ExitStack() as stack, mock.patch.multiple(torch.library, **patches):
            for name in self:
                publish(name)
            yield


def _unless_from_pytorch(real: Callable[..., Any], ours: Callable[..., Any]) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return (real if caller.startswith("torch.") else ours)(*args, **kwargs)

    return call
