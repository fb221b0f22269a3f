"""Kernels convert 8-bit floats alike on a GPU and on the patched interpreter."""

import subprocess
import sys

SCRIPT = """
import os, sys
device = sys.argv[1]
os.environ["TRITON_INTERPRET"] = str(int(device == "cpu"))
import torch, triton, triton.language as tl
from kernelmut.worker.triton_backend.interpreter import prepare_interpreter

@triton.jit
def cast(x, y, n, ROUNDING: tl.constexpr):
    at = tl.arange(0, 1024)
    values = tl.load(x + at, at < n, 0.0)
    tl.store(y + at, values.to(y.dtype.element_ty, fp_downcast_rounding=ROUNDING), at < n)

def converted(x, dtype, rounding=None):
    y = torch.empty(len(x), dtype=dtype, device=device)
    cast[(1,)](x.to(device), y, len(x), rounding)
    return y.cpu().float()

prepare_interpreter()
for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    codes = codes[codes.float().isfinite()]
    assert converted(codes, torch.float32).equal(codes.float())
    values, top = codes.float().unique(), torch.finfo(dtype).max
    x = torch.cat([values[:-1].lerp(values[1:], share) for share in (0, 0.4, 0.5, 0.6)])
    assert converted(x, dtype).equal(x.to(dtype).float())
    assert converted(torch.tensor([2 * top, -2 * top]), dtype).tolist() == [top, -top]
    if device == "cpu":
        assert converted(values[-2:] * 0.99, dtype, "rtz").equal(values[-3:-1])
"""


def test_every_code_and_every_rounding_boundary_converts_as_in_pytorch(tmp_path, device):
    (script := tmp_path / "convert.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script, str(device)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
