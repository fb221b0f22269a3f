"""What earlier releases stored, and what they printed of it. The fixtures are their own output, unedited."""

import json
import re
import shutil

import pytest
from fixtures.runs import FIXTURES, OFFICIAL, kernelmut
from matrices import contents

from kernelmut import api
from kernelmut.errors import InputError
from kernelmut.matrix.rows import FORMAT_VERSION
from kernelmut.matrix.rulings import read_rulings, write_rulings
from kernelmut.matrix.tables import Matrix
from kernelmut.spec.protocols.protocol_file import built_in, read_protocol
from kernelmut.spec.targets.target import targets_at, targets_of
from kernelmut.support.as_json import to_json
from kernelmut.workflows.census.capacity import Capacity
from kernelmut.workflows.census.mutants import MutantSelection, make_mutants
from kernelmut.workflows.census.plan import make_plan, problem_key_of
from kernelmut.workflows.census.replay import StoredWitness
from kernelmut.workflows.ladder.answers import read_answers

FORMAT_1 = FIXTURES / "format-1"
FORMAT_4 = FIXTURES / "format-4"
each_format = pytest.mark.parametrize(
    "fixture",
    [FIXTURES / f"format-{version}" for version in range(1, FORMAT_VERSION + 1)],
    ids=lambda path: path.name,
)


def released(name, fixture=FORMAT_1):
    return json.loads((fixture / f"{name}.json").read_text())


def protocols_of(fixture):
    return [score["name"] for score in released("audit", fixture)["protocols"]]


def without_later_keys(new, old):
    if isinstance(old, dict):
        return {key: without_later_keys(new[key], value) for key, value in old.items()}
    return list(map(without_later_keys, new, old)) if isinstance(old, list) and len(old) == len(new) else new


@each_format
def test_a_matrix_gives_the_audit_that_it_gave_then(fixture):
    protocols = [word for name in protocols_of(fixture) for word in ("-p", name)]
    audit = kernelmut("audit", *protocols, "--matrix", fixture / "matrix").result()
    then = released("audit", fixture)
    assert without_later_keys(audit, then) == then


@each_format
def test_writing_to_it_raises_its_format_and_changes_no_score(fixture, tmp_path):
    shutil.copytree(fixture / "matrix", tmp_path / "extended")
    before = api.audit(protocols_of(fixture), matrix=fixture / "matrix").protocols
    for folder in (tmp_path / "extended", tmp_path / "new"):
        assert api.merge([fixture / "matrix"], folder).format_version == FORMAT_VERSION
        assert api.audit(protocols_of(fixture), matrix=folder).protocols == before


@each_format
def test_its_keys_are_still_those_that_a_run_would_look_for(fixture, tmp_path):
    matrix = Matrix(fixture / "matrix")
    [stored] = matrix.problems(["L1/19"])
    [target] = (each for each in targets_of(stored.row.source, tmp_path / "k.py") if each.id == stored.row.id)
    [mutants] = make_mutants([target], MutantSelection(sample=4))
    planned = make_plan(mutants, [built_in(OFFICIAL)], matrix, Capacity.of(None), tmp_path).results
    assert {row.key for row in planned.probes} >= {row.key for row in stored.probes}
    assert set(planned.mutants) >= set(stored.mutants)


def test_a_suite_and_a_witness_of_format_1_open():
    [score] = api.audit(FORMAT_1 / "suite.json", matrix=FORMAT_1 / "matrix").protocols
    assert score.detected == score.scored == 4
    witness = released("witness")
    assert StoredWitness.from_file(FORMAT_1 / "witness.json").probe.to_json() == witness["witness"]["probe"]
    shown = kernelmut("show", witness["id"], "--matrix", FORMAT_1 / "matrix").result()
    shown["protocols"] = shown["protocols"][: len(witness["protocols"])]
    assert without_later_keys(shown, witness) == witness


def test_a_suite_names_its_problems_in_any_letter_case(tmp_path):
    (tmp_path / "suite.json").write_text((FORMAT_1 / "suite.json").read_text().replace('"L1/19"', '"l1/19"'))
    typed, written = (
        api.audit(each / "suite.json", matrix=FORMAT_1 / "matrix") for each in (tmp_path, FORMAT_1)
    )
    assert typed == written


@pytest.mark.parametrize("name", ["check", "check-related"])
def test_a_failure_that_check_saved_still_replays(tmp_path, name):
    """It names its files by the folder in which it was made.

    The second has a size that is a product of two others, offsets, wide integers and a call of `normal_`.
    """
    folder = shutil.copytree(FORMAT_1 / name, tmp_path / "check")
    saved = folder / "failure.json"
    saved.write_text(saved.read_text().replace("/tmp/project", str(folder)))
    again, then = api.replay(saved, device="cpu"), released("failure", folder)["failure"]
    assert (again.reproduced, again.identical, again.probe) == (True, True, then["probe"])
    assert not {"candidate", "reference"} & set(again.changed)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A kernel with its inferred schema, the audit of its tests, and the report of that."""
    monkeypatch.chdir(folder := shutil.copytree(FORMAT_1 / "project", tmp_path / "project"))
    witnesses = folder / "suite-audit" / "witnesses.json"
    witnesses.write_text(witnesses.read_text().replace("/tmp/project", str(folder)))
    return folder


@pytest.mark.parametrize("baseline", ["report.json", "suite-audit/pytest-audit.json"])
def test_the_audit_of_a_suite_gives_the_report_that_it_gave_then_and_either_is_a_baseline(project, baseline):
    [then] = released("report", project)["protocols"]
    [now] = as_printed(api.report("now.json", matrix="suite-audit", baseline=baseline))["protocols"]
    known = then | {"misses": [miss | {"new": False} for miss in then["misses"]], "notes": now["notes"]}
    assert without_later_keys(now, known) == known


def test_the_witnesses_of_a_suite_still_become_tests(project):
    added = api.synth_pytest("test_more.py", audit="suite-audit")
    assert list(added.tests.values()) == [["58012a93ef"], ["5a3ef6583d"]]
    text = (project / "test_more.py").read_text()
    assert "tensor(normal, (37,), seed=0)" in text and "from ref import relu as reference_relu" in text


def test_an_inferred_schema_still_leads_to_its_kernel(project):
    [target] = targets_at("relu_schema.py")
    assert target.substrate.inferred and target.problem.official["current"].sizes == {"n": 32}
    [mutants] = make_mutants([target], MutantSelection())
    audited = {edit["id"] for edit in released("suite-audit/pytest-audit", project)["edits"]}
    assert audited <= {edit.id for edit in mutants.edits}


def as_printed(result):
    return json.loads(to_json(result))


def test_a_lowered_model_keeps_its_key_and_its_witness():
    matrix = Matrix(FORMAT_4 / "matrix")
    [model] = matrix.problems(["L2/900"])
    assert problem_key_of(model.target, matrix.environment) == model.row.key
    witness = released("witness", FORMAT_4)
    assert StoredWitness.from_file(FORMAT_4 / "witness.json").model == model.row.file
    shown = as_printed(api.show(witness["id"], matrix=matrix.folder, protocols=OFFICIAL))
    assert without_later_keys(shown, witness) == witness


def test_stored_tricks_give_the_scores_that_they_gave_then():
    then = released("cheats", FORMAT_4)
    assert (
        without_later_keys(as_printed(api.cheats(protocols=OFFICIAL, matrix=FORMAT_4 / "matrix")), then)
        == then
    )


def test_rulings_and_answers_lose_nothing_when_read_and_written_again(tmp_path):
    write_rulings(tmp_path / "referee.json", read_rulings(FORMAT_1 / "referee.json"))
    read_answers(FORMAT_1 / "answers.json").save(tmp_path / "answers.json")
    for name in ("referee", "answers"):
        assert without_later_keys(released(name, tmp_path), released(name)) == released(name)


def test_a_calibrated_protocol_gives_its_scores_and_may_be_overwritten(tmp_path):
    protocol, matrix = shutil.copy(FORMAT_1 / "calibrated.toml", tmp_path), FORMAT_4 / "matrix"
    [score] = api.audit(protocol, matrix=matrix, problems="L1/19").protocols
    assert (score.scored, score.detected, score.false_rejections) == (4, 4, 0)
    assert read_protocol(FORMAT_1 / "calibrated.toml").procedure("relu").comparisons["float32"].atol == 2.4e-7
    assert api.calibrate(OFFICIAL, problems="L1/19", out=protocol).operators


def test_a_protocol_file_still_finds_the_cells_that_were_stored_for_it(tmp_path):
    """It is the released text of the built-in that this matrix was measured with."""
    declared = tmp_path / "declared.toml"
    declared.write_bytes(b"format_version = 1\n" + (FORMAT_1 / "protocol.toml").read_bytes())
    [then] = released("audit", FORMAT_4)["protocols"]
    for protocol in (FORMAT_1 / "protocol.toml", declared):
        [score] = as_printed(api.audit(protocol, matrix=FORMAT_4 / "matrix"))["protocols"]
        assert without_later_keys(score | {"name": OFFICIAL}, then) == then


MATRIX = FORMAT_1 / "matrix"
USES = {
    "matrix/matrix.json": [
        lambda path: api.audit(OFFICIAL, matrix=path.parent),
        lambda path: api.run("relu", path.parent),
        lambda path: api.cheats("relu", matrix=path.parent),
        lambda path: api.merge([MATRIX], path.parent),
        lambda path: api.merge([path.parent], path.parents[1] / "new"),
        lambda path: api.mend(path.parent),
    ],
    "suite.json": [lambda path: api.audit(path, matrix=MATRIX)],
    "protocol.toml": [lambda path: api.audit(path, matrix=MATRIX)],
    "witness.json": [api.replay],
    "check/failure.json": [api.replay],
    "project/report.json": [lambda path: api.report(path.with_suffix(".md"), matrix=MATRIX, baseline=path)],
    "project/suite-audit/pytest-audit.json": [
        lambda path: api.report(path.with_suffix(".md"), matrix=path.parent),
        lambda path: api.synth_pytest(path.with_name("test_more.py"), audit=path.parent),
    ],
    "project/suite-audit/witnesses.json": [
        lambda path: api.synth_pytest(path.with_name("test_more.py"), audit=path.parent)
    ],
    "answers.json": [lambda path: api.ladder(matrix=MATRIX, answers=path)],
    "referee.json": [lambda path: api.referee(FIXTURES / "small_network.py", out=path)],
}


@pytest.mark.parametrize("name", USES)
def test_a_newer_format_is_refused_as_such_whatever_else_it_holds(tmp_path, name):
    path = shutil.copytree(FORMAT_1, tmp_path / "copy") / name
    kind = {"kind": "check-failure"} if name.startswith("check/") else {"format": "kernelmut-referee"}
    newer = json.dumps(kind | {"format_version": 99})
    path.write_text("unheard_of = 1\nformat_version = 99\n" if name.endswith(".toml") else newer)
    before = contents(tmp_path)
    for use in USES[name]:
        with pytest.raises(InputError, match=r"has format 99.*this kernelmut reads"):
            use(path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", [name for name in USES if name.endswith(".json")])
@pytest.mark.parametrize("share", [0.1, 0.5, 0.99])
def test_a_truncated_file_is_named_and_left_as_it_is(tmp_path, name, share):
    path = shutil.copytree(FORMAT_1, tmp_path / "copy") / name
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    before = contents(tmp_path)
    for use in USES[name]:
        with pytest.raises(InputError, match=re.escape(str(path))):
            use(path)
    assert contents(tmp_path) == before


def with_one_value_replaced(data, other):
    yield other
    for key in data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ():
        for changed in with_one_value_replaced(data[key], other):
            copy = data.copy()
            copy[key] = changed
            yield copy


@pytest.mark.parametrize("other", [None, "text", 7, [[]], {"key": 1}], ids=repr)
def test_a_wrong_type_among_a_suite_s_witnesses_is_refused_or_does_no_harm(project, other):
    witnesses, tests = project / "suite-audit" / "witnesses.json", project / "test_more.py"
    stored, refused = json.loads(witnesses.read_text()), 0
    del stored["witnesses"]["58012a93ef"]
    for changed in with_one_value_replaced(stored, other):
        witnesses.write_text(json.dumps(changed))
        tests.unlink(missing_ok=True)
        try:
            added = api.synth_pytest(tests, audit="suite-audit")
        except InputError:
            refused += 1
            assert not tests.exists()
        else:
            assert added.out is None or compile(tests.read_text(), tests, "exec")
    assert refused > 10
