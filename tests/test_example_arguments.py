"""An example may pass any dtype that a kernel takes, and arguments that are not plain data."""

from pathlib import Path

import pytest

from kernelmut import api
from kernelmut.errors import InputError

FILE = (Path(__file__).parent / "fixtures" / "entry_points" / "arguments.py").resolve()
BRIEF = {"probes": 6, "diagnose": False, "skip": ["edges", "repeatability"], "allow_scaled": True}
BATCH = "Batch(torch.randn(16, dtype=torch.float64), Gains(torch.tensor(2.0).double(), Mode.SUBTRACT))"
EXAMPLES = {
    "objects": ("shift", f"{BATCH}, (0.5, 2), torch.device('cuda'), torch.float64, tl.float64, torch.relu"),
    "uint32 codes": ("top_bits", "torch.randint(2**32, (16,)).to(torch.uint32)"),
    "uint64 codes": ("top_bits", "torch.randint(-2**63, 2**63 - 1, (16,)).to(torch.uint64)"),
    "uint16 indices": ("take", "torch.randn(12), torch.tensor([7, 2, 11, 0, 4], dtype=torch.uint16)"),
    "complex": ("turn", "torch.randn(16, dtype=torch.complex64)"),
}


@pytest.fixture(scope="module")
def checker(device):
    with api.Checker(device) as checker:
        yield checker


def checked(checker, function, arguments, flaw, **options):
    names = f"{FILE}:{function}", f"{FILE}:{function}_reference"
    return checker.check(*names, example=f"f({arguments}, {flaw})", **BRIEF | options)


@pytest.mark.parametrize("kind", EXAMPLES)
def test_right_code_passes_and_a_flaw_that_the_example_hides_fails(checker, kind):
    right = checked(checker, *EXAMPLES[kind], False)
    assert right.verdict == "pass", (right.reason, right.failures)
    assert any("precision of float32" in each.message for each in right.findings) == (kind == "objects")
    assert checked(checker, *EXAMPLES[kind], True, probes=None).verdict == "fail"


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("torch.randn(4).to_sparse()", "z is sparse"),
        ("torch.ones(4).to(torch.float8_e8m0fnu)", "z is float8_e8m0fnu, in which no probe can be drawn"),
        ("[torch.randn(4), lambda: 0]", "z has no name at the top level"),
        ("[torch.randn(4), torch.Generator()]", "z is a Generator"),
    ],
)
def test_an_argument_that_no_schema_can_hold_is_named(checker, argument, cause):
    with pytest.raises(InputError, match=cause):
        checked(checker, "turn", argument, False)
