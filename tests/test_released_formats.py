"""What earlier releases stored, and what they printed of it. The fixtures are their own output, unedited."""

import json
import shutil

import pytest
from fixtures.runs import FIXTURES, OFFICIAL, kernelmut

from kernelmut import api
from kernelmut.census.capacity import Capacity
from kernelmut.census.mutants import Selection, make_mutants
from kernelmut.census.plan import make_plan
from kernelmut.census.replay import StoredWitness
from kernelmut.matrix.rows import FORMAT_VERSION
from kernelmut.matrix.tables import Matrix
from kernelmut.protocols.reading import built_in
from kernelmut.substrate.targets import targets_of

FORMAT_1 = FIXTURES / "format-1"
each_format = pytest.mark.parametrize(
    "fixture", [FORMAT_1, FIXTURES / "format-2", FIXTURES / "format-3"], ids=lambda path: path.name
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
    [stored] = matrix.problems()
    [target] = (each for each in targets_of(stored.row.source, tmp_path / "k.py") if each.id == stored.row.id)
    [mutants] = make_mutants([target], Selection(sample=4))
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
