"""The recipes for inputs that rungs write, and how a model's text becomes probes. The text is never run."""

import json
import math
import random
import re
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from kernelmut.spec.probes.recipe import Probe, Values
from kernelmut.spec.targets.target import Target
from kernelmut.support import hashing

DISTRIBUTIONS = {
    "uniform": "uniform on [0, 1)",
    "normal": "standard normal",
    "uniform-times-scalar": "uniform, times one more uniform draw",
    "constant": "one normal draw everywhere",
    "ties": "the integers -2 to 2",
    "sparse": "normal in one element of 16, zero elsewhere",
    "spikes": "normal, with one element of 64 a thousand times larger",
    "ramp": "rises by 1 from the first element to the last",
    "log-uniform": "either sign, with magnitudes from 1e-3 to 1e3",
    "row-scales": "normal, with each slice of the first axis scaled by 1e-3 to 1e3",
    "initial": "a weight as PyTorch's layer starts it, for weights only",
}
"""The distributions that a recipe may use, as a prompt describes them. All are finite."""
LARGEST_MAGNITUDE = 1e30
"""The largest scale or offset, up to which every distribution stays finite in fp32."""

_MOST_TILES = 64
_MOST_BULK = 2**22
_LIST_OF_OBJECTS = re.compile(r"\[\s*\{")


class RecipeOutcome(StrEnum):
    """What became of one of a rung's recipes."""

    USED = "used"
    MALFORMED = "malformed"
    ILLEGAL = "illegal"
    TOO_LARGE = "too-large"
    REFUSED = "refused"
    ORIGINAL_FAILS = "original-fails"
    NOT_RUN = "not-run"


class UnusableRecipe(NamedTuple):
    """A recipe that gives no probe, and why."""

    fate: RecipeOutcome
    reason: str


class _Rejected(Exception):
    """A recipe cannot be used. The arguments are those of `UnusableRecipe`."""


def size_range(target: Target, name: str) -> tuple[int, int]:
    """The least and the greatest size that a recipe may give a dimension.

    The greatest is a power of two where that is legal, so that it does not reveal the tile size.
    """
    dim = target.substrate.dims[name]
    least = dim.nearest_legal(target.minimum(name))
    top = 2 ** math.ceil(math.log2(max(_MOST_TILES * dim.tile, 4 * least, *dim.extra_sizes)))
    return least, dim.nearest_legal(top)


def size_rules(target: Target, name: str) -> list[str]:
    """What the schema asks of a size besides its range, in words."""
    dim = target.substrate.dims[name]
    return [f"a multiple of {dim.multiple_of}"] * (dim.multiple_of > 1) + [
        "a power of two"
    ] * dim.power_of_two


def most_bulk(target: Target) -> int:
    """The most elements that a recipe may ask for."""
    least = {name: size_range(target, name)[0] for name in target.substrate.dims}
    return max(_MOST_BULK, 4 * _bulk(target, least))


def _bulk(target: Target, sizes: Mapping[str, int]) -> int:
    """A recipe's size: its input elements or the product of its sizes, whichever is larger.

    The product bounds the outputs and the work, which can far exceed the inputs.
    """
    return max(math.prod(sizes.values()), target.elements(sizes))


def offered_distributions(target: Target) -> dict[str, list[str]]:
    """The distributions that a recipe may give each tensor. Signs and indices have no choice."""
    return {
        name: [each for each in DISTRIBUTIONS if each != "initial" or tensor.initialiser]
        for name, tensor in target.substrate.tensors.items()
        if tensor.is_real
    }


def answer_schema(target: Target, inputs: int) -> dict[str, Any]:
    """The form of an answer, as a JSON Schema. It puts no limits on sizes, scales or offsets."""

    def record(fields: Mapping[str, Any]) -> dict[str, Any]:
        closed = {"required": list(fields), "additionalProperties": False}
        return {"type": "object", "properties": fields, **closed}

    numbers = {name: {"type": "number"} for name in ("scale", "offset")}
    values = {
        name: record({"distribution": {"type": "string", "enum": offered}, **numbers})
        for name, offered in offered_distributions(target).items()
    }
    sizes = {name: {"type": "integer"} for name in target.substrate.dims}
    recipe = record({"sizes": record(sizes), "values": record(values)})
    return record({"inputs": {"type": "array", "items": recipe, "minItems": inputs, "maxItems": inputs}})


def random_probes(target: Target, inputs: int, seed: int) -> list[Probe | UnusableRecipe]:
    """The probes of R0: log-uniform sizes and scales, and any distribution that a model may choose."""

    def probe(position: int) -> Probe:
        # Only `random()` is used, since no other method is promised the same stream in every Python version.
        draw = random.Random(hashing.key(seed, target.id, position)).random
        ranges = {name: size_range(target, name) for name in target.substrate.dims}
        sizes = {name: int(least * ((most + 1) / least) ** draw()) for name, (least, most) in ranges.items()}
        while _bulk(target, target.legal_sizes(sizes)) > most_bulk(target):
            widest = max(sizes, key=lambda name: sizes[name] / ranges[name][0])
            sizes[widest] = max(sizes[widest] // 2, ranges[widest][0])
        values = {
            name: _values(offered[int(draw() * len(offered))], float(f"{10 ** (6 * draw() - 3):.2g}"), 0)
            for name, offered in offered_distributions(target).items()
        }
        return _probe(target, target.legal_sizes(sizes), values, seed, position)

    return [probe(position) for position in range(inputs)]


def answered_probes(target: Target, answer: str, inputs: int, seed: int) -> list[Probe | UnusableRecipe]:
    """Read exactly `inputs` recipes from an answer.

    Extra recipes are ignored, and each missing recipe counts as malformed.
    """
    recipes = _last_list(answer)

    def entry(position: int) -> Probe | UnusableRecipe:
        if position >= len(recipes):
            held = f"only {len(recipes)} of {inputs} recipes" if recipes else "no JSON list of recipes"
            return UnusableRecipe(RecipeOutcome.MALFORMED, f"the answer holds {held}")
        try:
            return _probe(target, *_checked(target, recipes[position]), seed, position)
        except _Rejected as rejected:
            return UnusableRecipe(*rejected.args)

    return [entry(position) for position in range(inputs)]


def _last_list(answer: str) -> list[object]:
    """The last JSON list of objects in an answer. Prose, fences and drafts may surround it."""
    found: list[object] = []
    decoder, end = json.JSONDecoder(), 0
    while start := _LIST_OF_OBJECTS.search(answer, end):
        try:
            found, end = decoder.raw_decode(answer, start.start())
        except json.JSONDecodeError as error:
            end = max(error.pos, start.end())
        except (ValueError, RecursionError):
            return []
    return found


def _checked(target: Target, recipe: object) -> tuple[dict[str, int], dict[str, Values]]:
    match recipe:
        case {"sizes": dict(sizes), "values": dict(entries), **others} if not others:
            values = {name: _checked_form(entry) for name, entry in entries.items()}
        case _:
            raise _Rejected(RecipeOutcome.MALFORMED, "a recipe is an object of `sizes` and `values` alone")
    if not all(type(size) is int for size in sizes.values()):
        raise _Rejected(RecipeOutcome.MALFORMED, "sizes are whole numbers")

    dims, offered = target.substrate.dims, offered_distributions(target)
    if sizes.keys() != dims.keys() or values.keys() != offered.keys():
        raise _Rejected(
            RecipeOutcome.ILLEGAL, f"it must give sizes {', '.join(dims)} and values {', '.join(offered)}"
        )
    for name, (distribution, *numbers) in values.items():
        if distribution not in offered[name]:
            raise _Rejected(
                RecipeOutcome.ILLEGAL, f"the distribution {distribution[:40]!r} is not offered for {name}"
            )
        if not all(abs(number) <= LARGEST_MAGNITUDE for number in numbers):
            raise _Rejected(
                RecipeOutcome.ILLEGAL, f"{name} has a scale or offset beyond {LARGEST_MAGNITUDE:g}"
            )
    for name in dims:
        if sizes[name] < target.minimum(name):
            raise _Rejected(RecipeOutcome.ILLEGAL, f"{name} is under its least, {target.minimum(name)}")
    for name in dims:
        if sizes[name] > (most := size_range(target, name)[1]):
            raise _Rejected(RecipeOutcome.TOO_LARGE, f"{name} is over {most}")
        if sizes[name] != dims[name].nearest_legal(sizes[name]):
            raise _Rejected(RecipeOutcome.ILLEGAL, f"{name} must be {' and '.join(size_rules(target, name))}")
    if _bulk(target, sizes) > most_bulk(target):
        raise _Rejected(
            RecipeOutcome.TOO_LARGE, f"its sizes' product or its elements are over {most_bulk(target)}"
        )
    return {name: sizes[name] for name in dims}, {name: _values(*entry) for name, entry in values.items()}


def _checked_form(entry: object) -> tuple[str, float, float]:
    match entry:
        case {"distribution": str(distribution), **numbers} if numbers.keys() <= {"scale", "offset"}:
            scale: Any = numbers.get("scale", 1)
            offset: Any = numbers.get("offset", 0)
            if {type(scale), type(offset)} <= {int, float}:
                return distribution, scale, offset
    raise _Rejected(
        RecipeOutcome.MALFORMED, "values are a `distribution`, with numbers for `scale` and `offset`"
    )


def _values(distribution: str, scale: float, offset: float) -> Values:
    return Values(distribution) if distribution == "initial" else Values(distribution, scale, offset)


def _probe(
    target: Target, sizes: Mapping[str, int], values: Mapping[str, Values], seed: int, position: int
) -> Probe:
    """Make a recipe's probe. All rungs use the same seeds, so they differ only in what they chose."""
    own_seed = hashing.key(seed, target.id, position) % 2**31
    every = {name: values.get(name, Values("uniform")) for name in target.substrate.tensors}
    return Probe(
        sizes,
        every,
        own_seed,
        weight_seed=own_seed + 1,
        options=target.options,
        generator=target.generator_at(sizes),
    )
