"""A schema whose functions lie in the user's own files, such as one that `init` wrote, as a `Task`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from kernelmut.errors import InputError
from kernelmut.spec.probes.pool import INITIAL, probe_of, scale_probe
from kernelmut.spec.probes.recipe import ARGUMENT_EDGES, Probe, Values
from kernelmut.spec.probes.shapes import broad_sizes
from kernelmut.spec.targets.target import Target
from kernelmut.substrate import Option, Substrate
from kernelmut.substrate.calls import builds_a_module, construction_of
from kernelmut.support.words import some_of
from kernelmut.worker.programs.user_calls import Callee, call_as_declared
from kernelmut.worker.programs.user_modules import UserModules
from kernelmut.worker.torch_compat.cuda_emulation import emulate_cuda
from kernelmut.workflows.check.messages import SKIP_WEIGHTS, CheckRequest
from kernelmut.workflows.check.results import Finding, FindingKind, Gap
from kernelmut.workflows.check.worker.argument_edges import (
    ArgumentEdges,
    Edits,
    edited,
    names_an_edge_argument,
)
from kernelmut.workflows.check.worker.outputs import WithState
from kernelmut.workflows.check.worker.task import CandidateAdapter, SubstrateTask, TaskCase

_EDIT = "argument "
"""Starts the name of an option that replaces the call's argument at a position, or with a keyword."""


class ProjectTask(SubstrateTask):
    """A schema for other files. Its reference and the candidate are both called as its `call` says."""

    def _load(self) -> tuple[Mapping[str, Any], Callable[..., object]]:
        project, device = self.target.project, self._device
        assert project is not None and project.reference is not None
        files = {path: path for path in project.reference_names}
        modules = UserModules(project.roots, files, lambda _: None)

        @contextlib.contextmanager
        def context() -> Iterator[None]:
            with modules.active(), emulate_cuda(device, set(map(str, files))):
                yield

        with context():
            callee = modules.callee(project.reference)
        # The candidate imports its own copy of the project, so that it cannot change the reference's.
        modules.forget_shared()
        self._unvaried = context()(_unvaried_weights)(callee, self.target, device)
        self._callee, self._context = callee, context
        return {}, context()(_as_declared(callee, self.target.substrate, is_reference=True))

    def draw(self, probe: Probe, adapter: CandidateAdapter) -> TaskCase:
        case = super().draw(probe, adapter)
        if probe.edge not in ARGUMENT_EDGES:
            return case
        edits = self._argument_edges(case).edits(probe.edge)
        options = {**case.reference.options, **_as_options(edits)}
        return case._replace(reference=dataclasses.replace(case.reference, options=options))

    def _argument_edges(self, case: TaskCase) -> ArgumentEdges:
        inputs, options = case.reference.inputs[: len(self.target.substrate.tensors)], case.reference.options
        echo = self._callee._replace(function=lambda *args, **kwargs: (args, kwargs))
        with self._context():
            called: Any = call_as_declared(echo, self.target.substrate, inputs, options, is_reference=True)
        return ArgumentEdges(
            self._callee.function,
            called.returned,
            lambda edits: self._function(*inputs, **options, **_as_options(edits)),
        )

    def _argument_kinds(self, adapter: CandidateAdapter) -> list[str]:
        """The kinds of edge value that some integer argument takes."""
        if self._callee.owner or builds_a_module(self.target.substrate.call_text):
            return []
        if not names_an_edge_argument(self._callee.function):
            return []
        if (key := "argument edges") not in self.measured:
            probe = probe_of(self.target, broad_sizes(self.target), Values("normal"), INITIAL)
            edges = self._argument_edges(self.draw(probe, adapter))
            self.measured[key] = [kind for kind in ARGUMENT_EDGES if edges.edits(kind)]
        return list(self.measured[key])

    def enter(self, module: Any, request: CheckRequest) -> Callable[[], CandidateAdapter]:
        if request.weights:
            raise InputError(f"{self.target.path} pairs the weights itself, in `launcher_weights`")
        name, substrate = request.candidate.function or "ModelNew", self.target.substrate
        try:
            callee = Callee.named(module, name)
        except AttributeError:
            raise LookupError(f"it does not define {name}") from None
        launcher = _as_declared(callee, substrate, is_reference=False)
        holder = type("Module", (), {"launcher": staticmethod(launcher)})
        candidate = request.candidate._replace(function="launcher")
        adapted = super().enter(holder, dataclasses.replace(request, candidate=candidate))
        assert self.target.project is not None
        is_its_launcher = self.target.project.launcher[:2] == (request.candidate.path, name)
        gaps = list(_gaps(self.target)) if is_its_launcher else []
        if self._unvaried:
            gaps.append(Gap(f"no other values of {some_of(self._unvaried)} were tried", SKIP_WEIGHTS))

        def adapter() -> CandidateAdapter:
            found = adapted()
            found.opened = found.opened._replace(
                findings=[*found.opened.findings, *_findings(self.target)],
                gaps=[*found.opened.gaps, *gaps],
                edge_values=[*found.opened.edge_values, *self._argument_kinds(found)],
            )
            return found

        return adapter


def _as_declared(callee: Callee, substrate: Substrate, *, is_reference: bool) -> Callable[..., object]:
    def function(*tensors: torch.Tensor, **options: Option) -> WithState:
        places = ((key.removeprefix(_EDIT), value) for key, value in options.items() if key.startswith(_EDIT))
        edits = {int(at) if at.isdigit() else at: int(value or 0) for at, value in places}
        own = callee._replace(function=edited(callee.function, edits)) if edits else callee
        return WithState(*call_as_declared(own, substrate, tensors, options, is_reference=is_reference))

    return function


def _as_options(edits: Edits) -> dict[str, Option]:
    return {f"{_EDIT}{place}": value for place, value in edits.items()}


def _unvaried_weights(reference: Callee, target: Target, device: torch.device) -> list[str]:
    """The parameters of the reference's module that no tensor of the schema stands for."""
    substrate = target.substrate
    names = {**target.options, **scale_probe(target).sizes}
    dtype, make = functools.partial(getattr, torch), functools.partial(reference.argument, device)
    try:
        construction = construction_of(substrate.call_text, names, dtype, make)
    except ValueError:
        # The constructor takes tensors of the schema, and its parameters vary with those.
        return []
    module = reference.built(construction, device) if construction else None
    parameters = module.named_parameters() if isinstance(module, torch.nn.Module) else ()
    return [name for name, _ in parameters if name not in substrate.reference_weights]


def _findings(target: Target) -> Iterator[Finding]:
    substrate = target.substrate
    fixed = [
        f"{name}.shape[{axis}] = {size}"
        for name, tensor in substrate.tensors.items()
        for axis, size in enumerate(tensor.shape)
        if str(size).isdigit() and int(size) > 1
    ]
    for name, dim in substrate.dims.items():
        limits = {"a power of two": dim.power_of_two, f"a multiple of {dim.multiple_of}": dim.multiple_of > 1}
        limits |= {
            f"at least {dim.minimum}": dim.minimum > dim.multiple_of,
            f"at most {dim.maximum}": bool(dim.maximum),
        }
        if applying := [words for words, applies in limits.items() if applies]:
            yield Finding(FindingKind.HELD_FIXED, f"{name} was always {' and '.join(applying)}")
    numbers = {name: each for name, each in substrate.options.items() if type(each) is int and each > 2}
    fixed += [f"{name} = {each}" for name, each in numbers.items() if name not in substrate.dims]
    if fixed:
        yield Finding(FindingKind.HELD_FIXED, f"{target.path} keeps {some_of(fixed)}")
    if kept := [name for name, each in substrate.tensors.items() if each.generator == f"example_{name}"]:
        message = f"{target.path} keeps the example's values of {some_of(kept)}, whose role is unknown"
        yield Finding(FindingKind.HELD_FIXED, message)
    if saved := [name for name, each in substrate.tensors.items() if each.generator == f"saved_{name}"]:
        message = f"only the example's own values of {some_of(saved)} were tried, since kernel and reference"
        yield Finding(FindingKind.HELD_FIXED, f"{message} were not seen to agree on those or on random ones")
    if wide := [name for name, each in substrate.tensors.items() if each.dtype == "float64"]:
        message = f"results are judged at the precision of float32, despite the float64 of {some_of(wide)}"
        yield Finding(FindingKind.ALLOWED, message)
    if substrate.overwrites:
        yield Finding(FindingKind.ALLOWED, f"{target.path} lets it overwrite {some_of(substrate.overwrites)}")


def _gaps(target: Target) -> Iterator[Gap]:
    """The inputs that an inferred schema leaves out because its launcher was wrong on them."""
    for where, what in target.substrate.wrong_on.items():
        yield Gap(
            f"{target.path} leaves out {where}, on which the kernel was wrong ({what}). If the kernel is not"
            " meant for that input, remove the entry from `wrong_on`, and give the file as the reference"
        )
