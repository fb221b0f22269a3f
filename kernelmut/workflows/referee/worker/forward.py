"""Run a problem's reference many times, each from the state that it has in the harness's first trial."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from kernelmut.errors import BaselineError
from kernelmut.worker.failures import lacks_memory
from kernelmut.worker.memory import budget
from kernelmut.worker.models.draws import WidenedWithNarrowDraws, generator_states, seed_all
from kernelmut.worker.models.problem_file import ProblemFile
from kernelmut.worker.models.state import ModuleState
from kernelmut.worker.oracle.exact import flatten_outputs
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode
from kernelmut.worker.torch_compat.tf32 import allowing_tf32
from kernelmut.worker.torch_compat.trees import tree_leaves, tree_map_only

FIRST_TRIAL, SECOND_TRIAL = 734796314, 576165995

_LARGEST_KEPT_BYTES = 2**30
_SAMPLED_ELEMENTS = 1021

Outputs = list[torch.Tensor]
_T = TypeVar("_T")


class ReferenceInputs:
    """One draw of `get_inputs`. Each run gets its own copy, since a model may write to it."""

    def __init__(self, problem: ProblemFile, seed: int, device: torch.device) -> None:
        self._problem, self._seed, self._device = problem, seed, device
        drawn = self._draw()
        self._sample = _sample(drawn)
        self.all_floats = all(x.is_floating_point() for x in drawn if isinstance(x, torch.Tensor))
        self._kept = drawn if budget.size_of(tree_leaves(drawn)) <= _LARGEST_KEPT_BYTES else None

    def copy(self, dtype: torch.dtype) -> list[Any]:
        """A fresh copy of the inputs, with floats in `dtype`."""
        drawn = self._draw() if self._kept is None else self._kept
        if self._kept is None and _sample(drawn) != self._sample:
            raise BaselineError("its inputs are too large to keep, and do not repeat from one seed")
        return list(tree_map_only(torch.Tensor, lambda x: _cast(x, dtype, copy=drawn is self._kept), drawn))

    def equal(self, other: "ReferenceInputs") -> bool:
        """Whether two draws are equal. Samples decide most cases, and a full comparison the rest."""
        if self._sample != other._sample:
            return False
        ours, theirs = (tree_leaves(each._kept or each._draw()) for each in (self, other))
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))

    def _draw(self) -> list[Any]:
        seed_all(self._seed)
        return self._problem.arguments(self._seed, self._device)


class OperatorWatcher(EagerDispatchMode):
    """A dispatch mode that notes whether a run may use cuDNN or random numbers. Each needs an extra run."""

    def __init__(self) -> None:
        super().__init__()
        self.may_use_cudnn = self.draws = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.name(), kwargs or {}
        self.may_use_cudnn |= "conv" in name or "cudnn" in name or func.namespace != "aten"
        self.draws |= kwargs.get("generator") is not None
        return func(*args, **kwargs)


class ReferenceRunner:
    """Runs a problem's reference from fresh state. Earlier outputs move to the host if memory runs out."""

    def __init__(self, problem: ProblemFile, device: torch.device) -> None:
        self.problem, self.device = problem, device
        self._held: list[Outputs] = []

    def model(self, seed: int) -> torch.nn.Module:
        seed_all(seed)
        return self.fitting(lambda: self.problem.model(seed, self.device).float())

    def inputs(self, seed: int) -> ReferenceInputs:
        return self.fitting(lambda: ReferenceInputs(self.problem, seed, self.device))

    def run(
        self,
        model: torch.nn.Module,
        inputs: ReferenceInputs,
        *,
        seed: int = FIRST_TRIAL,
        tf32: bool = True,
        exact: bool = False,
        cast_all: bool = False,
        watcher: OperatorWatcher | None = None,
    ) -> Outputs:
        """Run the model without changing its state, and return its outputs.

        `seed` seeds the random numbers of the forward pass, `tf32` allows TF32 in cuDNN, and `exact` runs in
        fp64.
        """
        dtype = torch.float64 if exact else torch.float32

        def attempt() -> Outputs:
            arguments = inputs.copy(dtype)
            if cast_all:
                arguments = [x.to(dtype) if isinstance(x, torch.Tensor) else x for x in arguments]
            with _fresh(model, dtype), allowing_tf32(tf32, False):
                seed_all(seed)
                before = generator_states(self.device) if watcher else None
                with WidenedWithNarrowDraws() if exact else watcher or contextlib.nullcontext():
                    outputs = flatten_outputs(model(*arguments))
            if watcher:
                watcher.draws |= generator_states(self.device) != before
            return [
                torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in outputs if x.numel()
            ]

        with torch.no_grad():
            self._held.append(self.fitting(attempt))
        return self._held[-1]

    def fitting(self, step: Callable[[], _T]) -> _T:
        try:
            return step()
        except Exception as error:
            if not lacks_memory(error):
                raise
        # Retry outside the `except` block, where the traceback no longer holds the failed step's tensors.
        for outputs in self._held:
            outputs[:] = [x.cpu() for x in outputs]
        budget.release(self.device)
        return step()


def weights_of(model: torch.nn.Module) -> list[torch.Tensor]:
    """A model's weights, and the tensors that it keeps in lists and dictionaries, each once."""
    state = ModuleState(model)
    contained = tree_leaves([vars(layer)[name] for layer, name in state.containers])
    return list({id(x): x for x in (*state.tensors, *contained) if isinstance(x, torch.Tensor)}.values())


@contextlib.contextmanager
def _fresh(model: torch.nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Give a model copies of its weights and of its containers, such as a cache that each call adds to."""
    state, copies = ModuleState(model), {id(x): _cast(x, dtype, copy=True) for x in weights_of(model)}
    with state.holding([copies[id(x)] for x in state.tensors]):
        for layer, name in state.containers:
            vars(layer)[name] = tree_map_only(torch.Tensor, lambda x: copies[id(x)], vars(layer)[name])
        state.repack_recurrent_weights()
        yield


def _same(a: object, b: object) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.shape == b.shape and bool(torch.isclose(a, b, rtol=0, atol=0, equal_nan=True).all())
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.tobytes() == b.tobytes()
    # Other objects may not compare by value.
    return not isinstance(a, str | np.generic) or repr(a) == repr(b)


def _cast(x: torch.Tensor, dtype: torch.dtype, *, copy: bool) -> torch.Tensor:
    if x.is_complex():
        dtype = dtype.to_complex()
    return x.detach().to(dtype if x.is_floating_point() or x.is_complex() else x.dtype, copy=copy)


def _sample(arguments: Sequence[Any]) -> list[object]:
    def spread(x: torch.Tensor) -> bytes:
        step = x.numel() // _SAMPLED_ELEMENTS | 1
        picked = x.detach().take(torch.arange(0, x.numel(), step, device=x.device))
        return picked.cpu().view(torch.uint8).numpy().tobytes()

    leaves = tree_leaves(arguments)
    tensors = [spread(x) for x in leaves if isinstance(x, torch.Tensor) and x.numel()]
    return [*tensors, *(repr(x) for x in leaves if isinstance(x, int | float))]
