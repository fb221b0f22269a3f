"""The whole inference, in the order in which each finding helps the next. Only a worker imports this."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from kernelmut.errors import BaselineError, InputError
from kernelmut.export.python_text import fresh_name
from kernelmut.inference.abilities import find_backward, find_claims, widen_domains
from kernelmut.inference.dimensions import find_dimensions, find_maxima, find_steps
from kernelmut.inference.draft import Draft
from kernelmut.inference.example import first_draft
from kernelmut.inference.footing import find_footing, require_right_on_example
from kernelmut.inference.sums import find_sums, subtracts_sums
from kernelmut.inference.tiles import find_tiles, tuner_configs
from kernelmut.inference.trials import Failure, Trials
from kernelmut.probe.recipe import Values
from kernelmut.substrate.schema import Dim, Official, OfficialDistribution, Problem, Substrate, Tensor

_USUAL_NAMES = {1: ("n",), 2: ("rows", "cols")}


def survey(trials: Trials, launcher: str, reference: str, example: str) -> tuple[Substrate, list[str]]:
    """The schema, and what the user should know of how it came about."""
    notes: list[str] = []
    by_dim: dict[str, str] = {}

    def note_once(dim: str, sentence: str) -> None:
        by_dim.setdefault(dim, sentence)

    first = _first_draft(trials, launcher, reference, example)
    draft = find_footing(trials, first)
    draft = find_steps(trials, find_dimensions(trials, draft), note_once)
    draft = _with_fixed_sizes_restored(trials, draft)
    in_order = dict.fromkeys(draft.groups.values())
    draft = replace(draft, dims={name: draft.dims[name] for name in in_order if name in draft.dims})
    draft = _with_a_scale(trials, draft)
    sums = find_sums(trials, draft)
    tiled = replace(find_tiles(trials, sums), reduces=draft.reduces)
    draft = widen_domains(trials, find_maxima(trials, tiled, _largest_probed, note_once))
    require_right_on_example(trials, draft)
    claims = tuple(find_claims(trials, draft, notes.append))
    draft = find_backward(trials, replace(draft, reduces=sums.reduces), notes.append)

    if subtracts := subtracts_sums(trials, draft):
        draft = _without_lone_terms(draft)

    spelling = _spelling(draft)
    notes[:0] = [
        f"{text.replace('{}', _label(spelling, dim), 1)} Such sizes are left out."
        for dim, text in by_dim.items()
    ]
    if fixed := [name for name in draft.sizes if name not in draft.dims and draft.sizes[name] > 1]:
        notes.append(
            f"Sizes of {', '.join(str(draft.sizes[name]) for name in fixed)} stay as in the example."
        )
    name = fresh_name(launcher.rpartition(":")[2].removesuffix(".apply"), ())
    substrate = replace(
        _admitting_the_example(draft).substrate(spelling),
        name=name,
        supports=claims,
        tuner_configs=tuner_configs(trials, draft),
        subtracts_sums=subtracts,
        inferred=True,
        problems=(Problem(name, official={"current": _official(draft, first.values, spelling)}),),
    )
    return substrate, [*_caveats(substrate), *notes]


def _first_draft(trials: Trials, launcher: str, reference: str, example: str) -> Draft:
    bare = Substrate("draft", launcher, reference, {}, {"x": Tensor(())})
    for specialised, how in ((False, ""), (True, " once for each mutant")):
        failure = trials.attempt(functools.partial(trials.imports, bare, specialised), "import", specialised)
        if isinstance(failure, Failure):
            raise BaselineError(f"{launcher} or its reference cannot be imported{how}: {failure.detail}")
    function = getattr(trials.loaded(bare), launcher).function
    draft = trials.attempt(lambda: first_draft(example, function, launcher, reference), "example")
    if isinstance(draft, Failure):
        is_ours = draft.detail.startswith("InputError: ")
        raise InputError(draft.detail.partition(": ")[2] if is_ours else f"the example fails: {draft.detail}")
    return draft


def _with_fixed_sizes_restored(trials: Trials, draft: Draft) -> Draft:
    """A size that cannot vary is the example's, even if the footing was found at a smaller one."""
    restored = draft.at({name: draft.example_size(name) for name in draft.sizes if name not in draft.dims})
    return (
        restored
        if restored == draft or trials.of(restored).is_taken
        else replace(draft.at(draft.example_sizes), dims={})
    )


def _without_lone_terms(draft: Draft) -> Draft:
    """A value less its own mean is zero however the value moves, so the oracle would allow no rounding."""
    raised = {
        name: replace(dim, minimum=max(dim.minimum, dim.nearest_legal(2)))
        for name, dim in draft.dims.items()
        if name in draft.reduces
    }
    return replace(draft, dims={**draft.dims, **raised})


def _with_a_scale(trials: Trials, draft: Draft) -> Draft:
    """The oracle measures the operator's scale at set sizes. Dimensions that bound each other may not fit."""
    while draft.dims:
        wanted = {**dict.fromkeys(draft.dims, 4), list(draft.dims)[-1]: 127}
        sizes = {name: dim.nearest_legal(max(wanted[name], dim.minimum)) for name, dim in draft.dims.items()}
        if trials.reference_takes(draft.at(sizes)):
            break
        first, *others = draft.dims
        draft = replace(draft, dims={name: draft.dims[name] for name in others})
        draft = draft.at({first: draft.example_size(first)})
    return draft


def _admitting_the_example(draft: Draft) -> Draft:
    """The kernel is right at the example's size, so a rule that leaves it out was misread."""

    def admitting(dim: Dim, size: int) -> Dim:
        if dim.nearest_legal(size) == size:
            return dim
        return replace(dim, multiple_of=size, power_of_two=False, minimum=size, maximum=size, extra_sizes=())

    return replace(draft, dims={n: admitting(dim, draft.example_size(n)) for n, dim in draft.dims.items()})


def _largest_probed(dim: Dim) -> int:
    return max([10 * dim.tile + 3, *dim.extra_sizes])


def _label(spelling: Mapping[str, str], dim: str) -> str:
    return "a size" if spelling[dim].isdecimal() else spelling[dim]


def _spelling(draft: Draft) -> dict[str, str]:
    """A dimension takes the name of an argument that gives it, or else of the first axis that has it."""
    taken = {
        "f",
        "torch",
        *draft.tensors,
        *draft.options,
        *(draft.backward.upstream if draft.backward else ()),
    }
    spelling = {name: str(size) for name, size in draft.sizes.items()}
    taken |= {slot.owner for slot in draft.groups}
    for name in draft.dims:
        (owner, axis), *_ = slots = draft.slots_of(name)
        usual = _USUAL_NAMES.get(len(draft.shape_of(owner)))
        wanted = usual[axis or 0] if usual else f"{owner}_{axis}"
        if usual and owner != next(iter(draft.tensors)):
            wanted = f"{owner}_{wanted}"
        given = next((slot.owner for slot in slots if slot.axis is None), None)
        spelling[name] = given or fresh_name(wanted, taken)
        taken.add(spelling[name])
    return spelling


def _official(draft: Draft, values: Mapping[str, Values], spelling: Mapping[str, str]) -> Official:
    kinds: dict[str, OfficialDistribution] = {
        name: "uniform" if values[name].distribution == "uniform" else "normal"
        for name, tensor in draft.tensors.items()
        if tensor.is_real and not tensor.initialiser
    }
    usual: OfficialDistribution = next(iter(kinds.values()), "normal")
    sizes = {spelling[name]: draft.example_size(name) for name in draft.dims}
    return Official(sizes, usual, {name: kind for name, kind in kinds.items() if kind != usual})


def _caveats(substrate: Substrate) -> Iterator[str]:
    if not substrate.reference:
        yield "With no reference, a fault only differs from the original, which may itself be wrong."
    if substrate.precision == "tf32":
        yield "Its products may use TF32, so it is judged at that precision."
    elif substrate.precision:
        yield f"It works in {substrate.precision}, and is judged at that precision."
