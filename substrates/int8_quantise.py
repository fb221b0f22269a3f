"""Quantisation to int8 with calibrated scales, which values may exceed."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_COLS = 128


@triton.jit
def _quantise_kernel(x_ptr, scales_ptr, codes_ptr, n_cols, BLOCK: tl.constexpr):
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = cols < n_cols
    offsets = tl.program_id(0) * n_cols + cols
    x = tl.load(x_ptr + offsets, mask=mask).to(tl.float32)
    scales = tl.load(scales_ptr + cols, mask=mask).to(tl.float32)
    codes = tl.clamp(tl.floor(x / scales + 0.5), -128.0, 127.0)
    tl.store(codes_ptr + offsets, codes.to(tl.int8), mask=mask)


def int8_quantise(x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The nearest int8 to each value over its column's scale."""
    x = x.contiguous()
    scales = scales.contiguous()
    n_rows, n_cols = x.shape
    codes = torch.empty_like(x, dtype=torch.int8)
    _quantise_kernel[(n_rows, triton.cdiv(n_cols, BLOCK_COLS))](x, scales, codes, n_cols, BLOCK=BLOCK_COLS)
    return codes


def int8_quantise_reference(x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (x.float() / scales.float()).round().clamp(-128, 127).to(torch.int8)


INT8_QUANTISE = Substrate(
    name="int8_quantise",
    launcher="int8_quantise",
    reference="int8_quantise_reference",
    dims={"rows": Dim(independent=True), "cols": Dim(tile=BLOCK_COLS)},
    tensors={"x": Tensor(("rows", "cols")), "scales": Tensor(("cols",), "positive")},
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "int8_quantise",
            "Quantisation to int8 with fixed scales",
            official={"current": Official({"rows": 256, "cols": 2048}, "normal", {"scales": "uniform"})},
        )
    ],
)
