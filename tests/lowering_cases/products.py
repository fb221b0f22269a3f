"""Products of matrices and vectors."""

import torch
import torch.nn.functional as F

from lowering_cases import Case


def ignores_its_addend(product):
    return lambda addend, a, b: product(torch.full_like(addend, torch.nan), a, b, beta=0)


CASES = {
    "mm": Case(torch.mm, [(3, 5), (5, 4)], ["matmul"]),
    "mm, transposed weight": Case(F.linear, [(3, 5), (4, 5)], ["matmul"]),
    "mm, both transposed": Case(lambda a, b: a.T @ b.T, [(5, 7), (4, 5)], ["matmul"]),
    "mm, one column": Case(torch.mm, [(3, 5), (5, 1)], ["split_k_matmul"]),
    "mv": Case(lambda a, x: a.T @ x[::2], [(5, 3), (10,)], ["split_k_matmul"]),
    "linear": Case(F.linear, [(2, 3, 19), (4, 19), (4,)], ["linear"]),
    "addmm, one number": Case(torch.addmm, [(1,), (3, 5), (5, 4)], ["linear"]),
    "addmm, no addend": Case(ignores_its_addend(torch.addmm), [(4,), (3, 5), (5, 4)], ["matmul"]),
    "addmm, no product": Case(lambda *xs: torch.addmm(*xs, alpha=0), [(4,), (3, 5), (5, 4)], []),
    "bmm": Case(lambda a, b: a @ b.mT, [(2, 3, 5), (2, 4, 5)], ["batched_matmul"]),
    "bmm, one weight": Case(lambda a, b: a.mT.bmm(b.T.expand(2, 5, 9)), [(2, 5, 3), (9, 5)], ["matmul"]),
    "bmm, past the grid": Case(torch.bmm, [(65_536, 1, 2), (65_536, 2, 1)], []),
    "baddbmm, no addend": Case(
        ignores_its_addend(torch.baddbmm), [(4,), (2, 3, 5), (2, 5, 4)], ["batched_matmul"]
    ),
}
