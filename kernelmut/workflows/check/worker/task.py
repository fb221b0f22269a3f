"""The interface of a reference in `check`, and its implementation for substrates."""

import dataclasses
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kernelmut.errors import InputError
from kernelmut.spec.probes.layouts import strides_of
from kernelmut.spec.probes.pool import in_direction, scale_probe
from kernelmut.spec.probes.recipe import NAN, Probe, Values
from kernelmut.spec.probes.shapes import Sizes
from kernelmut.spec.targets.target import Target
from kernelmut.substrate import Tensor
from kernelmut.worker.edges import with_nan
from kernelmut.worker.inputs import distinct_elements, draw_values
from kernelmut.worker.oracle.exact import Reference, differentiated, flatten_outputs
from kernelmut.worker.programs.loading import load
from kernelmut.workflows.check.messages import CheckRequest, NeedsProblemFile, OpenedCheck, Variations
from kernelmut.workflows.check.worker.declared_edges import DeclaredEdges
from kernelmut.workflows.check.worker.outputs import Flattened, as_real

_SOFTMAX = ("non-negative", "rows-sum-to-one", "shift-invariant")
_BUNDLED_INVARIANTS = {
    **dict.fromkeys(["softmax", "row_softmax", "softmax_train", "gpuemu_softmax"], _SOFTMAX),
    **dict.fromkeys(["log_softmax", "row_log_softmax"], ("shift-invariant",)),
}
_UPSTREAM_SEEDS = 2**20


class TaskCase(NamedTuple):
    """A probe's drawn tensors, with the reference bound to them."""

    probe: Probe
    reference: Reference
    result: Flattened
    """The function that flattens the reference's forward result, and describes the last one."""
    declared: bool
    writable: Collection[int] = ()
    """The positions of the inputs that the reference writes to."""
    structure: Any = None
    """For a problem file, the `FlatCall` that rebuilds the model's arguments from these tensors."""
    upstream: int = 0
    """How many of the last inputs are upstream gradients."""

    def output_name(self, position: int, outputs: int) -> str | None:
        """The name that messages use for an output, of `outputs` in all. None for a sole forward output."""
        substrate = self.reference.substrate
        if not self.probe.backward:
            return f"output {position}" if outputs > 1 else None
        real = [name for name, tensor in substrate.tensors.items() if tensor.is_real]
        names = substrate.backward.of if substrate.backward else real
        return f"the gradient of {names[position]}" if position < len(names) else f"gradient {position}"


class NoGradient(NotImplementedError):
    """No output of a function depends on a tensor that has a gradient."""


class CandidateAdapter(ABC):
    """A candidate, as a function of the reference's tensors."""

    opened: OpenedCheck
    variant: object = None
    """A key that is equal for candidates which can share the reference's answers."""

    @abstractmethod
    def function(self, case: TaskCase) -> Callable[..., object]: ...

    def forget(self) -> None:
        """Reset any state that the candidate has stored on itself since it was built."""
        return


class Task(ABC):
    """A reference and its legal inputs. Each kind of reference that `check` takes is one subclass."""

    target: Target
    namespace: Mapping[str, Any]
    """The names in the reference's file."""
    state: Sequence[torch.Tensor] = ()
    """A model's own tensors, which its cases share."""
    is_random = False
    returns_own_state = False
    """Whether the reference returns one of its own state tensors, which its later calls may overwrite."""

    declared_precision: str | None = None
    """A lower-precision format that the substrate allows its kernels to compute in."""

    def __init__(self, device: torch.device, precision: str | None) -> None:
        self._device, self._precision = device, precision
        self.measured: dict[object, Any] = {}
        """Cached measurements of the reference, which hold for every candidate."""

    @abstractmethod
    def enter(self, module: Any, request: CheckRequest) -> Callable[[], CandidateAdapter]:
        """Build the candidate, and return a function that makes its adapter.

        That function pairs the weights, and runs none of the candidate's code.
        """

    @abstractmethod
    def draw(self, probe: Probe, adapter: CandidateAdapter) -> TaskCase:
        """Draw a probe's tensors, and bind the reference to them.

        If no backward pass is declared, a backward probe gives the forward case, and `bind` adds gradients.
        """

    @abstractmethod
    def standard_probe(self, *, backward: bool) -> Probe | None:
        """A small probe with normal values, used to measure the typical magnitude of the outputs."""

    def own_probe(self) -> Probe | None:
        """A probe with the problem's own values, at its own sizes if those are small."""
        return None

    @abstractmethod
    def variations(self, sizes: Sizes) -> Variations:
        """The shapes near these sizes, and far past them, that the reference accepts."""

    def invariants(self) -> list[Any]:
        return list(self.namespace.get("INVARIANTS", ()))

    def bind(self, probe: Probe, adapter: CandidateAdapter) -> TaskCase:
        case = self.draw(probe, adapter)
        if probe.edge == NAN:
            return _with_nan(case, probe.seed)
        if probe.backward and not self.target.substrate.backward:
            return _with_gradients(case._replace(probe=probe))
        return case

    def callable(self, case: TaskCase, adapter: CandidateAdapter) -> tuple[Callable[..., Any], Flattened]:
        """The candidate as a function of the case's tensors, and the `Flattened` around its forward pass."""
        result, substrate = Flattened(adapter.function(case), self._device), self.target.substrate
        function: Callable[..., Any] = result
        if case.probe.backward and substrate.backward:
            function = differentiated(result, substrate)
        elif case.probe.backward:
            function = _Gradients(result, case.reference, case.upstream)
        return functools.partial(function, **case.reference.options), result


class _Gradients:
    """Wraps a function to return the gradient of each real input and weight, or None for a missing one."""

    def __init__(self, function: Callable[..., object], reference: Reference, upstream: int) -> None:
        tensors = list(reference.substrate.tensors.values())[:-upstream]
        self._function, self._wanted = function, [tensor.is_real for tensor in tensors]

    def __call__(self, *tensors: torch.Tensor, **options: object) -> list[torch.Tensor | None]:
        leaves = [x.detach().requires_grad_(wanted) for x, wanted in zip(tensors, self._wanted, strict=False)]
        # On autograd's own threads, no dispatch mode would see the backward pass.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            outputs = flatten_outputs(self._function(*leaves, **options))
            pairs = [
                pair for pair in zip(outputs, tensors[len(leaves) :], strict=True) if pair[0].requires_grad
            ]
            if not pairs:
                raise NoGradient("no output has a gradient")
            ys, upstream = zip(*pairs, strict=True)
            wanted = [x for x in leaves if x.requires_grad]
            gradients = torch.autograd.grad(ys, wanted, upstream, allow_unused=True)
        return [None if each is None else as_real(each) for each in gradients]


def _with_nan(case: TaskCase, seed: int) -> TaskCase:
    inputs, schema = list(case.reference.inputs), case.reference.substrate.tensors.values()
    for at, tensor in enumerate(schema):
        if tensor.is_real and not tensor.initialiser:
            inputs[at] = with_nan(inputs[at], seed)
            break
    return case._replace(reference=dataclasses.replace(case.reference, inputs=inputs))


def _with_gradients(case: TaskCase) -> TaskCase:
    forward, probe = case.reference, case.probe
    generator = torch.Generator(forward.inputs[0].device).manual_seed(probe.seed + _UPSTREAM_SEEDS)
    upstream = []
    for position, y in enumerate(forward.in_working_dtype()):
        strides = strides_of(y.shape, probe.upstream_layout, position)
        upstream.append(torch.empty_strided(y.shape, strides, dtype=y.dtype, device=y.device))
        drawn = torch.empty(distinct_elements(upstream[-1]).shape, device=y.device)
        draw_values(drawn, Values("normal"), generator)
        distinct_elements(upstream[-1]).copy_(drawn)
    names = {
        f"upstream gradient {at + 1}": Tensor((), "real" if y.is_floating_point() else "mask")
        for at, y in enumerate(upstream)
    }
    schema = dataclasses.replace(
        forward.substrate, tensors={**forward.substrate.tensors, **names}, problems=()
    )
    reference = dataclasses.replace(forward, substrate=schema, inputs=[*forward.inputs, *upstream])
    gradients = _Gradients(forward.function, reference, len(upstream))
    real = [at for at, tensor in enumerate(forward.substrate.tensors.values()) if tensor.is_real]

    def function(*tensors: torch.Tensor, **options: object) -> list[torch.Tensor]:
        found = zip(real, gradients(*tensors, **options), strict=True)
        return [torch.zeros_like(as_real(tensors[at])) if each is None else each for at, each in found]

    return case._replace(
        reference=dataclasses.replace(reference, function=function), declared=False, upstream=len(upstream)
    )


def entry_point(module: Any, request: CheckRequest) -> Any:
    """The function, or else the `ModelNew`, that a candidate's module defines."""
    name = request.candidate.function or "ModelNew"
    if not callable(found := getattr(module, name, None)):
        raise LookupError(f"it does not define {name}")
    return found


class _Launcher(CandidateAdapter):
    def __init__(self, launcher: Callable[..., object], opened: OpenedCheck) -> None:
        self._launcher, self.opened = launcher, opened

    def function(self, case: TaskCase) -> Callable[..., object]:
        return self._launcher


class SubstrateTask(Task):
    """A declared substrate as a `Task`."""

    def __init__(self, target: Target, device: torch.device, precision: str | None) -> None:
        super().__init__(device, precision)
        self.target, self.declared_precision = target, target.substrate.precision
        self.namespace, self._function = self._load()
        self._schema = dataclasses.replace(target.substrate, precision=None)

    def _load(self) -> tuple[Mapping[str, Any], Callable[..., object]]:
        """Import the reference, and return its file's names and the function itself."""
        namespace = vars(load(self.target.path.parent, self.target.path, specialised=True))
        return namespace, namespace[self.target.substrate.reference]

    @functools.cached_property
    def _edges(self) -> DeclaredEdges:
        return DeclaredEdges(self.target, self._function, self._device)

    def variations(self, sizes: Sizes) -> Variations:
        """Only longer shapes, since the pool has the shorter ones that the schema calls for."""
        if (key := ("variations", str(sizes))) not in self.measured:
            self.measured[key] = Variations((), self._edges.long_shapes(sizes))
        variations: Variations = self.measured[key]
        return variations

    def invariants(self) -> list[Any]:
        is_bundled = self.target.location != str(self.target.path)
        return (
            [*_BUNDLED_INVARIANTS.get(self.target.substrate.name, ())] if is_bundled else super().invariants()
        )

    def enter(self, module: Any, request: CheckRequest) -> Callable[[], CandidateAdapter]:
        launcher, substrate = entry_point(module, request), self.target.substrate
        if request.weights:
            raise InputError(f"{self.target.id} is a substrate, whose weights are arguments and have no map")
        if request.candidate.function is None:
            launcher = self._built(launcher)
        dtypes = [each.dtype_in(self._precision or "float32") for each in substrate.tensors.values()]
        opened = OpenedCheck(self.target, None, 0, (), (), None, ())._replace(
            edge_values=self._edges.values.kinds, input_dtypes=dtypes
        )
        _require_arguments(launcher, list(substrate.tensors), list(substrate.options))
        return lambda: _Launcher(launcher, opened)

    def _built(self, model_class: Any) -> Callable[..., object]:
        """Build a `ModelNew` whose constructor takes nothing but the substrate's options."""
        options = self.target.options
        parameters = inspect.signature(model_class).parameters.values()
        names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if self.target.substrate.weights or not set(names) <= options.keys():
            raise NeedsProblemFile(
                f"only the file of {self.target.id} says how to build a ModelNew: give it as the reference,"
                " or name a checkout with --kernelbench DIR"
            )
        model = model_class(**{name: options[name] for name in names}).to(self._device)
        # An option that the constructor does not take may be an argument, such as a scalar factor.
        rest = [value for name, value in self.target.substrate.options.items() if name not in names]
        wanted = len(inspect.signature(model.forward).parameters) - len(self.target.substrate.tensors)
        return lambda *tensors, **_: model(*tensors, *(rest if wanted == len(rest) else ()))

    def draw(self, probe: Probe, adapter: CandidateAdapter) -> TaskCase:
        substrate = self.target.substrate
        probe = probe if substrate.backward else dataclasses.replace(probe, backward=False)
        cast = (
            probe
            if probe.dtype != "float32"
            else dataclasses.replace(probe, dtype=self._precision or "float32")
        )
        inputs = self._edges.drawn(cast)
        result = Flattened(self._function, self._device)
        # `_schema` omits the precision of the substrate's launcher, so that the allowance depends only on the
        # precision that the candidate uses.
        reference = Reference.on(result, self._schema, probe, inputs)
        return TaskCase(
            probe, reference, result, declared=True, upstream=len(inputs) - len(substrate.tensors)
        )

    def standard_probe(self, *, backward: bool) -> Probe:
        probe = in_direction(scale_probe(self.target), self.target.substrate, backward=backward)
        return dataclasses.replace(probe, backward=backward)


def _require_arguments(
    function: Callable[..., object], tensors: Sequence[str], options: Sequence[str]
) -> None:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*tensors, **dict.fromkeys(options))
    except TypeError as error:
        call = ", ".join([*tensors, *(f"{name}=..." for name in options)])
        raise TypeError(f"it must take ({call}): {error}") from None
