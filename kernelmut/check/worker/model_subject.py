"""A problem file in KernelBench's format as a reference. Every probe goes through its own `get_inputs`."""

import contextlib
import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from kernelmut.check.messages import SMALL_ELEMENTS, TRAINING, TRANSPOSED, Matter, Opened, Resizing
from kernelmut.check.results import Finding, Kind
from kernelmut.check.worker.dimensions import Axis, Dimensions, Shapes, resizings
from kernelmut.check.worker.holder import Holder
from kernelmut.check.worker.pairing import Pair, Pairing, pair_up
from kernelmut.check.worker.stage import are_identical
from kernelmut.check.worker.subjects import Case, Contestant, Incomparable, Subject, entry_point
from kernelmut.errors import InputError
from kernelmut.lowering.problem_file import ProblemFile
from kernelmut.lowering.randomness import RepeatingDraws, seeded_draw
from kernelmut.models.files import ModelFile
from kernelmut.models.lowered import MODEL_SUBSTRATE, WEIGHTS, Draw
from kernelmut.oracle.exact import EagerDispatchMode, Reference, flatten_outputs
from kernelmut.probe.draw import VARIED_SPREAD, _strides, draw_inputs
from kernelmut.probe.pool import INITIAL, MINIATURE, SHARP, probe_of
from kernelmut.probe.recipe import Probe, Values
from kernelmut.referee.draws import seed_all
from kernelmut.referee.forward import WEIGHTS_SEED
from kernelmut.reports.layout import some_of
from kernelmut.substrate.schema import Dim, Official, Option, Problem, Substrate, Tensor
from kernelmut.substrate.targets import Target

_CPU, _META = torch.device("cpu"), torch.device("meta")
_BATCH = "batch"
_SIZE = re.compile(r"features|channels|hidden|width|shape$|_dim$|^dim$|(input|output|in|out)_size")


class Call(NamedTuple):
    """A model's arguments, with a gap for each tensor."""

    leaves: list[Any]
    structure: Any
    tensors: int

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> tuple["Call", list[torch.Tensor]]:
        leaves, structure = tree_flatten(list(arguments))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        gaps = [torch.Tensor if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        return cls(gaps, structure, len(tensors)), tensors

    def filled(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        given = iter(tensors)
        return list(
            tree_unflatten(
                [next(given) if leaf is torch.Tensor else leaf for leaf in self.leaves], self.structure
            )
        )


class _Draws(RepeatingDraws):
    """Notes what a forward pass draws."""

    def __init__(self) -> None:
        self.drawn: list[object] = []

        def draw(sampler: Any, shape: Sequence[int], seed: int, device: torch.device) -> torch.Tensor:
            self.drawn.append((sampler, list(shape)))
            if device.type == "cuda" and not torch.cuda.is_initialized():
                # On the interpreter, a candidate takes the CPU for a GPU.
                device = _CPU
            return (
                torch.empty(shape, device=device)
                if device == _META
                else seeded_draw(sampler, shape, seed, device)
            )

        super().__init__(draw)


class _CountingChannels(EagerDispatchMode):
    """The meta device lets a transposed convolution take any number of channels."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.convolution.default and args[6] and args[0].shape[1] != len(args[1]):
            raise ValueError("the channels do not match the weight")
        return func(*args, **kwargs or {})


class _Variant(NamedTuple):
    """What of a pairing bears on the reference's side. Both are positions among its slots."""

    varied: tuple[int, ...] = ()
    compared: tuple[int, ...] = ()


class _Problem(ProblemFile):
    def __init__(self, path: Path, resized: Mapping[int, int]) -> None:
        super().__init__(path)
        self._resized = resized
        self.parameters = list(inspect.signature(self._module.Model).parameters)

    def init_arguments(self) -> list[Any]:
        arguments = list(self._module.get_init_inputs())
        for at in self.size_arguments(arguments) if self._resized else ():
            arguments[at] = tree_map_only(int, lambda size: self._resized.get(size, size), arguments[at])
        return arguments

    def size_arguments(self, arguments: Sequence[Any]) -> list[int]:
        """Known by name, since a stride or a factor may equal a size by chance."""
        return [at for at, name in enumerate(self.parameters[: len(arguments)]) if _SIZE.search(name)]

    def resized(self, draw: Draw) -> Draw:
        shape = [self._resized.get(int(size), size) for size in draw.shape]
        return draw._replace(shape=shape, choices=self._resized.get(draw.choices, draw.choices))

    @property
    def namespace(self) -> dict[str, Any]:
        return vars(self._module)

    def built(self, model_class: Any, device: torch.device) -> torch.nn.Module:
        """On the CPU, as in KernelBench, so that the same code draws the same weights."""
        seed_all(WEIGHTS_SEED)
        arguments = self.init_arguments()
        seed_all(WEIGHTS_SEED)
        model: torch.nn.Module = model_class(*arguments)
        return model.to(device)


class ModelSubject(Subject):
    def __init__(self, file: ModelFile, device: torch.device, resized: Mapping[int, int]) -> None:
        super().__init__()
        self._problem, self._device = _Problem(file.path, resized), device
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
            with _Draws(), _CountingChannels():
                state = {at: x.to(device, copy=True) for at, x in enumerate(self.state)}
                result, _ = self.holder.call(arguments, state, (), training=True)
        finally:
            self.holder.forget()
        return [tuple(y.shape) for y in flatten_outputs(result)]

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
            except (RuntimeError, ValueError, AssertionError):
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
            with _Draws() as draws:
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
        function = self._function(call, _Variant(), probe)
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

    def _function(self, call: Call, variant: _Variant, probe: Probe) -> Callable[..., object]:
        training = bool(probe.options[TRAINING])
        compared = () if probe.backward else variant.compared

        def function(*tensors: torch.Tensor) -> object:
            own = [x.clone() if at in self.written else x for at, x in enumerate(tensors)]
            try:
                with _Draws() if self.is_random else contextlib.nullcontext() as draws:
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
        assert isinstance(variant, _Variant)
        call, tensors = self._arguments_for(probe)
        state = list(self.state)
        generator = torch.Generator().manual_seed(probe.weight_seed)
        for at in variant.varied if probe.values[WEIGHTS] != INITIAL else ():
            noise = torch.randn(state[at].shape, generator=generator) * VARIED_SPREAD
            state[at] = state[at] + noise.to(state[at])
        if probe.layout != "dense":
            tensors = [_laid_out(x, probe.layout, at) for at, x in enumerate(tensors)]
        inputs = [*tensors, *state]
        if probe.dtype != "float32":
            inputs = [_in_dtype(x, getattr(torch, probe.dtype)) for x in inputs]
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
            function = _Function(self, entry)
            return lambda: function
        holder = Holder(self._problem.built(entry, self._device))

        def paired() -> Contestant:
            try:
                return _Module(self, holder, pair_up(holder.slots, self.holder.slots, matter.weights))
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
    strides = _strides(x.shape, layout, position)
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)


def _in_dtype(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype) if x.is_floating_point() else x


class _Rival(Contestant):
    def __init__(self, subject: ModelSubject) -> None:
        self._subject = subject

    def _drawing_alike(self, case: Case, probe: Probe, run: Callable[[], object]) -> object:
        if not self._subject.is_random:
            return run()
        with _Draws() as draws:
            result = run()
        if draws.drawn != self._subject.draws_of(case, probe):
            raise Incomparable("the reference draws random numbers, and the candidate draws its own")
        return result


class _Function(_Rival):
    """It takes the inputs, and then as many of the parameters and buffers as its signature asks for."""

    def __init__(self, subject: ModelSubject, function: Callable[..., object]) -> None:
        super().__init__(subject)
        self._function = function
        slots = subject.holder.slots
        weights = [at for at, slot in enumerate(slots) if slot.learned]
        order = [*weights, *(at for at in range(len(slots)) if at not in weights)]
        inputs = subject.call.structure.num_children
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        required = sum(p.default is p.empty for p in positional) - inputs
        optional = sum(p.default is p.empty or p.default is None for p in positional) - inputs
        if required > len(order):
            raise TypeError(
                f"it takes {inputs + required} arguments, and the problem has {inputs + len(order)}"
            )
        takes_any = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        self._given = order[: max(0, required, len(weights) if takes_any else min(optional, len(weights)))]
        self._compared = [at for at in self._given if subject.is_output(at)]
        self.variant = _Variant(tuple(filter(subject.may_vary, self._given)), tuple(self._compared))
        self.opened = subject.opened((), None, ())

    def function(self, case: Case, probe: Probe) -> Callable[..., object]:
        call: Call = case.structure

        def function(*tensors: torch.Tensor) -> object:
            state = tensors[call.tensors :]
            arguments = [*call.filled(tensors), *(state[at] for at in self._given)]
            result = self._drawing_alike(case, probe, lambda: self._function(*arguments))
            return result, [] if probe.backward else [state[at] for at in self._compared]

        return function


class _Module(_Rival):
    def __init__(self, subject: ModelSubject, holder: Holder, pairing: Pairing) -> None:
        super().__init__(subject)
        self._holder, self._pairs = holder, pairing.pairs
        theirs = subject.holder.slots
        paired = {pair.theirs: at for at, pair in reversed(self._pairs.items())}
        missing = [at for at in range(len(theirs)) if at not in paired and at not in pairing.lookalikes]
        # What it derived from its weights as it was built would not follow a change to them.
        has_others = bool(pairing.unpaired) or holder.has_hidden_tensors
        steady = range(len(theirs)) if has_others else pairing.lookalikes
        varied = [at for at in range(len(theirs)) if subject.may_vary(at) and at not in steady]
        compared = [at for at in paired if subject.is_output(at)]
        self._read = [paired[at] for at in compared]
        self.variant = _Variant(tuple(varied), tuple(compared))

        findings, doubt = [], None
        differing = [at for at, pair in self._pairs.items() if not pair.equal]
        if differing:
            names = some_of([holder.slots[at].name for at in differing])
            message = f"{names} started with other values than the reference's, and got those"
            findings.append(Finding(Kind.INITIALISED_DIFFERENTLY, message))
        lacking = [theirs[at].name for at in missing if theirs[at].learned or subject.is_output(at)]
        if lacking:
            findings.append(Finding(Kind.UNPAIRED_WEIGHTS, f"nothing in it stands for {some_of(lacking)}"))
        if unvaried := [theirs[at].name for at in steady if subject.may_vary(at)]:
            message = f"{some_of(unvaried)} kept the starting values, since not all of its tensors are paired"
            findings.append(Finding(Kind.UNPAIRED_WEIGHTS, message))
        unseeded = any(theirs[at].learned and not subject.may_vary(at) for at in missing)
        if has_others and (differing or unseeded):
            names = some_of([holder.slots[at].name for at in pairing.unpaired]) or "some of its tensors"
            doubt = f"{names} could not be paired with the reference's weights: map them with --weights"

        self._flippable = {at for at in differing if _is_square(holder.slots[at].tensor)}
        readings: list[dict[str, Option]] = [{TRANSPOSED: True}] if self._flippable else []
        # Dropout of its own cannot be compared, but all the rest can.
        readings += [{TRAINING: False}] if subject.is_random else []
        self.opened = subject.opened(readings, doubt, findings)

    def forget(self) -> None:
        self._holder.forget()

    def _own(self, at: int, pair: Pair, tensor: torch.Tensor, probe: Probe) -> torch.Tensor:
        """The reference's tensor, in the shape, type and layout of the candidate's."""
        like = self._holder.slots[at].tensor
        flipped = bool(probe.options[TRANSPOSED]) and at in self._flippable
        shaped = pair.shaped(tensor, like, flipped=flipped)
        dtype = like.dtype if probe.dtype == "float32" else shaped.dtype
        if (shaped.stride(), shaped.dtype) == (like.stride(), dtype):
            return shaped
        return torch.empty_like(like, dtype=dtype, device=tensor.device, requires_grad=False).copy_(shaped)

    def function(self, case: Case, probe: Probe) -> Callable[..., object]:
        call: Call = case.structure
        read, slots = [] if probe.backward else self._read, self._holder.slots

        def function(*tensors: torch.Tensor) -> object:
            theirs = tensors[call.tensors :]
            state = {at: self._own(at, pair, theirs[pair.theirs], probe) for at, pair in self._pairs.items()}
            for at, slot in enumerate(slots):
                if at not in state:
                    own = slot.tensor.detach().clone()
                    state[at] = (
                        own if probe.dtype == "float32" else _in_dtype(own, getattr(torch, probe.dtype))
                    )
            training = bool(probe.options[TRAINING])
            outputs: Any = self._drawing_alike(
                case, probe, lambda: self._holder.call(call.filled(tensors), state, read, training=training)
            )
            like = [theirs[self._pairs[at].theirs] for at in read]
            return outputs[0], [y.reshape(x.shape).to(x.dtype) for y, x in zip(outputs[1], like, strict=True)]

        return function


def _is_square(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 2 and tensor.shape[0] == tensor.shape[1] > 1
