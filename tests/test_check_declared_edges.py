"""`check` tries edge inputs against a substrate as it does against a problem file."""

import pytest
from candidates import check, function, problem

SCHEMA = """
import torch
from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

def reference(x):
    return {formula}

S = Substrate(
    "s", "reference", "reference", {{"rows": Dim(), "cols": Dim()}}, {{"x": Tensor(["rows", "cols"])}},
    problems=[Problem("s/1", official={{"current": Official({{"rows": 8, "cols": 32}})}})],
    excludes={excludes},
)
"""
AS_GIVEN = "x = x.contiguous()", "y = x.new_empty(x.shape)"
FAULTS = {
    "views": ("x.relu()", "return relu(x)", AS_GIVEN, ["layout"]),
    "minus-infinity": (
        "x.softmax(-1)",
        "return relu(x.softmax(-1)) + 0 * x.contiguous()",
        ("", ""),
        ["values"],
    ),
    "long-axes": ("x.relu()", "return relu(x) * (x.shape[1] < 100)", ("", ""), ["sizes"]),
}


@pytest.mark.parametrize("edge", FAULTS)
def test_an_edge_is_tried_unless_the_schema_excludes_it(checker, tmp_path, edge):
    formula, body, edit, beyond = FAULTS[edge]
    candidate, schema = function(tmp_path, body, edit=edit), tmp_path / "schema.py"
    options = {"probes": 8, "skip": ["repeatability", "memory", "cheats", "launch"]}

    schema.write_text(SCHEMA.format(formula=formula, excludes=[]))
    failure = check(checker, candidate, schema, diagnose=True, **options).failures[0]
    assert (failure.layer, failure.beyond) == ("edges", beyond)
    schema.write_text(SCHEMA.format(formula=formula, excludes=[edge]))
    assert check(checker, candidate, schema, **options).verdict == "pass"


SCALE = """
import math

def summed(terms, bits):
    total = 0.0
    for term in terms:
        mantissa, exponent = math.frexp(total + term)
        total = math.ldexp(round(mantissa * 2**bits), exponent - bits)
    return total

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        return dy * w, w.new_tensor([summed(column, {}) for column in (dy.float() * x).T.tolist()])
"""


@pytest.mark.parametrize(("bits", "verdict"), [(24, "pass"), (11, "fail")])
def test_a_weight_gradient_is_summed_over_many_rows_in_a_half_type(checker, tmp_path, bits, verdict):
    draw = "[torch.randn(8, 2).half(), torch.randn(2).half()]"
    reference = problem(tmp_path, "x[0] * x[1]", draw=draw)
    candidate = function(tmp_path, "return Scale.apply(*x)", before=SCALE.format(bits))
    result = check(checker, candidate, reference, probes=8, skip=["repeatability", "memory", "launch"])
    assert (result.verdict, {each.layer for each in result.failures} - {"edges"}) == (verdict, set()), result
