"""The handler of `DescribeInputJob`, which describes a failing probe's tensors as a script can make them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kernelmut.errors import InputError
from kernelmut.output.scripts.messages import DescribedInput, DescribeInputJob, ModelCall
from kernelmut.output.tests.pytest_cases import Call, Drawn, Dtype, Encoded, Given, OwnWeight
from kernelmut.output.tests.pytest_probes import drawn_tensors
from kernelmut.output.tests.pytest_values import tensor_statements
from kernelmut.output.tests.worker import elements_of
from kernelmut.runtime.jobs import WorkerConfig
from kernelmut.worker import standalone
from kernelmut.worker.dtypes import dtype_name
from kernelmut.worker.inputs import distinct_elements
from kernelmut.worker.low_bit import is_code
from kernelmut.worker.memory.arena import FILL_BYTES
from kernelmut.workflows.check.messages import OWN_WEIGHTS, TRANSPOSED
from kernelmut.workflows.check.worker import service
from kernelmut.workflows.check.worker.candidates import FunctionCandidate, ModuleCandidate
from kernelmut.workflows.check.worker.loaded_check import LoadedCheck
from kernelmut.workflows.check.worker.model_calls import ResizedProblem
from kernelmut.workflows.check.worker.model_task import ModelTask
from kernelmut.workflows.check.worker.task import TaskCase

_ALWAYS_LISTED = 24
"""A tensor of up to this many elements is listed, even if a seeded draw gives it."""
_MOST_LISTED_FLOATS, _MOST_LISTED_INTEGERS = 128, 512
_MOST_ENCODED_BYTES = 2**17


def describe(job: DescribeInputJob, config: WorkerConfig) -> Iterator[DescribedInput | InputError]:
    """Describe a probe's input. An `InputError` says why no script can make it."""
    loaded = service.service_of(config).loaded
    assert loaded is not None
    try:
        yield _described(job, loaded)
    except InputError as error:
        yield error


def _described(job: DescribeInputJob, loaded: LoadedCheck) -> DescribedInput:
    task, probe = loaded.task, job.probe
    if task.is_random:
        raise InputError("the reference draws random numbers")
    case = loaded.case(probe, keep=False)
    is_discrete = any(is_code(y.dtype) for y in case.reference.in_working_dtype())
    schema, inputs = case.reference.substrate, case.reference.inputs
    names = list(schema.tensors_for(backward=probe.backward and case.declared))
    own = names[: len(names) - case.upstream]
    wanted = schema.backward.of if schema.backward else [name for name in own if schema.tensors[name].is_real]
    wanted = () if not probe.backward else wanted if job.gradient is None else [wanted[job.gradient]]
    declared = dataclasses.replace(probe, backward=probe.backward and bool(task.target.substrate.backward))
    recipes = list(drawn_tensors(task.target, declared, {}).values())

    def drawn(at: int, name: str | None = None) -> Drawn:
        name, tensor = name or (names[at] if at < len(own) else "dy"), schema.tensors.get(names[at])
        found = _drawn(inputs[at].detach(), name, recipes, is_listed=bool(tensor and tensor.upto))
        return dataclasses.replace(found, requires_grad=names[at] in wanted, padding=FILL_BYTES[job.memory])

    upstream = list(map(drawn, range(len(own), len(names))))
    if not isinstance(task, ModelTask):
        tensors = {name: drawn(at) for at, name in enumerate(own)}
        return DescribedInput(tensors, upstream, is_discrete, None)
    count = case.structure.tensors
    # An input's name is like `input 1 (x)`, where `forward` has plain parameters.
    given = [drawn(at, names[at].rpartition("(")[2]) for at in range(count)]
    state = [
        OwnWeight(names[at], names[at] in wanted)
        if _are_same(inputs[at], task.state[at - count]) and names[at] in task.module_state.model.state_dict()
        else drawn(at)
        for at in range(count, len(own))
    ]
    return DescribedInput(
        dict(zip(own, given, strict=False)), upstream, is_discrete, _model(loaded, case, given, state)
    )


def _model(
    loaded: LoadedCheck, case: TaskCase, inputs: Sequence[Any], state: Sequence[Drawn | OwnWeight]
) -> ModelCall:
    task, adapter, options = loaded.task, loaded.adapter, case.probe.options
    assert isinstance(task, ModelTask)
    args = standalone.mapped(_plain, case.structure.filled(inputs))
    # A model that returns a result may overwrite its first input as a side effect.
    first = 0 if case.result.outline == "None" else 1
    written = [inputs[at] for at in case.writable if first <= at < len(inputs) and not case.probe.backward]
    call = Call(args, {}, [at for at, each in enumerate(args) if any(each is x for x in written)])
    problem = ResizedProblem(loaded.request.reference.path, dict(loaded.request.resized))
    init = standalone.mapped(_plain, problem.init_arguments())
    changed = [at for at, each in enumerate(state) if isinstance(each, Drawn) or each.requires_grad]
    weights = {task.module_state.slots[at].name: state[at] for at in changed}
    if isinstance(adapter, FunctionCandidate):
        return ModelCall(init, call, weights, None, [state[at] for at in adapter.given])
    assert isinstance(adapter, ModuleCandidate)
    own = {}
    for at, pair in sorted(adapter.pairs.items(), key=lambda item: item[1].theirs):
        slot = adapter.module_state.slots[at]
        if pair.theirs in changed if pair.equal else not options.get(OWN_WEIGHTS):
            is_square = slot.tensor.dim() == 2 and len(set(slot.tensor.shape)) == 1
            is_flipped = bool(options.get(TRANSPOSED)) and is_square and not pair.equal
            own[slot.name + ".T" * (pair.transposed != is_flipped)] = state[pair.theirs]
    return ModelCall(init, call, weights, own, ())


def _plain(value: object) -> object:
    if isinstance(value, torch.dtype):
        return Dtype(dtype_name(value))
    if isinstance(value, torch.Size):
        return tuple(value)
    if isinstance(value, torch.Tensor):
        return _drawn(value, "argument", ())
    if value is None or type(value) in (bool, int, float, str, Drawn):
        return value
    raise InputError(f"an argument is a {type(value).__name__}, which cannot be written out")


def _drawn(x: torch.Tensor, name: str, recipes: Sequence[Drawn], *, is_listed: bool = False) -> Drawn:
    """The most readable way to make a tensor: a constant, its elements, a seeded draw, or its bytes."""
    if x.is_complex():
        raise InputError("its input is complex")
    strides = None if x.is_contiguous() else x.stride()
    form: dict[str, Any] = {"dtype": dtype_name(x.dtype), "strides": strides, "name": name}
    shape, distinct = list(x.shape), distinct_elements(x).contiguous()
    if is_listed or distinct.numel() <= _ALWAYS_LISTED:
        return Drawn(shape, Given(elements_of(x)), **form)
    ordered = sorted(recipes, key=lambda each: each.name != name)
    alike = [dataclasses.replace(each, **form) for each in ordered if list(each.shape) == shape]
    for guess in [Drawn(shape, float(distinct.flatten()[0]), **form), *alike]:
        if _are_same(_made(guess), x):
            return guess
    if distinct.numel() <= (_MOST_LISTED_FLOATS if x.is_floating_point() else _MOST_LISTED_INTEGERS):
        return Drawn(shape, Given(elements_of(x)), **form)
    if distinct.nbytes <= _MOST_ENCODED_BYTES:
        return Drawn(shape, Encoded(distinct.flatten().cpu().view(torch.uint8).numpy().tobytes()), **form)
    if alike and x.is_floating_point():
        # A large tensor was drawn on the GPU. Other numbers of its kind will do, if the script still fails.
        return alike[0]
    raise InputError(f"{name} has {x.numel():,} elements, which no short draw gives")


def _made(drawn: Drawn) -> torch.Tensor:
    """The tensor that a script's own code makes from this recipe."""
    names = dict(vars(standalone))
    exec(tensor_statements(drawn), names)
    made: torch.Tensor = names["x"]
    return made


def _are_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return torch.equal(*(x.cpu().contiguous().flatten().view(torch.uint8) for x in (a, b)))
