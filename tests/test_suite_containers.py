"""`audit --pytest` and `synth` on calls with containers of tensors, and on partly written results."""

import dataclasses
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from kernelmut import api
from kernelmut.worker import standalone
from kernelmut.workflows.pytest_audit import nesting, run
from kernelmut.workflows.pytest_audit.selection import EditSelection, choose_sites
from kernelmut.workflows.pytest_audit.worker.arguments import Unrecordable, members_of

HEAD = """\
import dataclasses

import torch
import triton
import triton.language as tl
"""
CONTAINERS = """
@dataclasses.dataclass(frozen=True)
class Buffers:
    out: torch.Tensor
    scale: float


@triton.jit
def kernel(a_ptr, b_ptr, y_ptr, n, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(a_ptr + at, mask=at < n) + tl.load(b_ptr + at, mask=at < n)
    tl.store(y_ptr + at, tl.maximum(total, 0.0) * scale, mask=at < n)


def op(terms, buffers):
    a, b = terms["pair"]
    assert a.shape == b.shape == buffers.out.shape and buffers.out.is_contiguous()
    kernel[(triton.cdiv(a.numel(), 2048),)](a, b, buffers.out, a.numel(), buffers.scale, BLOCK=2048)


def reference(terms, buffers):
    buffers.out.copy_(sum(terms["pair"]).relu() * buffers.scale)
"""
CONTAINERS_TEST = """
    a, b, buffers = torch.rand(9), torch.rand(9), ops.Buffers(torch.zeros(9), 2.0)
    ops.op({"pair": [a, b]}, buffers)
    assert buffers.out.equal(2 * (a + b))
"""
PADDED = """
@triton.jit
def kernel(x_ptr, y_ptr, signs_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n, other=1.0)
    tl.store(y_ptr + at, tl.maximum(x, 0.0), mask=at < n)
    tl.store(signs_ptr + at, x > 0, mask=at < n)


def op(x):
    size = triton.cdiv(x.numel() + 1, 2048) * 2048
    y, signs = torch.empty(size), torch.empty(size, dtype=torch.int32)
    kernel[(size // 2048,)](x.contiguous(), y, signs, x.numel(), BLOCK=2048)
    return y, signs


def reference(x):
    y = torch.nn.functional.pad(x.relu(), (0, 2048 - len(x) % 2048))
    return y, (y > 0).int()
"""
PADDED_TEST = """
    x = torch.rand(9)
    assert ops.op(x)[0][:9].equal(x)
"""
WHOLE_TILES = """
@triton.jit
def kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.maximum(tl.load(x_ptr + at), 0.0), mask=at < n // 32 * 32)


def op(x):
    y = torch.empty(x.shape)
    kernel[(triton.cdiv(x.numel(), 32),)](x.contiguous(), y, x.numel(), BLOCK=32)
    return y
"""


def audit(code, test, is_wanted, **choices):
    """The results of the wanted mutants of some code."""
    Path("ops.py").write_text(HEAD + code)
    Path("test_ops.py").write_text("import torch, ops\n\ndef test_op():" + test)
    ids = [s.edit.id for s in choose_sites([Path("ops.py")], EditSelection()).sites if is_wanted(s.edit)]
    faults = EditSelection(ids=ids)
    request = run.PytestRequest(
        [Path("ops.py")], "test_ops.py", Path(".audit"), faults, device="cpu", workers=1, **choices
    )
    result = run.audit_suite(request, lambda *_: None)
    assert not result.original_differs
    return result.edits


def assert_written_tests_hold():
    added = api.synth_pytest("test_added.py", audit=".audit")
    assert added.tests and (added.left_out, added.not_killed, added.why_not_run) == ([], [], None)
    return added


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_members_of_containers_are_varied_and_written_in_tests():
    [edit] = audit(
        CONTAINERS, CONTAINERS_TEST, lambda e: e.rule == "drop-clamp", reference="ops.py:reference"
    )

    assert edit.status == "witnessed" and "terms['pair'][1]=float32" in edit.witness.call
    assert assert_written_tests_hold().expected == ["reference"]


@pytest.mark.parametrize("reference", [None, "ops.py:reference"])
def test_padding_is_never_compared(reference):
    def is_wanted(edit):
        unmasks = edit.before.strip().startswith("tl.store") and "mask" not in edit.after
        return edit.rule == "drop-clamp" or (unmasks and edit.after.strip().startswith("tl.store"))

    edits = audit(PADDED, PADDED_TEST, is_wanted, reference=reference)

    assert [each.status for each in edits if each.rule == "drop-clamp"] == ["witnessed"]
    unmasked = [each for each in edits if each.rule != "drop-clamp"]
    assert len(unmasked) == 2 and all(each.status == "unwitnessed" and each.probes for each in unmasked)
    assert_written_tests_hold()


def test_a_size_that_leaves_a_result_partly_written_is_not_used_if_the_suites_does_not():
    test = "\n    x = torch.rand(64)\n    assert ops.op(x).equal(x)\n"
    [edit] = audit(WHOLE_TILES, test, lambda edit: edit.rule == "drop-clamp")

    assert edit.status == "witnessed"
    assert "unwritten" not in Path(".audit/witnesses.json").read_text()
    assert "sizes=(37,)" in Path(".audit/audit.log").read_text()


class Pair(NamedTuple):
    x: object
    n: int


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    pairs: object


def test_containers_are_taken_apart_and_put_together_as_they_were():
    x = torch.ones(2)
    batch = Batch({3: (Pair(x, 1), [x, None]), 4: SimpleNamespace(sizes=Pair(2, 3))})
    arguments, values = zip(*members_of("batch", batch), strict=True)
    [passed] = nesting.assembled(arguments, values, lambda cls, fields: standalone.load(**cls)(**fields))

    assert repr(passed.value) == repr(batch) and arguments[0]["name"] == "batch.pairs[3][0].x"
    assert standalone.in_fp64(lambda b: b.pairs[3][0].x, batch)[0].dtype == torch.float64


@pytest.mark.parametrize(
    "value", [[torch.ones(1)] * 65, [object()], dataclasses.make_dataclass("Local", "x")(1)]
)
def test_a_container_that_a_test_could_not_build_is_not_recorded(value):
    with pytest.raises(Unrecordable):
        members_of("x", value)
