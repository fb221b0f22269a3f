"""Set up Triton's interpreter and its autotuners for a test."""

import ast
import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

from kernelmut.worker.standalone.calls import load
from kernelmut.worker.standalone.device import DEVICE
from kernelmut.worker.standalone.libdevice import interpreted_libdevice


def interpret_without_a_gpu() -> None:
    """Select Triton's interpreter if need be. Call this before Triton is imported."""
    if DEVICE == "cpu":
        os.environ.setdefault("TRITON_INTERPRET", "1")
    if os.environ.get("TRITON_INTERPRET") == "1":
        with contextlib.suppress(ImportError, AttributeError):
            mend_interpreter(importlib.import_module("triton.runtime.interpreter"))


class AsCompiled(ast.NodeTransformer):
    """Rewrites what Triton's interpreter would run differently from its compiler."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        """Apply `and` and `or` by element. The interpreter takes a block as true."""
        self.generic_visit(node)
        sign, word = ("&", "and") if isinstance(node.op, ast.And) else ("|", "or")
        is_block = "hasattr(x, 'handle') and x.handle.data.size > 1"
        joined = f"lambda y: x {sign} y() if {is_block} else x {word} y()"
        result, *others = node.values
        for other in others:
            later = ast.Lambda(ast.arguments([], [], None, [], [], None, []), other)
            operands: list[ast.expr] = [ast.copy_location(later, other)]
            call = ast.Call(self.through(joined, result), operands, [])
            result = ast.copy_location(call, node)
        return result

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        """Allow a constant's `.value` and a float's `.to`. Neither is wrapped here."""
        self.generic_visit(node)
        if node.attr == "to":
            node.value = self.through("as_scalar(x)", node.value)
        if node.attr != "value" or not isinstance(node.ctx, ast.Load):
            return node
        return self.through("getattr(x, 'value', x)", node.value)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """Resolve an alias such as `exp = tl.exp`, which the interpreter misses."""
        self.generic_visit(node)
        node.func = self.through("as_patched(x)", node.func)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        """Convert a run-time bound. NumPy 2.4 refuses the way that Triton 3.6 does."""
        self.generic_visit(node)
        whole = "x.handle.data.item() if hasattr(x, 'handle') else x"
        if isinstance(loop := node.iter, ast.Call):
            loop.args = [self.through(whole, bound) for bound in loop.args]
            for keyword in loop.keywords:
                keyword.value = self.through(whole, keyword.value)
        return node

    def through(self, expression: str, x: ast.expr) -> ast.expr:
        function = ast.parse(f"lambda x: {expression}", mode="eval").body
        for part in ast.walk(function):
            ast.copy_location(part, x)
        return ast.copy_location(ast.Call(function, [x], []), x)


def mend_interpreter(interpreter: Any) -> None:
    """Make Triton's interpreter apply `AsCompiled`, and read a grid as a GPU does."""
    visit = interpreter.FunctionRewriter.ast_transformer.visit
    interpreter.FunctionRewriter.ast_transformer = SimpleNamespace(
        visit=lambda tree: visit(AsCompiled().visit(tree)),
    )
    places = {
        id(member): (module, name, member)
        for module in (interpreter.tl.math, interpreter.tl)
        for name, member in vars(module).items()
    }
    externs = interpreted_libdevice(interpreter)

    def as_patched(x: Any) -> Any:
        return getattr(*places[id(x)]) if id(x) in places else externs.get(id(x), x)

    # The interpreter copies its own globals to each kernel's.
    interpreter.as_patched = as_patched
    tl = interpreter.tl
    interpreter.as_scalar = lambda x: tl.cast(x, tl.float32) if type(x) is float else x
    launch = interpreter.GridExecutor.__call__

    def with_any_grid(executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        grid = executor.grid
        passed = dict(zip(executor.arg_names, args, strict=False)) | kwargs
        # On a GPU, a grid may be a list, and a function gets the arguments as passed.
        executor.grid = lambda at: tuple(grid(at | passed) if callable(grid) else grid)
        return launch(executor, *args, **kwargs)

    interpreter.GridExecutor.__call__ = with_any_grid
    splat = interpreter.InterpreterBuilder.create_splat

    def keeping_booleans(builder: Any, *args: Any) -> Any:
        # A comparison keeps its operands' type, so a scalar one would give no mask.
        for x in args:
            if isinstance(x, interpreter.TensorHandle) and x.data.dtype == bool:
                x.dtype = interpreter.tl.int1
        return splat(builder, *args)

    interpreter.InterpreterBuilder.create_splat = keeping_booleans


def imported_kernels(attribute: str) -> list[Any]:
    """The kernels with this attribute at the top level of any imported module."""
    others = {*sys.stdlib_module_names, "torch", "triton", "numpy", "sympy", "_pytest"}
    base = getattr(sys.modules.get("triton"), "KernelInterface", ())
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in others:
            for kernel in list(getattr(module, "__dict__", {}).values()):
                # A decorator such as `@triton.heuristics` keeps what it wraps in `fn`.
                while issubclass(type(kernel), base):
                    if hasattr(kernel, attribute):
                        found[id(kernel)] = kernel
                    kernel = getattr(kernel, "fn", None)
    return list(found.values())


def spell_out_constexpr() -> None:
    """Respell the kernels' annotations: the interpreter knows only `tl.constexpr`."""
    for kernel in imported_kernels("rewrite"):
        if any("constexpr" in str(each) for each in kernel.fn.__annotations__.values()):
            hints = kernel.rewrite().__annotations__
            for name, hint in hints.items():
                if str(hint).endswith(".constexpr"):
                    hints[name] = "tl.constexpr"


@contextlib.contextmanager
def autotuned_to(index: int) -> Iterator[None]:
    """Make each autotuned kernel take this config, or else the next that fits."""

    def pinned(kernel: Any, launch: Any, /, *args: Any, **kwargs: Any) -> Any:
        configs = kernel.configs
        if len(configs) < 2:
            return launch(kernel, *args, **kwargs)
        if kernel.early_config_prune:
            named = dict(zip(kernel.arg_names, args, strict=False))
            configs = list(kernel.early_config_prune(configs, named, **kwargs))
        unfit = ("OutOfResources", "AssertionFailure", "PTXASError")
        first, cause = index % len(configs), None
        for config in configs[first:] + configs[:first]:
            try:
                with mock.patch.object(kernel, "configs", [config]):
                    return launch(kernel, *args, **kwargs)
            except Exception as error:
                if not type(error).__name__.endswith(unfit):
                    raise
                cause = error
        raise RuntimeError("no autotune config fits this device") from cause

    tuners = [load("triton.runtime", "Autotuner")]
    with contextlib.ExitStack() as stack:
        for tuner in tuners:
            tuners += tuner.__subclasses__()
            if launch := vars(tuner).get("run"):
                stand_in = functools.partialmethod(pinned, launch)
                stack.enter_context(mock.patch.object(tuner, "run", stand_in))
        yield
