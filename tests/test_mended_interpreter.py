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
ALIASES_AND_GRIDS = """
import types

import torch
import triton
import triton.language as tl
from triton.language import load, static_range

exp2 = tl.math.exp2
ops = types.ModuleType("ops")
ops.floor = tl.floor


@triton.jit
def power(x):
    return exp2(x)


@triton.jit
def raise_two(x_ptr, n, half, LAST: tl.constexpr):
    for _ in static_range(1):
        lane = tl.arange(0, 2)
        mask = (lane < 1) & (n > 0) & tl.load(x_ptr).to(tl.int1)
        x = tl.sum(ops.floor(load(x_ptr + tl.program_id(0) + lane, mask, 0)))
        tl.store(x_ptr + tl.program_id(0), LAST(exp2(x) + power(x)) * (half.to(tl.float16) * 2))


for grid in ([2], lambda meta: [meta["n"].bit_length(), meta["x_ptr"].dim()]):
    x = torch.tensor([1.5, 3.0, 5.0])
    raise_two[grid](x, 3, 0.5, tl.sqrt)
    print(*x.int().tolist())
"""
LIBDEVICE = """
import torch
import triton
import triton.language as tl
from triton.language.extra.libdevice import isnan, pow


@triton.jit
def square(x_ptr):
    x = tl.load(x_ptr + tl.arange(0, 2))
    y = tl.where(isnan(x), tl.extra.cuda.libdevice.rsqrt(0.25), pow(x, 2))
    tl.store(x_ptr + tl.arange(0, 2), y)


x = torch.tensor([-3.0, torch.nan])
square[(1,)](x)
print(*x.int().tolist())
"""
SET_UPS = {
    "worker": "from kernelmut.worker.triton_backend import interpreter\ninterpreter.prepare_interpreter()\n",
    "generated": module_text(
        [*used_by({"interpret_without_a_gpu"}, helpers()).values(), "interpret_without_a_gpu()"]
    ),
}


def interpreted(code, folder):
    (script := folder / "kernel.py").write_text(code)
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("place", SET_UPS)
def test_logical_operators_run_time_loop_bounds_and_the_value_of_a_constant(place, tmp_path):
    assert interpreted(SET_UPS[place] + KERNEL, tmp_path) == ["00101001", str(32 + 1 + 3 + 5)]


@pytest.mark.parametrize("place", SET_UPS)
def test_aliases_of_builtins_scalar_masks_casts_of_floats_and_grids_that_are_lists(place, tmp_path):
    assert interpreted(SET_UPS[place] + ALIASES_AND_GRIDS, tmp_path) == ["2", "4", "5"] * 2


@pytest.mark.parametrize("place", SET_UPS)
def test_libdevice_under_either_name_on_blocks_and_scalars(place, tmp_path):
    assert interpreted(SET_UPS[place] + LIBDEVICE, tmp_path) == ["9", "2"]
