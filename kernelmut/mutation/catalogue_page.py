"""Write the rule catalogue, `docs/rules.md`, from the rule records."""

import difflib
from collections.abc import Iterator, Sequence

from kernelmut.mutation.catalogue import fault_rules, harmless_rewrites
from kernelmut.mutation.python.examples import KERNEL
from kernelmut.mutation.rule import FAMILIES, HARMLESS, Example, Rule, Scope

COMMAND = "python -m kernelmut.mutation.catalogue_page > docs/rules.md"

_FAMILY_SUMMARIES = {
    "arithmetic": "Slips in a formula on float values",
    "indexing": "Slips in which element is read or written",
    "semantic": "Another operator than the one that was meant",
    "boundary": "Masks, padding, and the ends of loops and grids",
    "synchronization": "Atomics, barriers and shared buffers",
    "precision": "Narrow types, rough constants and missing numerical safeguards",
    HARMLESS: "The control group: rewrites that leave a correct program correct",
}
_SCOPE_NAMES = {
    Scope.KERNEL: "kernels",
    Scope.HOST: "launchers",
    Scope.MODULE: "module constants",
    Scope.DECORATOR: "decorators",
}

_INTRODUCTION = f"""\
# Rules

A rule is one rewrite that imitates one real mistake. Applied at one site, it gives an edit.
This page is generated from the records in `rules/`, and a test fails when it is out of date:

    {COMMAND}
"""

_REFERENCE = f"""\
## What is edited

- In a substrate: the launcher and everything that it uses, less anything that the reference uses.
- In a plain file: every function compiled by `triton.jit`, every function that launches one, and the methods
  of each `torch.autograd.Function` that uses one.
- In both: the decorators of those Triton functions, with the configs and hooks that they use.
- Never annotations, docstrings, assertions or default arguments.
- Nothing in a statement that ends in `# kernelmut: skip`. On a `def` line, that skips the whole function.

Names resolve through the file's imports, and new code uses the file's spelling. An edit never adds an import.
Whether a name holds a pointer, an index, a float or a mask is inferred from its use within the file; a wrong
guess can put an edit in the wrong family, or make one that does not compile.

An edit's id is a hash of its function's name, its rule, and its statement before and after the change.
Identical edits in one function are numbered in order. Moved lines, comments and reformatting change no id.

## Adding a rule

Add a function to any module of `rules/`. Its name is the id and its docstring is the mistake. It yields pairs
of a node and its replacement; the engine adds the parentheses that precedence needs.

```python
@rule("semantic", on=["tl.floor"], examples={{"y = tl.floor(x)": "y = x"}}, near_misses=["y = tl.ceil(x)"])
def drop_floor(call: Call, code: Context) -> Changes:
    \"\"\"A value is not rounded down, which whole-number inputs hide.\"\"\"
    if call.first:
        yield call.node, call.first
```

The examples and near misses are the rule's tests. `examples` must list every mutant of each snippet.
A decorator snippet stands above the function below, or in one of its hooks if it has no `@` line.
A kernel snippet is read as the next lines of this function:

```python
{KERNEL}```
"""


def catalogue_page() -> str:
    rules = fault_rules() + harmless_rewrites()
    families = {name: [rule for rule in rules if rule.family == name] for name in (*FAMILIES, HARMLESS)}
    table = ["| Family | Rules | Covers |", "|---|---|---|"]
    table += [
        f"| [{name}](#{name}) | {len(members)} | {_FAMILY_SUMMARIES[name]} |"
        for name, members in families.items()
    ]
    blocks = [_INTRODUCTION, "\n".join(table), _REFERENCE]
    for name, members in families.items():
        blocks += [f"## {name.capitalize()}", *(block for rule in members for block in _entry(rule))]
    return "\n\n".join(block.strip() for block in blocks) + "\n"


def _entry(rule: Rule) -> Iterator[str]:
    notes = [rule.mistake]
    if rule.scope is not Scope.KERNEL:
        notes.append(f"Edits {' and '.join(_SCOPE_NAMES[scope] for scope in rule.scope)}.")
    if rule.needs_gpu:
        notes.append("Triton's interpreter cannot show it.")
    if rule.race:
        notes.append("Its verdict may depend on timing.")
    yield f"### `{rule.id}`"
    yield " ".join(notes)
    yield _fenced("diff", [_diff(example) for example in rule.examples])
    if any("\n" in snippet for snippet in rule.near_misses):
        yield "Leaves alone:"
        yield _fenced("python", rule.near_misses)
    else:
        yield f"Leaves alone: {', '.join(f'`{snippet}`' for snippet in rule.near_misses)}."


def _diff(example: Example) -> str:
    lines = difflib.ndiff(example.before.splitlines(), example.after.splitlines())
    return "\n".join(line for line in lines if not line.startswith("?"))


def _fenced(language: str, snippets: Sequence[str]) -> str:
    body = "\n\n".join(snippets)
    return f"```{language}\n{body}\n```"


if __name__ == "__main__":
    print(catalogue_page(), end="")
