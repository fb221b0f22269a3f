"""Name a generated test for what it guards, as in `rms_norm_precision_with_large_values`."""

import itertools
from collections.abc import Iterator, Sequence

from kernelmut.output.tests.pytest_cases import Between, Drawn
from kernelmut.spec.probes.recipe import Values
from kernelmut.substrate.tensors import SEGMENT_DOMAINS

_GUARDED = {"boundary": "bounds", "semantic": "result", "synchronization": "ordering"}
"""What a test guards against each family of faults, where that is not the family's own name."""
_DISTRIBUTIONS = {
    "ties": "ties",
    "sparse": "many zeros",
    "spikes": "outliers",
    "ramp": "sorted values",
    "constant": "equal values",
    "masked": "minus infinity",
    **dict.fromkeys(("log-uniform", "row-scales", "regimes", "harsh-regimes"), "mixed magnitudes"),
}
_MOST_CONDITIONS = 2


def name_for(
    function: str,
    tensors: Sequence[Drawn],
    *,
    of_gradient: bool,
    guards: str = "",
    changed: Sequence[str] | None = None,
    special: Sequence[str] = (),
    otherwise: Sequence[str] = (),
) -> str:
    """A test's name, in words: the function, what the test guards, and what is special about its input.

    `changed` names what differs from the user's own call, if that is known: `shape`, or arguments.
    `special` holds conditions that the tensors do not show, and `otherwise` those to name if none is found.
    """
    conditions = list(dict.fromkeys([*special, *_unusual(tensors)]))
    conditions = conditions or [*otherwise] or [f"other {name}" for name in changed or () if name != "shape"]
    words = [function, "gradient" * of_gradient, _GUARDED.get(guards, guards)]
    if conditions:
        words += ["with", " and ".join(conditions[:_MOST_CONDITIONS])]
    if tensors and (not conditions or "shape" in (changed or ())):
        words += ["at size", "x".join(map(str, max(tensors, key=lambda each: len(each.shape)).shape)) or "1"]
    return " ".join(filter(None, words))


def segments_in_words(kind: str, values: Sequence[float]) -> list[str]:
    """What is special about the segments that a tensor of this kind describes, if it describes any."""
    lengths = segment_lengths(kind, values) if kind in SEGMENT_DOMAINS else []
    if 0 in lengths:
        return ["an empty segment"]
    return ["uneven segments"] * (len(set(lengths)) > 1)


def segment_lengths(kind: str, values: Sequence[float]) -> Sequence[float]:
    """The lengths of the segments that offsets, lengths or counts describe."""
    return [end - start for start, end in itertools.pairwise(values)] if kind == "offsets" else values


def _unusual(tensors: Sequence[Drawn]) -> Iterator[str]:
    for tensor in tensors:
        values = tensor.values
        if tensor.strides:
            yield "strided views"
        if isinstance(values, Between) and values.sentinel is not None:
            yield "sentinels"
        if not isinstance(values, Values):
            continue
        if values.distribution in _DISTRIBUTIONS:
            yield _DISTRIBUTIONS[values.distribution]
        elif abs(values.offset) > 2 * abs(values.scale) and abs(values.offset) > 1:
            yield "negative mean" if values.offset < 0 else "positive mean"
        elif values.scale < 0:
            yield "negative values"
        elif values.scale > 2 or (values.scale < 0.1 and not values.offset):
            yield "large values" if values.scale > 2 else "small values"
