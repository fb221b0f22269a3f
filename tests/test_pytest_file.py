"""The generated file draws what a probe draws, compares as the oracle does, and lets no name become code."""

import ast
import dataclasses
import math
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kernelmut.output.tests.pytest_cases import (
    Drawn,
    GeneratedTest,
    Given,
    ImportedFunction,
    Sample,
    StoredOutput,
)
from kernelmut.output.tests.pytest_file import file_text, write_tests
from kernelmut.output.tests.pytest_probes import drawn_tensors
from kernelmut.output.tests.pytest_regression import ListingJob
from kernelmut.output.tests.worker import list_related
from kernelmut.runtime import readings
from kernelmut.spec.allowance import Allowance
from kernelmut.spec.probes.recipe import DISTRIBUTIONS, LAYOUTS, NON_FINITE_DISTRIBUTIONS, Probe, Values
from kernelmut.spec.targets.target import Target
from kernelmut.substrate import Dim, Problem, Substrate, Tensor
from kernelmut.worker import standalone
from kernelmut.worker.inputs import draw_inputs
from kernelmut.worker.oracle import measures

SQUARE = ("n", "n")
DATA = {
    "x": Tensor(("m", "n")),
    "scalar": Tensor(()),
    "half": Tensor(("n",), "positive", dtype="float16"),
    **{domain: Tensor(("m",), domain) for domain in ("sign", "mask", "zero")},
    "index": Tensor(("m",), "index", below="n"),
    **{name: Tensor(SQUARE, structure=name) for name in ("upper", "lower", "symmetric", "softmax")},
    "offsets": Tensor(("n+1",), "offsets", upto="m", dtype="int32"),
    "lengths": Tensor(("n",), "lengths", upto="m", least=1),
    "counts": Tensor(("n",), "counts", upto="m"),
    "slots": Tensor(("n",), "index", "n+m", distinct="all", sentinel=-1, structure="sorted"),
    "experts": Tensor(("m",), "index", "n", structure="sorted"),
    **{f"{kind}_codes": Tensor(("cdiv(m, 8)", "n"), "code", dtype=kind) for kind in ("int32", "uint8")},
    "fp8": Tensor(("m", "n"), dtype="float8_e4m3fn"),
}
WEIGHTS = {name: Tensor(("n",), initialiser=name, fan_in=("m",)) for name in ("ones", "zeros", "fan-in")}
TARGET = Target(
    Problem("p"), Substrate("s", "f", "g", {"m": Dim(), "n": Dim()}, DATA | WEIGHTS), Path("s.py"), ""
)
RECORDER = ImportedFunction("recorder", "call")


def probes():
    finite = [each for each in DISTRIBUTIONS if each not in NON_FINITE_DISTRIBUTIONS]
    for seed, distribution in enumerate(finite):
        is_for_weights = distribution in ("initial", "varied")
        values = dict.fromkeys(DATA, Values("normal" if is_for_weights else distribution, 0.3, -0.1))
        values |= dict.fromkeys(WEIGHTS, Values(distribution))
        yield Probe({"m": 70, "n": 19}, values, seed, seed + 1, layout=LAYOUTS[seed % len(LAYOUTS)])
        yield Probe({"m": 11, "n": 3}, values, seed, seed + 1)


def recipes(probe):
    [listed] = list_related(ListingJob(TARGET.substrate, probe), None)
    return list(drawn_tensors(TARGET, probe, listed).values())


def run_tests(path, kernel):
    """With another function under test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(path.parent)
        patch.setitem(sys.modules, "recorder", SimpleNamespace(call=kernel))
        tests = [value for name, value in runpy.run_path(path).items() if name.startswith("test_")]
    del sys.modules["kernel_test_helpers"]
    for test in tests:
        test()
    return len(tests)


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    """A generated file may switch the interpreter on."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")


@pytest.mark.parametrize(("dtype", "where"), [(torch.float32, "cpu"), (torch.float64, "meta")])
def test_it_draws_the_probes_own_numbers_whatever_a_suites_defaults(dtype, where, tmp_path):
    cases = [GeneratedTest("draw", RECORDER, recipes(probe), ()) for probe in probes()]
    write_tests(tmp_path / "test_draws.py", cases)
    calls = []
    torch.set_default_dtype(dtype)
    try:
        with torch.device(where):
            run_tests(tmp_path / "test_draws.py", lambda *tensors: calls.append(tensors))
    finally:
        torch.set_default_dtype(torch.float32)
    for probe, tensors in zip(probes(), calls, strict=True):
        for got, drawn in zip(tensors, draw_inputs(TARGET.substrate, probe, "cpu"), strict=True):
            assert (got.dtype, got.stride()) == (drawn.dtype, drawn.stride()), probe
            assert torch.equal(got.cpu().double(), drawn.double()), probe


@pytest.mark.parametrize("shape", [(), (7,), (3, 5)])
def test_it_compares_as_the_oracle_does(shape):
    generator, allowance, verdicts = torch.Generator().manual_seed(0), Allowance(1e-4, 1e-6), set()
    for step in range(200):
        exact = torch.randn(shape, generator=generator).double() * 10.0 ** (step % 7 - 4)
        got = (exact * (1 + 10 ** (step % 11 / 5 - 5) * torch.randn(shape, generator=generator))).float()
        odd = (math.nan, math.inf, -math.inf)
        if step % 3 == 0:
            exact.view(-1)[0], got.view(-1)[0] = odd[step // 3 % 3], odd[step // 9 % 3]
        out = torch.zeros(readings.ORACLE_READINGS, dtype=torch.float64)
        measures.against_exact(out, got, measures.ExpectedOutput.of(exact, exact.float()), allowance)
        allowed = standalone.allowed_error(exact, got.dtype, *allowance)
        assert standalone.wrong_elements(got, exact, allowed).any() == bool(out[readings.WRONG])
        verdicts.add(bool(out[readings.WRONG]))
    assert verdicts == {False, True}


def test_an_output_that_is_never_written_fails(tmp_path):
    case = GeneratedTest("zeros", RECORDER, [Drawn((4,), 0.0)], [StoredOutput((4,), [Sample(3, 0.0, 1e-4)])])
    write_tests(tmp_path / "test_zeros.py", [case])
    assert run_tests(tmp_path / "test_zeros.py", torch.zeros_like) == 1
    with pytest.raises(AssertionError, match="nan"):
        run_tests(tmp_path / "test_zeros.py", lambda x: torch.empty_like(x))


def test_an_operator_may_write_to_an_argument_with_a_gradient(tmp_path):
    x = Drawn((5,), Values("normal"), requires_grad=True)
    case = GeneratedTest(
        "relu", RECORDER, [x], ImportedFunction("torch", "relu"), upstream=[Drawn((5,), 2.0)]
    )
    write_tests(tmp_path / "test_relu.py", [dataclasses.replace(case, writes_to_a_leaf=True)])
    assert run_tests(tmp_path / "test_relu.py", torch.relu_) == 1
    with pytest.raises(AssertionError, match="elements are wrong"):
        run_tests(tmp_path / "test_relu.py", torch.neg_)


@pytest.mark.parametrize(
    "text",
    ['"""\nraise SystemExit\n"""', '\\"; exit() #\r exit()', "coding: utf-7 \u2028\0é", "run", "class", ""],
)
def test_names_and_strings_stay_data(text, tmp_path):
    tensor = Drawn((2,), 1.0, name=text)
    case = GeneratedTest(
        text, RECORDER, [tensor, text, (text,), [math.inf]], (), {text: {text: -1}}, notes=[text]
    )
    write_tests(tmp_path / "test_names.py", [case, case], [text])
    calls = []
    assert (
        run_tests(tmp_path / "test_names.py", lambda *args, **kwargs: calls.append((args[1:], kwargs))) == 2
    )
    assert calls == [((text, (text,), [math.inf]), {text: {text: -1}})] * 2

    named = file_text([dataclasses.replace(case, function=ImportedFunction(f"{text}-", text))], tmp_path)
    [loading] = [each.value for each in ast.parse(named).body if isinstance(each, ast.Assign)]
    assert [each.value for each in loading.args] == [f"{text}-", text]


def test_it_is_clean_under_ruffs_defaults(tmp_path):
    drawn = recipes(next(probes()))
    x = Drawn((3, 5), Values("harsh-regimes"), requires_grad=True, dtype="bfloat16")
    cases = [
        GeneratedTest(
            "all",
            RECORDER,
            [*drawn, Drawn((90,), Given(range(90)), dtype="int64")],
            [StoredOutput((1,), [Sample(0, 1e20, 1e-7)])],
            dtypes=["float32"],
            written=[0],
        ),
        GeneratedTest(
            "back",
            RECORDER,
            [x],
            ImportedFunction("a", "b", tmp_path),
            upstream=[x],
            config=1,
            asks_for_cuda=True,
            imports_ask_for_cuda=True,
        ),
    ]
    write_tests(tmp_path / "test_all.py", cases, ["word " * 50])
    write_tests(tmp_path / "test_least.py", [GeneratedTest("one", RECORDER, [Drawn((1,), 0.0)], ())])
    for words in (["check", "--select", "E,F,I,B,W"], ["format", "--diff"]):
        command = [sys.executable, "-m", "ruff", *words, "--isolated", "--no-cache", tmp_path]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
