"""Choose a few settings for a function that no test calls. Each one costs every survivor a compilation."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernelmut.workflows.pytest_audit import variation
from kernelmut.workflows.pytest_audit.borrowing import borrowed_calls
from kernelmut.workflows.pytest_audit.dimensions import main_tensor
from kernelmut.workflows.pytest_audit.gates import GateStore, partly_written
from kernelmut.workflows.pytest_audit.guesses import at_setting, is_sound
from kernelmut.workflows.pytest_audit.messages import RecordedCall
from kernelmut.workflows.pytest_audit.probes import CallProbe, Gate, Pool
from kernelmut.workflows.pytest_audit.siblings import Sibling
from kernelmut.workflows.pytest_audit.thresholds import thresholds
from kernelmut.workflows.pytest_audit.variation import CallSetting, EntryFunction
from kernelmut.workflows.pytest_audit.workers import PytestWorkers

_MOST_FORMS, _SIZES, _MOST_SPARE = 4, 3, 4


class SiblingCalls(NamedTuple):
    """The calls of a function that the original accepts."""

    call: RecordedCall
    """The call at the plain setting."""
    pool: Pool
    """The plain setting, a few other sizes, and another dtype."""
    spare: Pool
    """Other options and further sizes, which are worth their cost only if they reach further lines."""


@dataclass(frozen=True)
class SiblingPool:
    """Runs a sibling's calls on the original. They are never compared with a reference."""

    workers: PytestWorkers
    store: GateStore
    budget: variation.Budget

    def build(self, sibling: Sibling, recorded: Sequence[RecordedCall], end: float) -> SiblingCalls | None:
        """Vary the first call that the original accepts. After the time `end`, only a few sizes are run."""
        for entry, plain in self._starts(sibling, recorded):
            gate = Gate(self.workers, self.store, entry, by_reference=False)
            if first := _sound(gate.taken([plain])):
                usual, spare = _around(plain, entry, sibling)
                found = gate.taken([*usual, *spare], end, _SIZES)
                pool = first + _sound(found[: len(usual)])
                call = at_setting(entry, plain, entry.options[0])
                return SiblingCalls(call, pool, _sound(found[len(usual) :]))
        return None

    def _starts(
        self, sibling: Sibling, recorded: Sequence[RecordedCall]
    ) -> Iterator[tuple[EntryFunction, CallSetting]]:
        """The calls to try: at small sizes, at the suite's, and then both with no backward pass."""
        for with_gradients in (True, False) if sibling.has_backward else (False,):
            groups = borrowed_calls(sibling, recorded, with_gradients=with_gradients)
            forms = (sorted(variation.entries(calls, self.budget), key=_has_one_row) for calls in groups)
            entries = list(itertools.islice(itertools.chain.from_iterable(forms), _MOST_FORMS))
            for entry in entries:
                for sizes in entry.plain_sizes()[:1]:
                    yield entry, CallSetting(0, entry.dtypes[0], sizes)
            yield from ((each, own) for each in entries if (own := each.like_the_suite(resized=False)))


def _has_one_row(entry: EntryFunction) -> bool:
    return len(main_tensor(entry.calls[0])["shape"]) < 2


def _around(
    plain: CallSetting, entry: EntryFunction, sibling: Sibling
) -> tuple[list[CallSetting], list[CallSetting]]:
    """The usual and the spare settings, as `SiblingCalls` describes them."""
    sized = [
        replace(plain, sizes=each) for each in entry.other_sizes(plain.sizes, thresholds(sibling.source))
    ]
    typed = [replace(plain, dtype=each) for each in entry.dtypes if each != plain.dtype]
    options = [replace(plain, options=at) for at in range(1, len(entry.options))]
    return [*sized[:_SIZES], *typed[:1]], [*options, *sized[_SIZES:]][:_MOST_SPARE]


def _sound(pool: Pool) -> Pool:
    """The settings whose first call is sound, with those of their calls that write every result whole."""

    def whole(probes: list[CallProbe]) -> list[CallProbe]:
        return [probe for probe in probes if not partly_written(probe.gate)]

    return [whole(probes) for probes in pool if probes and is_sound(probes[0].gate)]
