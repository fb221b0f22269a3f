"""Draw a varied call's arguments and make it, with the helpers that a generated test would use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kernelmut.worker import standalone as helpers
from kernelmut.workflows.pytest_audit.worker import Message

Outputs = list[torch.Tensor]
_UPSTREAM_SEED = 100
_MARGIN = 2**16
_ALLOCATING = ("empty", "zeros", "full", "clone")
_PLAIN = (type(None), int, str, torch.dtype, torch.device)


class CallOutputs(NamedTuple):
    parts: list[Outputs]
    """The outputs, and then any gradients."""
    upstream: list[Message | None]
    written: list[int]
    intact: list[int]
    """The tensors among the arguments that the forward pass leaves as they were."""
    rest: list[Any]
    """What else the forward pass gives: its result without the tensors, and other arguments that it wrote."""


def make_call(
    probe: Message,
    known: Message | None,
    change: Callable[[torch.Tensor], Any] = lambda x: x,
    spare: int = 0,
) -> CallOutputs:
    """`known` holds the upstream gradients and the written arguments, which the first run works out."""
    function = helpers.load(probe["module"], probe["name"])
    values = [value_of(each, change) for each in probe["arguments"]]
    args, kwargs = split_arguments(probe, values)
    before = [] if known else [x.detach().clone() if torch.is_tensor(x) else x for x in values]
    rest: list[Any] = []

    def forward() -> Any:
        rest.extend(_without_tensors(result := function(*args, **kwargs)))
        return result

    with helpers.autotuned_to(0), _Padded(spare):
        outputs = helpers.run(forward)
    if known:
        written, upstream, intact = known["written"], known["upstream"], known["intact"]
    else:
        # What a function leaves in an argument is its result only if it returns none.
        tensors = [at for at, x in enumerate(values) if torch.is_tensor(x)]
        intact = [at for at in tensors if values[at].equal(before[at])]
        written = [] if outputs else [at for at in tensors if at not in intact]
        upstream = [_upstream(probe, y, at) if y.requires_grad else None for at, y in enumerate(outputs)]
        upstream = upstream if any(upstream) else []
    parts = [[y.detach().to("cpu", copy=True) for y in (*outputs, *(values[at] for at in written))]]
    changed = [x for at, x in enumerate(values) if torch.is_tensor(x) and at not in (*intact, *written)]
    rest += [x.detach().to("cpu", copy=True) for x in changed]
    if upstream:
        dys = [each and value_of(each, change) for each in upstream]
        with helpers.autotuned_to(0), _Padded(spare):
            gradients = helpers.run(helpers.gradients(lambda *_, **__: outputs, *dys), *args, **kwargs)
        parts.append([y.detach().to("cpu", copy=True) for y in gradients])
    return CallOutputs(parts, upstream, written, intact, rest)


def _without_tensors(result: Any) -> list[Any]:
    """The keys and plain values of a result, flat. `...` stands for an object that cannot be compared."""
    if isinstance(result, dict):
        return [each for key in sorted(result) for each in (repr(key), *_without_tensors(result[key]))]
    if isinstance(result, list | tuple):
        return [each for item in result for each in _without_tensors(item)]
    if isinstance(result, torch.Tensor):
        return ["a tensor"]
    if isinstance(result, float):
        return [torch.tensor(result, dtype=torch.float64, device="cpu")]
    return [repr(result) if isinstance(result, _PLAIN) else ...]


def value_of(argument: Message, change: Callable[[torch.Tensor], Any] = lambda x: x) -> Any:
    if "shape" not in argument:
        if "items" in argument:
            return tuple(argument["items"])
        return getattr(torch, argument["type"]) if "type" in argument else argument["value"]
    kind, *bounds = argument["draw"]
    x = helpers.tensor(
        getattr(helpers, kind)(*bounds) if bounds else getattr(helpers, kind),
        argument["shape"],
        seed=argument["seed"],
        scale=argument["scale"],
        offset=argument["offset"],
        then=[getattr(helpers, step) for step in argument["then"]],
        dtype=getattr(torch, argument["dtype"]),
        strides=argument["strides"],
    )
    return change(x).requires_grad_(argument["requires_grad"])


def split_arguments(probe: Message, values: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    named = list(zip(probe["arguments"], values, strict=True))
    args = [value for argument, value in named if not argument["keyword"]]
    return args, {argument["name"]: value for argument, value in named if argument["keyword"]}


def _upstream(probe: Message, y: torch.Tensor, position: int) -> Message:
    strides = [2 * each for each in torch.empty(y.shape, device="meta").stride()] if probe["strided"] else []
    tensor = {"name": "dy", "shape": list(y.shape), "dtype": str(y.dtype).removeprefix("torch.")}
    values = {"draw": ["normal"], "seed": _UPSTREAM_SEED + position, "scale": 1.0, "offset": 0.0, "then": []}
    return tensor | values | {"strides": strides, "requires_grad": False}


class _Padded(helpers.EagerMode):
    """Each tensor that the launcher makes lies between margins, so that no stray access meets another's."""

    def __init__(self, byte: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._byte = byte

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x = func(*args, **(kwargs or {}))
        if (
            not any(word in func.__name__ for word in _ALLOCATING)
            or type(x) is not torch.Tensor
            or not x.numel()
        ):
            return x
        margin = _MARGIN * x.element_size()
        memory = torch.full(
            (x.untyped_storage().nbytes() + 2 * margin,), self._byte, dtype=torch.uint8, device=x.device
        )
        return x.new_empty(0).set_(memory.untyped_storage(), _MARGIN, x.shape, x.stride()).copy_(x)
