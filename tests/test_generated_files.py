"""Generated tests read as a person's would, and their shared helper file is never overwritten wrongly."""

import ast
import os
import subprocess
import sys

import pytest
import torch
from test_discrete_outputs import BITS

from kernelmut.errors import InputError
from kernelmut.output.tests import helper_file, helper_source
from kernelmut.output.tests.pytest_arguments import by_keyword
from kernelmut.output.tests.pytest_cases import Call, Drawn, GeneratedTest, ImportedFunction, Instance
from kernelmut.output.tests.pytest_file import write_tests
from kernelmut.output.tests.pytest_imports import definition_of, uses_cuda_on_import
from kernelmut.spec.probes.recipe import Values
from kernelmut.worker import standalone

RELU = ImportedFunction("torch", "relu")
X = Drawn((5,), Values("normal"))
OPS = """
import torch
import triton
import triton.language as tl

USED = []
CONFIGS = [triton.Config({"BLOCK": n}, pre_hook=lambda _, n=n: USED.append(n)) for n in (2, 8, 16)]


def wide_enough(configs, named, **_):
    return [each for each in configs if each.kwargs["BLOCK"] >= named["n"]]


@triton.heuristics({"EVEN": lambda args: args["n"] % 2 == 0})
@triton.autotune(CONFIGS, key=["n"], prune_configs_by={"early_config_prune": wide_enough})
@triton.jit
def kernel(x, y, n, factor, EVEN: tl.constexpr, BLOCK: triton.language.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, mask=at < n) * factor, mask=at < n)


def scale(x, factor, bias=None):
    y = torch.empty_like(x)
    kernel[(1,)](x, y, len(x), factor)
    assert USED[-1] == 16 and len(kernel.fn.configs) == 1 + 2
    return y


def exact(values, by, bias=None):
    return values * by


class Scale(torch.nn.Module):
    def __init__(self, n):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(n))

    def forward(self, x):
        return x.relu() * self.weight
"""


def case(distribution="normal"):
    return GeneratedTest("relu", RELU, [Drawn((5,), Values(distribution))], RELU)


def test_files_in_several_folders_run_together_without_kernelmut(tmp_path, device):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "ops.py").write_text(OPS)
    scale, exact, module = (ImportedFunction("lib.ops", n, tmp_path) for n in ("scale", "exact", "Scale"))
    tuned = GeneratedTest("scale", scale, [X, 2.0, None], exact, rtol=1e-5, config=1)
    instance = Instance("forward", {"n": 5}, {"weight": Drawn((5,), 1.0)})
    files = {
        "tests/a/test_a.py": tuned,
        "tests/a/test_b.py": case("ties"),
        "tests/b/test_c.py": GeneratedTest("module", module, [X], RELU, instance=instance),
        "tests/package/test_d.py": case("spikes"),
    }
    (tmp_path / "tests" / "package").mkdir(parents=True)
    (tmp_path / "tests" / "package" / "__init__.py").touch()
    assert len({write_tests(tmp_path / name, [each]) for name, each in files.items()}) == 3
    text = (tmp_path / "tests/a/test_a.py").read_text()
    assert "from lib.ops import exact, scale\n" in text
    assert "run(scale, x, factor=2.0)" in text and "in_fp64(exact, x, by=2.0)" in text

    code = "import sys, pytest; sys.modules['kernelmut'] = None; sys.exit(pytest.main(['-q', '..']))"
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | (
        {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path / "tests" / "b", env=environment, capture_output=True
    )
    assert b"4 passed" in done.stdout, done.stdout.decode()


def test_the_helpers_name_nothing_private_and_import_only_torch():
    tree = ast.parse(helper_source.module_text(helper_source.helpers().values()))
    imported = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    imported += [node.names[0].name for node in ast.walk(tree) if isinstance(node, ast.Import)]
    others = {name for name in imported if name.partition(".")[0] not in sys.stdlib_module_names}
    assert others == {"torch", "torch.overrides"}
    attributes = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    assert {each for each in attributes if "._" in each.replace(".__", ".")} <= {
        "sys._getframe",
        "sys._getframe(1).f_globals",
        "sys._getframe(1).f_globals.get",
        "str(sys._getframe(1).f_globals.get('__name__')).partition",
    }


def test_the_helper_file_holds_what_its_folder_uses_and_no_more(tmp_path):
    shared = write_tests(tmp_path / "test_a.py", [case("ties")])
    assert write_tests(tmp_path / "test_b.py", [case("spikes")]) == shared
    assert "def ties" in shared.read_text() and "def spikes" in shared.read_text()
    write_tests(tmp_path / "test_a.py", [case()])
    assert "def ties" not in shared.read_text() and "def spikes" in shared.read_text()


def test_an_edited_helper_file_is_kept(tmp_path):
    shared = write_tests(tmp_path / "test_a.py", [case()])
    shared.write_text(edited := shared.read_text() + "\nMINE = 1\n")
    write_tests(tmp_path / "test_b.py", [case()])
    with pytest.raises(InputError, match=r"was edited.*`spikes`"):
        write_tests(tmp_path / "test_c.py", [case("spikes")])
    assert shared.read_text() == edited and not (tmp_path / "test_c.py").exists()


def test_a_helper_that_another_file_uses_is_never_changed(tmp_path, monkeypatch):
    shared = write_tests(tmp_path / "test_a.py", [case("ties")])
    before, later = shared.read_text(), helper_source.helpers() | {"ties": "def ties(out, rng):\n    pass"}
    monkeypatch.setattr(helper_file, "helpers", lambda: later)
    with pytest.raises(InputError, match=r"test_a\.py uses `ties`"):
        write_tests(tmp_path / "test_b.py", [case()])
    assert shared.read_text() == before
    write_tests(tmp_path / "test_a.py", [case("ties")])
    assert shared.read_text() != before


@pytest.mark.parametrize(
    ("source", "positional", "keywords"),
    [
        ("def f(x, n, out=None, eps=1): ...", 1, ["n", "out", "eps"]),
        ("def f(x, n, out, eps=1.0): ...", 1, ["n", "out"]),
        ("def f(x, n, /, out, eps): ...", 3, ["eps"]),
        ("def f(x, *rest): ...", 4, []),
        ("def f(x, n, out, eps): ...\nf = g", 4, []),
        ("def d(g): return lambda *a: g(*a)\n@d\ndef f(x, n, out, eps): ...", 4, []),
        (
            "def d(g): return lambda *a, **k: g(*a, **k)\n@d\ndef f(x, n, out, eps): ...",
            1,
            ["n", "out", "eps"],
        ),
    ],
)
def test_keywords_are_used_only_where_the_function_takes_them(source, positional, keywords, tmp_path):
    (tmp_path / "m.py").write_text(source)
    call = by_keyword(Call([X, 3, X, 1.0], {}, [2]), definition_of(ImportedFunction("m", "f", tmp_path)))
    assert (len(call.args), list(call.kwargs)) == (positional, keywords)
    assert call.written == ["out" if "out" in keywords else 2]


def test_only_code_that_asks_about_cuda_at_import_is_imported_as_if_on_a_gpu():
    asking = "def kind(): return torch.cuda.get_device_name()\n"
    assert not uses_cuda_on_import([asking, '"""For cuda."""\ndef f(x): return kind()'])
    assert uses_cuda_on_import([asking, "@triton.autotune(utils.kind())\ndef f(x): ..."])


def test_a_reference_stays_in_fp64_through_casts_but_keeps_its_fp8_codes():
    x = torch.tensor([1 + 2**-40], dtype=torch.float64)

    def reference(x):
        return x.float(), x.to(torch.float16), torch.zeros(1).add_(x), x.to(torch.float8_e4m3fn).float()

    assert [y.item() for y in standalone.in_fp64(reference, x)] == [x.item()] * 3 + [1]


def test_a_gradient_that_is_never_written_is_nan():
    class Lazy(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, dy: dy.new_empty(dy.shape))

    x, before = torch.ones(3, requires_grad=True), (torch.empty, dict(vars(torch.Tensor)))
    [gradient] = standalone.run(standalone.gradients(Lazy.apply, torch.ones(3)), x)
    assert gradient.isnan().all() and (torch.empty, dict(vars(torch.Tensor))) == before


def test_only_codes_that_rounding_decides_are_left_out():
    x = torch.tensor([0.5, 1.2, 2.5 + 1e-6, 3.0])

    def quantise(x):
        return x.round().to(torch.int8), x / 2

    expected, ignored = standalone.in_fp64(quantise, x), standalone.near_ties(1e-4, quantise, x)
    assert [each.tolist() for each in ignored] == [[True, False, True, False], [False] * 4]
    standalone.assert_close([torch.tensor([1, 1, 2, 3]), x / 2], expected, 1e-4, 0, ignored)
    with pytest.raises(AssertionError, match="1 of 4 elements"):
        standalone.assert_close([torch.tensor([1, 2, 2, 3]), x / 2], expected, 1e-4, 0, ignored)


@pytest.mark.parametrize("name", BITS)
def test_a_reference_reads_the_bits_of_a_float_at_its_own_width(name):
    reference, dtype, without_bits = BITS[name]
    x = torch.randn(4, 32, generator=torch.Generator().manual_seed(0)).to(dtype)
    [exact], [ignored] = standalone.in_fp64(reference, x), standalone.near_ties(1e-6, reference, x)

    assert exact.double().equal(without_bits(x).double()) and not ignored.any()
