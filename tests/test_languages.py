"""Scores for each language, and that CUDA in the shipped census moves no Triton figure."""

import json
import re
from pathlib import Path

import pytest
from matrices import OFFICIAL
from test_cli import kernelmut  # noqa: F401
from twins import add_problems

from benchmarks.results_page.cuda import cuda_values
from benchmarks.results_page.shipped import Shipped
from kernelmut import api
from kernelmut.errors import IncompleteError, InputError
from kernelmut.output.reports.sources import sources_on_disk
from kernelmut.spec.protocols.protocol_file import CANDIDATES, built_in
from kernelmut.spec.targets.target import resolve
from kernelmut.support.languages import Language

# Only the first two have met every protocol.
TRITON, TWINNED = ["L1/19", "L1/23", "L1/22"], ["L1/19", "L1/23"]
CUDA = [f"cuda/{name}" for name in TWINNED]


@pytest.fixture(scope="module")
def without_cuda(tmp_path_factory):
    return add_problems(tmp_path_factory.mktemp("without_cuda"), triton=TRITON)


@pytest.fixture(scope="module")
def with_cuda(tmp_path_factory):
    return add_problems(tmp_path_factory.mktemp("with_cuda"), triton=TRITON, cuda=TWINNED)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return add_problems(tmp_path_factory.mktemp("mixed"), mixed=["L1/23"])


@pytest.fixture
def ship(monkeypatch):
    """Makes a folder the shipped census."""

    def use(folder):
        for module in ("store", "tables"):
            monkeypatch.setattr(f"kernelmut.matrix.{module}.shipped_matrix", lambda: folder)

    return use


@pytest.fixture
def run(kernelmut):  # noqa: F811
    return kernelmut


def score_of(protocol=OFFICIAL, **options):
    [score] = api.audit(protocol, **options).protocols
    return score


def counts(rate):
    return rate.scored, rate.detected, rate.not_run, rate.interval


@pytest.mark.parametrize(
    "command",
    [
        f"audit -p {OFFICIAL} -p gpuemu",
        f"audit -p {OFFICIAL} --atol 1e-2 --witness paper",
        "audit -p budget-2",
        f"audit -p {OFFICIAL} --problem softmax --problem L1",
        "league",
        f"compare {OFFICIAL} gpuemu",
        "synth --budget 2",
        "synth --format kernelbench",
        f"tolerance -p {OFFICIAL}",
        f"calibrate -p {OFFICIAL}",
        "cheats",
        "ladder",
        "report --out report.json",
    ],
)
def test_cuda_in_the_shipped_census_moves_no_figure(command, run, ship, without_cuda, with_cuda):
    def printed(census):
        ship(census)
        result = run(f"{command} --json")
        assert result.code == 0, result.err
        data = result.json()
        for each in data.get("protocols", ()):
            each.get("languages", {}).pop("cuda", None)
        return data

    assert printed(with_cuda) == printed(without_cuda)


def test_the_shipped_census_is_triton_when_it_is_named_by_its_folder_too(ship, with_cuda):
    ship(with_cuda)
    assert api.audit(OFFICIAL, matrix=with_cuda).matrix.problems == sorted(TRITON)


def test_the_shipped_audit_has_the_cuda_score_beside_the_headline(run, ship, without_cuda, with_cuda):
    ship(without_cuda)
    before = run(f"audit -p {OFFICIAL}").out.splitlines()
    ship(with_cuda)
    after = run(f"audit -p {OFFICIAL}").out.splitlines()
    score, cuda = score_of(), score_of(language="cuda")
    assert after.pop(2).startswith(f"  CUDA, scored apart: {cuda.detected} of {cuda.scored}, ")
    assert after == before
    assert {name: (counts(own), own.in_headline) for name, own in score.languages.items()} == {
        "triton": (counts(score), True),
        "cuda": (counts(cuda), False),
    }
    assert 0 < cuda.scored < score.scored


def test_no_cuda_score_is_beside_a_checker_that_has_none_or_a_choice_of_triton(ship, with_cuda):
    ship(with_cuda)
    for score in (score_of("budget-2"), score_of(language="triton"), score_of(problems="L1/23")):
        assert list(score.languages) == ["triton"]


@pytest.mark.parametrize(
    ("options", "selected"),
    [
        ({"language": "CUDA"}, CUDA),
        ({"problems": "cuda"}, CUDA),
        ({"problems": "cuda/L1/23"}, ["cuda/L1/23"]),
        ({"problems": "cuda/softmax"}, ["cuda/L1/23"]),
        ({"problems": "L1/23", "language": "cuda"}, ["cuda/L1/23"]),
        ({"problems": "L1", "language": "cuda"}, CUDA),
        ({"problems": ["L1/22", "cuda/L1/23"]}, ["L1/22", "cuda/L1/23"]),
    ],
)
def test_cuda_is_selected_by_language_or_by_name(ship, with_cuda, options, selected):
    ship(with_cuda)
    assert api.audit(OFFICIAL, **options).matrix.problems == selected


def test_each_command_takes_the_language(run, ship, with_cuda):
    ship(with_cuda)
    for command in ("league", f"tolerance -p {OFFICIAL}", f"calibrate -p {OFFICIAL}", "report --out r.json"):
        assert run(f"{command} --language cuda --json").json()["matrix"]["problems"] == CUDA
    assert list(run("synth --language cuda --json").json()["suite"]["problems"]) == CUDA
    compared = run(f"compare {OFFICIAL} gpuemu --language cuda --json").json()
    assert {each["id"].partition(":")[0] for each in compared["only_second"]} == set(CUDA)
    assert run("league --language cuda").out.rstrip().endswith("--language cuda")


def test_a_cuda_mutant_is_shown(ship, with_cuda):
    ship(with_cuda)
    miss = score_of(problems="cuda/L1/23").misses[0]
    details = api.show(miss.id, protocols=OFFICIAL)
    assert (details.problem, details.file) == ("cuda/L1/23", "kernelmut:cuda/softmax.py")


@pytest.mark.parametrize(
    "command",
    [
        f"audit -p {OFFICIAL} --language cuda",
        f"audit -p {OFFICIAL} --problem cuda",
        "league --problem cuda/L1/23",
        "show cuda/L1/23:0123",
        "replay cuda/L1/23:0123",
    ],
)
def test_a_shipped_census_without_cuda_says_so(command, run, ship, without_cuda):
    ship(without_cuda)
    result = run(command)
    assert result.code == 2
    assert "the shipped census has no CUDA results" in result.err


def test_a_language_that_selects_nothing_is_refused(without_cuda, with_cuda):
    with pytest.raises(InputError, match=f"{re.escape(str(without_cuda))} has no CUDA results$"):
        score_of(matrix=without_cuda, language="cuda")
    with pytest.raises(InputError, match="no CUDA results for L1/22"):
        score_of(matrix=with_cuda, problems="L1/22", language="cuda")
    with pytest.raises(InputError, match="unknown language 'cude'; did you mean 'cuda'"):
        score_of(matrix=with_cuda, language="cude")


@pytest.mark.parametrize("matrix", ["with_cuda", "mixed"])
def test_a_users_headline_covers_both_languages_and_is_split(matrix, request, run):
    folder = request.getfixturevalue(matrix)
    whole = score_of(matrix=folder)
    parts = {each.value: api.audit(OFFICIAL, matrix=folder, language=each) for each in Language}
    assert whole.scored == sum(own.protocols[0].scored for own in parts.values())
    printed = run(f"audit -p {OFFICIAL} --matrix {folder}").out
    for name, part in parts.items():
        [own] = part.protocols
        assert counts(whole.languages[name]) == counts(own)
        assert f"\n  {Language(name).label} alone: {own.detected} of {own.scored}, " in printed
        assert not part.matrix.unselected
    assert " alone: " not in run(f"audit -p {OFFICIAL} --matrix {folder} --language cuda").out


@pytest.mark.parametrize("name", ["report.md", "report.html"])
def test_reports_show_each_language(name, tmp_path, ship, with_cuda, without_cuda):
    def written(**options):
        api.report(tmp_path / name, protocols=OFFICIAL, **options)
        return (tmp_path / name).read_text("utf-8")

    cuda = score_of(matrix=with_cuda, language="cuda")
    assert re.search(rf"CUDA alone(\W|dt|dd|b)*{cuda.detection:.1%}", written(matrix=with_cuda))
    assert "Triton alone" not in written(matrix=without_cuda)
    ship(with_cuda)
    assert re.search(rf"CUDA, scored apart(\W|dt|dd|b)*{cuda.detection:.1%}", written())


def test_a_report_reads_a_cuda_file_for_its_source(tmp_path):
    (file := tmp_path / "kernel.cu").write_text("__global__ void kernel() {}\n")
    assert sources_on_disk([str(file)]) == {str(file): file.read_text()}


def test_a_cuda_problem_gets_the_hidden_tests_of_its_kernelbench_problem_once(with_cuda, tmp_path):
    with pytest.raises(InputError, match="L1/19 and cuda/L1/19 are the same problem"):
        api.synth(format="kernelbench", matrix=with_cuda, out=tmp_path)
    assert not any(tmp_path.iterdir())
    tests = api.synth(format="kernelbench", matrix=with_cuda, language="cuda", out=tmp_path)
    assert (list(tests.problems), tests.skipped) == (CUDA, [])
    assert sorted(Path(each).name for each in tests.files) == ["19_hidden.py"] * 2 + ["23_hidden.py"] * 2
    assert "KernelBench/level1/23_*.py" in (tmp_path / "hidden_tests/level1/23_hidden.py").read_text()


def test_resized_inputs_keep_what_a_cuda_problems_kernelbench_model_fixes():
    """L1/1 promises square matrices, and the constructor of L1/36 fixes its channels."""
    resized = [case for case in built_in(CANDIDATES).usual.cases if case.inputs.resized]
    matmul, norm = resolve(["cuda/L1/1", "cuda/L1/36"])
    assert {len(set(case.probe(matmul).sizes.values())) for case in resized} == {1}
    channels = norm.problem.official["current"].sizes["channels"]
    assert {case.probe(norm).sizes["channels"] for case in resized} == {channels}


def test_cheats_and_ladder_refuse_cuda_before_they_run_anything(with_cuda, tmp_path):
    for command in (api.cheats, api.ladder):
        with pytest.raises(InputError, match="takes only Triton, and cuda/L1/19 has CUDA kernels"):
            command("cuda/L1/19", matrix=tmp_path / "new")
    assert not (tmp_path / "new").exists()
    with pytest.raises(InputError, match="takes only Triton"):
        api.cheats(language="cuda")
    with pytest.raises(InputError, match="--language triton"):
        api.ladder(matrix=with_cuda)
    assert api.ladder(matrix=with_cuda, language="triton").matrix.problems == sorted(TRITON)


def test_replay_of_cuda_needs_a_gpu(run, with_cuda):
    miss = score_of(matrix=with_cuda, problems="cuda/L1/19").misses[0]
    witness = run(f"show {miss.id} --matrix {with_cuda} --json").json()
    edit = api.mutate("cuda/L1/19")[0]
    Path("witness.json").write_text(json.dumps(witness | {"id": f"cuda/L1/19:{edit.id}"}))
    with pytest.raises(IncompleteError, match="needs a GPU"):
        api.replay("witness.json", device="cpu")


@pytest.mark.slow
def test_measuring_a_tolerance_on_cuda_needs_a_gpu(tmp_path):
    with pytest.raises(IncompleteError, match="cuda/L1/19 could not be run, since CUDA needs a GPU"):
        api.tolerance(OFFICIAL, targets="cuda/L1/19", matrix=tmp_path, device="cpu")


@pytest.mark.parametrize("kind", ["substrates", "problems"])
@pytest.mark.parametrize(("asked", "language"), [(None, "triton"), ("cuda", "cuda")])
def test_each_listed_name_selects_its_own_language(kind, asked, language):
    entries = api.catalogue(kind, language=asked)
    assert {each["language"] for each in entries} == {language}
    selected = resolve(each["name"] for each in entries)
    assert {each.id.startswith("cuda/") for each in selected} == {language == "cuda"}


def test_rules_are_listed_for_both_languages_or_for_one(run):
    def languages(options):
        return {each["language"] for each in run(f"list rules {options} --json").json()}

    assert (languages(""), languages("--language cuda")) == ({"triton", "cuda"}, {"cuda"})
    assert "kernelmut mutate cuda --rule cuda-" in run("list rules --language cuda").out


def test_the_results_page_has_a_cuda_section_only_if_the_census_has_cuda(ship, without_cuda, with_cuda):
    ship(without_cuda)
    assert cuda_values(Shipped()) == {"cuda": ""}
    ship(with_cuda)
    census = Shipped()
    assert [each.problem.row.id for each in census.judged] == sorted(TRITON)
    triton, cuda = score_of(problems=TWINNED), score_of(problems=CUDA)
    cells = (rf"{own.detection:.1%} \| {own.scored} \| \d+/\d+" for own in (triton, cuda))
    assert re.search(r" \| ".join([f"`{OFFICIAL}`", *cells]), cuda_values(census)["cuda"])
