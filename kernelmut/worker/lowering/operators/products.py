"""Products of matrices and vectors."""

import torch

from kernelmut.worker.lowering.adapters import KernelLaunch, lowers

_aten = torch.ops.aten
_MOST_ELEMENTS = 2**31
_MOST_PROGRAMS = 65_535
"""The most programs along a grid's second or third axis."""
_MOST_COLUMNS = 16 * _MOST_PROGRAMS
"""The most columns whose tiles fit on such a grid axis. No tile is narrower than 16, even after a rewrite."""
_LONGEST_SPLIT_SUM = 512 * _MOST_PROGRAMS


@lowers(_aten.mm.default)
def mm(launch: KernelLaunch, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor | None:
    if not _within_reach(a, b):
        return None
    if b.shape[1] == 1:
        # A single column gives `matmul` few tiles. `matvec` is avoided since its autotuner picks by timing.
        return launch("split_k_matmul", a, b) if len(b) <= _LONGEST_SPLIT_SUM else None
    if b.T.is_contiguous() and b.numel() > a.numel():
        # `matmul` copies a transposed operand. Compute (b.T @ a.T).T, so that the larger `b` is not copied.
        return launch("matmul", b.T, a.T).T
    return launch("matmul", a, b)


@lowers(_aten.mv.default)
def mv(launch: KernelLaunch, a: torch.Tensor, x: torch.Tensor) -> torch.Tensor | None:
    column = mm(launch, a, x[:, None])
    return None if column is None else column[:, 0]


@lowers(_aten.addmm.default)
def addmm(
    launch: KernelLaunch,
    addend: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
) -> torch.Tensor | None:
    if addend.dim() < 2 and alpha == beta == 1:
        return launch("linear", a, b.T, addend.expand(b.shape[1])) if _within_reach(a, b) else None
    return _scaled_sum(addend, mm(launch, a, b), beta, alpha)


@lowers(_aten.bmm.default)
def bmm(launch: KernelLaunch, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor | None:
    if b.stride(0) == 0:
        # The whole batch shares one `b`, which `batched_matmul` would copy for every sample.
        product = mm(launch, a.flatten(0, 1), b[0])
        return None if product is None else product.unflatten(0, a.shape[:2])
    if len(a) > _MOST_PROGRAMS or not _within_reach(a, b):
        return None
    return launch("batched_matmul", a, b)


@lowers(_aten.baddbmm.default)
def baddbmm(
    launch: KernelLaunch,
    addend: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
) -> torch.Tensor | None:
    return _scaled_sum(addend, bmm(launch, a, b), beta, alpha)


def _scaled_sum(
    addend: torch.Tensor, product: torch.Tensor | None, beta: float, alpha: float
) -> torch.Tensor | None:
    # A factor of zero tells PyTorch to ignore its term, NaNs included.
    if product is None or alpha == 0:
        return None
    if alpha != 1:
        product = product * alpha
    if beta == 0:
        return product
    return product + (addend if beta == 1 else addend * beta)


def _within_reach(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether int32 offsets and a grid can cover dense copies of both operands, and their product."""
    columns = b.shape[-1]
    elements = max(a.numel(), b.numel(), a.shape[:-1].numel() * columns)
    return elements <= _MOST_ELEMENTS and columns <= _MOST_COLUMNS
