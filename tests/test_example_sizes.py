"""`check --example` varies the sizes and arguments that an example leaves open, and no others."""

from pathlib import Path

import pytest

from kernelmut import api

CACHES = (Path(__file__).parent / "fixtures" / "entry_points" / "caches.py").resolve()
BRIEF = {"probes": 6, "diagnose": False, "skip": ["edges", "repeatability"], "allow_scaled": True}
FULL_CACHE = "torch.randn(6, 4), torch.arange(6), torch.randn(6, 4)"
SLOTS = "torch.randn(5, 4), torch.tensor([7, 2, 11, 0, 4]), torch.randn(12, 4)"
HALF_WIDTH = "torch.randn(3, 16), torch.randn(8, 8), torch.tensor([0, 2, 5]), torch.tensor([1, 1, 2])"


@pytest.fixture(scope="module")
def checker(device):
    with api.Checker(device) as checker:
        yield checker


def checked(checker, function, reference, arguments, flaw, **options):
    names = f"{CACHES}:{function}", f"{CACHES}:{reference}_reference"
    return checker.check(*names, example=f"f({arguments}, {flaw!r})", **BRIEF | options)


@pytest.mark.parametrize(
    ("function", "reference", "arguments"),
    [("stored", "stored", FULL_CACHE), ("folded", "folded", HALF_WIDTH), ("padded", "cutting", SLOTS)],
    ids=["slots that are an arange", "a packed width beside unknown integers", "rows that are cut off"],
)
def test_a_flaw_at_sizes_that_the_example_lacks_fails(checker, function, reference, arguments):
    right = checked(checker, function, reference, arguments, False)
    assert right.verdict == "pass", (right.reason, right.failures)
    assert checked(checker, function, reference, arguments, True, probes=None).verdict == "fail"


def test_a_kernel_may_rely_on_the_order_of_indices_with_no_telling_name(checker):
    assert checked(checker, "in_order", "stored", FULL_CACHE, False).verdict == "pass"


@pytest.mark.parametrize("reference", ["masking", "chunking"])
def test_unequal_sizes_that_the_reference_merely_takes_are_only_a_finding(checker, reference):
    result = checked(checker, "padded", reference, SLOTS, True)
    assert result.verdict == "pass"
    assert any("x.shape[0] above slot_mapping.shape[0]" in each.message for each in result.findings)


SLICE = "torch.randn(3, 20), 1, 2, 20"
ONLY_EDGES = {"probes": 12, "skip": ["repeatability", "memory", "cheats", "launch"]}


def test_each_mistaken_edge_value_of_an_argument_is_a_failure_of_its_own(checker, tmp_path):
    result = checked(checker, "sliced", "sliced", SLICE, "errs", out=tmp_path, diagnose=True, **ONLY_EDGES)
    edges = {each.probe["edge"] for each in result.failures}
    assert edges == {"negative-dim", "negative-start", "negative-end", "end-past-axis"}
    assert checker.replay(result.failures[0].artefact).reproduced


def test_refusing_an_edge_value_of_an_argument_is_no_failure(checker):
    result = checked(checker, "sliced", "sliced", SLICE, "refuses", **ONLY_EDGES)
    assert result.verdict == "pass" and "unsupported" in [each.kind for each in result.findings]
