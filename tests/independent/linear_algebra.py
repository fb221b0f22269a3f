"""Matrix products of every shape and structure, and attention."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from independent.orders import Implementation, Summation, in_every_order

Product = Callable[[Tensor, Tensor], Tensor]

# Three ways to multiply, each over any leading axes


def term_by_term(a: Tensor, b: Tensor) -> Tensor:
    """One running sum for each element, which is the order of a GPU's fp32 `tl.dot`."""
    total = a[..., :1] * b[..., :1, :]
    for inner in range(1, a.shape[-1]):
        total.addcmul_(a[..., inner, None], b[..., inner, None, :])
    return total


def from_the_other_side(a: Tensor, b: Tensor) -> Tensor:
    """Transposed, and with the terms in reverse."""
    return (b.flip(-2).mT @ a.flip(-1).mT).mT


def in_three_strands(a: Tensor, b: Tensor) -> Tensor:
    first, second, third = (a[..., start::3] @ b[..., start::3, :] for start in range(3))
    return first + (second + third)


def with_every_product(formula: Implementation) -> list[Implementation]:
    """`formula` with each way to multiply as its first argument, named after both."""
    variants: list[Implementation] = []
    for product in (term_by_term, from_the_other_side, in_three_strands):
        variant = partial(formula, product)
        vars(variant)["__name__"] = f"{formula.__name__}_{product.__name__}"
        variants.append(variant)
    return variants


def matmul(product: Product, a: Tensor, b: Tensor) -> Tensor:
    return product(a, b)


def matmul_at(product: Product, a: Tensor, b: Tensor) -> Tensor:
    return product(a.T, b)


def matmul_bt(product: Product, a: Tensor, b: Tensor) -> Tensor:
    return product(a, b.T)


def matmul_at_bt(product: Product, a: Tensor, b: Tensor) -> Tensor:
    return product(b, a).T


def symmetric_matmul(product: Product, a: Tensor, b: Tensor) -> Tensor:
    return product(b, a).T


def addmm(product: Product, addend: Tensor, a: Tensor, b: Tensor, *, alpha: float, beta: float) -> Tensor:
    return product(alpha * a, b) + beta * addend


def addmm_as_one_product(addend: Tensor, a: Tensor, b: Tensor, *, alpha: float, beta: float) -> Tensor:
    identity = torch.eye(len(a), dtype=a.dtype, device=a.device)
    return torch.cat([beta * identity, a], 1) @ torch.cat([addend, alpha * b])


def matvec(total: Summation, a: Tensor, x: Tensor) -> Tensor:
    return total(a * x.T)[:, None]


# Scaling


def scalar_product_by_division(a: Tensor, *, scalar: float) -> Tensor:
    return a / (1 / scalar)


def scalar_product_by_parts(a: Tensor, *, scalar: float) -> Tensor:
    fraction, whole = math.modf(scalar)
    return a * whole + a * fraction


def scalar_product_by_matmul(a: Tensor, *, scalar: float) -> Tensor:
    return a.new_full((len(a),), scalar).diag() @ a


def diagonal_matmul_in_full(diagonal: Tensor, b: Tensor) -> Tensor:
    return diagonal.diag() @ b


def diagonal_matmul_by_division(diagonal: Tensor, b: Tensor) -> Tensor:
    return b / diagonal.reciprocal()[:, None]


def diagonal_matmul_by_square_roots(diagonal: Tensor, b: Tensor) -> Tensor:
    roots = diagonal.abs().sqrt()[:, None]
    return roots * b * roots.copysign(diagonal[:, None])


# Attention


def attention(product: Product, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return product((product(q, k.mT) / math.sqrt(q.shape[-1])).softmax(-1), v)


def attention_normalised_last(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = (q * (math.log2(math.e) / math.sqrt(q.shape[-1]))) @ k.mT
    powers = (scores - scores.amax(-1, keepdim=True)).exp2()
    return powers @ v / powers.sum(-1, keepdim=True)


_MATMULS = with_every_product(matmul)

INDEPENDENT: dict[str, list[Implementation]] = {
    "strided_matmul": _MATMULS,
    "batched_matmul": _MATMULS,
    "matmul_3d": _MATMULS,
    "matmul_4d": _MATMULS,
    "upper_triangular_matmul": _MATMULS,
    "lower_triangular_matmul": _MATMULS,
    "symmetric_matmul": with_every_product(symmetric_matmul),
    "matmul_at": with_every_product(matmul_at),
    "matmul_bt": with_every_product(matmul_bt),
    "matmul_at_bt": with_every_product(matmul_at_bt),
    "addmm": [*with_every_product(addmm), addmm_as_one_product],
    "matvec": in_every_order(matvec),
    "scalar_product": [scalar_product_by_division, scalar_product_by_parts, scalar_product_by_matmul],
    "diagonal_matmul": [
        diagonal_matmul_in_full,
        diagonal_matmul_by_division,
        diagonal_matmul_by_square_roots,
    ],
    "wide_attention": [*with_every_product(attention), attention_normalised_last],
}
