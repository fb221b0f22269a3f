"""Turn a probe into tensors. A change to the numbers drawn here needs a new `GENERATOR_VERSION`."""

import math
from collections.abc import Mapping, Sequence

import torch

from kernelmut.spec.probes.layouts import VARIED_SPREAD, layout_of, strides_of
from kernelmut.spec.probes.recipe import REGIMES, SENTINEL, WEIGHT_DISTRIBUTIONS, Probe, Values
from kernelmut.spec.targets.target import extents_of
from kernelmut.substrate import Option, Substrate, Tensor
from kernelmut.substrate.sizes import size_of
from kernelmut.substrate.tensors import FLOAT8_DTYPES, Structure
from kernelmut.worker.related.drawing import Relation, draw_related
from kernelmut.worker.related.generating import generated
from kernelmut.worker.standalone import indices, masked

LARGEST_HOST_DRAW = 2**20
"""Tensors of up to this many elements are drawn on the CPU, and so have the same values on every device."""
_NON_FINITE = (math.nan, math.inf, -math.inf)
_MOST_PARTS = 32
"""Roughly how many parts a batch is split into when its slices cycle through several distributions."""


def blank_inputs(substrate: Substrate, probe: Probe, device: str | torch.device) -> list[torch.Tensor]:
    """Uninitialised tensors of the probe's shapes, strides and dtypes."""
    extents = extents_of(probe.sizes, probe.options)
    inputs = []
    for position, (name, tensor) in enumerate(substrate.tensors_for(backward=probe.backward).items()):
        shape = [size_of([size], extents) for size in tensor.shape]
        layout = layout_of(substrate, probe, name)
        dtype = getattr(torch, tensor.dtype_in(probe.dtype))
        inputs.append(
            torch.empty_strided(shape, strides_of(shape, layout, position), dtype=dtype, device=device)
        )
    return inputs


def distinct_elements(tensor: torch.Tensor) -> torch.Tensor:
    """A view with each broadcast (stride 0) axis cut to length 1, so that PyTorch allows writes to it."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def keyword_options(substrate: Substrate, probe: Probe) -> dict[str, Option]:
    """The options that a launcher and its reference take by keyword."""
    return {name: probe.sizes.get(name, probe.options[name]) for name in substrate.options}


def draw_inputs(substrate: Substrate, probe: Probe, device: str | torch.device) -> list[torch.Tensor]:
    """A probe's tensors, newly allocated and drawn."""
    inputs = blank_inputs(substrate, probe, device)
    draw_into(inputs, substrate, probe)
    return inputs


def draw_into(inputs: Sequence[torch.Tensor], substrate: Substrate, probe: Probe) -> None:
    """Fill existing tensors with a probe's values."""
    extents = extents_of(probe.sizes, probe.options)
    tensors = substrate.tensors_for(backward=probe.backward)
    for position, (whole, (name, tensor)) in enumerate(zip(inputs, tensors.items(), strict=True)):
        out = distinct_elements(whole)
        seed = probe.seed_at(position, is_weight=bool(tensor.initialiser))
        if tensor.generator:
            out.copy_(
                generated(
                    tensor, out.shape, extents, dict(zip(tensors, inputs[:position], strict=False)), seed
                )
            )
            continue
        if tensor.is_related:
            relation, generator = relation_of(tensor, extents), torch.Generator().manual_seed(seed)
            out.copy_(draw_related(out.shape, relation, probe.values[name].pattern, generator))
            continue
        on_host = out.numel() <= LARGEST_HOST_DRAW
        device = torch.device("cpu") if on_host else out.device
        in_place = not on_host and out.is_contiguous() and out.dtype in (torch.float32, torch.bool)
        dtype = out.dtype if tensor.domain == "code" else torch.float32
        dtype = torch.int64 if probe.draws_in_int64(tensor, extents) else dtype
        drawn = out if in_place else torch.empty(out.shape, dtype=dtype, device=device)
        generator = torch.Generator(device).manual_seed(seed)
        _draw(drawn, tensor, probe.values[name], extents, generator)
        if tensor.structure:
            _impose(tensor.structure, drawn)
        if probe.alternating_signs and tensor.domain == "sign":
            drawn.fill_(1).view(-1)[::2] = -1
        if probe.factor != 1 and out.is_floating_point() and not tensor.initialiser:
            drawn.mul_(probe.factor)
        if tensor.dtype in FLOAT8_DTYPES:
            # A cast would turn what lies beyond the type's range into NaN or infinity.
            drawn.clamp_(torch.finfo(out.dtype).min, torch.finfo(out.dtype).max)
        if not in_place:
            out.copy_(drawn)


def relation_of(tensor: Tensor, extents: Mapping[str, int]) -> Relation:
    """What a tensor of indices, offsets, counts or lengths must satisfy at these sizes."""
    assert tensor.bound
    bound, is_sorted = size_of([tensor.bound], extents), tensor.structure == "sorted"
    return Relation(tensor.domain, bound, tensor.least, tensor.distinct, tensor.sentinel, is_sorted)


def _impose(structure: Structure, out: torch.Tensor) -> None:
    match structure:
        case "upper":
            out.triu_()
        case "lower":
            out.tril_()
        case "symmetric":
            out.copy_((out + out.mT) / 2)
        case "softmax":
            out.copy_(out.softmax(-1))
        case "sorted":
            out.copy_(out.sort().values)


def _draw(
    out: torch.Tensor, tensor: Tensor, values: Values, extents: Mapping[str, int], generator: torch.Generator
) -> None:
    if tensor.below and values.distribution == SENTINEL:
        indices(size_of([tensor.below], extents), int(values.offset))(out, generator)
    elif tensor.below:
        out.random_(0, size_of([tensor.below], extents), generator=generator)
    elif tensor.domain == "code":
        # PyTorch cannot draw all the bits of a uint64.
        out = out.view(torch.int64) if out.dtype == torch.uint64 else out
        out.random_(torch.iinfo(out.dtype).min, None, generator=generator)
    elif tensor.domain == "mask":
        out.random_(0, 2, generator=generator)
    elif tensor.domain == "zero":
        out.zero_()
    elif tensor.domain == "sign":
        out.random_(0, 2, generator=generator).mul_(2).sub_(1)
    elif values.distribution in WEIGHT_DISTRIBUTIONS and tensor.initialiser == "fan-in":
        bound = size_of(tensor.fan_in, extents) ** -0.5
        out.uniform_(-bound, bound, generator=generator)
    elif values.distribution == "initial":
        out.fill_(1.0 if tensor.initialiser == "ones" else 0.0)
    else:
        if values.distribution == "varied":
            values = Values("normal", VARIED_SPREAD, offset=tensor.initialiser == "ones")
        draw_values(out, values, generator)
        if tensor.domain == "positive":
            out.abs_().clamp_(min=2.0**-14)


def draw_values(out: torch.Tensor, values: Values, generator: torch.Generator) -> None:
    """Fill one tensor from a distribution."""
    if regimes := REGIMES.get(values.distribution):
        slices = torch.atleast_1d(out)
        for index, part in enumerate(slices.split(max(1, len(slices) // _MOST_PARTS))):
            draw_values(part, regimes[index % len(regimes)], generator)
    else:
        _draw_standard(out, values.distribution, generator)
    if (values.scale, values.offset) != (1, 0):
        out.mul_(values.scale).add_(values.offset)


def _draw_standard(out: torch.Tensor, distribution: str, generator: torch.Generator) -> None:
    def uniform(*shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=generator, device=out.device)

    def each_one_of(*values: float) -> torch.Tensor:
        choices = torch.tensor(values, device=out.device)
        return choices[torch.randint(len(values), out.shape, generator=generator, device=out.device)]

    match distribution:
        case "uniform":
            out.uniform_(generator=generator)
        case "normal":
            out.normal_(generator=generator)
        case "uniform-times-scalar":
            scalar = uniform()
            out.uniform_(generator=generator).mul_(scalar)
        case "constant":
            out.fill_(torch.randn((), generator=generator, device=out.device))
        case "ties":
            out.random_(-2, 3, generator=generator)
        case "sparse":
            out.normal_(generator=generator).masked_fill_(uniform(*out.shape) >= 1 / 16, 0)
        case "spikes":
            out.normal_(generator=generator).mul_(torch.where(uniform(*out.shape) < 1 / 64, 1e3, 1.0))
        case "ramp":
            out.copy_(torch.linspace(0, 1, out.numel(), device=out.device).view(out.shape) + uniform() / 8)
        case "log-uniform":
            # In place, since at the official sizes a small card has room for one temporary at most.
            out.normal_(generator=generator).sign_()
            exponents = uniform(*out.shape).mul_(6).sub_(3)
            out.mul_(torch.pow(10, exponents, out=exponents))
        case "row-scales":
            one_per_row = (*out.shape[:1], *[1] * (out.dim() - 1))
            out.normal_(generator=generator).mul_(10 ** (6 * uniform(*one_per_row) - 3))
        case "masked":
            masked(out, generator)
        case "nan-injected":
            out.uniform_(-1, 1, generator=generator)
            out.copy_(torch.where(uniform(*out.shape) < 0.05, each_one_of(*_NON_FINITE, 0), out))
        case "adversarial":
            out.uniform_(-1, 1, generator=generator).mul_(each_one_of(0, 5e-31, 5e29, 1e3))
            out.copy_(torch.where(uniform(*out.shape) < 0.2, each_one_of(*_NON_FINITE), out))
        case _:
            raise ValueError(f"no way to draw {distribution!r}")
