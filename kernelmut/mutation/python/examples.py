"""Run a rule on its example snippets, each placed in a small file that defines the names that it uses."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from kernelmut.mutation.python.engine import find_edits
from kernelmut.mutation.rule import Rule, Scope

_IMPORTS = "import torch\nimport triton\nimport triton.language as tl\n"
KERNEL = """\
@triton.jit
def kernel(x_ptr, y_ptr, row_stride, col_stride, n_rows, n_cols, scale, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    mask = cols < n_cols
    x = tl.load(x_ptr + cols).to(tl.float32)
    y = tl.load(y_ptr + cols).to(tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
"""
_ARGUMENTS = "x, y, n_rows, n_cols"
_HOOKED = f"@triton.autotune([triton.Config({{}}, pre_hook=hook)], key=[])\n{KERNEL}"


class _Setting(NamedTuple):
    head: str
    margin: str = ""
    tail: str = ""
    roots: Sequence[str] | None = None


_SETTINGS = {
    Scope.KERNEL: _Setting(KERNEL, "    ", roots=["kernel"]),
    Scope.HOST: _Setting(f"{KERNEL}def launcher({_ARGUMENTS}):\n", "    ", roots=["launcher"]),
    Scope.MODULE: _Setting(
        f"{KERNEL}def launcher():\n    return BLOCK_SIZE, GROUP_SIZE, FACTOR\n", roots=["launcher"]
    ),
    Scope.DECORATOR: _Setting("", tail=KERNEL),
}
_IN_HOOK = _Setting(f"def hook({_ARGUMENTS}):\n", "    ", _HOOKED)


def mutate_snippet(rule: Rule, snippet: str, scope: Scope) -> list[str]:
    """Every mutant that a rule makes of a snippet placed in one scope.

    A decorator snippet is placed right above the kernel, so it may define configs and hooks before its `@`
    line. A decorator snippet with no `@` line is placed in the body of a config's `pre_hook`.
    """
    in_hook = scope is Scope.DECORATOR and "\n@" not in f"\n{snippet}"
    head, margin, tail, roots = _IN_HOOK if in_hook else _SETTINGS[scope]
    head = _IMPORTS + head
    body = textwrap.indent(snippet, margin) + "\n"
    source = head + body + tail
    return [
        textwrap.dedent(edit.apply(source).removeprefix(head).removesuffix(tail)).rstrip()
        for edit in find_edits(source, "<example>", [rule], roots=roots)
        if len(head) <= edit.start < len(head + body)
    ]
