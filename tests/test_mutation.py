"""The mutation engine: what it edits, how it names an edit, and the text that it writes."""

import ast
import dataclasses
import subprocess
import sys
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

import libcst as cst
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelmut.substrates
from kernelmut.errors import InputError
from kernelmut.mutation.catalogue import fault_rules, harmless_rewrites, select_rules
from kernelmut.mutation.edit import Edit, unified_diff
from kernelmut.mutation.python import engine
from kernelmut.mutation.python.context import Context
from kernelmut.mutation.python.engine import find_edits
from kernelmut.mutation.python.expressions import fill
from kernelmut.mutation.python.tree import name_of, statements, walk
from kernelmut.mutation.rule import Changes, Rule, rule
from kernelmut.support.syntax import normal_form

sys.path.append(str(Path(__file__).parent.parent))  # The benchmarks are not installed.

from benchmarks.libraries.checking import flaws, logical_lines, top_level_statements

RULES = fault_rules() + harmless_rewrites()
IMPORTS = "import torch\nimport triton\nimport triton.language as tl\n"
SCALE = f'''{IMPORTS}
BLOCK_SIZE = 64


@triton.jit
def kernel(x_ptr, y_ptr, n, factor, BLOCK: tl.constexpr):
    """Multiply by `factor + 0.123456`."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets, mask=offsets < n)
    tl.store(
        y_ptr + offsets,
        x * factor,
        mask=offsets < n,
    )


def dense(x):
    return x.contiguous()


def scale(x, factor):
    y = torch.zeros_like(dense(x))
    kernel[(triton.cdiv(x.numel(), BLOCK_SIZE),)](x, y, x.numel(), factor, BLOCK=BLOCK_SIZE)
    return y


def reference(x, factor):
    return torch.zeros_like(x) + dense(x) * factor
'''
SUBSTRATE_FILES = sorted(Path(kernelmut.substrates.__file__).parent.glob("[!_]*.py"))


def edits_of(source: str, *rules: str) -> list[Edit]:
    return find_edits(source, "kernel.py", select_rules(rules))


def ids_of(source: str) -> list[str]:
    return [edit.id for edit in edits_of(source)]


def in_kernel(body: str, imports: str = IMPORTS) -> str:
    return f"{imports}@triton.jit\ndef kernel(p, n, a):\n{textwrap.indent(body, '    ')}\n"


def test_an_edit_says_where_it_is_and_what_it_does() -> None:
    (edit,) = edits_of(SCALE, "drop-factor")
    assert (edit.rule, edit.family, edit.file) == ("drop-factor", "arithmetic", "kernel.py")
    assert (edit.function, edit.in_kernel, edit.function_line) == ("kernel", True, 9)
    assert (edit.statement_line, edit.line, edit.column) == (13, 15, 9)
    assert (edit.before, edit.after) == ("x * factor,", "x,")
    assert edit.apply(SCALE) == SCALE.replace("x * factor", "x")
    assert unified_diff(edit, SCALE, context=0).splitlines() == [
        "--- kernel.py",
        "+++ kernel.py",
        "@@ -15 +15 @@",
        "-        x * factor,",
        "+        x,",
    ]


def test_a_plain_file_has_its_kernels_and_launchers_edited() -> None:
    edits = find_edits(SCALE, "kernel.py", RULES)
    assert {(edit.function, edit.in_kernel) for edit in edits} == {("kernel", True), ("scale", False)}


def test_roots_reach_helpers_and_constants_but_nothing_that_the_reference_uses() -> None:
    def functions(protected: list[str]) -> set[str]:
        return {e.function for e in find_edits(SCALE, "f.py", RULES, roots=["scale"], protected=protected)}

    assert functions([]) == {"", "kernel", "dense", "scale"}
    assert functions(["reference"]) == {"", "kernel", "scale"}


def test_a_method_is_named_with_its_class() -> None:
    source = f"{SCALE}class Scale:\n    def forward(self, x):\n        kernel[(1,)](x.contiguous())\n"
    assert [edit.function for edit in edits_of(source, "drop-contiguous")] == ["Scale.forward"]


@pytest.mark.parametrize(
    "definition",
    [
        "@triton.jit(do_not_specialize=['n'])\ndef kernel(p, n):{}",
        "@triton.autotune(configs, key=['n'])\n@triton.heuristics(rules)\n@triton.jit\ndef kernel(p, n):{}",
        "from triton import jit as compiled\n@compiled\ndef kernel(p, n):{}",
        "def body(p, n):{}\nkernel = triton.heuristics(rules)(triton.jit(body))",
        "if torch.cuda.is_available():\n  @triton.jit\n  def kernel(p, n):{}",
    ],
)
def test_every_way_to_make_a_kernel_is_found_with_its_launcher(definition: str) -> None:
    launcher = "\ndef launch(x):\n    kernel[(1,)](x.contiguous())\n"
    source = IMPORTS + definition.format(" tl.store(p, 0.0)") + launcher
    edits = edits_of(source, "drop-store", "drop-contiguous")
    assert [(edit.rule, edit.in_kernel) for edit in edits] == [
        ("drop-store", True),
        ("drop-contiguous", False),
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "has no Triton kernel"),
        ("from numba import jit\n@jit\ndef f(x):\n    return x + 1.0\n", "has no Triton kernel"),
        ("import tilelang as triton\n@triton.jit\ndef f(x):\n    return x\n", "has no Triton kernel"),
        (IMPORTS + "def f(:\n", "kernel.py:4: syntax error"),
        (in_kernel("x = " + " + ".join(["a"] * 900)), "kernel.py"),
    ],
    ids=["empty", "numba", "tilelang", "syntax", "deep"],
)
def test_an_unusable_file_gets_one_clear_line(source: str, message: str) -> None:
    with pytest.raises(InputError, match=message) as raised:
        edits_of(source)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("imports", "prefix"),
    [
        ("import triton.language as T", "T."),
        ("from triton import language", "language."),
        ("import triton.language", "triton.language."),
        ("from triton.language import load, store, float16", ""),
    ],
)
def test_new_code_is_spelt_as_the_file_spells_it(imports: str, prefix: str) -> None:
    source = in_kernel(f"{prefix}store(value={prefix}load(p), pointer=p)", f"import triton\n{imports}\n")
    (edit,) = edits_of(source, "half-store")
    assert edit.replacement == f"{prefix}load(p).to({prefix}float16)"


def test_maths_functions_are_known_by_any_route() -> None:
    imports = f"{IMPORTS}import math\nfrom triton.language.extra import libdevice\n"
    imports += "try:\n    from triton.language.extra.cuda.libdevice import exp\n"
    imports += "except ImportError:\n    from .shim import exp\n"
    source = in_kernel("x = tl.math.exp(a), libdevice.exp(a), exp(a), math.exp(1)", imports)
    replacements = [edit.replacement for edit in edits_of(source, "wrong-base")]
    assert replacements == ["tl.math.exp2(a)", "libdevice.exp2(a)", "tl.exp2(a)"]


def test_a_rule_that_would_need_an_import_makes_no_edit() -> None:
    source = "from triton import jit\nfrom triton.language import load, store\n"
    source += "@jit\ndef kernel(p):\n    store(p, load(p))\n"
    assert [edit.rule for edit in edits_of(source, "half-store", "drop-store")] == ["drop-store"]


def test_ids_survive_reformatting_comments_and_another_file_name() -> None:
    reformatted = "# A comment.\n\n" + ast.unparse(ast.parse(SCALE)).replace("x * factor", "(x  *  factor)")
    assert [edit.id for edit in find_edits(reformatted, "other.py", fault_rules())] == ids_of(SCALE)


def test_ids_are_pinned_since_stored_matrices_refer_to_them() -> None:
    assert [edit.id for edit in edits_of(SCALE, "drop-factor", "drop-load-mask")] == [
        "12852dd04e",
        "a455e3f798",
    ]


def test_changing_a_statement_renames_its_own_edits_only() -> None:
    source = in_kernel("for i in range(n):\n    tl.store(p + i, 0.0)")
    changed = set(ids_of(source.replace("0.0", "1.0")))
    assert {(edit.line, edit.id in changed) for edit in edits_of(source)} == {(6, True), (7, False)}


def test_identical_statements_get_different_ids() -> None:
    first, second = edits_of(in_kernel("tl.store(p, 0.0)\ntl.store(p, 0.0)"), "drop-store")
    assert first.id != second.id


@pytest.mark.parametrize("line", [13, 15, 17])
def test_a_skip_comment_covers_its_whole_statement_and_no_other(line: int) -> None:
    lines = SCALE.splitlines()
    lines[line - 1] += "  # kernelmut: skip"
    assert ids_of("\n".join(lines)) == [edit.id for edit in edits_of(SCALE) if edit.statement_line != 13]


def test_a_skip_comment_on_a_def_covers_the_function() -> None:
    source = SCALE.replace("tl.constexpr):", "tl.constexpr):  # kernelmut: skip")
    assert {edit.function for edit in edits_of(source)} == {"scale"}


def test_skip_text_in_a_string_is_no_comment() -> None:
    assert edits_of(in_kernel('tl.store(p, 0.0, cache_modifier="# kernelmut: skip")'), "drop-store")


def test_annotations_and_assertions_are_never_edited() -> None:
    body = "assert a + 0.12345 > 0\ntl.static_assert(a * 0.12345 < 1)\nx: f(a + 0.12345) = a"
    assert edits_of(in_kernel(body)) == []


def test_a_rule_that_reads_a_whole_function_may_meet_an_assertion_and_cannot_edit_it() -> None:
    @rule("semantic", on=[cst.Return], examples={}, near_misses=[])
    def rename(node: cst.Return, code: Context) -> Changes:
        for use in code.nodes:
            if name_of(use) == "a" and isinstance(code.parents[use], cst.Comparison):
                yield use, cst.Name("n")

    edits = find_edits(in_kernel("assert a > 0\nreturn a > 1"), "kernel.py", [rename])
    assert [edit.after for edit in edits] == ["return n > 1"]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_offsets_hold_after_non_ascii_text(newline: str) -> None:
    source = in_kernel("# é² 🙂\né = tl.load(p); s = '🙂'; tl.store(p, é * a); y = é").replace("\n", newline)
    assert [edit.apply(source) for edit in edits_of(source, "drop-store", "drop-factor")] == [
        source.replace("tl.store(p, é * a)", "pass"),
        source.replace("é * a", "é"),
    ]


@pytest.mark.parametrize(
    ("rule", "before", "after"),
    [
        ("drop-abs", "y = a - tl.abs(x - a)", "y = a - (x - a)"),
        ("drop-abs", "y = tl.abs(x - a) - a", "y = x - a - a"),
        ("drop-abs", "y = tl.abs(-x) ** 2", "y = (-x) ** 2"),
        ("drop-abs", "y = tl.abs(x\n    - a)", "y = (x\n    - a)"),
        ("drop-factor", "return(x * a)", "return(x)"),
        ("drop-factor", "while y := x * a:\n    pass", "while y := x:\n    pass"),
        ("swap-add-subtract", "x += a; y = x", "x -= a; y = x"),
        (
            "drop-load-mask",
            "y = tl.load(\n    p,\n    mask=n,\n    volatile=True,\n    other=0,\n)",
            "y = tl.load(\n    p,\n    volatile=True,\n)",
        ),
    ],
)
def test_a_replacement_fits_its_surroundings(rule: str, before: str, after: str) -> None:
    source = in_kernel(f"x = tl.load(p)\n{before}")
    assert [edit.apply(source) for edit in edits_of(source, rule)] == [in_kernel(f"x = tl.load(p)\n{after}")]


FORMS = [
    *(f"{{0}} {operator} {{1}}" for operator in ("+", "-", "*", "//", "**", "<<", "&", "^", "|", "<")),
    *("-{0}", "not {0}", "{0} if {1} else {0}", "{0}.to({1})", "{0}[{1}]", "1"),
]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from(FORMS), st.sampled_from(FORMS), st.sampled_from(FORMS))
def test_a_filled_template_means_what_it_would_with_every_part_in_parentheses(
    outer: str, first: str, second: str
) -> None:
    first, second = first.format("w", "x"), second.format("y", "z")
    parts = {"a": cst.parse_expression(first), "b": cst.parse_expression(second)}
    filled = cst.Module([]).code_for_node(fill(outer.format("a", "b"), parts))
    assert normal_form(ast.parse(filled)) == normal_form(ast.parse(outer.format(f"({first})", f"({second})")))


def test_kinds_follow_use_and_cross_calls_so_that_edits_land_in_the_right_family() -> None:
    helper = "@triton.jit\ndef gap(u, v):\n    return u - v\n"
    body = "i = tl.load(p)\nj = i - n\nx = tl.load(p + j)\ny = x - a\ntl.store(p + gap(j, n), y)"
    edits = edits_of(in_kernel(body, IMPORTS + helper), "flip-offset-sign", "swap-add-subtract")
    assert [(edit.replacement, edit.family) for edit in edits] == [
        ("u + v", "indexing"),
        ("i + n", "indexing"),
        ("x + a", "arithmetic"),
    ]


@pytest.mark.parametrize("grid", ["n, m", "n, m,", "\n        n,\n        m,\n    "])
def test_a_grid_needs_no_brackets_of_its_own(grid: str) -> None:
    source = in_kernel("tl.store(p + tl.program_id(1), 0.0)") + f"def run(x, n, m):\n    kernel[{grid}](x)\n"
    edits = edits_of(source, "swap-grid-axes")
    assert [ast.unparse(ast.parse(edit.apply(source))).splitlines()[-1] for edit in edits] == [
        "    kernel[m, n](x)"
    ]


def test_warps_are_not_set_on_an_autotuned_kernel() -> None:
    source = SCALE.replace("@triton.jit", "@triton.autotune(configs, key=[])\n@triton.jit")
    assert find_edits(source, "kernel.py", harmless_rewrites()) == []


@pytest.mark.parametrize("path", SUBSTRATE_FILES, ids=lambda path: path.stem)
def test_each_mutant_of_a_substrate_differs_at_its_site_and_is_made_by_one_rule(
    path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    record = engine._Recorder.record
    made: dict[str, set[tuple[int, str]]] = defaultdict(set)

    def record_apart(recorder: engine._Recorder, rule: Rule, *change: Any) -> Edit | None:
        """Were two rules to overlap, an edit's rule and id would depend on which rules are selected."""
        recorder._mutants = made[rule.id]
        return record(recorder, rule, *change)

    monkeypatch.setattr(engine._Recorder, "record", record_apart)
    source = path.read_text()
    edits = find_edits(source, path.name, RULES)
    makers = defaultdict(list)
    for maker, mutants in made.items():
        for mutant in mutants:
            makers[mutant].append(maker)
    assert [rules for rules in makers.values() if len(rules) > 1] == []
    assert len({edit.id for edit in edits}) == len({edit.apply(source) for edit in edits}) == len(edits) > 0
    assert [edit.start for edit in edits] == sorted(edit.start for edit in edits)
    assert list(flaws(source, edits, logical_lines(source))) == []


@pytest.mark.parametrize(
    ("old", "new", "flaw"),
    [
        ("x * factor", "x *", "does not parse"),
        ("tl.program_id(0)", "1 + 1", "differs outside its site"),
        ("x * factor", "(x  * factor)", "changes nothing"),
        ("BLOCK)\n    x", "y", "leaves its statement"),
    ],
)
def test_the_check_of_mutants_finds_each_flaw(old: str, new: str, flaw: str) -> None:
    start = SCALE.index(old)
    edit = dataclasses.replace(edits_of(SCALE)[0], start=start, end=start + len(old), replacement=new)
    assert list(flaws(SCALE, [edit], logical_lines(SCALE))) == [(edit, flaw)]
    assert list(flaws(SCALE, [edit], top_level_statements(SCALE)))


def test_edits_need_no_libcst_and_mutating_needs_no_torch_or_triton() -> None:
    script = f"""
import sys
import kernelmut.mutation.edit
assert "libcst" not in sys.modules
from kernelmut.mutation import catalogue
from kernelmut.mutation.python import engine
assert engine.find_edits({SCALE!r}, "kernel.py", catalogue.fault_rules())
assert "torch" not in sys.modules and "triton" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_walk_of_statements_meets_every_statement_in_order_and_no_expression() -> None:
    module = cst.parse_module(
        textwrap.dedent("""
            class C:
                def f(self): a = lambda: b if c else d; del a
            for i in x:
                while i: break
                else: continue
            try:
                with x: pass
            except E:
                if a: pass
                elif b: pass
                else: raise
            finally:
                match x:
                    case 1: y = 2
        """)
    )
    met = list(statements(module))
    kinds = cst.BaseStatement | cst.BaseSmallStatement
    assert [n for n in met if isinstance(n, kinds)] == [n for n in walk(module) if isinstance(n, kinds)]
    assert not any(isinstance(node, cst.BaseExpression) for node in met)
