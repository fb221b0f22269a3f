"""The whole inference, in the order in which each finding helps the next. Only a worker imports this."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from kernelmut.errors import BaselineError, IncompleteError, InputError
from kernelmut.substrate import Substrate, Tensor
from kernelmut.worker.cuda_backend.extensions import has_loaded_cuda
from kernelmut.workflows.infer.draft import Draft
from kernelmut.workflows.infer.schema import caveats, conclude
from kernelmut.workflows.infer.worker.abilities import find_backward, find_claims, widen_domains
from kernelmut.workflows.infer.worker.alternatives import find_alternatives
from kernelmut.workflows.infer.worker.bounds import settle_integers, with_long_segments, with_wide_bounds
from kernelmut.workflows.infer.worker.dimensions import find_dimensions, find_maxima, find_steps
from kernelmut.workflows.infer.worker.example import first_draft
from kernelmut.workflows.infer.worker.integers import IntegerReading
from kernelmut.workflows.infer.worker.masks import widen_masks
from kernelmut.workflows.infer.worker.options import tied_numbers, vary_options, within_the_example
from kernelmut.workflows.infer.worker.padding import find_padding
from kernelmut.workflows.infer.worker.passing_input import (
    as_the_example,
    find_passing_input,
    require_right_on_example,
    small_first,
)
from kernelmut.workflows.infer.worker.relations import find_relations
from kernelmut.workflows.infer.worker.sums import find_sums, subtracts_sums
from kernelmut.workflows.infer.worker.tiles import find_tiles, tuner_configs
from kernelmut.workflows.infer.worker.trials import SchemaTrials, TrialFailure
from kernelmut.workflows.infer.worker.unreferred import free_unreferred

_Read = Callable[..., Draft]
"""Drafts the example, given an `IntegerReading` and perhaps a file in which to save its tensors."""
_UNTRIED = "CUDA needs a GPU, so nothing was tried, and this schema has only the example's sizes."
_MOST_SAVED, _MOST_SAVED_WITHOUT_GPU = 2**26, 2**17
"""The most elements in an example whose own values are tried."""


def survey(
    trials: SchemaTrials, launcher: str, reference: str, example: str, values_file: Path | None
) -> tuple[Substrate, list[str]]:
    """Infer a schema, and return it with notes on how it came about."""
    _require_imports(trials, launcher, reference)
    read = functools.partial(_first_draft, trials, (launcher, reference), example, values_file is not None)
    if values_file:
        trials.is_for_check = True
        return _for_check(trials, read, values_file)
    notes: list[str] = []
    try:
        first, draft = _passing(trials, read, keeps_dtypes=trials.uses_descriptors)
    except IncompleteError:
        if not has_loaded_cuda():
            raise
        first = read(IntegerReading(keeps_values=True))
        return conclude(first, first.values), [_UNTRIED]
    draft, reduces = _varied(trials, draft, notes.append)
    require_right_on_example(trials, draft)
    draft, claims = find_claims(trials, draft, notes.append)
    draft = find_backward(trials, replace(draft, reduces=reduces), notes.append)
    substrate, draft = _concluded(trials, draft, first)
    return replace(substrate, supports=claims), [*caveats(draft), *notes]


def _passing(trials: SchemaTrials, read: _Read, *, keeps_dtypes: bool) -> tuple[Draft, Draft]:
    """The example's draft, and one like it on which the kernel agrees with its reference.

    If the kernel fails with integers that are drawn anew, they may be misread, so their values are kept.
    """
    first = read(IntegerReading())
    try:
        draft = find_passing_input(trials, first, keeps_dtypes=keeps_dtypes)
        if _writes_through_integers(draft):
            first = read(IntegerReading(writes=True))
            draft = find_passing_input(trials, first, keeps_dtypes=keeps_dtypes)
    except BaselineError:
        if not any(each.bound or each.domain == "code" for each in first.tensors.values()):
            raise
        first = read(IntegerReading(keeps_values=True))
        draft = find_passing_input(trials, first, keeps_dtypes=keeps_dtypes)
    return first, draft


def _writes_through_integers(draft: Draft) -> bool:
    referred = [*(slot for products in draft.bounds.values() for slot in products[0]), *draft.frozen]
    return any(slot.owner in (*draft.writes, *draft.overwrites) for slot in referred)


def _for_check(trials: SchemaTrials, read: _Read, values_file: Path) -> tuple[Substrate, list[str]]:
    """Infer a schema that allows whatever the reference takes and the kernel does not refuse.

    It has only the example's own tensors if the kernel is wrong on those, or right on no others like them.
    `check` itself tries layouts and gradients, and decides which precision to allow.
    """
    saved, is_wrong = _as_saved(trials, read, values_file)
    notes: list[str] = []
    if saved and is_wrong:
        first = draft = find_sums(trials, saved)
    else:
        try:
            first, draft = _like_the_example(trials, read, notes.append)
        except BaselineError:
            first = saved or read(IntegerReading(keeps_values=True))
            if not trials.reference_takes(draft := saved or as_the_example(trials, first)):
                raise
            draft = find_sums(trials, draft)
    if not draft.is_saved:
        values_file.unlink(missing_ok=True)
    is_given = any(each.dtype == draft.precision for each in draft.tensors.values())
    draft = replace(draft, precision=draft.precision if is_given else None)
    substrate, draft = _concluded(trials, draft, first)
    return substrate, [*caveats(draft), *notes]


def _as_saved(trials: SchemaTrials, read: _Read, values_file: Path) -> tuple[Draft | None, bool]:
    """A draft of the example's own tensors, and whether the kernel fails on it.

    There is no draft if the example is too large, or cannot be judged.
    """
    reading = IntegerReading(keeps_values=True)
    if read(reading).elements > (_MOST_SAVED if trials.device.type == "cuda" else _MOST_SAVED_WITHOUT_GPU):
        return None, False
    saved = read(reading, values_file)
    try:
        return find_passing_input(trials, saved, keeps_dtypes=True), False
    except BaselineError:
        saved = as_the_example(trials, saved)
    has_failed = trials.reference_takes(saved) and not trials.of(saved.allowing_for_its_sums()).is_taken
    return saved if has_failed else None, has_failed


def _like_the_example(trials: SchemaTrials, read: _Read, note: Callable[[str], None]) -> tuple[Draft, Draft]:
    """The example's draft, and one with all that `check` may vary."""
    first, draft = _passing(trials, read, keeps_dtypes=True)
    tied = tied_numbers(trials, draft)
    if tied.names and any(each.upto for each in draft.tensors.values()):
        # The number may follow from the segments, so they stay too.
        first = read(IntegerReading(keeps_values=True))
        draft = find_passing_input(trials, first, keeps_dtypes=True)
    if not (tied.names or draft.has_roles) and (wrong := _wrong_with_roles(trials, read, draft)):
        draft = wrong
    trials.keeps_faults = tied.are_limits
    draft, reduces = _varied(trials, draft, note)
    if tied.names:
        draft = within_the_example(draft)
        note(f"The kernel needs {', '.join(tied.names)} to suit the sizes, so none grows.")
    return first, replace(draft, reduces=reduces)


def _wrong_with_roles(trials: SchemaTrials, read: _Read, passing: Draft) -> Draft | None:
    """The example with its recognised integers drawn anew, if the kernel is silently wrong on that.

    It is at the smallest sizes that show this too, so that later trials are quick.
    """
    first = read(IntegerReading(writes=_writes_through_integers(passing)))
    if not first.has_roles or any(each.domain == "code" for each in first.tensors.values()):
        return None
    draft = replace(as_the_example(trials, first), precision=passing.precision)
    if not (trials.reference_takes(draft) and trials.of(draft).is_wrong):
        return None
    smaller = (draft.at(sizes) for sizes in small_first(draft))
    return next(each for each in smaller if trials.reference_takes(each) and trials.of(each).is_wrong)


def _varied(trials: SchemaTrials, draft: Draft, note: Callable[[str], None]) -> tuple[Draft, Sequence[str]]:
    """The draft with the sizes and values that may vary, and the dimensions that are summed over."""
    draft = find_alternatives(trials, draft, note)
    draft = with_wide_bounds(trials, free_unreferred(trials, draft))
    draft = _with_fixed_sizes_restored(trials, find_dimensions(trials, draft, note))
    draft = find_relations(trials, settle_integers(trials, draft))
    draft = vary_options(trials, _with_fixed_sizes_restored(trials, find_steps(trials, draft)))
    if trials.keeps_faults:
        draft = find_padding(trials, draft, note)
    in_order = dict.fromkeys(draft.groups.values())
    draft = replace(draft, dims={name: draft.dims[name] for name in in_order if name in draft.dims})
    draft = _with_a_scale(trials, draft)
    sums = find_sums(trials, draft)
    tiled = replace(with_long_segments(find_tiles(trials, sums)), reduces=draft.reduces)
    return widen_masks(trials, widen_domains(trials, find_maxima(trials, tiled), note)), sums.reduces


def _concluded(trials: SchemaTrials, draft: Draft, first: Draft) -> tuple[Substrate, Draft]:
    if subtracts := subtracts_sums(trials, draft):
        draft = _without_lone_terms(draft)
    configs = tuner_configs(trials, draft)
    substrate = replace(conclude(draft, first.values), tuner_configs=configs, subtracts_sums=subtracts)
    return replace(substrate, excludes=("views",) if trials.uses_descriptors else ()), draft


def _bare(launcher: str, reference: str) -> Substrate:
    return Substrate("draft", launcher, reference, {}, {"x": Tensor(())})


def _require_imports(trials: SchemaTrials, launcher: str, reference: str) -> None:
    bare, shown = _bare(launcher, reference), Path(launcher).name
    for specialised, how in ((False, ""), (True, " once for each mutant")):
        failure = trials.attempt(functools.partial(trials.imports, bare, specialised), "import", specialised)
        if isinstance(failure, TrialFailure):
            if failure.needs_a_gpu:
                raise IncompleteError(f"{shown} needs a GPU to be imported: {failure.detail}")
            raise BaselineError(f"{shown} or its reference cannot be imported{how}: {failure.detail}")


def _first_draft(
    trials: SchemaTrials,
    names: tuple[str, str],
    example: str,
    for_check: bool,
    reading: IntegerReading,
    values_file: Path | None = None,
) -> Draft:
    loaded = trials.loaded(_bare(*names))
    functions = getattr(loaded, names[0]), getattr(loaded, names[1]) if names[1] else None
    run = functools.partial(first_draft, example, *functions, names, reading, trials.device)
    draft = trials.attempt(
        lambda: run(for_check=for_check, values_file=values_file), "example", reading, values_file
    )
    if isinstance(draft, TrialFailure):
        raise InputError(draft.detail if draft.is_bad_input else f"the example fails: {draft.detail}")
    return draft


def _with_fixed_sizes_restored(trials: SchemaTrials, draft: Draft) -> Draft:
    """Set the sizes that cannot vary back to the example's, since trials may have used smaller ones.

    If the kernel then fails, every size is fixed at the example's.
    """
    restored = draft.at({name: draft.example_size(name) for name in draft.sizes if name not in draft.dims})
    return (
        restored
        if restored == draft or trials.of(restored).is_taken
        else replace(draft.at(draft.example_sizes), dims={})
    )


def _without_lone_terms(draft: Draft) -> Draft:
    """Raise the minimum of each summed dimension to at least 2.

    A single value minus its own mean is exactly 0, which would leave no allowance for rounding.
    """
    raised = {
        name: replace(dim, minimum=max(dim.minimum, dim.nearest_legal(2)))
        for name, dim in draft.dims.items()
        if name in draft.reduces
    }
    mistakes = [each for each in draft.mistakes if all(each.sizes.get(name) != 1 for name in raised)]
    return replace(draft, dims={**draft.dims, **raised}, mistakes=mistakes)


def _with_a_scale(trials: SchemaTrials, draft: Draft) -> Draft:
    """Hold dimensions fixed until the reference accepts the sizes of the scale probe.

    The oracle measures an operator's scale at those sizes, which may be illegal if one dimension bounds
    another, as an image bounds its filter. The smallest go first, since holding them keeps probes small.
    """

    def has_scale(draft: Draft) -> bool:
        wanted = dict.fromkeys(draft.dims, 4) | dict.fromkeys(list(draft.dims)[-1:], 127)
        sizes = {name: dim.nearest_legal(max(wanted[name], dim.minimum)) for name, dim in draft.dims.items()}
        return not sizes or trials.reference_takes(draft.at(sizes))

    while not has_scale(draft):
        choices = [draft.holding([name]) for name in sorted(draft.dims, key=draft.example_size)]
        draft = next(filter(has_scale, choices), choices[0])
    return draft
