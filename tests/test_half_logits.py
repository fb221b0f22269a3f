"""`check` does not judge attention on logits that the half type in which it sums them cannot resolve."""

import pytest

from kernelmut.workflows.check.worker.precision import narrowing_in

ATTENTION = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(q, k, y, DTYPE: tl.constexpr, SHIFTS: tl.constexpr):
    at = tl.arange(0, 4)
    keys = tl.load(k + at[:, None] * 4 + at[None, :]).to(DTYPE)
    logits = tl.sum(tl.load(q + at).to(DTYPE)[None, :] * keys, 1).to(tl.float32)
    weights = tl.exp(logits - tl.max(logits) * SHIFTS)
    tl.store(y + at, weights / tl.sum(weights))

def attend(q, k, wide, shifts):
    assert q.shape == (4,) and k.shape == (4, 4)
    y = torch.empty_like(q)
    kernel[(1,)](q, k, y, tl.float32 if wide else tl.float16, shifts)
    return y

def reference(q, k, wide, shifts):
    return (q.float() * k.float()).sum(1).softmax(0).half()
"""


@pytest.mark.parametrize(
    ("wide", "shifts", "verdict"), [(False, 1, "pass"), (False, 0, "fail"), (True, 0, "fail")]
)
def test_only_a_sum_in_half_precision_excuses_huge_logits(checker, tmp_path, wide, shifts, verdict):
    (file := tmp_path / "attention.py").write_text(ATTENTION)
    example = f"f(torch.randn(4).half(), torch.randn(4, 4).half(), {wide}, {shifts})"
    options = {"probes": 24, "skip": ["edges", "repeatability"], "diagnose": False}
    result = checker.check(f"{file}:attend", f"{file}:reference", example=example, **options)
    assert result.verdict == verdict, (result.reason, result.failures)


def test_only_an_addition_inside_a_reduction_is_a_sum():
    addition = "  %3 = arith.addf %1, %2 : f16 loc(#loc4)\n"
    assert narrowing_in(f"{addition}  tt.reduce.return %3 : f16 loc(#loc2)\n").summed == {"float16"}
    assert not narrowing_in(f"{addition}  tt.return loc(#loc2)\n").summed
