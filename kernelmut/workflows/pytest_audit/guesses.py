"""Guess a value for each optional argument that every test leaves None.

A guess may be wrong. So `worker/guesses.py` checks a guessed tensor against what the original does with it,
and a call with a guess is never compared with a reference.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, cast

from kernelmut.workflows.pytest_audit import related
from kernelmut.workflows.pytest_audit.dimensions import is_real, is_state, main_tensor
from kernelmut.workflows.pytest_audit.gates import partly_written
from kernelmut.workflows.pytest_audit.messages import Argument, CallGate, RecordedCall, title_of
from kernelmut.workflows.pytest_audit.options import with_argument
from kernelmut.workflows.pytest_audit.other_values import Attempts, in_place_of
from kernelmut.workflows.pytest_audit.signatures import parameters_of
from kernelmut.workflows.pytest_audit.variation import CallSetting, EntryFunction

_OFFSETS = re.compile(r"cu_?seq_?lens?|(seq_)?offsets")
_FLOATS = re.compile(r"(\w+_)?(bias|weight|residual|states?|gate)|[zD]|g[kv]?|h0")
"""Matches the names that stand for a tensor of floats even with no annotation."""
_INTEGERS = re.compile(r"idx|ind(ex|ices|ptr)|ids|len|offs|mask|table|loc|slot|pos|num|^(has|is|cu)_")
_SEQUENCES, _MOST_SHAPES, _FACTOR = 3, 6, 0.75
_SIZES_AND_TYPES = ("shape", "value", "items", "dtype", "type", "constant")


class Omitted(NamedTuple):
    """An argument that is None in a call: its position, and the kind of value to guess for it."""

    call: RecordedCall
    at: int
    kind: Literal["offsets", "floats", "number"]


def never_given(call: RecordedCall, calls: Sequence[RecordedCall]) -> list[Omitted]:
    """The arguments that are None in all these calls of a function, and whose kind is known."""
    alike = [each for other in calls if title_of(other) == title_of(call) for each in other["arguments"]]
    given = {each["name"] for each in alike if each.get("value", ...) is not None}
    parameters, found = parameters_of(call), []
    for at, each in enumerate(call["arguments"]):
        if (name := each["name"]) in given or name not in parameters or {"role", "path"} & each.keys():
            continue
        types = set(re.findall(r"\w+", parameters[name].annotation)) - {"torch", "typing", "Optional", "None"}
        if _OFFSETS.fullmatch(name):
            found.append(Omitted(call, at, "offsets"))
        elif types == {"float"}:
            found.append(Omitted(call, at, "number"))
        elif types <= {"Tensor", "FloatTensor"} and (types or _FLOATS.fullmatch(name)):
            found += [] if _INTEGERS.search(name) else [Omitted(call, at, "floats")]
    return found if is_real(main_tensor(call)) else []


def with_a_guess(omitted: Omitted, tokens: int) -> Attempts:
    """The call with each guess for one argument. Packed sequences get `tokens` in all."""
    call, at, kind = omitted
    guess, main = in_place_of(call["arguments"][at]) | {"guessed": True}, main_tensor(call)
    if kind == "number":
        return [with_argument(call, at, guess | {"value": _FACTOR})]
    if kind == "offsets":
        return list(_packed(call, at, guess, tokens))
    guess |= Argument(dtype=main["dtype"], requires_grad=main["requires_grad"])
    guess |= Argument(low=-1.0, high=1.0, normalised=False, holds_data=True)
    return [with_argument(call, at, guess | {"shape": shape}) for shape in _shapes(call, guess["name"])]


def at_setting(entry: EntryFunction, setting: CallSetting, call: RecordedCall) -> RecordedCall:
    """One of a function's recorded calls, with the sizes and the dtype of a setting."""
    arguments = [
        each | cast(Argument, {k: v for k, v in new.items() if k in _SIZES_AND_TYPES})
        for each, new in zip(call["arguments"], entry.arguments(setting), strict=True)
    ]
    return {**call, "arguments": arguments}


def is_sound(gate: CallGate) -> bool:
    """Whether a call's results are whole, and all stable: a backward pass too stays within its tensors."""
    wanted = {"values", *["gradient"] * bool(gate.get("upstream"))}
    return gate["parts"].keys() == wanted and not partly_written(gate)


def _shapes(call: RecordedCall, name: str) -> list[list[int]]:
    """The likely shapes of an optional tensor. The largest is first, since it is the least likely overrun."""
    main = main_tensor(call)["shape"]
    others = [each["shape"] for each in call["arguments"] if is_real(each)]
    shapes = [main, main[-1:], *others, main[-2:-1], main[:-1]]
    if is_state(name):
        # A state may pair the features of keys with those of values.
        state = [*main[:1], *main[2:]]
        shapes = [state, *([*state, each[-1]] for each in others if len(each) == len(main) > 2), *shapes]
    distinct = list(dict.fromkeys(tuple(each) for each in shapes if each))[:_MOST_SHAPES]
    return sorted(map(list, distinct), key=math.prod, reverse=True)


def _packed(call: RecordedCall, at: int, guess: Argument, tokens: int) -> Iterator[RecordedCall]:
    """A call on tensors of shape [batch, time, ...], as one on a batch of 1 that holds several sequences.

    A tensor that has the batch axis and no time axis, such as a state, gets a row for each sequence.
    """
    leading = main_tensor(call)["shape"][:2]
    if len(main_tensor(call)["shape"]) < 3 or related.kinds_of(call):
        return
    arguments, over, follows = [], list[Any](), list[Any]()
    for each in call["arguments"]:
        shape = each.get("shape", [])
        if shape[:2] == leading:
            over.append([[[each["name"], 1]], 0])
            each = each | {"shape": [1, tokens, *shape[2:]]}
        elif len(shape) > 1 and shape[0] == leading[0]:
            follows.append([[[each["name"], 0]], 1])
            each = each | {"shape": [_SEQUENCES, *shape[1:]]}
        arguments.append(each)
    is_long = "LongTensor" in parameters_of(call)[guess["name"]].annotation
    arguments[at] = guess | Argument(
        related="offsets",
        shape=[_SEQUENCES + 1],
        dtype="int64" if is_long else "int32",
        requires_grad=False,
        low=0,
        high=tokens,
    )
    role = {"kind": "offsets", "relation": ["offsets", tokens, 1], "over": over, "follows": [follows]}
    yield {**call, "arguments": arguments, "roles": {guess["name"]: role}}
