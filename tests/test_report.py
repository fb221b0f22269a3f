"""The formats for CI, the baseline, and the numbers behind the page."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import jsonschema
import pytest
from lxml import etree
from markdown_it import MarkdownIt
from matrices import ENVIRONMENT, LOOSE, OFFICIAL, store
from reporting import (
    EXAMPLES,
    MARKUP,
    SOURCE,
    Sourced,
    assorted,
    awkward,
    require,
    run_reports_step,
    valid_junit,
    valid_sarif,
)
from test_cli import KERNEL, kernelmut  # noqa: F401

from kernelmut import api
from kernelmut.analysis.cover.curve import size_curve
from kernelmut.analysis.scoring.holdout import is_held_out
from kernelmut.analysis.tolerance.curve import tolerance_curve
from kernelmut.api.arguments import checkers_named, judged_by, open_matrix
from kernelmut.api.report import SUFFIXES
from kernelmut.matrix.witness import WitnessDefinition
from kernelmut.output.reports.from_matrix import Scored
from kernelmut.output.reports.sarif_places import change_of, line_hashes

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture
def run(kernelmut):  # noqa: F811
    """In a folder that also holds the matrix `a`, whose survivors are those of `m` and `cc04`."""
    store(Path("a"), assorted())
    return kernelmut


def written(run, name, options=""):
    done = run(f"report --matrix a -p {OFFICIAL} --out {name} {options}")
    assert done.code == ("baseline" in options), done.err
    return Path(name)


def save_audit(run, matrix="m", name="old.json"):
    Path(name).write_text(run(f"audit --matrix {matrix} -p {OFFICIAL} --json").out)


def test_json_agrees_with_audit_and_show(run):
    printed = run(f"report --matrix a -p {OFFICIAL} -p {LOOSE} --format JSON --out r --json").json()
    audit = run(f"audit --matrix a -p {OFFICIAL} -p {LOOSE} --json").json()
    assert printed == json.loads(Path("r").read_text())
    assert printed["matrix"] == audit["matrix"]
    for ours, theirs in zip(printed["protocols"], audit["protocols"], strict=True):
        assert all(ours[key] == theirs[key] for key in ours.keys() & theirs.keys() - {"misses"})
        assert [
            {key: miss[key] for key in ("id", "family", "rule", "cause", "file", "line")}
            for miss in ours["misses"]
        ] == theirs["misses"]
    official = printed["protocols"][0]
    assert (official["caught"], official["unjudged"]) == (["L1/1:aa01", "L1/1:aa02"], ["L1/1:ee05"])
    miss, shown = official["misses"][0], run("show bb03 --matrix a").out
    assert (miss["file"], miss["line"], miss["before"], miss["after"]) == (
        "kernels/demo.py",
        7,
        "a + b",
        "a - b",
    )
    assert miss["witness"] in shown and f"Next: {miss['replay']}\n" in shown


def test_junit_has_a_test_for_each_judged_fault_and_no_pass_for_one_not_run(run):
    [suite] = valid_junit(written(run, "r.xml"))
    failures = {case.get("name"): case.find("failure") for case in suite.iter("testcase")}
    assert {name: failure is not None for name, failure in failures.items()} == {
        "L1/1:aa01": False,
        "L1/1:aa02": False,
        "L1/1:bb03": True,
        "L1/1:cc04": True,
    }
    assert (suite.get("tests"), suite.get("failures")) == ("4", "2")
    assert failures["L1/1:cc04"].text.startswith("- a * b\n+ a / b\n")
    assert "the tolerance hides it" in failures["L1/1:cc04"].get("message")
    assert "Not run: L1/1:ee05" in suite.findtext("system-out")


def test_faults_in_other_files_of_a_project_are_shown_there_even_if_those_are_gone(run):
    sketch = assorted(file=str(Path("schema.py").resolve()), source="SUBSTRATE = ...\n")
    sketch.mutants[1:] = [each._replace(function="lib/ops.py:kernel") for each in sketch.mutants[1:]]
    store(Path("b"), sketch)

    def report(name):
        assert run(f"report --matrix b -p {OFFICIAL} --out {name}").code == 0
        return Path(name).read_text()

    assert "`lib/ops.py:7`" in report("r.md")
    Path("lib").mkdir()
    Path("lib/ops.py").write_text(f"# A line that is new since the audit.\n{SOURCE}")
    assert "`lib/ops.py:8`" in report("r.md")
    assert " at lib/ops.py:8 survives" in report("r.xml")
    assert "A line that is new since the audit" in report("r.html")


def test_sarif_has_one_result_for_each_fault_at_its_line(run):
    Path(".git").mkdir()
    store(Path("b"), assorted(file=str(Path("my kernels/demo.py").resolve())))
    Path("below").mkdir()
    os.chdir("below")
    assert run(f"report --matrix ../b -p {OFFICIAL} -p {LOOSE} --out r.sarif").code == 0
    log = valid_sarif(Path("r.sarif"))
    results = {each["partialFingerprints"]["kernelmut/v1"]: each for each in log["results"]}
    assert len(log["results"]) == 3 and results.keys() == {"L1/1:aa02", "L1/1:bb03", "L1/1:cc04"}
    [place] = results["L1/1:cc04"]["locations"]
    assert place["physicalLocation"]["artifactLocation"]["uri"] == "my%20kernels/demo.py"
    assert place["physicalLocation"]["region"] == {
        "startLine": 20,
        "startColumn": 7,
        "endLine": 20,
        "endColumn": 8,
    }
    assert f"Missed by {OFFICIAL}" not in results["L1/1:aa02"]["message"]["text"]
    assert {each["ruleId"] for each in log["results"]} == {
        rule["id"] for rule in log["tool"]["driver"]["rules"]
    }


def test_sarif_tells_faults_apart_as_github_does(run):
    sketch = Sourced()
    sketch.add("aa01", "WWWWW", official=".....")
    sketch.add("aa02", "WWWWW", official=".....", after="abs(a) + b")
    sketch.add("aa03", "WWWWW", official=".....", line=20, before="a * b", after="a")
    store(Path("b"), sketch)
    api.report("r.sarif", matrix="b", protocols=OFFICIAL)
    log = valid_sarif(Path("r.sarif"))
    hashes = line_hashes(SOURCE)
    assert [each["partialFingerprints"]["primaryLocationLineHash"] for each in log["results"]] == [
        f"{hashes[6]}:L1/1:aa01",
        f"{hashes[6]}:L1/1:aa02",
        hashes[19],
    ]
    assert [each["message"]["text"].partition("\n")[0] for each in log["results"]] == [
        "The check misses `L1/1:aa01`, in which `+` becomes `-`.",
        "The check misses `L1/1:aa02`, in which `a` becomes `abs(a)`.",
        "The check misses `L1/1:aa03`, in which `a * b` becomes `a`.",
    ]


def test_line_hashes_are_those_of_githubs_action():
    """The expected values are from the tests of github/codeql-action, src/fingerprints.test.ts."""
    assert line_hashes("") == ["c129715d7a2bc9a3:1"]
    assert line_hashes(" a\r\nb\r  \t\tc\n d")[::3] == ["271789c17abda88f:1", "a23a3dc5e078b07b:1"]
    repeated = line_hashes("Lorem ipsum dolor sit amet.\n" * 10)
    assert repeated[5:7] == ["a7f2ff13bc495cf2:6", "a7f2ff1481e87703:1"]


def test_the_schemas_refuse_what_is_broken(run):
    for name, check, old, new in (
        ("r.xml", valid_junit, "classname=", "class="),
        ("r.sarif", valid_sarif, '"warning"', '"severe"'),
    ):
        path = written(run, name)
        path.write_text(path.read_text().replace(old, new))
        with pytest.raises((etree.DocumentInvalid, jsonschema.ValidationError)):
            check(path)


def test_markdown_gives_the_score_with_its_caveats_and_stays_short(run):
    many = assorted(scaled=True)
    for number in range(300):
        many.add(f"z{number}", "WWWWW", official=".....")
    store(Path("b"), many, environment=ENVIRONMENT._replace(device="cpu (Triton interpreter)"))
    api.report("r.md", matrix="b", protocols=OFFICIAL)
    text = Path("r.md").read_text()
    assert f"| `{OFFICIAL}` | 0.6-1.0% |" in text and "| 304 | 302 | 1 | 0 of 2 |" in text
    for phrase in (
        "not of a GPU",
        "scaled below",
        "not run on 1 witnessed fault",
        "- a + b\n+ a - b",
        "And 282 more",
    ):
        assert phrase in text
    assert len(text) < 20_000


def test_text_stays_text(run):
    store(Path("b"), awkward(), environment=ENVIRONMENT._replace(device=f"{MARKUP} [a](b) www.a.b\n\n# c"))
    Path("`a|b`<b>.toml").write_text(f'extends = "{OFFICIAL}"\n')
    for suffix in ("md", "xml", "sarif", "json"):
        done = run(f"report --matrix b -p `a|b`<b>.toml --out r.{suffix}")
        assert done.code == 0, done.err
        assert not {"\x1b", "\x00", "\u202e"} & {*done.out, *Path(f"r.{suffix}").read_text()}

    assert MARKUP in valid_junit(Path("r.xml")).findtext(".//failure")
    [result] = valid_sarif(Path("r.sarif"))["results"]
    assert "](" not in result["message"]["text"] and "{{0}}" in result["message"]["text"]
    assert MARKUP.split("/")[-1] in unquote(
        result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]
    )

    def elements(markdown):
        page = etree.HTML(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown))
        assert MARKUP in page.findtext(".//pre/code")
        return [element.tag for element in page.find("body").iter(etree.Element)]

    assert set(elements(result["message"]["markdown"])) == {"body", "p", "pre", "code", "ul", "li"}
    tags = elements(Path("r.md").read_text())
    assert not {"script", "img", "a", "b", "strong", "em", "h1"} & set(tags)
    assert (tags.count("td"), tags.count("pre")) == (7, 1)
    assert "| 0.0% |" in Path("r.md").read_text()


@pytest.mark.parametrize("command", [f"audit -p {OFFICIAL}", "report --out r.md"])
@pytest.mark.parametrize("maker", ["audit", "report"])
def test_a_baseline_fails_only_on_new_survivors(run, command, maker):
    for matrix in "ma":
        if maker == "audit":
            save_audit(run, matrix, f"{matrix}.json")
        else:
            api.report(f"{matrix}.json", matrix=matrix, protocols=OFFICIAL)
    assert run(f"{command} --matrix a --baseline a.json").code == 0
    assert run(f"{command} --matrix m --baseline a.json").code == 0
    failed = run(f"{command} --matrix a --baseline m.json")
    assert (failed.code, failed.err) == (1, f"kernelmut: {OFFICIAL} has 1 new survivor: L1/1:cc04\n")


def test_each_format_tells_new_survivors_from_known_ones(run):
    save_audit(run)
    paths = {
        suffix: written(run, f"r.{suffix}", "--baseline old.json")
        for suffix in ("json", "md", "xml", "sarif")
    }
    [tally] = json.loads(paths["json"].read_text())["protocols"]
    assert [(miss["id"], miss["new"]) for miss in tally["misses"]] == [
        ("L1/1:bb03", False),
        ("L1/1:cc04", True),
    ]
    text = paths["md"].read_text()
    assert "**1 new survivor**" in text and "cc04" in text and "bb03" not in text
    [suite] = valid_junit(paths["xml"])
    assert [each.getparent().get("name") for each in suite.iter("failure")] == ["L1/1:cc04"]
    assert suite.get("tests") == "3" and "Known survivor: L1/1:bb03" in suite.findtext("system-out")
    states = [(each["baselineState"], each["level"]) for each in valid_sarif(paths["sarif"])["results"]]
    assert states == [("new", "warning"), ("unchanged", "note")]


def test_new_survivors_against_a_baseline_of_another_device_come_with_a_warning(run):
    store(Path("b"), assorted(), environment=ENVIRONMENT._replace(device="Other GPU"))
    store(Path("c"), assorted(), environment=ENVIRONMENT._replace(torch="9.9"))
    save_audit(run)
    api.report("r.json", matrix="m", protocols=OFFICIAL)
    for baseline in ("old.json", "r.json"):
        other, same = (api.report("r.md", matrix=name, baseline=baseline).notes for name in "bc")
        assert (other, same) == (
            ["The baseline was measured on Test GPU, so a survivor may only seem new."],
            [],
        )


def test_a_baseline_does_not_take_one_check_for_another_of_its_name(run):
    for folder, base in {"x": OFFICIAL, "y": LOOSE}.items():
        Path(folder).mkdir()
        Path(folder, "check.toml").write_text(f'extends = "{base}"\n')
    one, both = "--matrix a -p x/check.toml", "--matrix a -p y/check.toml -p x/check.toml"
    for saved, gated in ((one, both), (both, one)):
        Path("old.json").write_text(run(f"audit {saved} --json").out)
        for command in ("audit", "report --out r.md"):
            assert "2 are named check" in run(f"{command} {gated} --baseline old.json").complaint()


def test_a_baseline_outlasts_moved_lines_and_not_a_changed_one(run):
    def survivors(name, source, **options):
        Path("k.py").write_text(source)
        sketch = Sourced(file="k.py", source=source)
        for edit in api.mutate("k.py"):
            columns = {key: getattr(edit, key) for key in ("rule", "family", "line", "before", "after")}
            sketch.add(edit.id, "WWWWW", official=".....", **columns)
        return api.report(
            f"{name}.json", matrix=store(Path(name), sketch), protocols=OFFICIAL, **options
        ).protocols[0]

    first = survivors("first", KERNEL)
    moved = survivors(
        "moved", "# A comment\n\n" + KERNEL.replace("0, BLOCK", "0,  BLOCK"), baseline="first.json"
    )
    assert [each.line for each in moved.misses] == [each.line + 2 for each in first.misses] != []
    assert not moved.new_misses
    changed = survivors("changed", KERNEL.replace("+ 1.0", "+ 2.0"), baseline="first.json")
    assert {each.line for each in changed.new_misses} == {9}


@pytest.mark.parametrize("command", [f"audit -p {OFFICIAL}", "report --out r.md"])
def test_a_baseline_is_not_met_by_scoring_nothing(run, command):
    store(Path("b"), assorted(official="R----"))
    save_audit(run, "b")
    done = run(f"{command} --matrix b --baseline old.json")
    assert (done.code, "no fault was scored" in done.err) == (4, True)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_released_matrices_are_reported_against_their_released_audits(run, version):
    folder = FIXTURES / f"format-{version}"
    baseline = json.loads((folder / "audit.json").read_text())
    [official] = [each for each in baseline["protocols"] if each["name"] == OFFICIAL]
    result = api.report(
        "r.html", matrix=folder / "matrix", protocols=OFFICIAL, baseline=folder / "audit.json"
    )
    assert (result.protocols[0].detected, result.protocols[0].new_misses) == (official["detected"], [])
    assert "not of a GPU" in Path("r.html").read_text()


@pytest.mark.parametrize(
    ("baseline", "options", "message"),
    [
        (None, "", "cannot read old.json"),
        ("{", "", "cannot be read as JSON"),
        ("[]", "", "is not a baseline"),
        ('{"protocols": [{"name": "x"}]}', "", "is not a baseline"),
        ('{"protocols": []}', "", "scores no check"),
        ('{"format_version": 99}', "", "newer than this kernelmut"),
        ('{"protocols": [{"name": "x", "misses": []}]}', f"-p {OFFICIAL}", f"scores x, and not {OFFICIAL}"),
        ('{"protocols": [{"name": "k.py:add", "misses": []}]}', "", "give its file with --protocol"),
    ],
)
def test_a_bad_baseline_is_refused_before_any_work(run, baseline, options, message):
    if baseline:
        Path("old.json").write_text(baseline)
    assert message in run(f"report --matrix a --out r.md --baseline old.json {options}").complaint()
    assert not Path("r.md").exists()
    assert "old.json" in run(f"audit softmax -p {OFFICIAL} --baseline old.json").complaint()
    assert not Path(".kernelmut").exists()


def test_a_report_replaces_a_report_and_nothing_else(run):
    for format in [*SUFFIXES, "json"]:
        assert run(f"report --matrix a -p {OFFICIAL} --out r --format {format}").code == 0
    before = Path("r").read_bytes()
    for options, message in {
        "--out k.py --format json": "is not a report",
        "--out m --format json": "is not a report",
        "--out r --format json --baseline ./r": "is the baseline",
        "--out r.txt": "tells no format",
        "--out r --format serif": "did you mean 'sarif'?",
        "--out k.py/r.md": "cannot write",
    }.items():
        assert message in run(f"report --matrix a -p {OFFICIAL} {options}").complaint()
    assert (Path("k.py").read_text(), Path("r").read_bytes()) == (KERNEL, before)


def test_by_default_it_reports_the_protocols_that_have_run(run):
    names = {tally.name for tally in api.report("r.json", matrix="a").protocols}
    assert {OFFICIAL, LOOSE} <= names and "schema-fuzz" not in names

    bare = Sourced()
    bare.add("aa01", "WWWWW")
    bare.results = [row for row in bare.results if not hasattr(row, "accepted_by")]
    store(Path("b"), bare)
    for suffix in SUFFIXES.values():
        assert "No built-in protocol has run" in run(f"report --matrix b --out r{suffix}").out
    assert not valid_sarif(Path("r.sarif"))["invocations"][0]["executionSuccessful"]
    assert len(valid_junit(Path("r.xml"))) == 0


def test_each_point_of_the_tolerance_curve_is_an_audit(run):
    unsure = Sourced("L1/2", official="t----")
    unsure.add("aa01", "WWWWW", official="r----")
    folder = store(Path("b"), assorted(), unsure, assorted(id="L1/3", official="..r.."))
    [protocol] = checkers_named(OFFICIAL)
    judged = judged_by([protocol], open_matrix(folder), (), WitnessDefinition.ORACLE)
    steps = tolerance_curve(Scored.on(judged, protocol).verdicts, protocol)
    for step in steps:
        [score] = api.audit(OFFICIAL, matrix=folder, atol=step.tolerance, rtol=step.tolerance).protocols
        assert vars(step) == {key: getattr(score, key, step.tolerance) for key in vars(step)}
    assert len({(step.detected, step.false_rejections) for step in steps}) >= 3


def test_the_size_curve_is_synths_greedy_choice_and_learns_nothing_from_held_out_faults(run):
    sketch = Sourced()
    for number in range(20):
        held_out = is_held_out(sketch.original._replace(edit=f"e{number}"))
        sketch.add(f"e{number}", "....W" if held_out else ["W....", ".W..."][number % 2])
    folder = store(Path("b"), sketch)
    sizes = size_curve(judged_by([], open_matrix(folder), (), WitnessDefinition.ORACLE))
    for size in sizes[:3]:
        synthesis = api.synth(matrix=folder, budget=size.budget)
        assert (size.inputs, size.detected / size.scored) == (
            synthesis.greedy_inputs,
            synthesis.greedy_detection,
        )
    assert (sizes[-1].inputs, sizes[-1].detected) == (3, 20)
    assert sizes[-1].held_out_detected == 0 < sizes[-1].held_out_scored


def test_the_shipped_census_reports_a_models_survivors_in_their_kernels(run):
    result = api.report("r.sarif", protocols=OFFICIAL, problems=["L1/23", "L2/8"])
    [score] = api.audit(OFFICIAL, problems=["L1/23", "L2/8"]).protocols
    misses = result.protocols[0].misses
    assert [each.id for each in misses] == [each.id for each in score.misses] != []
    log = valid_sarif(Path("r.sarif"))
    for miss, found in zip(misses, log["results"], strict=True):
        artifact, region = found["locations"][0]["physicalLocation"].values()
        uri = log["originalUriBaseIds"][artifact["uriBaseId"]]["uri"] + artifact["uri"]
        lines = Path(unquote(uri.removeprefix("file://"))).read_text().split("\n")
        assert lines[miss.line - 1].strip() == miss.before.split("\n")[0]
        marked = lines[region["startLine"] - 1 : region["endLine"]]
        marked[-1] = marked[-1][: region["endColumn"] - 1]
        marked[0] = marked[0][region["startColumn"] - 1 :]
        assert " ".join(marked).split() == change_of(miss).old.split() != []
        assert miss.replay.endswith("--kernelbench DIR") == miss.id.startswith("L2")
    assert {each.id[:2] for each in misses} == {"L1", "L2"}


def test_no_format_imports_torch_or_triton(run):
    script = f"""
import sys
from kernelmut.cli.main import app
for suffix in {list(SUFFIXES.values())}:
    assert not app(("report --matrix a -p {OFFICIAL} --out r" + suffix).split(), standalone_mode=False)
sys.exit(", ".join({{"torch", "triton"}} & set(sys.modules)) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_actionlint_accepts_the_example_workflows():
    actionlint = require(shutil.which("actionlint"), "actionlint")
    workflows = [*sorted(EXAMPLES.glob("*.yml")), *EXAMPLES.parents[1].glob(".github/workflows/*.yml")]
    done = subprocess.run([actionlint, *workflows], capture_output=True, text=True)
    assert workflows and done.returncode == 0, done.stdout + done.stderr
    misspelt = workflows[0].read_text().replace("steps.reports", "steps.report")
    assert subprocess.run([actionlint, "-"], input=misspelt, capture_output=True, text=True).returncode == 1


def test_the_example_writes_its_reports_despite_a_new_survivor(run):
    Path("check.toml").write_text(f'extends = "{OFFICIAL}"\n')
    api.report("kernelmut-baseline.json", matrix="m", protocols="check.toml")
    Path("a").rename(".kernelmut")
    assert "**1 new survivor**" in run_reports_step("protocol.yml")
