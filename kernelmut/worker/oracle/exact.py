"""Evaluate a reference: in fp64 for the exact answer, on perturbed inputs, and in the working dtype."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch

from kernelmut.spec.probes.recipe import Probe
from kernelmut.substrate import Option, Substrate
from kernelmut.worker.inputs import keyword_options
from kernelmut.worker.low_bit import is_code
from kernelmut.worker.memory.fresh import UNINITIALISED
from kernelmut.worker.standalone import uncompiled
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode
from kernelmut.worker.torch_compat.tf32 import allowing_tf32
from kernelmut.worker.torch_compat.trees import tree_leaves, tree_map

Move = Callable[[torch.Tensor], torch.Tensor]
"""A perturbation: given input values in fp64, it returns how many ULPs to add to each."""

_WIDER = {
    **dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), torch.float64),
    **dict.fromkeys((torch.complex64, torch.complex32), torch.complex128),
}
_CHUNK_ELEMENTS = 2**27


class Widened(EagerDispatchMode):
    """A dispatch mode that keeps a reference in fp64, even where it casts down, as with `.float()`.

    A cast to an integer or to an 8-bit float is kept, since that rounding is part of the operator. So is
    a float's width where the reference reads its bits. `input_dtypes` are those from before widening.
    Uninitialised memory holds zeros, so that every run gives the same answer.
    """

    def __init__(self, input_dtypes: Sequence[torch.dtype] = ()) -> None:
        super().__init__()
        self._narrow = [each for each in reversed(input_dtypes) if each in _WIDER] or [torch.float32]
        """The dtypes that the reference's floats would have had, with that of the latest cast last."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.view.dtype and is_code(args[0].dtype):
            # Packed floats, such as scales stored beside their codes, must be read at their own width.
            return _widen(func(*args))
        if func is torch.ops.aten.view.dtype and is_code(args[1]) and args[1].itemsize < 8:
            same_width = [each for each in self._narrow if each.itemsize == args[1].itemsize]
            return func(args[0].to((same_width or self._narrow)[-1]), args[1])
        if (dtype := (kwargs or {}).get("dtype")) in _WIDER:
            self._narrow = [*(each for each in self._narrow if each != dtype), dtype]
        args, kwargs = tree_map(_widen, (args, kwargs or {}))
        if func.name() == "aten::_scaled_mm":
            return _scaled_product(*args, **kwargs)
        result = tree_map(_widen, func(*args, **kwargs))
        return result.zero_() if func in UNINITIALISED else result


def _scaled_product(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> torch.Tensor:
    """PyTorch's scaled product of 8-bit floats, in fp64, for scales by tensor or by row."""
    product = (a.double() * scale_a) @ (b.double() * scale_b)
    return (product if bias is None else product + bias).to(out_dtype or a.dtype)


def _widen(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.to(_WIDER[value.dtype]) if value.dtype in _WIDER else value
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def flatten_outputs(result: object) -> list[torch.Tensor]:
    """The tensors of a nested result, in order. Keys and fields are sorted by name, so results line up."""
    if isinstance(result, torch.Tensor):
        return [result]
    if is_dataclass(result) and not isinstance(result, type):
        result = {each.name: getattr(result, each.name) for each in fields(result)}
    if isinstance(result, Mapping):
        result = [result[key] for key in sorted(result)]
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in flatten_outputs(item)]
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def differentiated(function: Callable[..., object], substrate: Substrate) -> Callable[..., object]:
    """Wrap a function so that it returns the gradients that the substrate declares.

    The wrapper takes the input tensors, followed by the upstream gradients.
    """
    assert substrate.backward
    wanted = substrate.backward.of

    def gradients(*tensors: torch.Tensor, **options: Option) -> Sequence[torch.Tensor]:
        named = zip(substrate.tensors, tensors, strict=False)
        leaves = {name: x.detach().requires_grad_(name in wanted) for name, x in named}
        # On autograd's own threads, neither a tracer nor a time limit would see the backward pass.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            outputs = flatten_outputs(function(*leaves.values(), **options))
            inputs = [leaves[name] for name in wanted]
            return torch.autograd.grad(outputs, inputs, tensors[len(leaves) :], materialize_grads=True)

    return gradients


@dataclass(frozen=True)
class Reference:
    """A substrate's reference, bound to one probe's inputs."""

    function: Callable[..., object]
    substrate: Substrate
    inputs: Sequence[torch.Tensor]
    options: Mapping[str, Option]
    backward_reduces: Sequence[str] = ()

    @classmethod
    def on(
        cls,
        function: Callable[..., object],
        substrate: Substrate,
        probe: Probe,
        inputs: Sequence[torch.Tensor],
    ) -> "Reference":
        options = keyword_options(substrate, probe)
        if probe.backward and substrate.backward:
            gradients = differentiated(function, substrate)
            return cls(gradients, substrate.with_upstream, inputs, options, substrate.backward.reduces)
        return cls(function, substrate, inputs, options)

    def on_rows(self, rows: torch.Tensor) -> "Reference":
        """The same reference on these slices of the batch alone."""
        batch_dim, tensors = self.substrate.batch_dim, self.substrate.tensors.values()
        inputs = [
            x.index_select(tensor.shape.index(batch_dim), rows) if batch_dim in tensor.shape else x
            for x, tensor in zip(self.inputs, tensors, strict=True)
        ]
        return replace(self, inputs=inputs)

    def under(self, mode: AbstractContextManager[Any]) -> "Reference":
        """The same reference, run in this mode."""

        def in_mode(*args: Any, **kwargs: Any) -> object:
            with mode:
                return self.function(*args, **kwargs)

        return replace(self, function=in_mode)

    def call(self, inputs: Sequence[torch.Tensor]) -> object:
        """Run the reference eagerly, since `torch.compile` cannot trace it under a dispatch mode."""
        # A reference may run a backward pass itself, which must stay on the thread of the dispatch modes.
        with uncompiled(), torch.autograd.set_multithreading_enabled(False):
            return self.function(*inputs, **self.options)

    def in_working_dtype(self, tf32: str = "off") -> list[torch.Tensor]:
        with allowing_tf32(tf32 != "off", tf32 == "on"):
            outputs = flatten_outputs(self.call(self.inputs))
        # Copy an output that is a view of an input, or a mutant's stray writes could change it.
        held = {tensor.untyped_storage().data_ptr() for tensor in self.inputs}
        return [(y.clone() if y.untyped_storage().data_ptr() in held else y).contiguous() for y in outputs]

    def exact(self, move: Move | None = None) -> list[torch.Tensor]:
        """The answer in fp64, with the inputs first perturbed by `move` if it is given.

        A large batch is evaluated in slices, to limit the memory that temporaries take.
        """
        batch_dim, first = self.substrate.batch_dim, self.inputs[0]
        if batch_dim is None or first.numel() <= _CHUNK_ELEMENTS:
            return self._in_fp64(self.inputs, move)
        batch = len(first)
        step = max(1, batch * _CHUNK_ELEMENTS // first.numel())
        outputs: list[torch.Tensor] = []
        for start in range(0, batch, step):
            inputs = [
                x[start : start + step] if batch_dim in tensor.shape else x
                for x, tensor in zip(self.inputs, self.substrate.tensors.values(), strict=True)
            ]
            parts = self._in_fp64(inputs, move)
            outputs = outputs or [part.new_empty((batch, *part.shape[1:])) for part in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[start : start + step] = part
        return outputs

    def _in_fp64(self, inputs: Sequence[torch.Tensor], move: Move | None) -> list[torch.Tensor]:
        least = torch.finfo(getattr(torch, self.substrate.judged_as("float32"))).eps
        widened = [
            _moved(x, move, least) if move and tensor.is_real and not is_code(x.dtype) else _widened_copy(x)
            for x, tensor in zip(inputs, self.substrate.tensors.values(), strict=True)
        ]
        with Widened([x.dtype for x in inputs]):
            result = self.call(widened)
        return [output.contiguous() for output in flatten_outputs(result)]


def was_raised_in_fp64(error: BaseException) -> bool:
    """Whether an error comes from a reference's run in fp64, which its author may not have foreseen."""
    return any(
        frame.f_code is Reference._in_fp64.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def rounding_moves(device: torch.device, seed: int = 0) -> list[Move]:
    """Four random perturbations of up to one ULP. A single one might have no effect by chance."""
    generator = torch.Generator(device).manual_seed(seed)

    def within_one(x: torch.Tensor) -> torch.Tensor:
        # A reference may compute some tensors on the CPU.
        return torch.empty_like(x, device=device).uniform_(-1, 1, generator=generator).to(x.device)

    return [lambda x: within_one(x).sign_(), within_one, within_one, within_one]


def tie_breaking_moves() -> list[Move]:
    """Two perturbations, a rising ramp and a falling one, which break every tie in opposite ways."""

    def rising(x: torch.Tensor) -> torch.Tensor:
        return torch.linspace(-1, 1, len(x), dtype=x.dtype, device=x.device)

    return [rising, lambda x: -rising(x)]


def _widened_copy(x: torch.Tensor) -> torch.Tensor:
    return x.to(_WIDER.get(x.dtype, x.dtype), copy=True, memory_format=torch.contiguous_format)


def _moved(x: torch.Tensor, move: Move, least_epsilon: float) -> torch.Tensor:
    wide = _widened_copy(x)
    for part in (torch.view_as_real(wide) if wide.is_complex() else wide).view(-1).split(_CHUNK_ELEMENTS):
        # Zeros and infinities get a ULP of 0, so structural zeros and the -inf of a mask stay unchanged.
        ulp = part.abs().log2_().floor_().exp2_().mul_(max(torch.finfo(x.dtype).eps, least_epsilon))
        part.add_(ulp.nan_to_num_(0, 0).mul_(move(part)))
    return wide
