"""Bring each witness back towards the suite's own call, so that it changes only what its fault needs.

A varied call changes sizes, values and options all at once. Each change is undone in turn, and stays undone
if the original accepts the call and the mutant is still wrong on it.
"""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from kernelmut.support import hashing
from kernelmut.workflows.pytest_audit.gates import GateStore, partly_written
from kernelmut.workflows.pytest_audit.journal import Journal
from kernelmut.workflows.pytest_audit.messages import (
    Argument,
    RecordedCall,
    SearchRecord,
    VariedCall,
    key_of,
    title_of,
)
from kernelmut.workflows.pytest_audit.probes import CallProbe
from kernelmut.workflows.pytest_audit.search import search
from kernelmut.workflows.pytest_audit.sites import MutantSite, Reach
from kernelmut.workflows.pytest_audit.variation import Budget, strides_in_order, to_three_digits
from kernelmut.workflows.pytest_audit.workers import PytestWorkers, WorkerSlot

_Undoing = Callable[[VariedCall], VariedCall]
_Record = TypeVar("_Record", Argument, VariedCall)
_ORDINARY_PEAK = (0.5, 6.0)
"""The range of largest magnitudes in which a recorded tensor is taken for a standard normal draw."""


@dataclass
class _Reduction:
    """One witness, the recorded call that it is brought back to, and the steps that are yet to be tried."""

    site: MutantSite
    record: SearchRecord
    recorded: RecordedCall
    steps: list[_Undoing]

    def next_call(self, budget: Budget) -> VariedCall | None:
        while self.steps:
            call = self.steps.pop(0)(self.record["call"])
            shapes = [each["shape"] for each in call["arguments"] if "shape" in each]
            is_new_size = shapes != [e["shape"] for e in self.record["call"]["arguments"] if "shape" in e]
            is_large = any(math.prod(s) > budget.elements or math.prod(s[:-1]) > budget.rows for s in shapes)
            # A test in bfloat16 is skipped on the interpreter, and so would kill nothing there.
            needs_gpu = "bfloat16" not in budget.dtypes and "bfloat16" in _dtypes(call) - _dtypes(
                self.record["call"]
            )
            if call != self.record["call"] and not (needs_gpu or (is_new_size and is_large)):
                return _keyed(call, "reduced")
        return None


def reduce_witnesses(
    workers: PytestWorkers,
    journal: Journal,
    store: GateStore,
    sites: Sequence[MutantSite],
    calls: Sequence[RecordedCall],
    budget: Budget,
    seconds: float,
) -> None:
    """Replace these mutants' witnesses in the journal with reduced ones, for about `seconds` at most."""
    end, waiting, store.advance = time.monotonic() + seconds, list[_Reduction](), lambda: None
    for site in sites:
        record: SearchRecord | None = journal.get("search", site.edit.id)
        if not record or record["outcome"] != "witnessed" or "changed" in record:
            continue
        # Each further crash would cost a worker, and each hang its time limit.
        if record["finding"]["part"] != "crash" and (recorded := _nearest(record["call"], calls)):
            waiting.append(_Reduction(site, record, recorded, steps_towards(record["call"], recorded)))
    probes: dict[tuple[str, bool], CallProbe | None] = {}

    def measure(slot: WorkerSlot, job: tuple[VariedCall, bool]) -> CallProbe | None:
        call, by_reference = job
        plain = _ordinary(call)
        batch = [call] if plain == call else [_keyed(plain, call["key"]), call]
        is_late = time.monotonic() > end
        gates = [] if is_late else store.measure(slot, batch, by_reference=by_reference).get("gates", [])
        gate = gates[-1] if len(gates) == len(batch) else None
        is_valid = gate and gate["by_reference"] == by_reference and not gate["disagrees"]
        return CallProbe(call, gate, Reach.of(gate)) if gate and is_valid else None

    def attempt(slot: WorkerSlot, job: tuple[_Reduction, CallProbe]) -> None:
        each, probe = job
        if time.monotonic() <= end and partly_written(probe.gate) <= partly_written(each.record["gate"]):
            found = search(slot, each.site, [[probe]])
            slot.finish_mutant()
            if found["outcome"] == "witnessed" and found["finding"]["part"] == each.record["finding"]["part"]:
                each.record = found | {"tried": each.record["tried"]}
                journal.put("search", each.site.edit.id, each.record)

    while waiting and time.monotonic() < end:
        trials = []
        for each in waiting:
            if call := each.next_call(budget):
                trials.append((each, call, (call["key"], each.record["gate"]["by_reference"])))
            else:
                changed = differences(each.record["call"], each.recorded)
                journal.put("search", each.site.edit.id, each.record | {"changed": changed})
        if new := {key: (call, key[1]) for _, call, key in trials if key not in probes}:
            probes |= zip(new, workers.map(measure, list(new.values())), strict=True)
        workers.map(attempt, [(each, probe) for each, _, key in trials if (probe := probes[key])])
        waiting = [each for each, _, _ in trials]


def steps_towards(call: VariedCall, recorded: RecordedCall) -> list[_Undoing]:
    """The ways to undo a call's changes, in the order to try them. One that undoes many comes first."""
    places = range(len(call["arguments"]))
    singly: list[_Undoing] = [functools.partial(_with_dtypes, recorded=recorded), _unstrided]
    singly += [functools.partial(_with_argument, recorded=recorded, at=at) for at in places]

    def together(call: VariedCall) -> VariedCall:
        for step in singly:
            call = step(call)
        return call

    # Related integers were drawn for these sizes, and the suite's own were not kept.
    if any("related" in each for each in call["arguments"]):
        return [together, *singly]
    pairs = _size_pairs(call, recorded)
    groups = [pairs, *([pair] for pair in pairs if call.get("resizable", True) and len(pairs) > 1)]
    resizings = [functools.partial(_resized, recorded=recorded, pairs=own) for own in groups]
    # The suite's own sizes come first, since their binaries are compiled already.
    return [resizings[0], together, *singly, *resizings[1:]]


def differences(call: VariedCall, recorded: RecordedCall) -> list[str]:
    """What a call changes: `shape`, `dtype`, `layout`, and the names of arguments with other values."""
    found = ["shape"] * bool(_size_pairs(call, recorded))
    found += ["dtype"] * (_with_dtypes(call, recorded) != call) + ["layout"] * call["strided"]
    arguments = enumerate(call["arguments"])
    return found + [each["name"] for at, each in arguments if _with_argument(call, recorded, at) != call]


def _nearest(call: VariedCall, calls: Sequence[RecordedCall]) -> RecordedCall | None:
    """The recorded call of the same form that differs least from this one, and then is smallest."""

    def form(call: RecordedCall) -> object:
        # Integers were drawn for their dtype's range, so that dtype cannot change.
        integers = [e["dtype"] for e in call["arguments"] if "int" in e.get("dtype", "")]
        arguments = [
            (key_of(e), "shape" in e, "items" in e, len(e.get("shape", e.get("items", ()))), e.get("related"))
            for e in call["arguments"]
        ]
        return title_of(call), integers, arguments

    def distance(recorded: RecordedCall) -> tuple[int, int]:
        elements = sum(math.prod(each.get("shape", ())) for each in recorded["arguments"])
        return len(differences(call, recorded)), elements

    return min((each for each in calls if form(each) == form(call)), key=distance, default=None)


def _size_pairs(call: VariedCall, recorded: RecordedCall) -> list[tuple[int, int]]:
    """Each changed size of an axis, with the size that the suite gave it."""
    shapes = (zip(a.get("shape", ()), b.get("shape", ()), strict=True) for a, b in _paired(call, recorded))
    return list(dict.fromkeys(pair for axes in shapes for pair in axes if pair[0] != pair[1]))


def _dtypes(call: VariedCall) -> set[str | None]:
    return {each.get("dtype") for each in call["arguments"]}


def _paired(call: VariedCall, recorded: RecordedCall) -> Iterator[tuple[Argument, Argument]]:
    return zip(call["arguments"], recorded["arguments"], strict=True)


def _resized(call: VariedCall, recorded: RecordedCall, pairs: Sequence[tuple[int, int]]) -> VariedCall:
    """The call with these sizes as they were, in shapes and in whole-number arguments."""
    takes_all = not call.get("resizable", True)

    def size(now: Any, was: Any) -> Any:
        return was if type(now) is type(was) is int and (takes_all or (now, was) in pairs) else now

    def resized(argument: Argument, own: Argument) -> Argument:
        if "shape" in argument:
            shape = list(map(size, argument["shape"], own["shape"]))
            return _but(argument, shape=shape, strides=_strides(argument, own, shape))
        if "items" in argument:
            return _but(argument, items=list(map(size, argument["items"], own["items"])))
        is_number = "value" in argument and "value" in own
        return _but(argument, value=size(argument["value"], own["value"])) if is_number else argument

    return _but(call, arguments=[resized(*pair) for pair in _paired(call, recorded)])


def _strides(argument: Argument, own: Argument, shape: Sequence[int]) -> list[int]:
    """The strides that lay out this shape as the argument is laid out."""
    if not argument["strides"]:
        return []
    order, step = own.get("order", range(len(shape))), _step(argument["strides"])
    return strides_in_order(shape, order, step, argument.get("broadcast", ()))


def _step(strides: Sequence[int]) -> int:
    return min(filter(None, strides), default=1)


def _unstrided(call: VariedCall) -> VariedCall:
    def dense(argument: Argument) -> Argument:
        if not (strides := argument.get("strides")):
            return argument
        strides = [stride // _step(strides) for stride in strides]
        is_contiguous = all(strides) and strides == sorted(strides, reverse=True)
        return _but(argument, strides=[] if is_contiguous else strides)

    return (
        _but(call, strided=False, arguments=list(map(dense, call["arguments"]))) if call["strided"] else call
    )


def _with_dtypes(call: VariedCall, recorded: RecordedCall) -> VariedCall:
    def typed(argument: Any, own: Any) -> Any:
        return argument | {
            key: own[key] for key in ("dtype", "type", "constant") if key in argument and key in own
        }

    return _but(call, arguments=[typed(*pair) for pair in _paired(call, recorded)])


def _with_argument(call: VariedCall, recorded: RecordedCall, at: int) -> VariedCall:
    """The call with one option, or one float tensor's kind of values, as the suite had it."""
    argument, own, arguments = call["arguments"][at], recorded["arguments"][at], list(call["arguments"])
    if "related" in argument:
        return call
    if "shape" in argument:
        is_float = "float" in argument["dtype"] and "float8" not in argument["dtype"]
        arguments[at] = argument | _recorded_values(argument, own) if is_float else argument
    elif "value" in argument and "value" in own and argument["value"] != own["value"]:
        # A whole number may be a size, which changes only together with its axes.
        is_size = type(own["value"]) is int and (
            not call.get("resizable", True)
            or (argument["value"], own["value"]) in _size_pairs(call, recorded)
        )
        arguments[at] = argument if is_size else own
    return _but(call, arguments=arguments)


def _recorded_values(argument: Argument, own: Argument) -> Argument:
    """The draw that is most like a recorded tensor, of which only the range is known."""
    low, high, scale = own["low"], own["high"], 1.0
    draw: list[Any] = ["normal"]
    if argument["then"]:
        return Argument()
    if low == high:
        draw = ["full", to_three_digits(low)] if low else ["zeros"]
    elif low >= 0 or high <= 0:
        is_alike = argument["draw"][0] == "between"
        draw = argument["draw"] if is_alike else ["between", to_three_digits(low), to_three_digits(high)]
    elif not _ORDINARY_PEAK[0] <= (peak := max(-low, high)) <= _ORDINARY_PEAK[1]:
        scale = float(f"{peak / 3:.1g}")
    return Argument(draw=draw, scale=scale, offset=0.0)


def _ordinary(call: VariedCall) -> VariedCall:
    """The call that sets this one's scale: with dense tensors, or else with ordinary values."""
    if call["strided"]:
        return _unstrided(call)

    def plain(argument: Argument) -> Argument:
        if "shape" not in argument:
            return argument
        draw = ["normal"] if argument["draw"] == ["ties"] else argument["draw"]
        return _but(argument, draw=draw, scale=1.0, offset=0.0)

    return _but(call, arguments=list(map(plain, call["arguments"])))


def _keyed(call: VariedCall, purpose: str) -> VariedCall:
    """The call under a key of its own, so that its expected values replace no other call's."""
    return _but(call, key=hashing.digest(_but(call, key=purpose))[:16])


def _but(record: _Record, **changes: object) -> _Record:
    return cast(_Record, {**record, **changes})
