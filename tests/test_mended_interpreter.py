"""Kernels that compile must also run on the interpreter, in workers and in generated code."""

import os
import subprocess
import sys

import pytest

from kernelmut.output.tests.helper_source import helpers, module_text, used_by

KERNEL = """
import torch
import triton
import triton.language as tl


@triton.jit
def width(dtype):
    plain = dtype.value
    return plain.primitive_bitwidth


@triton.jit
def add_up(x_ptr, bounds_ptr, STEP: tl.constexpr):
    total = width(x_ptr.type.element_ty)
    for i in range(tl.load(bounds_ptr), tl.load(bounds_ptr + 1), STEP.value):
        total += tl.load(x_ptr + i)
    tl.store(x_ptr, total)


@triton.jit
def mark(x_ptr, ABSENT: tl.constexpr):
    x = tl.arange(0, 8)
    if ABSENT is None or ABSENT.anything:
        tl.store(x_ptr + x, 1, mask=(x > 1 and x < 5 and x != 3) or x == 7)


marks = torch.zeros(8, dtype=torch.int32)
mark[(1,)](marks, None)
print("".join(map(str, marks.tolist())))
x = torch.arange(8, dtype=torch.int32)
add_up[(1,)](x, torch.tensor([1, 6]), 2)
print(x[0].item())
"""
SET_UPS = {
    "worker": "from kernelmut.worker.triton_backend import interpreter\ninterpreter.prepare_interpreter()\n",
    "generated": module_text(
        [*used_by({"interpret_without_a_gpu"}, helpers()).values(), "interpret_without_a_gpu()"]
    ),
}


@pytest.mark.parametrize("place", SET_UPS)
def test_logical_operators_run_time_loop_bounds_and_the_value_of_a_constant(place, tmp_path):
    (script := tmp_path / "kernel.py").write_text(SET_UPS[place] + KERNEL)
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["00101001", str(32 + 1 + 3 + 5)], done.stderr
