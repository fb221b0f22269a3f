"""Observe the operators that a reference runs, to bound rounding error that no schema describes."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelmut.spec.allowance import FP32_EPSILON
from kernelmut.worker.low_bit import is_code, is_float8
from kernelmut.worker.oracle.exact import Reference, flatten_outputs
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode

ONE_VALUE = "it normalises a single value"
OUT_OF_RANGE = "a product spans fp32's range, which another order of multiplying may leave"
LARGE_LOGITS = "rounding its large logits decides it"
FLOAT8_SUMS = "tensor cores sum products of 8-bit floats with few digits"
_FLOAT8_SUM_EPSILON, _FLOAT8_SUM_STEP = 2.0**-13, 32
"""Hopper's tensor cores add fp8 products 32 at a time, and keep 13 bits after the leading one."""
_MATRIX_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "_scaled_mm")
_PARTS_OF_A_SUM = 4
_SUMS = re.compile(r"norm|mean|var|std|sum|dist")
PRODUCTS = re.compile(r"convolution|mm_?$|attention|rnn")
_MOVES_ONLY = ("clone", "_to_copy", "copy_", "_unsafe_view", "empty_like")
_SOFTMAXES = ("_softmax", "_log_softmax", "_safe_softmax")
_DIFFERENCES = ("sub", "sub_", "rsub")


def operator_name(func: Any) -> str:
    """An operator's name, which is the same for its in-place form."""
    return str(func.overloadpacket.__name__).removesuffix("_")


class Arithmetic(EagerDispatchMode):
    """A dispatch mode that records a reference's operators, its longest sums and its largest logits."""

    def __init__(self) -> None:
        super().__init__()
        self.terms = 1
        """An upper bound on the number of terms that are summed into one value."""
        self.subtracts_sums = self.multiplies_along = False
        self.centres_one_value = False
        """Whether the reference subtracts the mean of a single value from that value.

        The answer then does not depend on the input, but a correct formula may still leave rounding noise.
        """
        self.largest_score = 0.0
        """An upper bound on the query-key products inside a fused attention, which does not return them."""
        self.largest_logit = 0.0
        self.largest_summed_logit = 0.0
        """The largest logit of a softmax that comes after a sum or a matrix product, as in attention."""
        self.selects_masked = False
        """Whether a top-k selects -inf or zero, which suggests a row with fewer than k unmasked elements."""
        self.operators: set[str] = set()
        """The names of the operators that compute something, as opposed to views and copies."""
        self.dtypes: set[torch.dtype] = set()
        """The dtypes of all the operators' results, and of the 8-bit floats that they are given."""
        self._float8_terms = 0
        self._float8_truncations = 0.0
        self._has_summed = self._has_mean_of_one = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        given, made = ([x for x in flatten_outputs(each) if x.numel()] for each in (args, result))
        self.subtracts_sums |= self._has_summed and name in _DIFFERENCES
        self.centres_one_value |= self._has_mean_of_one and name in _DIFFERENCES
        self.dtypes.update(y.dtype for y in made)
        self.dtypes.update(x.dtype for x in given if is_float8(x.dtype))
        if given and not func.is_view and name not in _MOVES_ONLY:
            self.operators.add(operator_name(func))
        if name == "topk" and made and made[0].is_floating_point():
            self.selects_masked |= bool((made[0].isneginf() | (made[0] == 0)).any())
        if name in _SOFTMAXES and given:
            logit = _largest_leader(given[0].detach(), args[1])
            self.largest_logit = max(self.largest_logit, logit)
            if self._has_summed or any(map(PRODUCTS.search, self.operators)):
                self.largest_summed_logit = max(self.largest_summed_logit, logit)
        if func.is_view or torch.Tag.pointwise in func.tags or not (given and made) or "copy" in name:
            return result
        if "attention" in name and "backward" not in name:
            lengths = (float(x.detach().nan_to_num(0, 0, 0).double().norm(dim=-1).max()) for x in given[:2])
            self.largest_score = max(self.largest_score, math.prod(lengths))
        largest = max(given, key=torch.Tensor.numel)
        reduced = largest.numel() // min(y.numel() for y in made)
        if name == "_scaled_mm":
            terms = given[0].shape[-1]
        elif name.endswith("mm") and given[-1].dim() > 1:
            terms = given[-1].shape[-2]
        elif name == "convolution":
            is_transposed, groups = args[6], args[8]
            terms = args[1].numel() // (args[1].shape[1] * groups if is_transposed else args[1].shape[0])
        else:
            terms = max(reduced, *largest.shape, 1)
        self.terms = max(self.terms, terms)
        if PRODUCTS.search(name) and any(map(is_float8, self.dtypes)):
            self._float8_terms = max(self._float8_terms, terms, _FLOAT8_SUM_STEP)
            factors = given[:2] if name == "_scaled_mm" else given[-2:]
            net = min(terms, _net_truncations(*factors)) if name in _MATRIX_PRODUCTS else terms
            self._float8_truncations = max(self._float8_truncations, net, _FLOAT8_SUM_STEP)
        # Recognise a normalisation by its extra outputs, which are its statistics.
        normalises = "_norm" in name and "backward" not in name and len(made) > 1
        self.subtracts_sums |= normalises
        self.centres_one_value |= normalises and "rms" not in name and reduced == 1
        self.multiplies_along |= name.endswith("prod")
        self._has_summed |= bool(_SUMS.search(name))
        self._has_mean_of_one |= name in ("mean", "var_mean", "std_mean") and reduced == 1
        return result

    @property
    def logit_rtol(self) -> float:
        """The relative error that a softmax may have from rounding its largest logit.

        A compiler may fuse the multiplication that makes a logit in the numerator but not in the row's sum.
        The two roundings then differ, and do not cancel even in a one-hot row. The oracle's error measure
        halves a relative error, so this value allows four ULPs of the logit.
        """
        return 2 * FP32_EPSILON * self.largest_logit

    @property
    def float8_rtol(self) -> float:
        """The relative error that a product of 8-bit floats may have on tensor cores, or 0 if there is none.

        Each term is truncated as it is added, so the error grows with their number.
        """
        return self._float8_terms * _FLOAT8_SUM_EPSILON

    @property
    def signed_float8_rtol(self) -> float:
        """`float8_rtol`, less the truncations that cancel because their terms have opposite signs."""
        return self._float8_truncations * _FLOAT8_SUM_EPSILON

    @property
    def may_overflow_exp(self) -> bool:
        return max(self.largest_logit, self.largest_score) * FP32_EPSILON >= 1

    def may_leave_range(self, inputs: Sequence[torch.Tensor], exact: Sequence[torch.Tensor]) -> bool:
        """Whether a product spans so much of fp32's range that another order could overflow or underflow."""
        if not (self.multiplies_along and any((x.abs() > 1).any() for x in inputs if not is_code(x.dtype))):
            return False
        sizes = [y.abs().nan_to_num(0, 0) for y in exact if not is_code(y.dtype) and y.numel()]
        least = torch.finfo(torch.float32).tiny * max([1.0, *(float(each.max()) for each in sizes)])
        return any(((each < least) & (each != 0)).any() for each in sizes)


def arithmetic_in(reference: Reference) -> Arithmetic:
    """Run a reference and return its `Arithmetic`. Fused attention runs again unfused, to show its logits."""
    arithmetic, unfused = Arithmetic(), Arithmetic()
    with arithmetic:
        reference.in_working_dtype()
    if arithmetic.largest_score:
        with sdpa_kernel(SDPBackend.MATH), unfused:
            reference.in_working_dtype()
    arithmetic.largest_logit = max(arithmetic.largest_logit, unfused.largest_logit)
    arithmetic.largest_summed_logit = max(arithmetic.largest_summed_logit, unfused.largest_summed_logit)
    return arithmetic


def _net_truncations(a: torch.Tensor, b: torch.Tensor) -> float:
    """An estimate of how many truncations towards zero add up in one sum of `a @ b`.

    That is the excess of terms of one sign, or a random walk's if larger, and one for each step of the sum.
    """
    a, b = (x.detach().float().nan_to_num(0).sign() for x in (a, b))
    parts = zip(a.chunk(_PARTS_OF_A_SUM, -1), b.chunk(_PARTS_OF_A_SUM, -2), strict=True)
    excess = functools.reduce(torch.Tensor.add_, ((x @ y).abs_() for x, y in parts))
    return max(float(excess.max()), 4 * math.sqrt(a.shape[-1])) + a.shape[-1] / _FLOAT8_SUM_STEP


def _largest_leader(logits: torch.Tensor, dim: int) -> float:
    """The largest absolute value among the rows' maxima, ignoring fully masked rows.

    A row counts as fully masked if all of its logits are the same negative number.
    """
    low, high = logits.aminmax(dim=dim)
    return float(high.masked_fill((low == high) & (high < 0), 0).nan_to_num(0, 0, 0).abs().max())
