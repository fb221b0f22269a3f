"""`check --example` on the integers, codes and descriptors that serving kernels take."""

from pathlib import Path

import pytest

from kernelmut import api

PROJECT = (Path(__file__).parent / "fixtures" / "entry_points").resolve()
BRIEF = {"probes": 4, "diagnose": False, "skip": ["edges", "repeatability"], "allow_scaled": True}


def ints(*values):
    return f"torch.tensor({list(values)}, dtype=torch.int32)"


TABLE = "torch.randperm(70)[:60].view(5, 12)"
# A flawed kernel is right on each of these very inputs, so only other values or sizes show the flaw.
EXAMPLES = {
    "by_starts": f"torch.randn(18, 4), {ints(0, 5, 12)}, {ints(5, 7, 6)}",
    "by_counts": f"torch.randn(18, 4), {ints(5, 7, 6)}",
    "by_ends": f"torch.randn(18, 4), {ints(5, 12, 18)}",
    "by_page_list": f"torch.randn(30, 4), {ints(0, 5, 12, 18)}, torch.randperm(30)[:18]",
    "by_token_table": f"torch.randn(70, 4), {TABLE}, {ints(4, 0, 2)}, {ints(5, 7, 6)}",
    "last_keys": f"torch.randn(18, 4), torch.randn(25, 4), {ints(0, 5, 12, 18)}, {ints(0, 9, 16, 25)}",
    "routed": f"torch.randn(3, 8), torch.randn(5, 8), {ints([0, 4], [2, 1], [3, 1])}",
    "permuted": f"torch.randn(6, 4), {ints(1, 0, 3, 2, 5, 4)}",
    "dequantised": "(50 * torch.randn(3, 32)).to(torch.float8_e4m3fn), torch.rand(3, 4), 8",
    "quantised": "torch.randn(3, 16)",
    "in_blocks": "torch.randn(3, 32), 16",
    "up_to": "torch.randn(3, 20), 24",
}


@pytest.fixture(scope="module")
def checker(device):
    with api.Checker(device) as checker:
        yield checker


def checked(checker, name, *, flaw):
    function = f"{PROJECT}/serving.py:{name}"
    options = BRIEF | {"probes": None} if flaw else BRIEF
    return checker.check(function, f"{function}_reference", example=f"f({EXAMPLES[name]}, {flaw})", **options)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_right_kernel_passes_and_a_flaw_beyond_the_example_fails(checker, name):
    right = checked(checker, name, flaw=False)
    assert right.verdict == "pass", (right.reason, right.failures)
    assert checked(checker, name, flaw=True).verdict == "fail"


NULL_SLOT = """
import torch

def read(x, state, state_indices, null_block_id):
    return x + state[state_indices] * (state_indices != null_block_id)[:, None]

def reference(x, state, state_indices, null_block_id):
    return x + state[state_indices]
"""


def test_a_null_slot_that_the_example_never_uses_is_not_drawn(checker, tmp_path):
    (file := tmp_path / "slots.py").write_text(NULL_SLOT)
    example = "f(torch.randn(4, 24), torch.randn(11, 24), torch.tensor([3, 7, 1, 9]), null_block_id=0)"
    result = checker.check(f"{file}:read", f"{file}:reference", example=example, skip=["launch"])
    assert result.verdict == "pass", (result.reason, result.failures)


def test_the_values_of_the_example_itself_are_tried(checker, tmp_path):
    names = f"{PROJECT}/serving.py:decayed", f"{PROJECT}/serving.py:decayed_reference"
    example = "f(-torch.rand(3, 8).index_fill(1, torch.tensor(2), 0), True)"
    result = checker.check(*names, example=example, out=tmp_path, **BRIEF)
    assert result.verdict == "fail" and checker.replay(result.failures[0].artefact).reproduced


def test_an_input_that_is_never_positive_stays_so_at_other_sizes(checker):
    names = f"{PROJECT}/serving.py:decayed", f"{PROJECT}/serving.py:decayed_reference"
    result = checker.check(*names, example="f(-torch.rand(3, 8), False)", **BRIEF)
    assert result.verdict == "pass" and "held-fixed" not in [each.kind for each in result.findings]


def test_a_kernel_that_relies_on_a_hidden_property_of_the_example_passes_on_its_values(checker):
    names = f"{PROJECT}/serving.py:decayed_from_the_first", f"{PROJECT}/serving.py:from_the_first_reference"
    result = checker.check(*names, example="f(torch.randn(3, 8).sort(descending=True).values)", **BRIEF)
    assert result.verdict == "pass" and any("own values" in each.message for each in result.findings)


def test_an_empty_example_is_tried_and_then_varied(checker):
    for function, verdict in (("in_blocks", "pass"), ("by_the_row", "fail")):
        names = f"{PROJECT}/serving.py:{function}", f"{PROJECT}/serving.py:in_blocks_reference"
        assert checker.check(*names, example="f(torch.randn(0, 4), 16, False)", **BRIEF).verdict == verdict


def test_unaligned_rows_that_no_descriptor_is_made_of_excuse_nothing(checker):
    names = f"{PROJECT}/scaled_tiles.py:with_first_scales", f"{PROJECT}/scaled_tiles.py:scaled"
    assert (
        checker.check(*names, example="f(torch.randn(12, 16), torch.randn(12, 1))", **BRIEF).verdict == "fail"
    )
