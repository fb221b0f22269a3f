"""`mutate` on code that spans files: what it follows, and what it says that it left out."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from kernelmut import api
from kernelmut.errors import InputError

IMPORTS = "import triton\nimport triton.language as tl\n"
HELPERS = f"""{IMPORTS}
@triton.jit
def inner(x):
    return tl.abs(x)
@triton.jit
def helper(x):
    return tl.abs(inner(x))
@triton.jit
def unused(x):
    return tl.abs(x - 1.0)
"""
FIXTURE = Path(__file__).parent / "fixtures" / "scaled_relu.py"


def kernel(imports: str, value: str = "helper(x)") -> str:
    return f"{IMPORTS}{imports}\n@triton.jit\ndef kernel(p):\n    x = tl.load(p)\n    tl.store(p, {value})\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    packages = dict.fromkeys(("src/lib/__init__.py", "src/lib/ops/__init__.py"), "")
    write({"pyproject.toml": "", "src/lib/utils/maths.py": HELPERS, **packages})
    write({"src/lib/utils/__init__.py": "from .maths import helper as exported\nfrom .maths import *\n"})


def write(files: dict[str, str]) -> None:
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def sites(target: str, rule: str = "drop-abs") -> list[tuple[str, str]]:
    return [(edit.file, edit.function) for edit in api.mutate(target, rules=rule)]


def left_out(target: str) -> list[tuple[str, str]]:
    omissions = []
    api.mutate(target, rules="drop-abs", left_out=omissions.append)
    return [(omission.obstacle, omission.message) for omission in omissions]


REACHED = [("src/lib/utils/maths.py", "inner"), ("src/lib/utils/maths.py", "helper")]


@pytest.mark.parametrize(
    ("imports", "value"),
    [
        ("from lib.utils.maths import helper", "helper(x)"),
        ("from ..utils.maths import helper as h", "h(x)"),
        ("from ..utils import maths", "maths.helper(x)"),
        ("import lib.utils.maths", "lib.utils.maths.helper(x)"),
        ("from lib.utils import exported", "exported(x)"),
        ("from lib.utils import *", "helper(x)"),
        ("import lib.utils.maths as m\nalias = m.helper if FAST else wrap(m.helper)", "alias(x)"),
        (
            "try:\n    from fast import helper\nexcept ImportError:\n    from ..utils import helper",
            "helper(x)",
        ),
        ("from ..utils import helper", "tl.reduce(x, 0, helper)"),
    ],
)
def test_a_call_is_followed_into_another_file_and_on_from_there(imports, value):
    write({"src/lib/ops/k.py": kernel(imports, value)})
    assert sites("src/lib/ops/k.py") == REACHED
    assert left_out("src/lib/ops/k.py") == []


def test_a_file_outside_the_package_finds_it_and_its_own_neighbours():
    write(
        {
            "examples/k.py": kernel("from beside import helper"),
            "examples/beside.py": "from lib.utils import helper",
        }
    )
    assert sites("examples/k.py") == REACHED


def test_a_variable_hides_an_imported_function():
    write({"k.py": kernel("from lib.utils import helper as x", "x")})
    assert sites("k.py") == []


def test_a_shared_site_is_listed_once_with_one_id():
    write({f"src/lib/ops/{name}.py": kernel("from ..utils import helper") for name in "ab"})
    assert sites("src/lib/ops") == REACHED
    assert sites("src") == [*REACHED, ("src/lib/utils/maths.py", "unused")]
    own = api.mutate("src/lib/utils/maths.py", rules="drop-abs")
    assert api.mutate("src/lib/ops/a.py", rules="drop-abs") == own[:2]


def test_the_mutant_of_a_shared_site_is_a_copy_of_its_own_file():
    write({"k.py": kernel("from lib.utils import helper")})
    first, _ = api.mutate("k.py", rules="drop-abs", out="out")
    assert Path(f"out/maths_{first.id}.py").read_text() == HELPERS.replace("tl.abs(x)", "x")


def test_a_file_that_launches_an_imported_kernel_is_mutated_with_it():
    launcher = "from kernels import kernel\ndef run(x):\n    kernel[(1,)](x.contiguous())\n"
    write({"run.py": launcher, "kernels.py": kernel("from lib.utils import helper")})
    assert sites("run.py", "drop-contiguous") == [("run.py", "run")]
    assert sites("run.py", "drop-store") == [("kernels.py", "kernel")]
    assert sites("run.py") == REACHED


def test_triton_is_known_through_re_exports_aliases_and_wrappers():
    shim = f"{IMPORTS}maths = tl.math\n@triton.jit\ndef exp(x):\n    return tl.exp(x.to(tl.float32))\n"
    source = kernel("import shim\nlog = shim.maths.log", "shim.exp(x) + log(x)")
    write({"shim.py": shim, "k.py": source.replace(IMPORTS, "from shim import tl, triton\n")})
    edits = api.mutate("k.py", rules="wrong-base")
    assert [edit.replacement for edit in edits if edit.file == "k.py"] == ["tl.exp2(x)", "tl.log2(x)"]


def test_circles_of_imports_and_aliases_end():
    write(
        {"a.py": "from b import *\nfrom b import f\ng = g.h\n", "b.py": "from a import *\nfrom a import f\n"}
    )
    write({"k.py": kernel("from a import f, g, h", "f(x) + g(x) + h(x)")})
    assert [obstacle for obstacle, _ in left_out("k.py")] == ["unfollowed-call"] * 3


def test_a_descriptor_has_no_mask_to_drop():
    write({"k.py": kernel("", "p.load([0, 0]) + tl.load(p, x > 0)")})
    assert [edit.replacement for edit in api.mutate("k.py", rules="drop-load-mask")] == ["tl.load(p)"]


def test_skip_comments_hold_in_the_file_that_is_reached():
    skipping = HELPERS.replace("def inner(x):", "def inner(x):  # kernelmut: skip")
    write({"k.py": kernel("from lib.utils import helper"), "src/lib/utils/maths.py": skipping})
    assert sites("k.py") == REACHED[1:]


@pytest.mark.parametrize(
    ("imports", "value", "obstacle", "message"),
    [
        (
            "CODE = '@triton.jit\\ndef f(): pass'",
            "x",
            "generated-source",
            "k.py:3: Triton source in a string",
        ),
        ("import tilelang\n@tilelang.jit\ndef f(): pass", "x", "other-jit", "f is compiled by tilelang.jit"),
        ("@own_jit\ndef f(p): tl.store(p, 0)", "x", "no-jit", "k.py:4: f is Triton code"),
        (
            "from elsewhere import f",
            "f(x)",
            "unfollowed-call",
            "k.py:7: cannot follow f: elsewhere.f is outside",
        ),
        ("from broken import f", "f(x)", "unfollowed-call", "broken.py:1: syntax error"),
        ("def f(x): return x", "f(x)", "unfollowed-call", "it is no Triton function"),
        ("", "p(x)", "unfollowed-call", "chosen by the caller"),
        ("", "tl.inline_asm_elementwise('', '', [x])", "inline-assembly", "k.py:7: inline assembly"),
    ],
)
def test_what_cannot_be_mutated_is_named_with_the_reason(imports, value, obstacle, message):
    write({"k.py": kernel(imports, value), "broken.py": "def f(:\n"})
    [(found, text)] = left_out("k.py")
    assert found == obstacle and message in text


def test_a_substrate_keeps_its_edits_in_its_file_and_says_so():
    source = FIXTURE.read_text().replace("tl.maximum(", "helper(") + "from lib.utils import helper\n"
    write({"s.py": source})
    assert {edit.file for edit in api.mutate("s.py")} == {"s.py"}
    assert "s.py: helper is in maths.py, outside the substrate's file" in dict(left_out("s.py")).values()


def test_a_folder_with_nothing_to_mutate_says_what_was_in_the_way():
    write({"only/broken.py": "def f(:\n"})
    with pytest.raises(InputError, match=r"holds no Triton or CUDA kernel \(only/broken.py:1: syntax error"):
        api.mutate("only")


def test_bad_files_stop_no_other_and_are_named_beside_the_edits():
    write({"src/a.py": "def f(:\n"})
    Path("src/b.py").write_bytes(b"\xff\xfe\x00")
    command = [sys.executable, "-m", "kernelmut", "mutate", "src", "--rule", "drop-abs"]
    as_text, as_json = (
        subprocess.run([*command, *flags], capture_output=True, text=True, check=True)
        for flags in ([], ["--json"])
    )
    assert [edit["function"] for edit in json.loads(as_json.stdout)] == ["inner", "helper", "unused"]
    assert "3 edits" in as_text.stdout and as_text.stderr == ""
    for said in (as_text.stdout, as_json.stderr):
        assert "src/a.py:1: syntax error" in said and "src/b.py is not Python text" in said


def test_strides_that_are_unpacked_before_the_launch_are_edited():
    launcher = "def run(x):\n    rows, cols = x.stride()\n    kernel[(1,)](x, rows, cols)\n"
    write({"k.py": kernel("", "x") + launcher})
    [edit] = api.mutate("k.py", rules="stride-to-dense")
    assert edit.after == "rows, cols = x.contiguous().stride()"
