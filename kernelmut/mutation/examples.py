"""Run a rule on the snippets of its record, inside a file that gives their names a meaning."""

import textwrap

from kernelmut.mutation.engine import find_edits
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
_SETTINGS = {
    Scope.KERNEL: (f"{_IMPORTS}{KERNEL}", "    "),
    Scope.HOST: (f"{_IMPORTS}{KERNEL}def launcher(x, y, n_rows, n_cols):\n", "    "),
    Scope.MODULE: (f"{_IMPORTS}{KERNEL}def launcher():\n    return BLOCK_SIZE, GROUP_SIZE, FACTOR\n", ""),
}


def mutate_snippet(rule: Rule, snippet: str, scope: Scope) -> list[str]:
    """Every mutant that a rule makes of a snippet placed in one scope."""
    head, margin = _SETTINGS[scope]
    source = head + textwrap.indent(snippet, margin) + "\n"
    edits = find_edits(source, "<example>", [rule], roots=["launcher" if "launcher" in head else "kernel"])
    return [
        textwrap.dedent(edit.apply(source)[len(head) :]).rstrip() for edit in edits if edit.start >= len(head)
    ]
