"""The functions of libdevice that the interpreter gets agree with PyTorch, on it and on a GPU."""

import subprocess
import sys

import numpy as np
from candidates import check, function, kinds, problem

from kernelmut.worker.standalone import libdevice_formulas

SCRIPT = """
import inspect, math, sys
import torch, triton, triton.language as tl
from triton.language.extra.cuda import libdevice as cuda

device = sys.argv[1]
if device == "cpu":
    from kernelmut.worker.triton_backend import interpreter
    interpreter.prepare_interpreter()

@triton.jit
def apply(x_ptr, y_ptr, FUNCTION: tl.constexpr, OPERANDS: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, 16))
    if OPERANDS == 1:
        y = FUNCTION(x)
    elif OPERANDS == 2:
        y = FUNCTION(x, 3.0)
    else:
        y = FUNCTION(x, 3.0, x)
    tl.store(y_ptr + tl.arange(0, 16), y)

IN_TORCH = {
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "exp10": lambda x: 10**x,
    "fma": lambda x, y, z: x * y + z,
    "round": lambda x: x.sign() * (x.abs() + 0.5).floor(),
    "sqrt_rn": torch.sqrt,
    "div_rn": torch.div,
    **dict.fromkeys(["finitef", "isfinited"], torch.isfinite),
    **dict.fromkeys(["rint", "llrint", "nearbyint", "float2int_rn"], torch.round),
}
FINITE = [-2.5, -1.5, -0.7, -0.5, 0.0, 0.3, 0.49999997, 0.5, 0.9, 1.0, 1.5, 2.5, 7.2]
for name in sys.argv[2:]:
    needs_finite = name in ("llrint", "float2int_rn")
    special = [3, 4, 5] if needs_finite else [math.inf, -math.inf, math.nan]
    x = torch.tensor(FINITE + special, dtype=torch.float64 if name == "isfinited" else torch.float32)
    operands = len(inspect.signature(getattr(cuda, name)).parameters) - 1
    arguments = (x.double(), torch.tensor(3.0).double(), x.double())[:operands]
    expected = (IN_TORCH.get(name) or getattr(torch, name))(*arguments).float()
    y = torch.empty(16, device=device)
    apply[(1,)](x.to(device), y, getattr(cuda, name), operands)
    if not torch.allclose(y.cpu(), expected, rtol=1e-4, atol=1e-5, equal_nan=True):
        print(name, y, expected)
"""


def test_each_function_agrees_with_pytorch(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(device == "cpu")))
    (script := tmp_path / "apply.py").write_text(SCRIPT)
    command = [sys.executable, script, device, *libdevice_formulas(np)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_a_kernel_that_calls_libdevice_gets_a_verdict(checker, tmp_path):
    imports, reference = "from triton.language.extra import libdevice", problem(tmp_path, "x.tanh()")
    for name, verdict in [("tanh", "pass"), ("erf", "fail")]:
        edit = "tl.maximum(x, 0.0)", f"libdevice.{name}(x)"
        result = check(checker, function(tmp_path, edit=edit, before=imports), reference)
        assert result.verdict == verdict, result


def test_a_fast_power_of_a_negative_base_never_passes(checker, device, tmp_path):
    edit = "tl.maximum(x, 0.0)", "libdevice.fast_powf(x, 2.0)"
    candidate = function(tmp_path, edit=edit, before="from triton.language.extra import libdevice")
    result = check(checker, candidate, problem(tmp_path, "x * x"))
    if device == "cpu":
        assert result.verdict == "incomplete" and "needs-gpu" in kinds(result), result
    else:
        assert result.verdict == "fail", result
