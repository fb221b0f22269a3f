"""Outside text stays text in a schema and in a calibrated protocol, which later commands read."""

import ast
import dataclasses
import os

import pytest
from fixtures.runs import FIXTURES, OFFICIAL
from reporting import AWKWARD

from kernelmut import api
from kernelmut.analysis.tolerance.protocol_text import write_protocol
from kernelmut.errors import InputError
from kernelmut.spec.protocols.protocol_file import read_protocol
from kernelmut.spec.targets.target import targets_at, targets_of
from kernelmut.workflows.infer.schema_file import schema_text

TEXT = f"coding: latin-1 {AWKWARD}\x7f \"\"\" ''' \\\n\rimport os\n"
MATRIX = FIXTURES / "format-4" / "matrix"


def test_in_a_schema():
    path = FIXTURES / "format-1" / "project" / "relu_schema.py"
    [target] = targets_at(str(path))
    text = schema_text(dataclasses.replace(target.substrate, wrong_on={TEXT: TEXT}), TEXT, [TEXT])
    assert text.isascii() and text.replace("\n", "").isprintable()
    assert [type(each) for each in ast.parse(text.encode()).body] == [ast.ImportFrom, ast.Assign]
    assert targets_of(text, path)[0].substrate.wrong_on == {TEXT: TEXT}


def test_in_a_calibrated_protocol(tmp_path):
    operator = api.calibrate(OFFICIAL, problems="L1/19").operators["relu"]
    operators = {"relu": dataclasses.replace(operator, problems=[TEXT])}
    write_protocol(tmp_path / "p.toml", OFFICIAL, operators, TEXT)
    protocol = read_protocol(tmp_path / "p.toml")
    assert protocol.description.endswith(TEXT)
    assert protocol.procedure("relu").comparisons["float32"].atol == operator.tolerances["float32"].atol


def test_a_name_that_toml_cannot_hold_is_refused(tmp_path):
    (base := tmp_path / os.fsdecode(b"caf\xe9.toml")).write_text(f'extends = "{OFFICIAL}"\n')
    with pytest.raises(InputError, match="is not UTF-8"):
        api.calibrate(base, problems="L1/19", out=tmp_path / "p.toml")
    assert list(tmp_path.iterdir()) == [base]
