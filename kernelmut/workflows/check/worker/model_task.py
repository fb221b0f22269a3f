"""A problem file in KernelBench's format as a reference. Every probe goes through its own `get_inputs`."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from kernelmut.errors import BaselineError, InputError
from kernelmut.spec.probes.pool import INITIAL, MINIATURE, SHARP, probe_of
from kernelmut.spec.probes.recipe import EMPTY_SEGMENTS, VIEWS, Probe, Values
from kernelmut.spec.probes.shapes import Sizes
from kernelmut.spec.targets.lowered_model import Draw
from kernelmut.spec.targets.model_files import ModelFile
from kernelmut.substrate import Dim, Substrate, Tensor
from kernelmut.worker.dtypes import dtype_name
from kernelmut.worker.edges import EdgeValues, as_views, find_edge_values, laid_out
from kernelmut.worker.flags import are_identical, read_flags
from kernelmut.worker.inputs import draw_inputs
from kernelmut.worker.low_bit import is_code, is_float8, saturated
from kernelmut.worker.models.arguments import FlatCall
from kernelmut.worker.models.draws import seed_all
from kernelmut.worker.models.weight_pairing import pair_up
from kernelmut.worker.oracle.exact import Reference
from kernelmut.worker.torch_compat.tensors import tables_of, write_count
from kernelmut.worker.torch_compat.trees import tree_leaves
from kernelmut.workflows.check.messages import (
    CALLS,
    SMALL_ELEMENTS,
    STATEFUL_CALLS,
    TRAINING,
    CheckRequest,
    OpenedCheck,
    Resizing,
    Variations,
)
from kernelmut.workflows.check.results import Finding, FindingKind
from kernelmut.workflows.check.worker.candidates import FunctionCandidate, ModuleCandidate
from kernelmut.workflows.check.worker.dimensions import resizings
from kernelmut.workflows.check.worker.fixed_inputs import FixedInputs
from kernelmut.workflows.check.worker.live_module import LiveModule
from kernelmut.workflows.check.worker.long_axes import long_shapes
from kernelmut.workflows.check.worker.model_calls import (
    NotedDraws,
    ProblemVariant,
    ResizedProblem,
    in_dtype,
    wrapped,
)
from kernelmut.workflows.check.worker.model_target import target_of
from kernelmut.workflows.check.worker.model_weights import varied_state
from kernelmut.workflows.check.worker.outputs import Flattened, WithState
from kernelmut.workflows.check.worker.related_inputs import CallContext, Segments
from kernelmut.workflows.check.worker.scale_draws import as_positive, scale_draws
from kernelmut.workflows.check.worker.size_search import SizeSearch
from kernelmut.workflows.check.worker.size_trials import SizeTrials, require_room
from kernelmut.workflows.check.worker.task import CandidateAdapter, Task, TaskCase, entry_point

_BATCH = "batch"
_MAXIMUM_SIZE = re.compile(r"max\w*(len|seq|pos|token|context|batch|size|dim)", re.IGNORECASE)


def model_task(
    file: ModelFile,
    device: torch.device,
    resized: Mapping[int, int],
    precision: str | None,
    *,
    unrelated_draws: bool = False,
) -> "ModelTask":
    """Load a problem file as a task.

    With a `precision`, every input is cast to that dtype, as KernelBench does. If the model then raises,
    integer inputs are left uncast.
    """
    load = functools.partial(ModelTask, file, device, resized, precision, unrelated_draws=unrelated_draws)
    if precision:
        with contextlib.suppress(RuntimeError, TypeError, IndexError):
            return load(casts_integers=True)
    return load(casts_integers=False)


class ModelTask(Task):
    """A problem file as a `Task`. Its sizes are found by trial, and its inputs come from `get_inputs`."""

    def __init__(
        self,
        file: ModelFile,
        device: torch.device,
        resized: Mapping[int, int],
        precision: str | None,
        *,
        casts_integers: bool,
        unrelated_draws: bool,
    ) -> None:
        super().__init__(device, precision)
        self._problem = ResizedProblem(file.path, resized, unrelated_draws=unrelated_draws)
        self._dtype: torch.dtype | None = getattr(torch, precision) if precision else None
        self._casts_integers = casts_integers
        self.namespace = self._problem.namespace
        model = self._problem.built(self.namespace["Model"], device, self._dtype)
        self.module_state = LiveModule(model, is_reference=True)
        self.state = [slot.tensor.detach().to(device) for slot in self.module_state.slots]
        self._is_constant = read_flags((x == x.flatten()[:1]).all() for x in self.state)
        self._parameters = _parameter_names(self.module_state.model.forward)
        weights = {slot.name: x for slot, x in zip(self.module_state.slots, self.state, strict=True)}
        context = CallContext.of(self._problem, self._parameters, weights)
        self._held, self._trials = self._first_trial(None if casts_integers or resized else context)
        if self._held.related and self._trials.writes:
            # Pages that are written to must not be shared, and only a run shows whether the model writes.
            self._held, self._trials = self._first_trial(context._replace(writes=True))
        self.has_related_inputs = self._held.related is not None
        self._search = SizeSearch(self._problem, self._trials, self._held, self.state)
        self._draws, self._dimensions = self._trials.draws, self._search.dimensions
        self.shapes = self._dimensions.shapes(self._held.related.token_counts if self._held.related else ())
        self.target = target_of(file, self._draws, self._dimensions, self._held, None)
        self.written: set[int] = set()
        """The tensors that the model writes to, as positions in its input tensors followed by its state."""
        self._written_results: list[int] = []
        """The positions of the inputs that hold a result after the call."""
        self._returns_nothing = self.is_stateful = False
        self.is_random, self._batch_axes = True, list[int]()
        self._drawn: dict[object, list[object]] = {}
        self._scale_draws: set[int] = set()
        self.call = self._first_rehearsal(file)
        self._edge_values = EdgeValues() if resized else self._find_edge_values()
        self._variations: dict[str, Variations] = {}

    def _first_trial(self, context: CallContext | None) -> tuple[FixedInputs, SizeTrials]:
        held = FixedInputs(self._problem, self.state, self._device, context)
        return held, SizeTrials(self._problem, self.module_state, self.state, held, self._cast, self._device)

    def _first_rehearsal(self, file: ModelFile) -> FlatCall:
        """Call `_rehearse` at the smallest shape that really runs, and drop the shapes that raise.

        The meta device checks less than a real one, so the model may refuse a shape that passed its trial.
        """
        for name in (name for name in (SHARP, MINIATURE) if name in self.shapes):
            try:
                return self._rehearse(file, self.shapes[name])
            except (RuntimeError, ValueError, IndexError, AssertionError):
                del self.shapes[name]
        return self._rehearse(file, self._dimensions.official)

    def _rehearse(self, file: ModelFile, sizes: Mapping[str, int]) -> FlatCall:
        """Run the model to learn what it writes to, and whether it is random, stateful or mixes samples."""
        require_room(self._device, self.target.elements(sizes))
        probe = self._official_values(sizes)
        call, tensors = self._arguments_for(probe)
        self._input_names = self._names_of(call)
        named = dict(zip(self._input_names, tensors, strict=False))
        self._scale_draws = scale_draws(self._draws, named, probe, lambda each: self._arguments_for(each)[1])
        tensors = list(map(self._cast, tensors))
        originals = [*tensors, *self.state]
        learned = [False] * call.tensors + [slot.learned for slot in self.module_state.slots]
        own = [
            x if is_weight and x.numel() > SMALL_ELEMENTS else x.clone()
            for x, is_weight in zip(originals, learned, strict=True)
        ]
        versions = [write_count(x) for x in own]
        try:
            with NotedDraws() as draws, self._trials.bounds():
                state = dict(enumerate(own[call.tensors :]))
                result, after = self.module_state.call(call.filled(own), state, list(state), training=True)
        finally:
            self.module_state.forget()
        self.is_random = bool(draws.drawn)
        self._input_dtypes = [dtype_name(x.dtype) for x in tensors]
        state_now = {x.untyped_storage().data_ptr() for x in after if isinstance(x, torch.Tensor)}
        returned = Flattened(lambda: result, self._device)()
        self.returns_own_state = any(y.untyped_storage().data_ptr() in state_now for y in returned)
        # A model may have put None in place of a tensor.
        now = [x if isinstance(x, torch.Tensor) else torch.empty(0) for x in (*own[: call.tensors], *after)]
        for at, is_intact in enumerate(are_identical(zip(now, originals, strict=True))):
            if write_count(own[at]) != versions[at] or not is_intact:
                self.written.add(at)
        self._note_written_results(result, own[: call.tensors])
        self.is_stateful = not self.is_random and self._depends_on_earlier_calls(call, tensors, probe)
        batch = next(
            (name for name, axes in self._dimensions.axes.items() if all(a == 0 for _, a in axes)), None
        )
        if (
            batch
            and sizes[batch] > 1
            and not (self.is_random or self.has_related_inputs)
            and all(at < call.tensors for at in self.written)
        ):
            with contextlib.suppress(Exception):
                self._try_batch(file, batch, probe)
        return call

    def _note_written_results(self, result: object, inputs: Sequence[torch.Tensor]) -> None:
        """Record which overwritten inputs count as results, and so are compared.

        If the model returns a result, its first input does not count: an in-place ReLU, say, overwrites it
        only as a side effect.
        """
        returned = {y.untyped_storage().data_ptr() for y in Flattened(lambda: result, self._device)()}
        self._returns_nothing = result is None
        self._written_results = [
            at
            for at, x in enumerate(inputs)
            if at in self.written
            and x.untyped_storage().data_ptr() not in returned
            and (at or result is None)
        ]
        if not (returned or self._written_results):
            raise BaselineError("it returns no tensor and no number")

    def _depends_on_earlier_calls(
        self, call: FlatCall, tensors: Sequence[torch.Tensor], probe: Probe
    ) -> bool:
        if any(at < call.tensors for at in self.written):
            return False
        again = dataclasses.replace(probe, options={**probe.options, CALLS: STATEFUL_CALLS})
        first, later = (
            self._function(call, ProblemVariant(), each)(*tensors, *self.state) for each in (probe, again)
        )
        return not all(map(_are_close, first, later))

    def _find_edge_values(self) -> EdgeValues:
        sizes = next((self.shapes[name] for name in (SHARP, MINIATURE) if name in self.shapes), None)
        sizes = sizes or self._dimensions.official
        try:
            return self._edge_values_at(probe_of(self.target, sizes, Values("normal"), INITIAL))
        except Exception:
            # Normal values may lie outside the problem's domain, as for a probability.
            return self._edge_values_at(self._official_values(sizes))

    def _edge_values_at(self, probe: Probe) -> EdgeValues:
        call, tensors = self._arguments_for(probe)
        _, others = self._arguments_for(dataclasses.replace(probe, seed=probe.seed + 1))
        is_held = are_identical(zip(tensors, others, strict=True))
        del others
        function = self._function(call, ProblemVariant(), probe)
        leaves, related = (
            [at for at, leaf in enumerate(call.leaves) if leaf is torch.Tensor],
            self._held.related,
        )
        free = [at for at in range(call.tensors) if not is_held[at]]
        edges = find_edge_values(
            lambda inputs: function(*inputs, *self.state),
            list(map(self._cast, tensors)),
            [at for at in free if not related or related.takes_a_sentinel(leaves[at])],
            names_ignored_label=self._problem.passes_keyword("ignore_index"),
        )
        if related:
            keys = [at for at in edges.keys if leaves[at] not in related.positions]
            takes_empty = related.may_be_empty and self._takes_empty_segments(probe)
            edges = dataclasses.replace(edges, keys=keys, takes_empty_segments=takes_empty)
        # A kernel may rely on a bound that the problem names, as a counting sort does.
        own = [value for name, value in self.namespace.items() if not name.startswith("__")]
        numbers = _numbers_in([self._problem.init_arguments(), call.leaves, own])
        is_bounded = any({draw.choices, draw.choices - 1} & numbers for draw in self._draws if draw.choices)
        return dataclasses.replace(edges, keys=()) if is_bounded else edges

    def _takes_empty_segments(self, probe: Probe) -> bool:
        """Whether the model's answer stays defined if a segment is empty."""
        probe = dataclasses.replace(probe, edge=EMPTY_SEGMENTS)
        with contextlib.suppress(Exception):
            call, tensors = self._arguments_for(probe)
            outputs = self._function(call, ProblemVariant(), probe)(*map(self._cast, tensors), *self.state)
            return all(y.float().isfinite().all() for y in outputs)
        return False

    def variations(self, sizes: Sizes) -> Variations:
        if (key := str(sizes)) not in self._variations:
            # `self.shapes` already holds the variations of the `SHARP` shape.
            shorter = [] if sizes == self.shapes.get(SHARP) else self._dimensions.shorter_shapes(sizes)
            self._variations[key] = Variations(shorter, self._long_shapes(sizes))
        return self._variations[key]

    def _long_shapes(self, sizes: Sizes) -> list[Sizes]:
        if self.module_state.recurrent:
            return []
        arguments = zip(self._problem.parameters, self._problem.init_arguments(), strict=False)
        limits = [value for name, value in arguments if "max" in name and type(value) is int]
        # An argument or a constant counts only if its name says that it is a size.
        others = [*zip(self._parameters, self.call.leaves, strict=False), *self.namespace.items()]
        limits += [value for name, value in others if _MAXIMUM_SIZE.search(name) and type(value) is int]
        changes = self._dimensions.changes
        return long_shapes(
            self._dimensions, lambda each: self._trials.work(changes(each)), sizes, self._device, limits
        )

    def own_probe(self) -> Probe:
        official = self._dimensions.official
        is_small = self.target.elements(official) <= SMALL_ELEMENTS
        return self._official_values(official if is_small else self.shapes.get(MINIATURE, official))

    def _cast(self, x: torch.Tensor) -> torch.Tensor:
        """An input, at the precision that the user asked for."""
        is_cast = not is_float8(x.dtype) and (
            x.is_floating_point() or (self._casts_integers and not x.is_complex())
        )
        return x.to(self._dtype) if self._dtype and is_cast else x

    def _official_values(self, sizes: Mapping[str, int]) -> Probe:
        probe = probe_of(self.target, sizes, Values("uniform"), INITIAL)
        normal = self.target.problem.official["current"].exceptions
        return dataclasses.replace(probe, values={**probe.values, **dict.fromkeys(normal, Values("normal"))})

    def _try_batch(self, file: ModelFile, batch: str, probe: Probe) -> None:
        """Test whether slices of the batch are independent, which lets a large probe be judged in parts."""
        size = probe.sizes[batch]
        probe = dataclasses.replace(probe, values={**probe.values, "x1": Values("row-scales")})
        call, tensors = self._arguments_for(probe)
        _, longer = self._arguments_for(dataclasses.replace(probe, sizes={**probe.sizes, batch: size + 1}))
        leading = [at for at, (x, y) in enumerate(zip(tensors, longer, strict=True)) if x.shape != y.shape]
        function, tensors = self._function(call, ProblemVariant(), probe), list(map(self._cast, tensors))
        whole = function(*tensors, *self.state)
        if any(x.shape[:1] != (size,) for x in (*whole, *(tensors[at] for at in leading))):
            return
        for rows in ([size - 1, 0], [1]):
            picked = [x[rows] if at in leading else x for at, x in enumerate(tensors)]
            for part, y in zip(function(*picked, *self.state), whole, strict=True):
                if not (_are_close(part, y[rows]) and y[rows].any()):
                    return
        if leading[:1] == [0]:
            self._batch_axes, self.target = (
                leading,
                target_of(file, self._draws, self._dimensions, self._held, batch),
            )

    def _arguments_for(self, probe: Probe) -> tuple[FlatCall, list[torch.Tensor]]:
        plain = dataclasses.replace(probe, dtype="float32", layout="dense", backward=False)
        draws = enumerate(draw_inputs(self.target.substrate, plain, self._device))

        def supply(_: Draw) -> torch.Tensor:
            position, drawn = next(draws)
            if (held := self._held.drawn(position)) is not None:
                return held.clone()
            if position in self._scale_draws:
                return as_positive(drawn)
            # The range of integers shrinks with their axis but never grows, since the match may be chance.
            choices = self._draws[position].choices
            return wrapped(drawn, choices) if choices else drawn

        seed_all(seed := self._held.seed(probe.seed))
        sizes = {name: size for name, size in probe.sizes.items() if name in self._dimensions.axes}
        arguments = self._trials.arguments(self._dimensions.changes(sizes), seed, self._device, supply)
        call, tensors = FlatCall.of(self._held.restored(arguments, self._device, Segments.of(probe)))
        return call, list(map(saturated, tensors))

    def _function(self, call: FlatCall, variant: ProblemVariant, probe: Probe) -> Flattened:
        training, calls = bool(probe.options[TRAINING]), int(probe.options.get(CALLS) or 1)

        def function(*tensors: torch.Tensor) -> object:
            own = [x.clone() if at in self.written else x for at, x in enumerate(tensors)]
            try:
                with (
                    NotedDraws() if self.is_random else contextlib.nullcontext() as draws,
                    self._trials.bounds(),
                ):
                    state, arguments = dict(enumerate(own[call.tensors :])), call.filled(own)
                    result, after = self.module_state.call(
                        arguments, state, variant.compared, training=training, calls=calls
                    )
            finally:
                self.module_state.forget()
            if draws:
                self._drawn[str(probe.sizes), training] = draws.drawn
            return self.with_state(probe, result, own, after)

        return Flattened(function, self._device)

    def with_state(
        self, probe: Probe, result: object, tensors: Sequence[torch.Tensor], buffers: Sequence[torch.Tensor]
    ) -> WithState:
        """The result of either model, plus the written buffers and inputs that are compared too."""
        written = [] if probe.backward else [*buffers, *(tensors[at] for at in self._written_results)]
        return WithState(None if self._returns_nothing else result, written)

    def draws_of(self, probe: Probe) -> list[object]:
        return self._drawn[str(probe.sizes), bool(probe.options[TRAINING])]

    def draw(self, probe: Probe, adapter: CandidateAdapter) -> TaskCase:
        variant = adapter.variant
        assert isinstance(variant, ProblemVariant)
        call, tensors = self._arguments_for(probe)
        state = varied_state(self.state, probe, variant, self._device)
        # 8-bit floats count as exact, so they are not perturbed when rounding noise is measured.
        are_real = [not is_code(x.dtype) for x in tensors]
        tensors = self._edge_values.applied(probe.edge, list(map(self._cast, tensors)), probe.seed)
        if probe.edge == VIEWS:
            tensors = as_views(tensors, probe.layout, self.written)
        elif probe.layout != "dense":
            tensors = [laid_out(x, probe.layout, at) for at, x in enumerate(tensors)]
        inputs = [*tensors, *state]
        if probe.dtype != "float32":
            inputs = [in_dtype(x, getattr(torch, probe.dtype)) for x in inputs]
        schema = {
            self._input_name(at): Tensor([_BATCH] * (at in self._batch_axes), "real" if is_real else "mask")
            for at, is_real in enumerate(are_real)
        }
        for slot, x in zip(self.module_state.slots, state, strict=True):
            # Buffers are not perturbed when rounding noise is measured, since a buffer may be a mask.
            schema[slot.name] = Tensor(
                (), "real" if slot.learned and x.is_floating_point() else "mask", initialiser="ones"
            )
        substrate = Substrate("", "", "", {_BATCH: Dim(independent=True)}, schema)
        function = self._function(call, variant, probe)
        return TaskCase(
            probe, Reference(function, substrate, inputs, {}), function, False, self.written, call
        )

    def _names_of(self, call: FlatCall) -> Sequence[str]:
        """The names that `forward` gives a call's tensors. There are none if any tensor is nested."""
        given = zip(self._parameters, call.filled([torch.empty(0)] * call.tensors), strict=False)
        names = [name for name, argument in given if isinstance(argument, torch.Tensor)]
        return names if len(names) == call.tensors else ()

    def _input_name(self, at: int) -> str:
        names = self._input_names
        return f"input {at + 1}" + (f" ({names[at]})" if names else "")

    def standard_probe(self, *, backward: bool) -> Probe | None:
        sizes = self.shapes.get(SHARP)
        probe = sizes and probe_of(self.target, sizes, Values("normal"), INITIAL)
        return dataclasses.replace(probe, backward=backward) if probe else None

    def enter(self, module: Any, request: CheckRequest) -> Callable[[], CandidateAdapter]:
        entry = entry_point(module, request)
        if request.candidate.function and not (
            isinstance(entry, type) and issubclass(entry, torch.nn.Module)
        ):
            if request.weights:
                raise InputError("a function takes its weights as arguments, so they have no map")
            function = FunctionCandidate(self, entry)
            return lambda: function
        module_state = LiveModule(self._problem.built(entry, self._device, self._dtype), is_reference=False)

        def paired() -> CandidateAdapter:
            try:
                return ModuleCandidate(
                    self, module_state, pair_up(module_state.slots, self.module_state.slots, request.weights)
                )
            except ValueError as error:
                raise InputError(str(error)) from error

        return paired

    def variant(self, given: Iterable[int], compared: Sequence[int]) -> ProblemVariant:
        """The `ProblemVariant` for a candidate that receives the state tensors at the `given` positions."""
        weights = [
            at for at in given if self.module_state.slots[at].learned and self.state[at].is_floating_point()
        ]
        return ProblemVariant(tuple(filter(self.may_vary, weights)), tuple(compared), tuple(weights))

    def opened(self, variant: ProblemVariant) -> OpenedCheck:
        held = filter(None, [self._held.describe(), *self._search.kept])
        return OpenedCheck(
            self.target,
            self.shapes,
            sum(x.numel() for x in self.state),
            invariants=(),
            readings=(),
            doubt=None,
            findings=[Finding(FindingKind.HELD_FIXED, message) for message in held],
            resizings=self._resizings(),
            has_weights=bool(variant.updated),
            edge_values=self._edge_values.kinds,
            input_dtypes=self._input_dtypes,
        )

    def _resizings(self) -> list[Resizing]:
        arguments = self._problem.init_arguments()
        given = tree_leaves([arguments[at] for at in self._problem.size_arguments(arguments)])
        in_weights = {size for x in self.state for size in x.shape}
        sizes = {size for size in given if type(size) is int and size in in_weights}
        return resizings(sizes - self._search.tied_sizes(), self._held.allows_resizing)

    def may_vary(self, at: int) -> bool:
        """Whether the weight at this position starts as a constant, such as all ones, and so is varied.

        Otherwise a candidate that ignores the weight could pass.
        """
        return (
            self.module_state.slots[at].learned
            and self._is_constant[at]
            and self.state[at].is_floating_point()
        )

    def is_output(self, at: int) -> bool:
        """Whether the state tensor at this position is compared as an output.

        Only float buffers that the model writes to are. Call counters and plain attributes are not.
        """
        table, _ = self.module_state.slots[at].places[0]
        is_buffer = any(table is tables_of(layer).buffers for layer in self.module_state.model.modules())
        return self.call.tensors + at in self.written and self.state[at].is_floating_point() and is_buffer


def _numbers_in(value: object, depth: int = 4) -> set[int]:
    """The integers in nested containers. The depth is limited, since a container may hold itself."""
    if depth and isinstance(value, dict | list | tuple):
        members = value.values() if isinstance(value, dict) else value
        return {number for each in members for number in _numbers_in(each, depth - 1)}
    return {value} if type(value) is int else set()


def _parameter_names(method: object) -> Sequence[str]:
    code = getattr(method, "__code__", None)
    return code.co_varnames[1 : code.co_argcount] if code else ()


def _are_close(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two results of the reference differ by no more than the order of their sums explains."""
    if a.shape != b.shape or not a.numel():
        return a.shape == b.shape
    rtol = max(1e-4, 4 * torch.finfo(b.dtype).eps) if b.is_floating_point() else 0.0
    a, b = a.double(), b.double()
    return torch.allclose(a, b, rtol, rtol / 10 * float(b.nan_to_num(0, 0, 0).abs().max()), equal_nan=True)
