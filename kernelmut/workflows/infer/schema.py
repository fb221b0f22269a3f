"""Turn the final draft into a schema, with names taken from the user's arguments."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from kernelmut.spec.probes.recipe import Values
from kernelmut.substrate import Dim, Official, OfficialDistribution, Problem, Substrate
from kernelmut.support.python_text import fresh_name
from kernelmut.workflows.infer.draft import Draft, problem_name

LEFT_OUT = "The reference also takes"
"""Starts a note on an input that is left out, although the reference takes it."""
_USUAL_NAMES = {1: ("n",), 2: ("rows", "cols")}


def left_out_in_words(what: str) -> str:
    """The note on an input that the reference takes, and that the kernel may not be meant for."""
    return f"{LEFT_OUT} {what}, and the kernel is then wrong. If callers pass that, give such an example."


def conclude(draft: Draft, values: Mapping[str, Values]) -> Substrate:
    """Turn the last draft into a schema. `values` are the distributions that resemble the example's."""
    spelling, name = _spelling(draft), problem_name(draft.launcher)
    return replace(
        _admitting_the_example(draft).substrate(spelling),
        name=name,
        inferred=True,
        problems=(Problem(name, official={"current": _official(draft, values, spelling)}),),
        wrong_on=dict(_wrong_inputs(draft, spelling)),
    )


def _wrong_inputs(draft: Draft, spelling: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Describe the smallest wrong trial for each dimension and kind of input, with what went wrong."""
    for dim, manner in dict.fromkeys((each.dim, each.manner) for each in draft.mistakes):
        own = [each for each in draft.mistakes if (each.dim, each.manner) == (dim, manner)]
        least = min(own, key=lambda each: each.sizes[each.dim] if each.dim else 0)
        named = [name for name in least.sizes if name in draft.dims or name == dim]
        sizes = [f"{_label(draft, spelling, name)} = {least.sizes[name]}" for name in named]
        yield ", ".join(sizes + [manner] * bool(manner)), least.detail


def _label(draft: Draft, spelling: Mapping[str, str], dim: str) -> str:
    return spelling[dim] if dim in draft.dims else str(draft.slots_of(dim)[0])


def _admitting_the_example(draft: Draft) -> Draft:
    """Fix a dimension at the example's size if its inferred rule excludes that size.

    The kernel is right at the example's size, so such a rule was inferred wrongly.
    """

    def admitting(dim: Dim, size: int) -> Dim:
        if dim.nearest_legal(size) == size:
            return dim
        return replace(dim, multiple_of=size, power_of_two=False, minimum=size, maximum=size, extra_sizes=())

    return replace(draft, dims={n: admitting(dim, draft.example_size(n)) for n, dim in draft.dims.items()})


def _spelling(draft: Draft) -> dict[str, str]:
    """Name each dimension after an argument that gives it, or else after the first axis that has it."""
    taken = {
        "f",
        "torch",
        *draft.tensors,
        *draft.options,
        *(draft.backward.upstream if draft.backward else ()),
    }
    spelling = {name: name if name in draft.options else str(size) for name, size in draft.sizes.items()}
    taken |= {slot.owner for slot in draft.groups}
    for name in draft.dims:
        slots = [slot for slot in draft.slots_of(name) if slot not in draft.forms]
        if not slots:
            spelling[name] = fresh_name(draft.forms[draft.slots_of(name)[0]].name or "n", taken)
            taken.add(spelling[name])
            continue
        owner, axis = slots[0]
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


def caveats(draft: Draft) -> Iterator[str]:
    """Notes for the user on what an inferred schema holds fixed or cannot prove."""
    free = {*draft.dims, *draft.options}
    if fixed := [size for name, size in draft.sizes.items() if name not in free and size > 1]:
        yield f"Sizes of {', '.join(map(str, fixed))} stay as in the example."
    if kept := [name for name, tensor in draft.tensors.items() if tensor.generator == f"example_{name}"]:
        yield (
            f"The role of {', '.join(kept)} is unknown, so the example's values are kept. To vary them,"
            " replace `generator` in the schema with a domain, or edit that function."
        )
    if draft.is_saved:
        yield "The tensors are the example's own, since no agreement was seen on them or others like them."
    if not draft.reference:
        yield "With no reference, a fault only differs from the original, which may itself be wrong."
    if not draft.precision and any(each.dtype == "float64" for each in draft.tensors.values()):
        yield "It takes float64, but is judged at the precision of float32."
    if draft.precision == "tf32":
        yield "Its products may use TF32, so it is judged at that precision."
    elif draft.precision:
        yield f"It works in {draft.precision}, and is judged at that precision."
