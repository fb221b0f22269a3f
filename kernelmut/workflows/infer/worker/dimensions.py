"""Which axes share a dimension, and which sizes each dimension may take."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from kernelmut.substrate import Dim
from kernelmut.workflows.infer.draft import AxisSlot, Draft, KernelMistake
from kernelmut.workflows.infer.schema import left_out_in_words
from kernelmut.workflows.infer.worker.tiles import past_one_program
from kernelmut.workflows.infer.worker.trials import SchemaTrials, TrialEnding

_MOST_SUBSETS, _MOST_DIVISORS, _MOST_TILES = 128, 12, 10


def find_dimensions(trials: SchemaTrials, draft: Draft, note: Callable[[str], None]) -> Draft:
    """Split the axes of equal size into dimensions. Each group that can change alone becomes one."""
    wrong_apart: list[Sequence[AxisSlot]] = []
    for name in list(draft.sizes):
        size = draft.sizes[name]
        # Each part gets a different size. At equal sizes, two parts that only broadcast could look
        # independent.
        others = [each for each in (size // 2 * (size % 2 == 0), 2 * size, 4 * size, 3 * size) if each > 1]
        while split := _first_split(trials, draft, name, others[:2], wrong_apart):
            draft, part = split
            others.remove(draft.sizes[part])
            draft = replace(draft, dims={**draft.dims, part: Dim()})
            if part == name:
                break
        if size > 1 and not any(dim.partition("_part")[0] == name for dim in draft.dims):
            draft = _with_mistake_at_other_sizes(trials, draft, name, others[:2])
        # Restore the size, which was changed only to tell the parts apart.
        draft = draft.at({dim: size for dim in draft.dims if dim.partition("_part")[0] == name})
    # Of the parts that stayed in one dimension, the first is the smallest.
    for name, axes in {draft.groups[each[0]]: each for each in reversed(wrong_apart)}.items():
        slots = draft.slots_of(name)
        if {*axes} < {*slots} and draft.sizes[name] > 1 and all(slot.axis is not None for slot in slots):
            other = next(slot for slot in slots if slot not in axes)
            note(left_out_in_words(f"{' and '.join(map(str, axes))} unequal to {other}"))
    return draft


def _with_mistake_at_other_sizes(
    trials: SchemaTrials, draft: Draft, name: str, sizes: Sequence[int]
) -> Draft:
    """Note a mistake if a size stayed fixed only because the kernel is silently wrong at any other."""
    if any(slot.axis is not None for slot in draft.slots_of(name)) and not draft.is_frozen(name):
        for other in (draft.at({name: size}) for size in sizes):
            if (trial := trials.of(other)).ending == TrialEnding.WRONG:
                mistake = KernelMistake(name, other.sizes, trial.detail, "with no other size changed")
                return replace(draft, mistakes=[*draft.mistakes, mistake])
    return draft


def _first_split(
    trials: SchemaTrials, draft: Draft, name: str, sizes: Sequence[int], wrong_apart: list[Sequence[AxisSlot]]
) -> tuple[Draft, str] | None:
    """The draft with a part of a dimension at another size, and that part's name.

    For `check`, each part at which only the kernel fails is added to `wrong_apart`.
    """
    slots = draft.slots_of(name)
    # With no reference, nothing would show that two axes must be equal.
    for part in [*(_proper_parts(draft, slots) if draft.reference else ()), slots]:
        if len(part) < len(slots) and not trials.may_refine:
            continue
        own = name if len(part) == len(slots) else f"{name}_part{len(draft.sizes)}"
        is_settled = False
        for size in sizes if any(slot.axis is not None for slot in part) else ():
            if is_settled or any(slot in draft.frozen for slot in part):
                break
            split = replace(draft, groups={**draft.groups, **dict.fromkeys(part, own)}).at({own: size})
            for candidate in _with_each_bound(split, own):
                if own != name and not _is_worth_a_trial(trials, candidate, name, own):
                    continue
                # A length argument that differs from its tensor's axis may give the right answer when it is
                # too large, but not when it is too small. So both sizes are tried.
                also = sizes if own != name and any(slot.axis is None for slot in slots) else ()
                others = (trials.of(candidate.at({own: each})).is_wrong for each in also)
                # A kernel may rely on two sizes being equal, so only a right answer tells them apart.
                # The same holds for an axis of length 1, which the reference may broadcast.
                trial, is_whole = trials.of(candidate), own == name and draft.sizes[name] > 1
                is_right = (trial.is_legal if is_whole else trial.agrees) and not any(others)
                if is_right and (own == name or _is_apart_from_bounds(trials, candidate, name, own)):
                    return candidate, own
                is_settled |= own != name and trials.keeps_faults and trial.is_wrong
        if is_settled:
            wrong_apart.append(part)
    return None


def _is_worth_a_trial(trials: SchemaTrials, draft: Draft, rest: str, part: str) -> bool:
    """Whether the reference leaves it open that a split holds. Asking it compiles no kernel."""

    def takes(size: int) -> bool:
        return trials.reference_takes(draft.at({part: size}))

    if not all(map(takes, (draft.sizes[part], *_sizes_beside_bounds(draft, rest, part)))):
        return False
    # If one side may only be the longer, `check` could vary neither alone, so they stay one dimension.
    size = draft.sizes[rest]
    return not trials.keeps_faults or size <= 2 or takes(size + 1) == takes(size - 1)


def _with_each_bound(draft: Draft, part: str) -> Iterator[Draft]:
    """The draft, and a copy whose integers refer to a part that was just split off wherever they may."""
    yield draft
    bounds = {
        name: sorted(products, key=lambda slots: all(draft.groups[slot] != part for slot in slots))
        for name, products in draft.bounds.items()
    }
    if bounds != draft.bounds:
        yield replace(draft, bounds=bounds)


def _is_apart_from_bounds(trials: SchemaTrials, draft: Draft, rest: str, part: str) -> bool:
    """Whether a split holds in both directions, if integers may refer to either side of it.

    An axis that is longer than its indices need does no harm, so one direction would prove nothing.
    """
    return all(trials.of(draft.at({part: each})).agrees for each in _sizes_beside_bounds(draft, rest, part))


def _sizes_beside_bounds(draft: Draft, rest: str, part: str) -> Sequence[int]:
    referred = {draft.groups[slot] for each in draft.bounds.values() for slots in each for slot in slots}
    size = draft.sizes[rest]
    return (max(1, size // 2), 2 * size) if referred & {rest, part} else ()


def _proper_parts(draft: Draft, slots: Sequence[AxisSlot]) -> Iterator[Sequence[AxisSlot]]:
    """The subsets of `slots` that might be a dimension of their own, the smallest first.

    Only so many are listed. After them come the likeliest of the rest: axes equally far from the last axis.
    """

    def distance(slot: AxisSlot) -> int:
        return len(draft.shape_of(slot.owner)) - (slot.axis or 0)

    subsets = (part for count in range(1, len(slots)) for part in itertools.combinations(slots, count))
    aligned = (tuple(s for s in slots if distance(s) == each) for each in sorted(set(map(distance, slots))))
    parts = dict.fromkeys([*itertools.islice(subsets, _MOST_SUBSETS), *aligned])
    symmetric = [name for name, tensor in draft.tensors.items() if tensor.structure == "symmetric"]
    pairs = [{s for s in slots if s.owner == name and distance(s) <= 2} for name in symmetric]
    whole = (part for part in parts if all(len(pair.intersection(part)) != 1 for pair in pairs))
    return (part for part in whole if len(part) < len(slots))


def find_steps(trials: SchemaTrials, draft: Draft) -> Draft:
    """Find each dimension's least size, and whether it needs multiples of a step or powers of two."""
    dims, mistakes = {}, list(draft.mistakes)
    for name in draft.dims:
        size, sizes = draft.sizes[name], _Sizes(trials, draft, name, mistakes)
        unit = draft.dims[name].multiple_of
        divisors = [each for each in range(unit, size + 1, unit) if size % each == 0]
        step = next(filter(sizes.takes_multiples_of, [*divisors[:_MOST_DIVISORS], size]), None)
        if step or is_power_of_two(size):
            dim = Dim(multiple_of=step or unit, power_of_two=not step)
            small = sorted({dim.nearest_legal(each) for each in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128)})
            least = next((each for each in small if each < size and sizes.takes(each)), size)
            dims[name] = replace(dim, minimum=least)
    return replace(draft, dims=dims, mistakes=mistakes)


def find_maxima(trials: SchemaTrials, draft: Draft) -> Draft:
    """Find each dimension's greatest size, by trying the largest that a probe would give it."""
    dims, mistakes = dict(draft.dims), list(draft.mistakes)
    small = draft.at({name: dim.nearest_legal(max(dim.minimum, 3)) for name, dim in dims.items()})
    for name, dim in draft.dims.items():
        base = small.at({name: draft.sizes[name]})
        sizes = _Sizes(trials, base, name, mistakes)
        # `check` judges large sizes itself, so for it only a refusal matters.
        if trials.keeps_faults and sizes.starts(draft.sizes[name]):
            takes = sizes.starts
        else:
            takes = _Sizes(trials, base if trials.of(base).is_legal else draft, name, mistakes).takes
        largest = max(_MOST_TILES * dim.tile + 3, past_one_program(trials, base, name), *dim.extra_sizes)
        good, bad = draft.sizes[name], dim.nearest_legal(largest)
        if bad > good and not takes(bad):
            while good < (middle := dim.nearest_legal((good + bad) // 2)) < bad or (
                (middle := dim.nearest_legal(good + 1)) < bad
            ):
                good, bad = (middle, bad) if takes(middle) else (good, middle)
            dims[name] = up_to(dim, good)
    return replace(draft, dims=dims, mistakes=mistakes)


def up_to(dim: Dim, maximum: int) -> Dim:
    """A copy of a dimension with this maximum.

    The tile is halved until three tiles fit. Otherwise every ragged size would be clamped to the maximum.
    """
    tile = dim.tile
    while tile > 1 and 3 * tile > maximum:
        tile //= 2
    extra_sizes = tuple(size for size in dim.extra_sizes if size <= maximum)
    return replace(dim, tile=tile, maximum=maximum, extra_sizes=extra_sizes)


class _Sizes:
    def __init__(self, trials: SchemaTrials, draft: Draft, name: str, mistakes: list[KernelMistake]) -> None:
        self._trials, self._draft, self._name, self._mistakes = trials, draft, name, mistakes

    def starts(self, size: int) -> bool:
        """Whether neither the reference nor the launcher raises at this size. No kernel is compiled."""
        draft = self._draft.at({self._name: size})
        return self._trials.reference_takes(draft) and self._trials.launches(draft) is not None

    def takes(self, size: int) -> bool:
        draft = self._draft.at({self._name: size})
        trial = self._trials.of(draft.allowing_for_its_sums())
        if trial.ending == TrialEnding.WRONG:
            self._mistakes.append(KernelMistake(self._name, draft.sizes, trial.detail))
        return trial.is_taken

    def takes_multiples_of(self, step: int) -> bool:
        """Whether the kernel takes an odd multiple of this step, below the known size or else above it."""
        size = self._draft.sizes[self._name]
        near = (size + count * step for count in (-1, -2, 1, 2))
        odd = [each for each in near if each > step and each // step % 2]
        return any(map(self.takes, odd))


def is_power_of_two(size: int) -> bool:
    return size & (size - 1) == 0
