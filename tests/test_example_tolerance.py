"""An example is scored as a test that passes on the user's own kernel."""

import json
import subprocess
import sys

from fixtures.runs import WARM

QUANTISER = """
import torch
import triton
import triton.language as tl


@triton.jit
def kernel(x, codes, cols, BLOCK: tl.constexpr):
    at = tl.program_id(0) * cols + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < cols
    row = tl.load(x + at, mask=inside, other=0.0)
    inverse = 127.0 / tl.maximum(tl.max(tl.abs(row)), 1e-10)
    tl.store(codes + at, (row * inverse).to(tl.int8), mask=inside)


def quantise(x):
    assert x.is_contiguous() and x.dtype == torch.float32
    codes = torch.empty_like(x, dtype=torch.int8)
    kernel[(len(x),)](x, codes, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    return codes


def reference(x):
    return (x / (x.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 127.0)).to(torch.int8)
"""


def test_the_default_tolerance_is_loosened_for_a_code_at_a_boundary_and_a_named_protocol_is_not(
    device, tmp_path
):
    (tmp_path / "op.py").write_text(QUANTISER)

    def audit(*more):
        words = ["op.py:quantise", "--reference", "op.py:reference", "--example", "f(torch.randn(40, 16))"]
        words += ["--rule", "drop-store", "--device", device, "--json", *more]
        done = subprocess.run([sys.executable, *WARM, "audit", *words], cwd=tmp_path, capture_output=True)
        return done.returncode, json.loads(done.stdout)

    code, result = audit()
    assert (code, result["what_if"]) == (0, {"atol": 0.01, "rtol": 0.01})
    assert result["protocols"][0]["detected"] == 1
    code, result = audit("--protocol", "torch-assert-close")
    assert (code, result["what_if"]) == (4, {})
