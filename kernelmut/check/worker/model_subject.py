"""A problem file in KernelBench's format as a reference. Every probe goes through its own `get_inputs`."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kernelmut.check.messages import (
    OWN_WEIGHTS,
    SMALL_ELEMENTS,
    TRAINING,
    TRANSPOSED,
    Matter,
    Opened,
    Resizing,
)
from kernelmut.check.results import Finding
from kernelmut.check.worker.dimensions import Axis, Dimensions, Shapes, resizings
from kernelmut.check.worker.holder import Holder
from kernelmut.check.worker.model_calls import (
    BeyondMeta,
    Call,
    NotedDraws,
    ResizedProblem,
    Variant,
    in_dtype,
)
from kernelmut.check.worker.pairing import pair_up
from kernelmut.check.worker.rivals import FunctionRival, ModuleRival
from kernelmut.check.worker.stage import are_identical
from kernelmut.check.worker.subjects import Case, Contestant, Subject, entry_point
from kernelmut.errors import InputError
from kernelmut.models.files import ModelFile
from kernelmut.models.lowered import MODEL_SUBSTRATE, WEIGHTS, Draw
from kernelmut.oracle.exact import Reference, flatten_outputs
from kernelmut.probe.draw import draw_inputs
from kernelmut.probe.layouts import VARIED_SPREAD, strides_of
from kernelmut.probe.pool import INITIAL, MINIATURE, SHARP, probe_of
from kernelmut.probe.recipe import Probe, Values
from kernelmut.referee.draws import seed_all
from kernelmut.substrate.schema import Dim, Official, Option, Problem, Substrate, Tensor
from kernelmut.substrate.targets import Target

_META = torch.device("meta")
_BATCH = "batch"


class ModelSubject(Subject):
    def __init__(self, file: ModelFile, device: torch.device, resized: Mapping[int, int]) -> None:
        super().__init__()
        self._problem, self._device = ResizedProblem(file.path, resized), device
        self.namespace = self._problem.namespace
        self.holder = Holder(self._problem.built(self.namespace["Model"], device))
        self.state = [slot.tensor.detach().to(device) for slot in self.holder.slots]
        self._is_constant = [bool((x == x.flatten()[:1]).all()) for x in self.state]
        self._draws: list[Draw] = []
        self._dimensions = self._find_dimensions()
        self.shapes = self._dimensions.shapes()
        self.target = self._target(file, None)
        self.written: set[int] = set()
        """Positions among the arguments' tensors and then the state."""
        self.is_random, self._batch_axes = True, list[int]()
        self._drawn: dict[object, list[object]] = {}
        self.call = self._first_rehearsal(file)

    def _output_shapes(self, changes: Mapping[Axis, int], seen: list[Draw], device: torch.device) -> Shapes:
        def supply(draw: Draw) -> torch.Tensor:
            draw = self._problem.resized(draw)
            shape = [changes.get((len(seen), axis), int(size)) for axis, size in enumerate(draw.shape)]
            seen.append(draw)
            is_index = draw.distribution == "integers"
            return torch.full(shape, 0 if is_index else 0.5, device=device)

        arguments = self._problem.arguments(0, device, supply)
        try:
            with NotedDraws(), BeyondMeta() as seen_on_meta:
                state = {at: x.to(device, copy=True) for at, x in enumerate(self.state)}
                result, _ = self.holder.call(arguments, state, (), training=True)
        finally:
            self.holder.forget()
        elements = sum(x.numel() for x in (*flatten_outputs(arguments), *self.state))
        if device == _META and seen_on_meta.has_indexed and elements <= SMALL_ELEMENTS:
            self._require_indices_in_range(changes)
        return [tuple(y.shape) for y in flatten_outputs(result)]

    def _require_indices_in_range(self, changes: Mapping[Axis, int]) -> None:
        """On the CPU, since on a GPU one that is out of range ends the worker."""
        try:
            self._output_shapes(changes, [], torch.device("cpu"))
        except (IndexError, RuntimeError) as error:
            if "out of" in str(error):
                raise

    def _find_dimensions(self) -> Dimensions:
        # The meta device takes a recurrent layer apart, step by step, which is far slower than running it.
        device = self._device if self.holder.recurrent else _META
        try:
            self._output_shapes({}, self._draws, device)
        except Exception:
            # It reads values, so the trials need real tensors.
            self._require_room(sum(math.prod(map(int, draw.shape)) for draw in self._draws))
            self._draws.clear()
            self._output_shapes({}, self._draws, device := self._device)

        @functools.cache
        def outputs(changes: frozenset[tuple[Axis, int]]) -> Shapes | None:
            with contextlib.suppress(Exception):
                return self._output_shapes(dict(changes), [], device)
            return None

        told = {each for each in tree_leaves(self._problem.init_arguments()) if type(each) is int}
        told -= {size for x in self.state for size in x.shape}
        named = {size for name, size in self.namespace.items() if _BATCH in name and type(size) is int}
        batches = named | {int(draw.shape[0]) for draw in self._draws if len(draw.shape) > 2}
        if any(_BATCH in name for name in self._problem.parameters):
            batches -= told
        return Dimensions(self._draws, lambda changes: outputs(frozenset(changes.items())), told, batches)

    def _require_room(self, elements: int) -> None:
        if self._device.type == "cpu" and elements > 8 * SMALL_ELEMENTS:
            raise MemoryError

    def _target(self, file: ModelFile, batch: str | None) -> Target:
        official = self._dimensions.official
        names = {axis: name for name, axes in self._dimensions.axes.items() for axis in axes}
        by_size = {size: name for name, size in official.items() if size > 2}
        tensors = {}
        for at, draw in enumerate(self._draws):
            shape = [names.get((at, axis), str(size)) for axis, size in enumerate(draw.shape)]
            # Integers that count up to an axis's size probably index it.
            below = by_size.get(draw.choices, str(draw.choices))
            tensors[f"x{at + 1}"] = Tensor(shape, "index", below) if draw.choices else Tensor(shape)
        normal: Any = {
            name: "normal"
            for name, draw in zip(tensors, self._draws, strict=True)
            if draw.distribution == "normal"
        }
        inputs = sum(math.prod(map(int, draw.shape)) for draw in self._draws)
        share = max(1, sum(map(math.prod, self._dimensions.outputs or ()))) / inputs if inputs else 1.0
        current = {"current": Official(official, exceptions=normal)}
        problem = Problem(file.id, file.title, current, output_share=share)
        dims = {name: Dim(independent=name == batch) for name in official}
        tensors[WEIGHTS] = Tensor((), initialiser="ones")
        options: dict[str, Option] = {TRAINING: True, TRANSPOSED: False}
        return Target(
            problem, Substrate(MODEL_SUBSTRATE, "Model", "Model", dims, tensors, options), file.path, ""
        )

    def _first_rehearsal(self, file: ModelFile) -> Call:
        """The meta device checks less than a real one, so the model may still refuse a shape."""
        for name in (name for name in (SHARP, MINIATURE) if name in self.shapes):
            try:
                return self._rehearse(file, self.shapes[name])
            except (RuntimeError, ValueError, IndexError, AssertionError):
                del self.shapes[name]
        return self._rehearse(file, self._dimensions.official)

    def _rehearse(self, file: ModelFile, sizes: Mapping[str, int]) -> Call:
        """One real call shows what the model writes to, whether it draws, and whether its samples meet."""
        self._require_room(self.target.elements(sizes))
        probe = self._official_values(sizes)
        call, tensors = self._arguments_for(probe)
        originals = [*tensors, *self.state]
        learned = [False] * call.tensors + [slot.learned for slot in self.holder.slots]
        own = [
            x if is_weight and x.numel() > SMALL_ELEMENTS else x.clone()
            for x, is_weight in zip(originals, learned, strict=True)
        ]
        versions = [x._version for x in own]
        try:
            with NotedDraws() as draws:
                state = dict(enumerate(own[call.tensors :]))
                result, after = self.holder.call(call.filled(own), state, list(state), training=True)
        finally:
            self.holder.forget()
        self.is_random = bool(draws.drawn)
        for at, (now, before) in enumerate(zip([*own[: call.tensors], *after], originals, strict=True)):
            if own[at]._version != versions[at] or not (
                isinstance(now, torch.Tensor) and are_identical(now, before)
            ):
                self.written.add(at)
        outputs = flatten_outputs(result)
        if not outputs:
            raise ValueError("it returns no tensor")
        batch = next(
            (name for name, axes in self._dimensions.axes.items() if all(a == 0 for _, a in axes)), None
        )
        if batch and not self.is_random and all(at < call.tensors for at in self.written):
            with contextlib.suppress(Exception):
                self._try_batch(file, batch, probe)
        return call

    def _official_values(self, sizes: Mapping[str, int]) -> Probe:
        probe = probe_of(self.target, sizes, Values("uniform"), INITIAL)
        normal = self.target.problem.official["current"].exceptions
        return dataclasses.replace(probe, values={**probe.values, **dict.fromkeys(normal, Values("normal"))})

    def _try_batch(self, file: ModelFile, batch: str, probe: Probe) -> None:
        """Slices that do not affect each other let a large probe be judged a part at a time."""
        size = probe.sizes[batch]
        probe = dataclasses.replace(probe, values={**probe.values, "x1": Values("row-scales")})
        call, tensors = self._arguments_for(probe)
        _, longer = self._arguments_for(dataclasses.replace(probe, sizes={**probe.sizes, batch: size + 1}))
        leading = [at for at, (x, y) in enumerate(zip(tensors, longer, strict=True)) if x.shape != y.shape]
        function = self._function(call, Variant(), probe)
        whole = flatten_outputs(function(*tensors, *self.state))
        for rows in ([size - 1, 0], [1]):
            picked = [x[rows] if at in leading else x for at, x in enumerate(tensors)]
            for part, y in zip(flatten_outputs(function(*picked, *self.state)), whole, strict=True):
                expected = y[rows].double()
                close = torch.allclose(part.double(), expected, 1e-4, 1e-5 * float(expected.abs().max()))
                if len(y) != size or part.shape != expected.shape or not close or not expected.any():
                    return
        if leading[:1] == [0]:
            self._batch_axes, self.target = leading, self._target(file, batch)

    def _arguments_for(self, probe: Probe) -> tuple[Call, list[torch.Tensor]]:
        plain = dataclasses.replace(probe, dtype="float32", layout="dense", backward=False)
        draws = draw_inputs(self.target.substrate, plain, self._device)
        seed_all(probe.seed)
        return Call.of(self._problem.arguments(probe.seed, self._device, lambda _: draws.pop(0)))

    def _function(self, call: Call, variant: Variant, probe: Probe) -> Callable[..., object]:
        training = bool(probe.options[TRAINING])
        compared = () if probe.backward else variant.compared

        def function(*tensors: torch.Tensor) -> object:
            own = [x.clone() if at in self.written else x for at, x in enumerate(tensors)]
            try:
                with NotedDraws() if self.is_random else contextlib.nullcontext() as draws:
                    state = dict(enumerate(own[call.tensors :]))
                    outputs = self.holder.call(call.filled(own), state, compared, training=training)
            finally:
                self.holder.forget()
            if draws:
                self._drawn[str(probe.sizes), training] = draws.drawn
            return outputs

        return function

    def draws_of(self, case: Case, probe: Probe) -> list[object]:
        return self._drawn[str(probe.sizes), bool(probe.options[TRAINING])]

    def draw(self, probe: Probe, contestant: Contestant) -> Case:
        variant = contestant.variant
        assert isinstance(variant, Variant)
        call, tensors = self._arguments_for(probe)
        state = list(self.state)
        generator = torch.Generator().manual_seed(probe.weight_seed)
        is_varied = probe.values[WEIGHTS] != INITIAL and not probe.options.get(OWN_WEIGHTS)
        for at in variant.varied if is_varied else ():
            noise = torch.randn(state[at].shape, generator=generator) * VARIED_SPREAD
            state[at] = state[at] + noise.to(state[at])
        if probe.layout != "dense":
            tensors = [_laid_out(x, probe.layout, at) for at, x in enumerate(tensors)]
        inputs = [*tensors, *state]
        if probe.dtype != "float32":
            inputs = [in_dtype(x, getattr(torch, probe.dtype)) for x in inputs]
        schema = {
            f"input {at + 1}": Tensor(
                [_BATCH] * (at in self._batch_axes), "real" if x.is_floating_point() else "mask"
            )
            for at, x in enumerate(tensors)
        }
        for slot, x in zip(self.holder.slots, state, strict=True):
            # No buffer is moved by a ULP, since a buffer may be a mask.
            schema[slot.name] = Tensor(
                (), "real" if slot.learned and x.is_floating_point() else "mask", initialiser="ones"
            )
        substrate = Substrate("", "", "", {_BATCH: Dim(independent=True)}, schema)
        reference = Reference(self._function(call, variant, probe), substrate, inputs, {})
        return Case(reference, False, self.written, call)

    def standard_probe(self, *, backward: bool) -> Probe | None:
        sizes = self.shapes.get(SHARP)
        probe = sizes and probe_of(self.target, sizes, Values("normal"), INITIAL)
        return dataclasses.replace(probe, backward=backward) if probe else None

    def enter(self, module: Any, matter: Matter) -> Callable[[], Contestant]:
        entry = entry_point(module, matter)
        if matter.candidate.function and not (isinstance(entry, type) and issubclass(entry, torch.nn.Module)):
            if matter.weights:
                raise InputError("a function takes its weights as arguments, so they have no map")
            function = FunctionRival(self, entry)
            return lambda: function
        holder = Holder(self._problem.built(entry, self._device))

        def paired() -> Contestant:
            try:
                return ModuleRival(self, holder, pair_up(holder.slots, self.holder.slots, matter.weights))
            except ValueError as error:
                raise InputError(str(error)) from error

        return paired

    def opened(
        self, readings: Sequence[Mapping[str, Option]], doubt: str | None, findings: Sequence[Finding]
    ) -> Opened:
        return Opened(
            self.target,
            self.shapes,
            sum(x.numel() for x in self.state),
            (),
            readings,
            doubt,
            findings,
            self._resizings(),
        )

    def _resizings(self) -> list[Resizing]:
        arguments = self._problem.init_arguments()
        given = tree_leaves([arguments[at] for at in self._problem.size_arguments(arguments)])
        in_weights = {size for x in self.state for size in x.shape}
        return resizings({size for size in given if type(size) is int and size in in_weights})

    def may_vary(self, at: int) -> bool:
        """A weight that starts as one value throughout hides whether it is used."""
        return self.holder.slots[at].learned and self._is_constant[at] and self.state[at].is_floating_point()

    def is_output(self, at: int) -> bool:
        """A counter of calls is no result, and nor is a plain attribute that is there to be overwritten."""
        table, _ = self.holder.slots[at].places[0]
        is_buffer = any(table is layer._buffers for layer in self.holder.model.modules())
        return self.call.tensors + at in self.written and self.state[at].is_floating_point() and is_buffer


def _laid_out(x: torch.Tensor, layout: str, position: int) -> torch.Tensor:
    strides = strides_of(x.shape, layout, position)
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)
