"""Helpers that build a problem file's model at other sizes, and that watch its forward pass."""

import ast
import inspect
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kernelmut.spec.targets.lowered_model import Draw
from kernelmut.worker.low_bit import is_code
from kernelmut.worker.models.bounds import is_bounded
from kernelmut.worker.models.draws import seed_all
from kernelmut.worker.models.problem_file import WEIGHTS_SEED, ProblemFile, Supplying
from kernelmut.worker.models.randomness import RepeatingDraws, seeded_draw
from kernelmut.worker.oracle.exact import flatten_outputs
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode
from kernelmut.worker.torch_compat.trees import tree_map_only

INT64_MAX = 2**63 - 1
_META = torch.device("meta")
_aten = torch.ops.aten
_RAND, _RANDN = torch.rand, torch.randn
"""The real `rand` and `randn`. On the interpreter, both are replaced by wrappers while a candidate runs."""
_SIZE = re.compile(r"features|channels|hidden|width|shape$|_dim$|^dim$|(input|output|in|out)_size")


class NotedDraws(RepeatingDraws):
    """A `RepeatingDraws` that also records the kind and shape of each random tensor that is drawn."""

    def __init__(self) -> None:
        self.drawn: list[object] = []

        def draw(sampler: Any, shape: Sequence[int], seed: int, device: torch.device) -> torch.Tensor:
            self.drawn.append((sampler in (_RAND, torch.rand), list(shape)))
            return (
                torch.empty(shape, device=device)
                if device == _META
                else seeded_draw(sampler, shape, seed, device)
            )

        super().__init__(draw)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = {_RAND: torch.rand, _RANDN: torch.randn}.get(func, func)
        return super().__torch_function__(func, types, args, kwargs)


class BeyondMeta(EagerDispatchMode):
    """A dispatch mode for size trials, which makes up for checks that the meta device lacks.

    It checks a transposed convolution's channels, and records any bounded operator and each result's size.
    """

    def __init__(self) -> None:
        super().__init__()
        self.has_bounded_operator = False
        self.empty_results = 0
        self.filter_shapes: list[tuple[int, ...]] = []
        """The shape of each convolution's weight."""
        self.results: list[int] = []
        """For each operator that ran, the elements of its largest result."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_bounded_operator |= is_bounded(func)
        if func is _aten.convolution.default:
            self.filter_shapes.append(tuple(args[1].shape))
            if args[6] and args[0].shape[1] != len(args[1]):
                raise ValueError("the channels do not match the weight")
        result = func(*args, **kwargs or {})
        self.empty_results += isinstance(result, torch.Tensor) and not result.numel()
        self.results.append(max((y.numel() for y in flatten_outputs(result)), default=0))
        return result


class _SupplyingFills(Supplying):
    """Also replaces `normal_` and `uniform_` on a whole tensor, and `torch.normal` with a given size."""

    def __init__(self, supply: Callable[[Draw], torch.Tensor]) -> None:
        super().__init__(supply)
        self._viewed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """The storages that several tensors may share, so that none of those can take another shape."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten.normal.float_float:
            drawn = self._supply(Draw("normal", args[2])) * args[1] + args[0]
            return drawn.to((kwargs or {}).get("dtype") or drawn.dtype)
        if func in (_aten.normal_.default, _aten.uniform_.default) and self._may_resize(args[0]):
            x, first, second = args[0], args[1] if len(args) > 1 else 0, args[2] if len(args) > 2 else 1
            is_normal = func is _aten.normal_.default
            drawn = self._supply(Draw("normal" if is_normal else "uniform", list(x.shape)))
            return x.resize_(drawn.shape).copy_(drawn * (second if is_normal else second - first) + first)
        if func.is_view and args[0].layout == torch.strided:
            self._viewed.add(args[0].untyped_storage())
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _may_resize(self, x: torch.Tensor) -> bool:
        is_plain = x.is_floating_point() and x.is_contiguous() and not x.requires_grad
        return is_plain and x.untyped_storage() not in self._viewed


class ProblemVariant(NamedTuple):
    """Which of the reference's weights are varied, compared and updated for one candidate, by position."""

    varied: tuple[int, ...] = ()
    compared: tuple[int, ...] = ()
    updated: tuple[int, ...] = ()


class ResizedProblem(ProblemFile):
    """A problem file with some of its constructor's sizes replaced."""

    def __init__(self, path: Path, resized: Mapping[int, int], *, unrelated_draws: bool = False) -> None:
        super().__init__(path)
        self.unrelated_draws = unrelated_draws
        """See `CheckRequest.unrelated_draws`."""
        self._resized, self.source = resized, path.read_bytes()
        self.parameters = list(inspect.signature(self._module.Model).parameters)

    def init_arguments(self) -> list[Any]:
        arguments = list(self._module.get_init_inputs())
        for at in self.size_arguments(arguments) if self._resized else ():
            arguments[at] = tree_map_only(int, lambda size: self._resized.get(size, size), arguments[at])
        return arguments

    def size_arguments(self, arguments: Sequence[Any]) -> list[int]:
        """The positions of the constructor's arguments that are sizes.

        They are recognised by name, since a stride may have the same value as a size.
        """
        return [at for at, name in enumerate(self.parameters[: len(arguments)]) if _SIZE.search(name)]

    def passes_keyword(self, name: str) -> bool:
        """Whether some call in the problem file passes a keyword argument of this name."""
        nodes = ast.walk(ast.parse(self.source))
        return any(isinstance(node, ast.keyword) and node.arg == name for node in nodes)

    def supplying(self, supply: Callable[[Draw], torch.Tensor]) -> Supplying:
        return Supplying(supply) if self.unrelated_draws else _SupplyingFills(supply)

    def resized_size(self, size: int) -> int:
        return self._resized.get(size, size)

    def resized(self, draw: Draw) -> Draw:
        shape = [self.resized_size(int(size)) for size in draw.shape]
        return draw._replace(shape=shape, choices=self.resized_size(draw.choices))

    @property
    def namespace(self) -> dict[str, Any]:
        return vars(self._module)

    def built(self, model_class: Any, device: torch.device, dtype: torch.dtype | None) -> torch.nn.Module:
        """Build a model on the CPU, as KernelBench does, so that the same code draws the same weights."""
        seed_all(WEIGHTS_SEED)
        arguments = self.init_arguments()
        seed_all(WEIGHTS_SEED)
        model: torch.nn.Module = model_class(*arguments)
        return model.to(device=device, dtype=dtype)


def wrapped(x: torch.Tensor, choices: int) -> torch.Tensor:
    """Integers of dtype int64, brought in place below `choices`. Above 2^63, that bound is unsigned."""
    if choices <= INT64_MAX:
        return x.remainder_(choices)
    return x.copy_(x.where(x < choices - 2**64, x & INT64_MAX))


def in_dtype(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A tensor in this dtype, unless it holds codes, as integers and 8-bit floats do."""
    return x.to(dtype) if x.is_floating_point() and not is_code(x.dtype) else x
