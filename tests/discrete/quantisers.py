"""Quantisers to int8, uint8, fp8 and packed int4, with their scales."""

import functools
import itertools

import torch

from discrete import Operator

GROUP = 16
F = torch.nn.functional


def half_away(x):
    return (x.double().abs() + 0.5).floor().copysign(x)


def half_up(x):
    return (x.double() + 0.5).floor()


# Ways to get from the groups, their largest magnitudes and the largest code to the values to be rounded.
DIVISIONS = [
    lambda x, peak, top: x * (top / peak),
    lambda x, peak, top: x * (peak / top).reciprocal(),
    lambda x, peak, top: x / peak * top,
    lambda x, peak, top: x.double() / (peak.double() / top),
]


def scaled(x, top, divide=lambda x, peak, top: x / (peak / top), peak_of=lambda x: x.abs().amax(-1, True)):
    groups = x.unflatten(-1, (-1, GROUP))
    peak = peak_of(groups).clamp(min=1e-4)
    return divide(groups, peak, top).flatten(-2), (peak / top).squeeze(-1).float()


WRONG_SCALES = {
    "a maximum of signed values": {"peak_of": lambda x: x.amax(-1, True)},
    "the scale of the wrong block": {"divide": lambda x, peak, top: x / (peak.roll(1, -2) / top)},
}


def integers(top, finish):
    def quantise(x, rounding=torch.round, top=top, least=-top - 1, most=top, **scaling):
        values, scales = scaled(x, top, **scaling)
        return finish(rounding(values).clamp(least, most), scales)

    ways = itertools.product(DIVISIONS, (torch.round, half_away, half_up))
    right = [functools.partial(quantise, divide=divide, rounding=rounding) for divide, rounding in ways]
    faults = {
        "truncation": {"rounding": torch.trunc},
        "a wrong maximum": {"top": top + 1},
        "a wrong clamp": {"least": 1 - top},
        **WRONG_SCALES,
    }
    return Operator(
        quantise, right, {name: functools.partial(quantise, **how) for name, how in faults.items()}
    )


def in_bytes(codes, scales):
    nibbles = (codes + 8).to(torch.uint8)
    return nibbles[..., ::2] | (nibbles[..., 1::2] << 4), scales


def in_words(codes, scales):
    nibbles = codes.to(torch.int32).unflatten(-1, (-1, 8)) & 15
    return (nibbles << torch.arange(0, 32, 4, device=codes.device)).sum(-1).to(torch.int32), scales


def packed(pack):
    operator = integers(7, pack)
    swapped = integers(
        7, lambda codes, scales: pack(codes.unflatten(-1, (-1, 2)).flip(-1).flatten(-2), scales)
    )
    return operator._replace(wrong=operator.wrong | {"swapped nibbles": swapped.reference})


def dequantised(codes, scales):
    return codes.float() * scales.repeat_interleave(GROUP, -1)


def projected(codes, scales):
    weight = torch.randn(codes.shape[-1], 24, generator=torch.Generator().manual_seed(0))
    return dequantised(codes, scales) @ weight.to(codes.device)


def on_grid(values, dtype, rounding):
    """Round to an 8-bit float by arithmetic, without PyTorch's conversion."""
    info = torch.finfo(dtype)
    step = values.double().abs().clamp(min=info.tiny).log2().floor().exp2() * info.eps
    return rounding(values / step) * step


def floats(dtype, finish=lambda codes, scales: (codes, scales)):
    largest = torch.finfo(dtype).max

    def quantise(x, rounding=None, top=largest, **scaling):
        values, scales = scaled(x.float(), top, **scaling)
        values = on_grid(values, dtype, rounding) if rounding else values
        return finish(values.clamp(-largest, largest).to(dtype), scales)

    ways = itertools.product(DIVISIONS, (None, half_away))
    right = [functools.partial(quantise, divide=divide, rounding=rounding) for divide, rounding in ways]
    faults = {
        "truncation": {"rounding": torch.trunc},
        "a wrong maximum": {"top": largest * 15 / 28},
        **WRONG_SCALES,
    }
    return Operator(
        quantise, right, {name: functools.partial(quantise, **how) for name, how in faults.items()}
    )


def asymmetric(x, rounding=torch.round, levels=255, inverse=False):
    low, high = x.amin(-1, True).clamp(max=0), x.amax(-1, True).clamp(min=1e-2)
    scale = (high - low) / levels
    zero = rounding(-low / scale)
    codes = rounding(x * (1 / scale) if inverse else x / scale) + zero
    return codes.clamp(0, 255).to(torch.uint8), scale.float(), zero.clamp(max=255).to(torch.uint8)


def normed(x, rounding=torch.round, norm=lambda x: F.layer_norm(x, x.shape[-1:])):
    out = torch.empty(x.shape, dtype=torch.int8, device=x.device)
    return out.copy_(rounding(norm(x) * 30).clamp_(-128, 127))


def by_moments(x, unbiased=False):
    variance, mean = torch.var_mean(x, -1, keepdim=True, unbiased=unbiased)
    return x * (variance + 1e-5).rsqrt() - mean * (variance + 1e-5).rsqrt()


def truncating(x, divide=lambda x, peak, top: x / (peak / top), rounding=lambda x: x):
    return rounding(scaled(x, 127, divide)[0]).to(torch.int8)


INT8 = integers(127, lambda codes, scales: (codes.to(torch.int8), scales))
QUANTISERS = {
    "int8": INT8,
    "int4 in bytes": packed(in_bytes),
    "int4 in words": packed(in_words),
    "e4m3": floats(torch.float8_e4m3fn),
    "e5m2": floats(torch.float8_e5m2),
    "int4 and back": integers(7, dequantised),
    "e4m3 and back": floats(torch.float8_e4m3fn, dequantised),
    "int4 into a product": integers(7, projected),
    "uint8 with a zero point": Operator(
        asymmetric,
        [
            functools.partial(asymmetric, rounding=half_away),
            functools.partial(asymmetric, inverse=True),
            lambda x: asymmetric(x.double(), half_up),
        ],
        {
            "truncation": functools.partial(asymmetric, rounding=torch.trunc),
            "a wrong maximum": functools.partial(asymmetric, levels=240),
        },
    ),
    "int8 after a layer norm": Operator(
        normed,
        [lambda x: normed(x, half_away), lambda x: normed(x, norm=by_moments), lambda x: normed(x.double())],
        {"truncation": lambda x: normed(x, torch.trunc)},
    ),
    "int8 by a bare cast": Operator(
        truncating,
        [functools.partial(truncating, divide=divide) for divide in DIVISIONS],
        {"rounding to nearest": functools.partial(truncating, rounding=torch.round)},
    ),
}
