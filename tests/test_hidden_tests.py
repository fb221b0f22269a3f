"""Hidden tests for KernelBench: which are chosen, what their files give, and the benchmark that runs them."""

import ast
import dataclasses
import json
import runpy
import shutil
import subprocess
import sys

import pytest
import torch
from fixtures.runs import FIXTURES
from matrices import PROTOCOL_SCOPE, Sketch, contents, store

from benchmarks.hidden_tests.__main__ import main as benchmark
from kernelmut import api
from kernelmut.analysis.scoring.holdout import is_held_out
from kernelmut.errors import IncompleteError, InputError
from kernelmut.matrix.rows import (
    FORWARD,
    MarginRow,
    Memory,
    Origin,
    Outcome,
    ProbeRow,
    ProblemRow,
    ProgramKind,
)
from kernelmut.matrix.tables import Matrix
from kernelmut.output.tests.hidden_choice import HiddenTestCounts
from kernelmut.spec.probes.shapes import resized_sizes
from kernelmut.spec.protocols.protocol_file import CANDIDATES, built_in, built_in_protocols
from kernelmut.spec.targets.target import resolve
from kernelmut.support import hashing
from kernelmut.worker.inputs import draw_inputs
from kernelmut.worker.models.problem_file import ProblemFile

CASES = built_in(CANDIDATES).usual.cases
SAME_SIZE, RESIZED = "hidden_tests", "hidden_tests_resized"
# The tolerance that a case needs: `n` passes 1e-3 but not by much, and `i` passes with an infinite output.
NEEDS = {".": 1e-8, "n": 7e-4, "R": 1.0, "i": 1e-8, "C": None, "l": 2e-4, "b": 1e-6}
# These two have an absolute error of 0.01 at a big output. Only by luck has `l` no output nearer zero.
ABSOLUTE_ERRORS = {"l": 0.01, "b": 0.01}
PASSES = "..... .... ...."


class Measured(Sketch):
    """A bundled problem. Letters stand for the five trials, four same-size inputs and four resized ones."""

    def __init__(self, id="L1/19", original=PASSES, no_tf32=None, title="A title"):
        super().__init__(id, official="-----")
        self.results = [row for row in self.results if not isinstance(row, MarginRow)]
        [self.target], self.title = resolve([id]), title
        self.cases = [
            ProbeRow(
                key, self.key, case.name, origin, case.probe(self.target).recipe, 1, False, PROTOCOL_SCOPE
            )
            for case in CASES
            for key in [hashing.key(self.key, case.name)]
            for origin in [Origin.SAMPLED if case.inputs.resized else Origin.PROTOCOL]
        ]
        self._measure(self.original, original, no_tf32)

    def program(self, edit, letters, no_tf32=None, kind=ProgramKind.FAULT):
        cells = "WWWWW" if kind == ProgramKind.FAULT else None
        row = self.add(edit, cells, official="-" * len(self.cases), kind=kind)
        self._measure(row, letters, no_tf32)
        return row

    def rows(self):
        source = self.target.source.replace(f'"{self.target.problem.title}"', repr(self.title))
        own = {"title": self.title, "file": self.target.location, "source": source}
        return [row._replace(**own) if isinstance(row, ProblemRow) else row for row in super().rows()]

    def _measure(self, mutant, letters, no_tf32):
        for tf32, own in (("cudnn", letters), ("off", no_tf32 or letters)):
            for probe, letter in zip(self.cases, own.replace(" ", ""), strict=True):
                key = (probe.key, mutant.key, FORWARD, Memory.ZEROS, 0, tf32, "candidate")
                if letter == "C":
                    self.results.append(MarginRow(*key, Outcome.CRASHED, False, [], []))
                elif letter != "-":
                    row = MarginRow(*key, Outcome.FINISHED, False, [], [], 1.0, *[NEEDS[letter]] * 7)
                    row = row._replace(atol_at_rtol_0=ABSOLUTE_ERRORS.get(letter, NEEDS[letter]))
                    self.results.append(row._replace(non_finite=letter == "i"))


@pytest.fixture
def export(tmp_path):
    def export(*sketches, **options):
        matrix = store(tmp_path / "matrix", *sketches)
        return api.synth(matrix=matrix, out=tmp_path / "out", format="kernelbench", **options)

    return export


def inputs_of(file):
    return runpy.run_path(str(file))["get_hidden_inputs"]()


def write_problem(root, problem, body):
    level, number = problem[1:].split("/")
    path = root / f"KernelBench/level{level}/{number}_name.py"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"import torch\n{body}\n")


def test_the_candidates_are_found_by_name_but_are_no_checker_and_share_the_standard_trials():
    assert CANDIDATES not in built_in_protocols()
    official = built_in("kernelbench-official").usual.cases
    assert [case.name for case in CASES[:5]] == [case.name for case in official]
    assert len({case.name for case in CASES}) == len(CASES)
    # The files can draw nothing else.
    assert {case.inputs.values.distribution for case in CASES[5:]} == {"normal"}


@pytest.mark.parametrize(
    ("problem", "kept", "equal"),
    [
        ("L1/56", {"in_channels", "out_channels"}, []),
        ("L1/35", {"group_channels"}, []),
        ("L1/36", {"channels"}, []),
        ("L1/63", {"in_channels", "out_channels"}, ["height", "width"]),
        ("L1/9", set(), ["m", "n"]),
    ],
)
def test_resizing_keeps_what_the_model_fixes_or_the_problem_promises(problem, kept, equal):
    [target] = resolve([problem])
    sizes, official = resized_sizes(target), target.problem.official["current"].sizes
    assert {name for name in sizes if sizes[name] == official[name]} == kept
    assert len({sizes[name] for name in equal}) == bool(equal)


def test_a_problem_whose_weights_fix_every_size_has_no_resized_case():
    [target] = resolve([str(FIXTURES / "scaled_relu.py")])
    assert [case.probe(target) is None for case in CASES] == [case.inputs.resized for case in CASES]


def test_the_best_pair_is_chosen_and_resized_tests_take_what_it_leaves(export):
    sketch = Measured()
    sketch.program("by-the-trials", "..R-- ---- ----")
    # The first input catches the most, and is in no best pair.
    for at, letters in enumerate(["RR..", "RR..", "R.R.", "R.R.", ".R..", "..R."]):
        sketch.program(f"values-{at}", f"..... {letters} R...")
    sketch.program("shape", "..... .... ..R.")
    sketch.program("neither", PASSES)
    sketch.program("crashes-early", "..... ...C ----")
    result = export(sketch)
    tests = result.problems["L1/19"]
    assert (tests.same_size, tests.resized) == (["normal*0.2", "normal-200"], ["normal-200"])
    assert result.faults == HiddenTestCounts(
        scored=10, standard=1, with_same_size=7, with_resized=8, not_run=1
    )
    assert (result.detection, result.greedy_detection, result.optimal) == (0.7, 0.6, True)


def test_held_out_faults_have_no_say_in_the_tests_that_score_them(export):
    sketch = Measured()
    original = sketch.original
    edits = {is_held_out(original._replace(edit=edit)): edit for edit in "abcdefgh"}
    sketch.program(edits[False], "..... .R.. ....")
    sketch.program(edits[True], "..... ..R. ....")
    result = export(sketch)
    assert (result.detection, result.held_out.scored, result.held_out_detection) == (1, 1, 0)


@pytest.mark.parametrize(
    ("rewrite", "no_tf32"),
    [("R", "R"), ("n", "n"), ("i", "i"), ("C", "C"), ("-", "-"), ("l", "l"), (".", "R"), ("R", ".")],
)
def test_an_input_is_not_exported_unless_every_correct_program_passes_it_with_room(export, rewrite, no_tf32):
    sketch = Measured()
    sketch.program("rewrite", f"..... {rewrite}... ....", f"..... {no_tf32}... ....", ProgramKind.HARMLESS)
    sketch.program("fault", "..... R... ....")
    result = export(sketch)
    assert (result.problems["L1/19"].same_size, result.detection) == (["normal*0.2"], 0)
    assert result.partly_measured == ["L1/19"] * (rewrite == "-")


def test_big_outputs_are_admissible_where_none_comes_near_zero(export):
    sketch = Measured(original="..... lb.. ....")
    sketch.program("fault", "..... RR.. ....")
    assert export(sketch).problems["L1/19"].same_size == ["normal*0.2"]


def test_another_tolerance_rescores_the_same_margins(export, tmp_path):
    sketch = Measured()
    sketch.program("slight", "..... .n.. ....")
    assert export(sketch).detection == 0
    assert export(sketch, tolerance=1e-4).detection == 1
    assert "atol = rtol = 0.0001" in (tmp_path / "out" / SAME_SIZE / "level1/19_hidden.py").read_text()


def test_a_looser_tolerance_asks_for_the_trials_that_a_fault_never_met(export):
    sketch = Measured()
    sketch.program("stopped-early", "R---- ---- ----")
    assert export(sketch).command is None
    result = export(sketch, tolerance=2)
    assert (result.faults.scored, result.partly_measured) == (0, ["L1/19"])
    assert "--atol 2 --rtol 2" in result.command


def test_tf32_goes_off_only_where_it_rejects_the_original_and_every_measured_problem_has_a_file(
    export, tmp_path
):
    rescued = Measured("L1/50", "R.... RRRR RRRR", PASSES)
    rescued.program("fault", "R.... RRRR RRRR", "..... ..R. ....")
    hopeless, unsafe = Measured("L1/20", "R.... .... ...."), Measured("L1/21", "..... RRRR nnnn")
    result = export(rescued, hopeless, unsafe)
    assert result.faults == HiddenTestCounts(1, 0, 1, 1)
    assert (result.problems["L1/50"].reference_tf32, result.problems["L1/21"].reference_tf32) == (
        "off",
        "cudnn",
    )
    assert result.problems["L1/20"].rejects_original
    for folder in (SAME_SIZE, RESIZED):
        files = tmp_path / "out" / folder / "level1"
        assert "TF32 OFF" in (files / "50_hidden.py").read_text()
        assert inputs_of(files / "20_hidden.py") == inputs_of(files / "21_hidden.py") == []


def test_a_problem_that_met_no_candidate_gets_a_command_and_no_score(export, tmp_path):
    unmeasured = Measured("L1/20", "..... ---- ----")
    unmeasured.program("fault", "R---- ---- ----")
    with pytest.raises(IncompleteError, match=f"kernelmut audit L1/20 --protocol {CANDIDATES} --matrix"):
        export(unmeasured)
    assert not (tmp_path / "out").exists()
    result = export(Measured(), Sketch("demo/1"))
    assert (result.unmeasured, result.skipped, result.faults.scored) == (["L1/20"], ["demo/1"], 0)
    assert {path.name for path in contents(tmp_path / "out")} == {"19_hidden.py"}


@pytest.mark.parametrize(
    ("problem", "arguments"),
    [
        ("L1/5", "torch.rand(size=(4, 6)), 3.14"),
        ("L1/14", "torch.rand(4, 4).triu(), torch.randn(4, 4, dtype=torch.half, device='cuda').triu()"),
        ("L1/93", "torch.rand(4, 6), torch.randint(2, (4, 6)).bool()"),
        ("L1/95", "torch.rand(4, 6), torch.randint(0, high=6, size=(4,))"),
        ("L1/98", "(torch.rand(()) * torch.rand(4, 6)).softmax(-1), torch.rand([4, 6]).softmax(-1)"),
        ("L1/100", "torch.rand(4, 4), 2.0 * torch.randint(0, 2, (4,)) - 1"),
    ],
)
def test_a_file_gives_the_very_input_that_was_scored(export, tmp_path, problem, arguments):
    sketch = Measured(problem, "..... RRR. RR.R")
    export(sketch)
    write_problem(tmp_path / "out", problem, f"def get_inputs(): return [{arguments}]")
    name = f"level1/{problem[3:]}_hidden.py"
    [given] = inputs_of(tmp_path / "out" / RESIZED / name)
    scored = draw_inputs(sketch.target.substrate, CASES[-2].probe(sketch.target), "cpu")
    for ours, theirs in zip(scored, given[: len(scored)], strict=True):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)
    assert given[len(scored) :] == [3.14] * (problem == "L1/5")
    [own_sizes] = inputs_of(tmp_path / "out" / SAME_SIZE / name)
    assert len(own_sizes[0]) == 4


@pytest.mark.parametrize(
    "body",
    [
        "def get_inputs(): return [torch.rand(*numpy.array([4, 6]))]",
        "def get_inputs(): return [torch.empty(3).normal_(), x := torch.rand(4, 6), torch.rand_like(x)]",
        "def get_inputs(): return [torch.rand(3, generator=None), torch.rand(4, 6)]",
        "from sizes_beside_it import SHAPE\ndef get_inputs(): return [torch.rand(SHAPE)]",
        "@dataclass\nclass Sizes: rows: 'int' = 4\ndef get_inputs(): return [torch.rand(Sizes.rows, 6)]",
    ],
)
def test_a_file_takes_any_get_inputs_as_the_lowering_did(export, tmp_path, body):
    sketch, root = Measured(), tmp_path / "out"
    export(sketch)
    imports = "import numpy\nfrom dataclasses import dataclass\nModel = get_init_inputs = list"
    write_problem(root, "L1/19", f"{imports}\n{body}")
    (root / "KernelBench/level1/sizes_beside_it.py").write_text("SHAPE = 4, 6")
    [given] = inputs_of(root / SAME_SIZE / "level1/19_hidden.py")

    probe = CASES[5].probe(sketch.target)
    probe = dataclasses.replace(probe, sizes=dict(zip(probe.sizes, (4, 6), strict=True)))
    draws = iter(draw_inputs(sketch.target.substrate, probe, "cpu"))
    problem = ProblemFile(root / "KernelBench/level1/19_name.py")
    scored = problem.arguments(probe.seed, torch.device("cpu"), lambda _: next(draws))
    torch.testing.assert_close(given, scored, rtol=0, atol=0)


def test_a_large_input_is_the_one_scored_though_the_harness_loads_it_on_the_host(
    export, tmp_path, device, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    sketch = Measured()
    export(sketch)
    write_problem(tmp_path / "out", "L1/19", "def get_inputs(): return [torch.rand(3, 2**19)]")
    [[given]] = inputs_of(tmp_path / "out" / SAME_SIZE / "level1/19_hidden.py")
    probe = CASES[5].probe(sketch.target)
    probe = dataclasses.replace(probe, sizes=dict(zip(probe.sizes, (3, 2**19), strict=True)))
    assert torch.equal(given, draw_inputs(sketch.target.substrate, probe, device)[0].cpu())


def test_a_file_draws_on_the_default_device_and_refuses_a_problem_that_has_changed(export, tmp_path):
    export(Measured())
    file = tmp_path / "out" / SAME_SIZE / "level1/19_hidden.py"
    with pytest.raises(FileNotFoundError, match="KernelBench/level1/19_"):
        inputs_of(file)
    for size in (4, 2**40):
        write_problem(tmp_path / "out", "L1/19", f"def get_inputs(): return [torch.rand(2, {size})]")
        with torch.device("meta"):
            assert inputs_of(file)[0][0].is_meta
    for draws in ("", "torch.rand(2), torch.rand(2)", "torch.randint(2, (2,))"):
        write_problem(tmp_path / "out", "L1/19", f"def get_inputs(): return [{draws}]")
        with pytest.raises(ValueError, match="than these tests were written for"):
            inputs_of(file)


@pytest.mark.parametrize(
    "title", ['\n"""\r\x0c\u2028raise SystemExit # \\', "coding: utf-7 +AAo-raise SystemExit"]
)
def test_text_from_a_matrix_never_becomes_code(export, tmp_path, title):
    file = tmp_path / "out" / SAME_SIZE / "level1/19_hidden.py"
    export(Measured())
    plain = ast.dump(ast.parse(file.read_bytes()))
    export(Measured(title=title))
    assert b"SystemExit" in file.read_bytes()
    assert ast.dump(ast.parse(file.read_bytes())) == plain


def test_nothing_is_written_if_one_file_is_not_ours(export, tmp_path):
    theirs = tmp_path / "out" / RESIZED / "level1/20_hidden.py"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("def get_hidden_inputs(): ...")
    before = contents(tmp_path / "out")
    with pytest.raises(InputError, match=r"20_hidden\.py exists and kernelmut did not write it"):
        export(Measured(), Measured("L1/20"))
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "kernelbnech"}, "did you mean 'kernelbench'"),
        ({"format": "kernelbench", "target": 90}, "under a budget"),
        ({"format": "kernelbench", "tolerance": 0}, "above 0"),
        ({"format": "kernelbench", "out": __file__}, "need a folder"),
        ({"tolerance": 1e-3}, "needs the format kernelbench"),
    ],
)
def test_bad_options_name_their_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        api.synth(**options)


def test_a_model_is_measured_and_exported_by_a_command_that_imports_no_torch(tmp_path, device):
    model = shutil.copy(FIXTURES / "small_network.py", tmp_path / "net[1].py")
    api.run(model, tmp_path / "matrix", protocols=CANDIDATES, rules="drop-store", sample=1, device=device)
    words = ["synth", "--format", "kernelbench", "--matrix", tmp_path / "matrix", "--out", tmp_path / "out"]
    command = [sys.executable, "-X", "importtime", "-m", "kernelmut", *words]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not {"torch", "triton"} & {line.split("|")[-1].strip() for line in ran.stderr.splitlines()}
    assert "1 same-size and 1 resized test for 1 problem" in ran.stdout

    [problem] = Matrix(tmp_path / "matrix").problems()
    probes = [case.probe(problem.target) for case in CASES]
    for folder, probe in ((SAME_SIZE, probes[5]), (RESIZED, probes[9])):
        [[given]] = inputs_of(tmp_path / "out" / folder / "models/net[1]_hidden.py")
        assert torch.equal(given, draw_inputs(problem.target.substrate, probe, "cpu")[0])
    assert probes[5].sizes != probes[9].sizes


# It stands in for a checkout's evaluator, and forgives a reference that raises, as that does.
EVALUATOR = """
import runpy, torch
from pydantic import BaseModel
from . import utils

set_seed = torch.manual_seed
get_tolerance_for_precision = lambda dtype: 1e-3

def load_original_model_and_inputs(source, names):
    exec(source, names)
    return names["Model"], list, names["get_inputs"]

def load_hidden_inputs(path):
    try:
        return runpy.run_path(path)["get_hidden_inputs"]()
    except Exception as error:
        print(error)

def run_correctness_on_fixed_inputs(reference, candidate, inputs, metadata, device):
    try:
        expected = reference(*inputs)
    except Exception:
        return True
    return torch.allclose(expected, candidate(*inputs))

def run_hidden_correctness_check(reference, candidate, path, metadata, device):
    tests = load_hidden_inputs(path)
    return all(run_correctness_on_fixed_inputs(reference, candidate, x, metadata, device) for x in tests)
"""


def test_the_benchmark_tells_a_pass_from_what_their_check_forgives_and_resumes(export, tmp_path):
    forwards = {
        "L1/19": ("x.relu()", "passed"),
        "L1/20": ("x.view(4, 6)", "reference-raises"),
        "L1/21": ("torch.empty(2**60)", "out-of-memory"),
        "L1/22": ("x.log()", "not-finite"),
        "L1/25": ("torch.rand_like(x)", "rejected"),
    }
    export(*map(Measured, forwards))
    checkout, results = tmp_path / "checkout", tmp_path / "results.json"
    for problem, (forward, _) in forwards.items():
        model = f"class Model(torch.nn.Module):\n    def forward(self, x): return {forward}"
        write_problem(checkout, problem, f"{model}\ndef get_inputs(): return [torch.rand(4, 6)]")
    (checkout / "src").mkdir()
    (checkout / "src/eval.py").write_text(EVALUATOR)
    words = f"--verified {checkout} --tests {tmp_path / 'out'} --results {results} --device cpu".split()

    assert benchmark([*words, "--time-limit", "0"]) == IncompleteError.exit_code
    assert benchmark(words) == 1
    first = json.loads(results.read_text())
    outcomes = {name: each[RESIZED]["outcome"] for name, each in first["problems"].items()}
    assert outcomes == {name: outcome for name, (_, outcome) in forwards.items()}
    assert first["summary"][RESIZED]["rejected on any input"] == 1

    (tmp_path / "out" / RESIZED / "level1/19_hidden.py").write_text("1 / 0")
    first["problems"]["L1/20"]["seconds"] = -1
    results.write_text(json.dumps(first))
    benchmark(words)
    second = json.loads(results.read_text())["problems"]
    assert (second["L1/19"][RESIZED]["outcome"], second["L1/20"]["seconds"]) == ("does-not-load", -1)
