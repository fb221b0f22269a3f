"""Write the rule catalogue, `docs/rules.md`, from the rule records."""

import difflib
from collections.abc import Iterator, Sequence

from kernelmut.mutation.catalogue import fault_rules, harmless_rewrites
from kernelmut.mutation.cuda import examples as cuda_examples
from kernelmut.mutation.python.examples import KERNEL
from kernelmut.mutation.rule import FAMILIES, HARMLESS, Example, Rule, Scope
from kernelmut.support.languages import Language

COMMAND = "python -m kernelmut.mutation.catalogue_page > docs/rules.md"

_FAMILY_SUMMARIES = {
    "arithmetic": "Slips in a formula on float values",
    "indexing": "Slips in which element is read or written",
    "semantic": "Another operator than the one that was meant",
    "boundary": "Masks, guards, padding, and the ends of loops and grids",
    "synchronization": "Atomics, barriers, shuffles and shared buffers",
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
## What is edited in Triton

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

## Adding a Triton rule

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

_CUDA_REFERENCE = f"""\
## What is edited in CUDA

The id of every CUDA rule starts with `cuda-`. CUDA is read from `.cu` and `.cuh` files, and from the strings
that a Python file gives to `load_inline` as `cuda_sources`. Those may be literals, names, lists and sums of
them. A field of an f-string, `format` or `%` is read as an unknown name, and its own text is never changed.
An edit has the file's own line, and leaves the number of lines as it was.

- The bodies of `__global__` and `__device__` functions.
- On the host, only the integers that decide a launch: the parts of `<<<...>>>`, scalar arguments, arguments
  of `dim3`, and the initialisers of local integers that affect nothing else.
- In a substrate or a solution: only the extensions that the launcher uses and the reference does not, and in
  them only the functions that the launcher's calls reach by name. A header is edited by `mutate` alone.
- Never macros, `constexpr` code, constants outside functions, template arguments, assertions, or a
  `__host__ __device__` function that the host calls.
- Nothing in a statement that ends in `// kernelmut: skip`. On a function's first line, that skips all of it.

`mutate` lists what it could not edit: source that is built at run time, code that does not parse, kernel code
in macros, inline PTX, missing files, and kernels in CuTe DSL, TileLang or Helion. `audit --pytest` uses the
Triton rules alone.

Whether a name holds a float, an integer or a pointer is read from its declaration. A template's type
parameter counts as a float, unless it is named like `index_t`. An edit never adds an `#include`.

## Adding a CUDA rule

Add a function whose name starts with `cuda_` to any module of `rules/cuda/`. It is triggered by tree-sitter's
node types, by operators and by the names of called functions. In the patterns of `match` and the templates of
`build`, a capital letter stands for any expression.

```python
@rule("precision", on=["log1pf"], examples={{"a = log1pf(b);": "a = logf(1 + b);"}}, near_misses=["a = b;"])
def cuda_plain_logarithm(node: Node, code: Context) -> Changes:
    \"\"\"One is added before the logarithm, so a small argument is rounded away.\"\"\"
    if found := match(node, "log1pf(X)"):
        yield node, build("logf(1 + X)", **found)
```

A snippet that is no whole function is read as the next lines of the first of these, or for a rule that edits
launches, of the second:

```cuda
{cuda_examples.KERNEL}}}
{cuda_examples.LAUNCHER}}}
```
"""
_TITLES = {Language.TRITON: "Triton", Language.CUDA: "CUDA"}


def catalogue_page() -> str:
    rules = fault_rules() + harmless_rewrites()
    table = ["| Family | Triton rules | CUDA rules | Covers |", "|---|---|---|---|"]
    sections: dict[Language, list[str]] = {language: [] for language in Language}
    for family in (*FAMILIES, HARMLESS):
        counts = []
        for language, section in sections.items():
            members = [rule for rule in rules if (rule.family, rule.language) == (family, language)]
            counts.append(f"[{len(members)}](#{language}-{family})")
            section.append(f"## {_TITLES[language]}: {family}")
            section += (block for rule in members for block in _entry(rule))
        table.append(f"| {family} | {' | '.join(counts)} | {_FAMILY_SUMMARIES[family]} |")
    blocks = [_INTRODUCTION, "\n".join(table), _REFERENCE, _CUDA_REFERENCE]
    blocks += (block for section in sections.values() for block in section)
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
        yield _fenced("cuda" if rule.language is Language.CUDA else "python", rule.near_misses)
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
