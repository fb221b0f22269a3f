"""A reference under `torch.compile` runs eagerly, since the oracle must see each of its operators."""

import pytest
from candidates import check, function, problem

COMPILED = """
@torch.compile(fullgraph=True)
def reference(x):
    return torch.relu(x)
"""
SCHEMA = """
from kernelmut.substrate import Dim, Substrate, Tensor

S = Substrate("s", "reference", "reference", {"rows": Dim(), "cols": Dim()}, {"x": Tensor(["rows", "cols"])})
"""


def as_problem(folder):
    return problem(folder, "reference(x)", more=COMPILED), {}


def as_schema(folder):
    (path := folder / "schema.py").write_text(f"import torch\n{COMPILED}{SCHEMA}")
    return path, {}


def as_function(folder):
    (path := folder / "references.py").write_text(f"import torch\n{COMPILED}")
    return f"{path}:reference", {"example": "f(torch.randn(8, 32))"}


@pytest.mark.parametrize("given", [as_problem, as_schema, as_function])
def test_a_reference_that_is_compiled_as_one_graph_gives_verdicts(checker, tmp_path, given):
    reference, options = given(tmp_path)
    right = check(checker, function(tmp_path), reference, **options)
    assert right.verdict == "pass", right
    wrong = check(checker, function(tmp_path, "return relu(x) * 1.01"), reference, **options)
    assert wrong.verdict == "fail", wrong
