"""`check` keeps scales positive, and one for each block, even if the reference takes any."""

from pathlib import Path

import pytest

FILE = (Path(__file__).parent / "fixtures" / "entry_points" / "block_scales.py").resolve()
BRIEF = {"probes": 12, "diagnose": False, "skip": ["edges", "repeatability"], "allow_scaled": True}
WHOLE = "torch.randn(128, 256), torch.rand(4, 8)"


def checked(checker, function, reference, arguments, **options):
    return checker.check(
        f"{FILE}:{function}", f"{FILE}:{reference}", example=f"f({arguments})", **BRIEF | options
    )


@pytest.mark.parametrize(
    ("reference", "arguments", "shape"),
    [
        ("slicing", WHOLE, '["cdiv(rows, 32)", "cdiv(cols, 32)"]'),
        ("looping", "torch.randn(90, 90), torch.rand(3, 3)", "cdiv(rows, 32)"),
        (
            "slicing",
            "torch.randn(80, 100), torch.rand(5, 7), 16",
            '["cdiv(rows, block)", "cdiv(cols, block)"]',
        ),
    ],
    ids=["a default block", "a reference that never raises", "a block that is given"],
)
def test_scales_follow_the_sizes_that_they_cover(checker, tmp_path, reference, arguments, shape):
    result = checked(checker, "scaled", reference, arguments, out=tmp_path)
    assert result.verdict == "pass", (result.reason, result.failures)
    assert shape in next(tmp_path.glob("schemas/*.py")).read_text()


def test_a_flaw_at_a_partial_block_fails(checker):
    [failure] = checked(checker, "rounding_down", "slicing", WHOLE).failures
    assert failure.probe["sizes"]["cols"] % 32


def test_sizes_that_are_tied_in_an_unknown_way_are_held(checker):
    arguments = "torch.randn(96, 160), torch.rand(4, 5)"
    result = checked(checker, "after_a_header", "looping_after_a_header", arguments)
    assert result.verdict == "pass", (result.reason, result.failures)
    assert any("x.shape[0] = 96, scales.shape[0] = 4" in each.message for each in result.findings)


SCALED = """
import torch

class Model(torch.nn.Module):
    def forward(self, x, shift, {name}):
        return x * {name} + shift

def get_inputs():
    return [torch.randn(8, 32), 1, torch.{draw}(32, 8).T]

def get_init_inputs():
    return []

def solve(x, shift, factor):
    assert factor.T.is_contiguous()
    return x / (1 / factor) * (factor / factor.abs()) + shift
"""


@pytest.mark.parametrize(
    ("name", "draw", "verdict"),
    [("x_scale", "rand", "pass"), ("x_scale", "randn", "fail"), ("scaled", "rand", "fail")],
)
def test_a_scale_that_a_problem_file_draws_positive_stays_so(checker, tmp_path, name, draw, verdict):
    (file := tmp_path / "problem.py").write_text(SCALED.format(name=name, draw=draw))
    result = checker.check(f"{file}:solve", file, skip=["launch"], diagnose=False)
    assert result.verdict == verdict, (result.reason, result.failures)
