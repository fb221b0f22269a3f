"""The code around a kernel: decorators, the configs and hooks that they use, and autograd methods."""

import sys
import types
from pathlib import Path
from typing import Any

import libcst as cst
import pytest

from kernelmut.mutation.catalogue import select_rules
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.engine import find_edits
from kernelmut.mutation.python.examples import mutate_snippet
from kernelmut.mutation.rule import Changes, Scope, rule

HEAD = """\
import torch
import triton
import triton.language as tl
UNUSED = 7
def hook(arguments):
    arguments["p"].fill_(7)
CONFIGS = [
    triton.Config({"BLOCK": 7}, pre_hook=hook),
]
"""
DECORATED = """\
@triton.autotune(
    CONFIGS,
    key=[],
    warmup=7,
)
@triton.jit
def kernel(p, BLOCK: tl.constexpr):
    tl.store(p, 7)
"""
WRAPPED = """\
def body(p, BLOCK: tl.constexpr):
    tl.store(p, 7)
kernel = triton.autotune(
    CONFIGS, key=[], warmup=7
)(triton.jit(body))
"""
LAUNCHER = "def launch(x):\n    kernel[(7,)](x)\n"
each_way = pytest.mark.parametrize("roots", [None, ["launch"]])


@rule("semantic", on=[cst.Integer], scope=Scope.DECORATOR, examples={}, near_misses=[])
def eight(node: cst.Integer, code: Context) -> Changes:
    if node.value == "7":
        yield node, cst.Integer("8")


@each_way
@pytest.mark.parametrize(("kernel", "line"), [(DECORATED, 13), (WRAPPED, 13)], ids=["decorator", "call"])
def test_decorators_are_edited_with_their_configs_and_hooks(
    kernel: str, line: int, roots: list[str] | None
) -> None:
    edits = find_edits(HEAD + kernel + LAUNCHER, "f.py", [eight], roots=roots)
    assert [edit.line for edit in edits] == [6, 8, line]
    assert not any(edit.in_kernel for edit in edits)


@pytest.mark.filterwarnings("ignore:warmup")
@pytest.mark.parametrize("kernel", [DECORATED, WRAPPED], ids=["decorator", "call"])
def test_a_decorator_edit_names_a_line_that_python_runs(kernel: str, tmp_path: Path) -> None:
    path = tmp_path / "f.py"
    path.write_text(HEAD + kernel + LAUNCHER)
    ran = set()

    def trace(frame: types.FrameType, event: str, _: object) -> Any:
        if frame.f_code.co_filename != str(path):
            return None
        ran.add(frame.f_lineno)
        return trace

    code = compile(path.read_text(), path, "exec")
    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        exec(code, {"__name__": "f"})
    finally:
        sys.settrace(previous)
    edits = find_edits(path.read_text(), "f.py", [eight])
    assert [edit.statement_line in ran for edit in edits] == [False, True, True]  # No launch calls the hook.


def test_skip_comments_cover_decorators() -> None:
    for text in ("key=[],", "tl.constexpr):"):
        source = HEAD + DECORATED.replace(text, f"{text}  # kernelmut: skip")
        assert [edit.line for edit in find_edits(source, "f.py", [eight])] == [6, 8]


def test_a_skip_comment_on_a_class_covers_its_methods() -> None:
    source = f"{HEAD}{DECORATED}class Op:\n    def run(self, x):\n        kernel[(1,)](x.contiguous())\n"
    rules = select_rules(["drop-contiguous"])
    assert find_edits(source, "f.py", rules)
    assert not find_edits(source.replace("Op:", "Op:  # kernelmut: skip"), "f.py", rules)


@pytest.mark.parametrize(
    "snippet", ["@triton.heuristics({'A': lambda a: 7})", "C = [7]\n@triton.autotune(C, [])", "x.fill_(7)"]
)
def test_a_decorator_rule_can_have_examples(snippet: str) -> None:
    assert mutate_snippet(eight, snippet, Scope.DECORATOR) == [snippet.replace("7", "8")]


@each_way
def test_the_methods_of_an_autograd_function_that_uses_a_kernel_are_host_code(
    roots: list[str] | None,
) -> None:
    source = f"""{HEAD}{DECORATED}
def run(x):
    kernel[(1,)](x)
class Fused(torch.autograd.Function):
    @staticmethod
    def backward(ctx, grad):
        return run(grad.contiguous())
class Eager(torch.autograd.Function):
    @staticmethod
    def backward(ctx, grad):
        return grad.contiguous()
def launch(x):
    return Fused.apply(x)
"""
    edits = find_edits(source, "f.py", select_rules(["drop-contiguous"]), roots=roots)
    assert [(edit.function, edit.in_kernel) for edit in edits] == [("Fused.backward", False)]
