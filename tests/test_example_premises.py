"""`check --example` tries an option's other value, and keeps what a kernel may rely on in the example."""

import dataclasses
from pathlib import Path

import pytest
import torch

from kernelmut import api
from kernelmut.spec.probes.pool import probe_pool
from kernelmut.spec.targets.target import targets_in
from kernelmut.worker.related.generating import generated
from kernelmut.workflows.infer.draft import SHAPE
from kernelmut.workflows.infer.worker.masks import formed_like

FILE = (Path(__file__).parent / "fixtures" / "entry_points" / "premises.py").resolve()
BRIEF = {"probes": 24, "diagnose": False, "allow_scaled": True}
BRIEF["skip"] = ["edges", "repeatability", "memory", "cheats", "launch"]
OPTIONS = "torch.randn(3, 8), 1.0, False, False"
PADDED = "torch.randn(3, 8), torch.arange(8) < torch.tensor([[3], [8], [5]])"


@pytest.fixture(scope="module")
def checker(device):
    with api.Checker(device) as checker:
        yield checker


def checked(checker, function, arguments, flaw, **options):
    names = f"{FILE}:{function}", f"{FILE}:{function}_reference"
    return checker.check(*names, example=f"f({arguments}, {flaw!r})", **BRIEF | options)


def says(result, words):
    return any(words in each.message for each in result.findings)


@pytest.mark.parametrize(("option", "value"), [("negates", True), ("scale", 0.5)])
def test_an_option_that_the_kernel_ignores_fails_at_its_other_value(checker, option, value, tmp_path):
    [failure] = checked(checker, "scaled", OPTIONS, option, out=tmp_path).failures
    assert (failure.probe["alternative"], failure.probe["options"][option]) == (option, value)
    assert f"{option}={value}" in failure.beyond
    assert checker.replay(failure.artefact).reproduced


def test_a_value_that_the_kernel_refuses_is_left_out(checker):
    assert checked(checker, "scaled", OPTIONS, "refuses").verdict == "pass"


def test_a_flag_that_may_need_other_inputs_is_only_a_finding(checker):
    result = checked(checker, "scaled", OPTIONS, "is_log", probes=2)
    assert result.verdict == "pass" and says(result, "also takes is_log=True")


def test_init_writes_alternatives_that_the_pool_tries_one_at_a_time(tmp_path, device):
    example, reference = f"f({OPTIONS}, 'negates')", f"{FILE}:scaled_reference"
    schema = api.init(
        f"{FILE}:scaled", reference=reference, example=example, out=tmp_path / "s.py", device=device
    )
    assert any("also takes negates=True" in note for note in schema.notes)
    [target] = targets_in(tmp_path / "s.py")
    tried = {tuple(probe.options.items() - target.options.items()) for _, probe in probe_pool(target)}
    assert tried == {(), (("scale", 0.5),), (("is_log", True),)}


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        ("padded", PADDED),
        ("masked_mean", PADDED),
        ("banned", "torch.randn(3, 8)"),
        ("below", "torch.randn(8, 8).tril(-1)"),
        ("step", "torch.randn(6), torch.randn(6, 3), torch.randn(6, 4)"),
    ],
    ids=["a padding mask", "any mask", "an answer with -inf", "a strict triangle", "a filter and its state"],
)
def test_sizes_vary_while_the_inputs_stay_like_the_examples(checker, function, arguments):
    right = checked(checker, function, arguments, False, probes=6)
    assert right.verdict == "pass", (right.reason, right.failures)
    assert checked(checker, function, arguments, True).verdict == "fail"


def test_a_temperature_stays_positive(checker):
    result = checked(checker, "tempered", "torch.randn(3, 8), torch.rand(3) + 0.5", False, probes=60)
    assert result.verdict == "pass", result.failures


def test_unequal_sizes_are_a_finding_until_the_example_has_them(checker):
    equal = checked(checker, "both", "torch.randn(3, 8), torch.randn(3, 8)", True, probes=2)
    assert equal.verdict == "pass" and says(equal, "x.shape[1] unequal to y.shape[1]")
    assert checked(checker, "both", "torch.randn(3, 8), torch.randn(3, 5)", True).verdict == "fail"


def test_negative_values_fail_a_kernel_unless_the_example_avoids_them_on_purpose(checker):
    shifted = checked(checker, "peak", "torch.randn(24, 4), torch.rand(24) + 0.5", False, probes=6)
    assert shifted.verdict == "pass" and says(shifted, "gain of either sign")
    assert checked(checker, "peak", "torch.randn(24, 4), torch.rand(24)", False).verdict == "fail"


CAUSAL = torch.ones(6, 6).tril().bool()
LENGTHS = torch.arange(6) < torch.tensor([2, 6, 4]).view(3, 1, 1)


@pytest.mark.parametrize(
    ("mask", "holds"),
    [
        (~CAUSAL, lambda x: x.equal(torch.ones(9, 9).triu(1))),
        (torch.where(CAUSAL, 0, -torch.inf), lambda x: x.exp().equal(torch.ones(9, 9).tril())),
        (CAUSAL & LENGTHS, lambda x: x.equal(x[:, -1:].expand(9, 9, 9).tril()) and not x[:, -1].all()),
        (LENGTHS.flip(-1).expand(3, 6, 6), lambda x: x.diff().min() == 0 == x.diff(dim=1).abs().max()),
    ],
    ids=["hiding", "additive", "causal and padded", "padded on the left"],
)
def test_a_mask_keeps_its_form_at_other_sizes(mask, holds):
    tensor, shape = formed_like("mask", mask), [9] * mask.dim()
    tensor = dataclasses.replace(tensor, generator_code=tensor.generator_code.replace(SHAPE, str(shape)))
    assert holds(generated(tensor, shape, {}, {}, 0))
