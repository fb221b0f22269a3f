"""Build the pool of varied calls that the original accepts. Every mutant is searched with the same pool."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kernelmut.support import hashing
from kernelmut.workflows.pytest_audit import related
from kernelmut.workflows.pytest_audit.gates import GateStore, partly_written
from kernelmut.workflows.pytest_audit.messages import CallGate, VariedCall, is_public
from kernelmut.workflows.pytest_audit.sites import MutantSite, Reach
from kernelmut.workflows.pytest_audit.thresholds import Thresholds, thresholds
from kernelmut.workflows.pytest_audit.variation import CallSetting, EntryFunction
from kernelmut.workflows.pytest_audit.workers import PytestWorkers, WorkerSlot

_DRAWING_SECONDS = 60.0
_MOST_REGIMES = 2
_OPTIONS_BEFORE_SIZES = 4
_FIRST_SETTINGS = 5
"""How many settings around the plain one are tried however little time is left."""


@dataclass(frozen=True)
class CallProbe:
    """A varied call that the original accepts. It can be a witness only if its gate has `parts`."""

    call: VariedCall
    gate: CallGate
    reach: Reach


Pool = list[list[CallProbe]]
"""The varied calls, grouped by setting, with the most promising group first."""


def build_pool(
    workers: PytestWorkers,
    store: GateStore,
    entries: Sequence[EntryFunction],
    referenced: Collection[str],
    sources: Mapping[str, str],
    survivors: Sequence[MutantSite],
    end: float,
) -> Pool:
    """Vary the recorded calls, and keep those that the original accepts.

    `referenced` has the titles of the functions that the user's reference computes. `sources` are the files
    to reach. A method, a private function or an inner call is varied only for `survivors` that no other
    call reaches. Each function may take half of the time until `end`, and then loses its last settings.
    """
    pool: Pool = []
    by_function: dict[str, list[Pool]] = defaultdict(list)
    never_valid: dict[str, list[CallProbe]] = {entry.title: [] for entry in entries}
    covered: set[str] = set()
    forms: set[object] = set()
    for entry in sorted(entries, key=lambda entry: entry.title not in referenced):
        first, known = entry.calls[0], _lines(pool)
        if all(covered.intersection(call.get("within", ())) for call in entry.calls):
            covered.add(entry.title)
            continue
        # The same lines may do other things for other roles, as for packed and for padded sequences.
        is_new_form = bool(kinds := related.kinds_of(first)) and (entry.title, kinds) not in forms
        is_main = entry.title in referenced or (is_public(first) and not first.get("within"))
        waiting = [site for site in survivors if not site.is_in(known)]
        if not (is_main or waiting or is_new_form):
            continue
        gate = Gate(workers, store, entry, by_reference=entry.title in referenced and is_comparable(entry))
        plain, probes = gate.first_valid()
        if not plain:
            never_valid.get(entry.title, []).extend(probes)
            continue
        never_valid.pop(entry.title, None)
        covered.add(entry.title)
        forms.add((entry.title, kinds))
        # Skip a function that reaches no new lines, as when an earlier function calls it.
        files = sorted({file for file, _ in _lines([probes])} & sources.keys())
        new = frozenset(line for line in _lines([probes]) - known if line[0] in sources)
        if (files and is_new_form) or (new and (is_main or any(site.is_near(new) for site in waiting))):
            limits = thresholds(*(sources[file] for file in files))
            own = [probes, *_around(plain, probes, gate, limits, (time.monotonic() + end) / 2)]
            by_function[entry.title].append(own)
            pool += own
    # A search stops after a few settings, so the forms of one function take turns.
    pool = [e for some in by_function.values() for turn in itertools.zip_longest(*some) for e in turn if e]
    # The `never_valid` calls can be no witness, but may show that the original disagrees with its reference.
    return [probes for probes in (*pool, *never_valid.values()) if probes]


@dataclass(frozen=True)
class Gate:
    """Runs one function's varied calls on the original, to find which are valid."""

    workers: PytestWorkers
    store: GateStore
    entry: EntryFunction
    by_reference: bool
    _tried: set[str] = field(default_factory=set)

    def taken(self, settings: Sequence[CallSetting], end: float = math.inf, least: int = 0) -> Pool:
        """The accepted probes of each setting. One that gives the same calls as an earlier one has none.

        After the time `end`, only the first `least` settings are still run.
        """
        new = []
        for setting in settings:
            if (
                key := hashing.digest(self.entry.arguments(setting), setting.has_empty_segments)
            ) not in self._tried:
                self._tried.add(key)
                new.append(setting)
        jobs = [(setting, math.inf if at < least else end) for at, setting in enumerate(new)]
        found = dict(
            zip(new, self.workers.map(lambda slot, job: self.taken_at(slot, *job), jobs), strict=True)
        )
        return [found.get(setting, []) for setting in settings]

    def first_valid(self) -> tuple[CallSetting | None, list[CallProbe]]:
        """The first simple setting that has a valid probe, with its probes.

        If there is no such setting, this returns None with every probe that the original accepted.
        """
        invalid: list[CallProbe] = []
        entry, width = self.entry, len(self.workers.slots)
        waiting = [CallSetting(0, dtype, sizes) for dtype in entry.dtypes for sizes in entry.plain_sizes()]
        # The first setting is usually valid. If it is not, every worker tries another.
        for batch in (waiting[:1], *(waiting[at : at + width] for at in range(1, len(waiting), width))):
            for setting, probes in zip(batch, self.taken(batch), strict=True):
                if any(probe.gate["parts"] for probe in probes):
                    return setting, probes
                invalid += probes
        return None, invalid

    def taken_at(self, slot: WorkerSlot, setting: CallSetting, end: float = math.inf) -> list[CallProbe]:
        """The accepted probes of one setting.

        A result may be partly written only if it is at the suite's own sizes too. Otherwise the cause is
        likely a size that the function does not support.
        """
        found = self._measured(slot, setting, end)
        if not any(partly_written(probe.gate) for probe in found):
            return found
        own = CallSetting(setting.options, setting.dtype, self.entry.plain_sizes()[-1])
        by_design = {each for probe in self._measured(slot, own) for each in partly_written(probe.gate)}
        accepted = [probe for probe in found if partly_written(probe.gate) <= by_design]
        return accepted if found[0] in accepted else []

    def _measured(self, slot: WorkerSlot, setting: CallSetting, end: float = math.inf) -> list[CallProbe]:
        if not (
            calls := self.entry.probes(setting, lambda request: slot.ask(request, None, _DRAWING_SECONDS))
        ):
            return []
        if time.monotonic() > end and not self.store.holds(calls, by_reference=self.by_reference):
            self.store.skipped += 1
            return []
        answer = self.store.measure(slot, calls, by_reference=self.by_reference)
        pairs = zip(calls, answer.get("gates", ()), strict=False)
        found = [CallProbe(call, each, Reach.of(each)) for call, each in pairs if each]
        valid = sum(bool(probe.gate["parts"]) for probe in found)
        self.workers.note(f"{self.entry.name} {setting}: {answer['outcome']}, {valid} of {len(calls)} valid")
        return found


def functions_of(
    reference: str, entries: Sequence[EntryFunction], workers: PytestWorkers, store: GateStore
) -> set[str]:
    """The titles of the functions that have the reference's name, or give its values."""
    entries = [entry for entry in entries if is_comparable(entry)]
    titles = {entry.title for entry in entries}
    if len(titles) == 1:
        return titles
    found = {entry.title for entry in entries if entry.name == reference}
    for entry in entries:
        if entry.title not in found:
            plain, probes = Gate(workers, store, entry, by_reference=True).first_valid()
            gates = [probe.gate for probe in probes if probe.gate["by_reference"]]
            if plain and gates and not any("values" in gate["disagrees"] for gate in gates):
                found.add(entry.title)
    found = found or {entry.title for entry in entries if is_public(entry.calls[0])} or titles
    workers.note(f"{reference} is the reference of {', '.join(sorted(found))}")
    return found


def is_comparable(entry: EntryFunction) -> bool:
    """Whether a reference could stand for a function. It would not get a method's weights or options."""
    first = entry.calls[0]
    of_the_object = [each for each in first["arguments"] if "role" in each and each["name"] != "training"]
    return not (first.get("within") or of_the_object)


def _around(plain: CallSetting, probes: list[CallProbe], gate: Gate, limits: Thresholds, end: float) -> Pool:
    """The probes at other sizes, options and dtypes than those of the plain setting."""
    entry = gate.entry
    dtypes = entry.dtypes[entry.dtypes.index(plain.dtype) :]
    sized = [CallSetting(0, plain.dtype, sizes) for sizes in entry.other_sizes(plain.sizes, limits)]
    varied = _varied(entry, plain, dtypes)
    first = [
        *sized[:2],
        *[replace(plain, has_empty_segments=True)] * related.is_packed(entry.calls[0]),
        *varied[:_OPTIONS_BEFORE_SIZES],
        *sized[2:4],
        *varied[_OPTIONS_BEFORE_SIZES:],
        *sized[4:],
    ]
    found = dict(zip(first, gate.taken(first, end, _FIRST_SETTINGS), strict=True))
    # Sizes that reach new lines are also run with every option.
    known, regimes = _lines([probes]), []
    for setting in sized:
        if (lines := _lines([found[setting]])) - known:
            known |= lines
            regimes.append(setting)
    more = [each for setting in regimes[:_MOST_REGIMES] for each in _varied(entry, setting, dtypes[:2])]
    return [*found.values(), *gate.taken(more, end)]


def _varied(entry: EntryFunction, setting: CallSetting, dtypes: Sequence[str]) -> list[CallSetting]:
    """Settings with these sizes and other options or dtypes. Dtypes past the second get only option set 0."""
    options = range(len(entry.options))
    pairs = [
        *((0, dtype) for dtype in dtypes[1:]),
        *((at, dtype) for dtype in dtypes[:2] for at in options[1:]),
    ]
    pairs.sort(key=lambda pair: pair != (1, dtypes[0]))
    return [CallSetting(at, dtype, setting.sizes) for at, dtype in pairs]


def _lines(pool: Pool) -> frozenset[tuple[str, int]]:
    return frozenset().union(*(probe.reach.everything for probes in pool for probe in probes))
