"""Draw a varied call's arguments and make it, with the helpers that a generated test would use."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kernelmut.worker import standalone as helpers
from kernelmut.worker.dtypes import dtype_name
from kernelmut.worker.low_bit import computable
from kernelmut.workflows.pytest_audit import nesting
from kernelmut.workflows.pytest_audit.messages import Argument, CallEffects, ReferenceImport, VariedCall
from kernelmut.workflows.pytest_audit.worker.unwritten import Masks, Prefilled

Outputs = list[torch.Tensor]
_UPSTREAM_SEED = 100
_PLAIN = (type(None), int, str, torch.dtype, torch.device)


class CallOutputs(NamedTuple):
    """What a varied call gave: its outputs and gradients, and the arguments that it wrote to."""

    parts: list[Outputs]
    """The outputs, and then any gradients."""
    upstream: list[Argument | None]
    written: list[int]
    intact: list[int]
    """The tensors among the arguments that the forward pass leaves as they were."""
    rest: list[Any]
    """The forward pass's other results: its values that are not tensors, and other arguments it changed."""
    unwritten: Masks
    """The elements that the original leaves uninitialised, once they are known. They are 0 in `parts`."""

    @property
    def effects(self) -> CallEffects:
        return CallEffects(upstream=self.upstream, written=self.written, intact=self.intact)


def make_call(
    probe: VariedCall,
    known: CallEffects | None,
    change: Callable[[torch.Tensor], Any] = lambda x: x,
    spare: int = 0,
    launches: Sequence[set[int]] = (),
    with_ones: bool = False,
) -> CallOutputs:
    """Draw a call's arguments and make the call. `known` holds the effects from its first run, if any.

    `launches` grows during the call, by the addresses of the storages that each kernel is given.
    `with_ones` fills uninitialised tensors with ones.
    """
    values = [value_of(each, change) for each in probe["arguments"]]
    args, kwargs = split_arguments(probe, values)
    if method := probe.get("method"):
        cls = helpers.load(probe["module"], probe["name"].rpartition(".")[0])
        function = helpers.method(cls, method, **_with_role("init", probe, values))
        kwargs["state"] = _with_role("state", probe, values)
    else:
        function = helpers.load(probe["module"], probe["name"])
    before = [] if known else [x.detach().clone() if torch.is_tensor(x) else x for x in values]
    rest: list[Any] = []
    given = _tensors_in((args, kwargs))

    def forward() -> Any:
        rest.extend(_without_tensors(result := function(*args, **kwargs)))
        return result

    def run(function: Callable[..., Any], *args: Any) -> Outputs:
        with helpers.autotuned_to(0), helpers.uncompiled(), Prefilled(spare, with_ones=with_ones):
            return helpers.outputs(function(*args))

    outputs = run(forward)
    if known:
        written, upstream, intact = known["written"], known["upstream"], known["intact"]
    else:
        # Changed arguments count as the result only if the function returns no tensor.
        tensors = [at for at, x in enumerate(values) if torch.is_tensor(x)]
        intact = [at for at in tensors if computable(values[at]).equal(computable(before[at]))]
        passed = [at for at in tensors if "role" not in probe["arguments"][at]]
        written = [] if outputs else _results([at for at in passed if at not in intact], values, launches)
        upstream = [_upstream(probe, y, at) if y.requires_grad else None for at, y in enumerate(outputs)]
        upstream = upstream if any(upstream) else []
    parts = [[y.detach().to("cpu", copy=True) for y in (*outputs, *(values[at] for at in written))]]
    changed = [x for at, x in enumerate(values) if torch.is_tensor(x) and at not in (*intact, *written)]
    # A call may also put new tensors into a container that it was given.
    changed += [x for x in _tensors_in((args, kwargs)) if not any(x is each for each in given)]
    rest += [x.detach().to("cpu", copy=True) for x in changed]
    if upstream:
        dys = [value_of(each, change) if each else None for each in upstream]
        try:
            gradients = run(helpers.gradients(lambda *_, **__: outputs, *dys), *given)
        except NotImplementedError:
            if known:
                raise
            upstream = []  # The operator has no backward pass, so its values are all that it gives.
        else:
            parts.append([y.detach().to("cpu", copy=True) for y in gradients])
    return CallOutputs(parts, upstream, written, intact, rest, {})


def _results(changed: list[int], values: list[Any], launches: Sequence[set[int]]) -> list[int]:
    """The changed arguments that are results, and not workspaces.

    A workspace passes from one kernel to the next, which writes another argument. What it holds may depend
    on a tile size, so a difference there is no fault.
    """
    addresses = {at: values[at].untyped_storage().data_ptr() for at in changed}
    uses = {at: [n for n, given in enumerate(launches) if addresses[at] in given] for at in changed}
    firsts = {each[0] for each in uses.values() if each}
    return [at for at in changed if not firsts.intersection(uses[at][1:])]


def _without_tensors(result: Any) -> list[Any]:
    """Flatten a result into its keys and plain values. An object that cannot be compared becomes `...`."""
    if dataclasses.is_dataclass(result):
        result = [getattr(result, each.name) for each in dataclasses.fields(result)]
    if isinstance(result, Mapping):
        return [each for key in sorted(result) for each in (repr(key), *_without_tensors(result[key]))]
    if isinstance(result, list | tuple):
        return [each for item in result for each in _without_tensors(item)]
    if isinstance(result, torch.Tensor):
        return ["a tensor"]
    if isinstance(result, float):
        return [torch.tensor(result, dtype=torch.float64, device="cpu")]
    return [repr(result) if isinstance(result, _PLAIN) else ...]


def value_of(argument: Argument, change: Callable[[torch.Tensor], Any] = lambda x: x) -> Any:
    """The value of one argument, newly drawn if it is a tensor."""
    if "shape" not in argument:
        if "items" in argument:
            return (list if argument.get("is_list") else tuple)(argument["items"])
        if "constant" in argument:
            return helpers.load(*argument["constant"])
        if "device" in argument:
            return torch.empty(0, device=helpers.DEVICE).device
        return getattr(torch, argument["type"]) if "type" in argument else copy.copy(argument["value"])
    kind, *bounds = argument["draw"]
    if kind == "wide integers":
        draw = helpers.in_int64(helpers.integers(*bounds))
    else:
        draw = getattr(helpers, kind)(*bounds) if bounds else getattr(helpers, kind)
    x = helpers.tensor(
        draw,
        argument["shape"],
        seed=argument["seed"],
        scale=argument["scale"],
        offset=argument["offset"],
        then=[getattr(helpers, step) for step in argument["then"]],
        dtype=getattr(torch, argument["dtype"]),
        strides=argument["strides"],
    )
    # A change writes to the tensor, so it gets each broadcast axis only once.
    distinct = x[tuple(slice(None if stride else 1) for stride in x.stride())]
    return change(distinct).expand(x.shape).detach().requires_grad_(argument["requires_grad"])


def split_arguments(probe: VariedCall, values: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """A call's values as positional and keyword arguments, without those of a method's object."""
    return nesting.split(nesting.assembled(probe["arguments"], values, _built))


def _with_role(role: str, probe: VariedCall, values: list[Any]) -> Mapping[str, Any]:
    return nesting.by_name(nesting.assembled(probe["arguments"], values, _built, role))


def _built(cls: ReferenceImport, fields: dict[str, Any]) -> Any:
    return helpers.load(cls["module"], cls["name"])(**fields)


def _tensors_in(value: Any) -> Outputs:
    members: list[Any] = []
    helpers.mapped_within(members.append, value)
    return list(filter(torch.is_tensor, members))


def _upstream(probe: VariedCall, y: torch.Tensor, position: int) -> Argument:
    strides = [2 * each for each in torch.empty(y.shape, device="meta").stride()] if probe["strided"] else []
    return Argument(
        name="dy",
        shape=list(y.shape),
        dtype=dtype_name(y.dtype),
        draw=["normal"],
        seed=_UPSTREAM_SEED + position,
        scale=1.0,
        offset=0.0,
        then=[],
        strides=strides,
        requires_grad=False,
    )
