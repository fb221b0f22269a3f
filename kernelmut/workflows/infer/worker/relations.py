"""Find sizes that follow from each other: a multiple, as of heads, or a quotient, as of packed weights."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelmut.substrate import Dim
from kernelmut.workflows.infer.draft import AxisSlot, Draft, SizeForm
from kernelmut.workflows.infer.worker.blocks import as_block_counts, tied_to, with_ignored_ends
from kernelmut.workflows.infer.worker.options import size_arguments, with_slot
from kernelmut.workflows.infer.worker.trials import SchemaTrials

_MOST_SUBSETS = 64


def find_relations(trials: SchemaTrials, draft: Draft) -> Draft:
    """Rewrite sizes that the reference takes only together, so that each dimension may change alone."""
    if not draft.reference:
        return draft
    for longer, shorter in itertools.permutations(_plain(draft), 2):
        if {longer, shorter} <= {*_plain(draft)}:
            draft = _as_one_more(trials, draft, longer, shorter) or draft
    counts = with_ignored_ends(trials, draft, _plain(draft))
    bases = [name for name in _plain(draft) if name not in counts]
    draft = _with_multiples_and_quotients(trials, as_block_counts(trials, draft, counts, bases))
    for name in counts if trials.keeps_faults else ():
        others = [other for other in bases if other in draft.sizes]
        if name in _plain(draft) and (tied := tied_to(trials, draft, name, others)):
            draft = draft.holding([name, *tied])
    # A reference for one packed batch reads only `x[0]`, which does not make larger batches legal.
    return draft.holding([name for name in counts if name in _plain(draft) and draft.example_size(name) == 1])


def _as_one_more(trials: SchemaTrials, draft: Draft, longer: str, shorter: str) -> Draft | None:
    """The draft with one size as another plus 1, as a filter is to its state, if trials bear that out."""
    size = draft.example_size(shorter)
    if not (draft.example_size(longer) == draft.sizes[longer] == size + 1 and draft.sizes[shorter] == size):
        return None
    for step in (-1, 1) if size > 1 else (1,):
        # The change that would make the shorter axis too short.
        alone = draft.at({shorter: size - 1} if step < 0 else {longer: size + 2})
        if trials.of(alone).agrees:
            return None
        if trials.of(draft.at({shorter: size + step, longer: size + step + 1})).agrees:
            linked = draft.rewritten(longer, SizeForm("{0}+1"), size, into=shorter)
            return replace(linked, dims={shorter: Dim(), **linked.dims})
    return None


def _with_multiples_and_quotients(trials: SchemaTrials, draft: Draft) -> Draft:
    """Rewrite or hold the sizes on which the reference raises unless they change together."""
    for larger, smaller in itertools.permutations(_plain(draft), 2):
        if {larger, smaller} <= {*_plain(draft)} & draft.dims.keys():
            draft = _as_multiple(trials, draft, larger, smaller) or draft
    coupled = [name for name in _plain(draft) if not _changes_both_ways(trials, draft, name)]
    for base in sorted(coupled, key=draft.example_size, reverse=True):
        if base in coupled and (found := _with_quotients(trials, draft, base, coupled)):
            draft = found
            coupled = [name for name in coupled if name in draft.sizes and name != base]
    # Where two sizes limit each other in an unknown way, the reference may take what no kernel is meant for.
    limited = [name for name in coupled if name in draft.dims]
    if not (trials.keeps_faults and len(limited) > 1):
        return draft
    draft = _rejoined(draft, limited)
    limited = [name for name in limited if name in draft.dims and not _changes_both_ways(trials, draft, name)]
    return draft.holding(limited) if len(limited) > 1 else draft


def _rejoined(draft: Draft, names: Sequence[str]) -> Draft:
    """The draft with those of these dimensions that are equal in the example as one, which may still vary."""
    first = {draft.example_size(name): name for name in reversed(names)}
    into = {name: first[draft.example_size(name)] for name in names}
    gone = {name for name, other in into.items() if name != other}
    return replace(
        draft,
        groups={slot: into.get(name, name) for slot, name in draft.groups.items()},
        sizes={name: size for name, size in draft.sizes.items() if name not in gone},
        dims={name: dim for name, dim in draft.dims.items() if name not in gone},
    )


def _plain(draft: Draft) -> list[str]:
    """The dimensions on axes whose sizes follow from no other, and may change."""
    return [
        name
        for name in draft.sizes
        if any(slot.axis is not None for slot in draft.slots_of(name))
        and not any(slot in draft.forms or slot in draft.frozen for slot in draft.slots_of(name))
    ]


def _as_multiple(trials: SchemaTrials, draft: Draft, larger: str, smaller: str) -> Draft | None:
    """The draft with one dimension as a multiple of another, if the reference takes only those."""
    ratio, rest = divmod(draft.example_size(larger), draft.example_size(smaller))
    unit = draft.sizes[smaller]

    def takes(many: int, few: int) -> bool:
        return trials.reference_takes(draft.at({larger: many * unit, smaller: few * unit}))

    if rest or takes(3, 2) or not (takes(3, 1) and takes(4, 2) and takes(6, 2)):
        return None
    form = SizeForm("{1}*{0}", draft.slots_of(smaller)[:1], "ratio")
    multiple = draft.rewritten(larger, form, ratio)
    return multiple if trials.of(multiple).is_legal else None


def _changes_both_ways(trials: SchemaTrials, draft: Draft, name: str) -> bool:
    size = draft.sizes[name]
    others = (2 * size, max(1, size - 1 if size % 2 else size // 2))
    return name in draft.dims and all(trials.reference_takes(draft.at({name: each})) for each in others)


def _with_quotients(trials: SchemaTrials, draft: Draft, base: str, coupled: Sequence[str]) -> Draft | None:
    """The draft with the fewest other sizes as quotients of `base` that let the reference take it larger."""
    size = draft.example_size(base)
    followers = [name for name in coupled if name != base and any(_divisors(draft, size, name))]
    subsets = (
        part for count in range(1, len(followers) + 1) for part in itertools.combinations(followers, count)
    )
    for part in itertools.islice(subsets, _MOST_SUBSETS):
        linked, step = draft, 1
        for name in part:
            divisor = next(_divisors(draft, size, name))
            if isinstance(divisor, int):
                form, step = SizeForm(f"{{0}}//{divisor}"), math.lcm(step, divisor)
            else:
                linked = linked if divisor in linked.groups else with_slot(linked, divisor.owner)
                form = SizeForm("cdiv({0}, {1})", [divisor])
            linked = linked.rewritten(name, form, size, into=base)
        linked = replace(linked, dims={**linked.dims, base: Dim(multiple_of=step)})
        larger = [linked.at({base: count * size}) for count in (2, 3)]
        if all(map(trials.reference_takes, larger)) and trials.of(larger[0]).is_legal:
            return linked
    return None


def _divisors(draft: Draft, size: int, name: str) -> Iterator[AxisSlot | int]:
    """What `size` may be divided by to give a dimension: an integer argument, or else a constant."""
    own = draft.example_size(name)
    numbers = size_arguments(draft)
    yield from (slot for slot, value in numbers.items() if value > 1 and -(-size // value) == own)
    if 1 < own < size and size % own == 0:
        yield size // own
