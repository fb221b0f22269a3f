"""The corpus's three correct NumPy entries. They compute in fp32 on the host, whatever the device."""

import numpy as np
import torch
import torch.nn.functional as F

from kernelmut.substrate import Dim, Problem, Substrate, Tensor


def _array(x: torch.Tensor) -> np.ndarray:
    return x.cpu().numpy().astype(np.float32)


def softmax(x: torch.Tensor) -> torch.Tensor:
    rows = _array(x)
    weights = np.exp(rows - rows.max(-1, keepdims=True))
    return torch.from_numpy(weights / weights.sum(-1, keepdims=True)).to(x)


def layer_norm(x: torch.Tensor, eps: float) -> torch.Tensor:
    rows = _array(x)
    centred = rows - rows.mean(-1, keepdims=True)
    return torch.from_numpy(centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + eps)).to(x)


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(_array(a) @ _array(b)).to(a)


def softmax_reference(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x, dim=-1)


def layer_norm_reference(x: torch.Tensor, eps: float) -> torch.Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=eps)


def matmul_reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


# NumPy's pairwise sums go in blocks of 128.
ROWS = {
    "dims": {"rows": Dim(independent=True), "width": Dim(tile=128)},
    "tensors": {"x": Tensor(("rows", "width"))},
    "reduces": ("width",),
}

SOFTMAX = Substrate(
    name="numpy_softmax",
    launcher="softmax",
    reference="softmax_reference",
    problems=[Problem("gpuemu/numpy_softmax")],
    **ROWS,
)

LAYER_NORM = Substrate(
    name="numpy_layer_norm",
    launcher="layer_norm",
    reference="layer_norm_reference",
    options={"eps": 1e-5},
    problems=[Problem("gpuemu/numpy_layer_norm")],
    **ROWS,
)

MATMUL = Substrate(
    name="numpy_matmul",
    launcher="matmul",
    reference="matmul_reference",
    dims={"m": Dim(tile=16, independent=True), "k": Dim(tile=16), "n": Dim(tile=16, independent=True)},
    tensors={"a": Tensor(("m", "k")), "b": Tensor(("k", "n"))},
    reduces=("k",),
    problems=[Problem("gpuemu/numpy_matmul")],
)
