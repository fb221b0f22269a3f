"""Inputs on which a user's kernel is silently wrong: edge inputs, and those of an inferred schema.

The user never declared these inputs legal, so only some of them count as certain bugs.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from kernelmut.matrix.rows import GateRow, Outcome
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.spec.probes.recipe import EDGE_DISTRIBUTIONS, MASKED, Probe, Values
from kernelmut.spec.probes.stored import probe_from_recipe
from kernelmut.spec.targets.inferred_domain import OUTSIDE_THE_GUESS, REFUSED
from kernelmut.spec.targets.target import Target
from kernelmut.substrate import Substrate

_ENDED = f"{REFUSED}the unmutated code fails "
_SIZES_ALONE = re.compile(r"([^,=]+ = \d+(, |$))*(backward)?")
"""Matches a key of `wrong_on` whose input differs from the user's example only in sizes or direction."""
_LEAST_SIZE = 3
"""The smallest integer argument that may be a size. Smaller ones are taken to be axes or flags."""


@dataclass(frozen=True)
class SuspectedBug:
    """An input on which the unmutated kernel is wrong and raises nothing."""

    input: str
    failure: str
    certain: bool
    """Whether this is surely a bug, and not the result of a wrong guess in the inferred schema.

    The input must differ from the user's example only in its sizes or in running the backward pass.
    """
    fails_gates: bool = True
    """Whether this bug makes every CI gate fail. False only for a bug on strided tensors."""
    edge: str = ""
    """For an edge input: its kind, as a schema's `excludes` names it."""


def found_by_trials(substrate: Substrate) -> list[SuspectedBug]:
    """The suspected bugs that were found while inferring the schema, which lists them in `wrong_on`."""
    return [
        SuspectedBug(input, failure, bool(_SIZES_ALONE.fullmatch(input)) and not _may_hide_a_rule(substrate))
        for input, failure in substrate.wrong_on.items()
    ]


def suspected_bugs(problems: Iterable[ProblemMatrix]) -> dict[str, list[SuspectedBug]]:
    """The suspected bugs of each problem.

    Certain bugs come first, and then those with the smallest inputs.
    """
    # Parsing a problem's source is slow, so skip the problems that cannot have a suspected bug.
    targets = (
        (each, each.target)
        for each in problems
        if "inferred" in each.row.source or any(map(_failure, each.gates.values()))
    )
    found = {
        target.id: [*found_by_trials(target.substrate), *_found_by_probes(problem, target)]
        for problem, target in targets
        if target
    }
    return {name: sorted(bugs, key=lambda bug: not bug.certain) for name, bugs in found.items() if bugs}


def _found_by_probes(problem: ProblemMatrix, target: Target) -> Iterable[SuspectedBug]:
    gated = [
        (row.name, probe_from_recipe(row.recipe), problem.gates[row.key])
        for row in sorted(problem.probes, key=lambda row: row.elements)
        if row.key in problem.gates
    ]
    ordinary = Counter(not gate.invalid for _, probe, gate in gated if _is_like_the_example(probe, target))
    # If most probes like the example are invalid, the kernel may not be meant to take such values at all.
    is_plain = ordinary[True] > ordinary[False] and not _may_hide_a_rule(target.substrate)
    reported_edges: set[str] = set()
    for name, probe, gate in gated:
        # Of each kind of edge input, only the smallest that fails is listed.
        if (failure := _failure(gate)) and probe.edge_kind not in reported_edges:
            if probe.edge_kind:
                reported_edges.add(probe.edge_kind)
            sizes = [f"{dim} = {size}" for dim, size in probe.sizes.items()]
            # Neither is a certain bug: a hang may be due to a busy machine, and a crash to a deliberate
            # device-side assertion.
            is_measured = not failure.startswith((f"({Outcome.HUNG})", f"({Outcome.CRASHED})"))
            certain = is_plain and is_measured and _is_like_the_example(probe, target)
            values = _edge_in_words(probe) if probe.edge_kind else name.partition("/")[2] or name
            is_dense = probe.layout == "dense"
            yield SuspectedBug(", ".join([*sizes, values]), failure, certain, is_dense, probe.edge_kind)


def _edge_in_words(probe: Probe) -> str:
    words = [
        f"{'-inf' if values.distribution == MASKED else int(values.offset)} in {name}"
        for name, values in probe.values.items()
        if values.distribution in EDGE_DISTRIBUTIONS
    ]
    return ", ".join([*(words or [f"{probe.layout} views"]), *["backward"] * probe.backward])


def _failure(gate: GateRow) -> str | None:
    """A description of how the original is silently wrong on the gate's probe, or None if it is not.

    An exception or a compile error is not silent: it counts as refusing the input.
    """
    why = gate.invalid or ""
    if why.startswith(OUTSIDE_THE_GUESS):
        return why.removeprefix(OUTSIDE_THE_GUESS)
    endings = tuple(f"{_ENDED}({each})" for each in (Outcome.WRONG_SHAPE, Outcome.CRASHED, Outcome.HUNG))
    return why.removeprefix(_ENDED) if why.startswith(endings) else None


def _is_like_the_example(probe: Probe, target: Target) -> bool:
    official = target.problem.official.get("current")
    return (
        official is not None
        and not probe.edge_kind
        and (probe.dtype, probe.layout, probe.upstream_layout) == ("float32", "dense", "dense")
        and all(
            probe.values[name] == Values(official.exceptions.get(name, official.values))
            for name, tensor in target.substrate.tensors.items()
            if tensor.is_real and not tensor.initialiser
        )
    )


def _may_hide_a_rule(substrate: Substrate) -> bool:
    """Whether an inferred schema may lack a constraint on the kernel's inputs.

    For example, indices may have to be sorted, or an integer argument may have to equal a size.
    """
    numbers = [value for value in substrate.options.values() if type(value) is int]
    numbers += [int(word) for word in re.findall(r"(?<![\w.])\d+(?![\w.])", substrate.call_text)]
    has_indices = any(tensor.domain == "index" for tensor in substrate.tensors.values())
    return has_indices or max(numbers, default=0) >= _LEAST_SIZE
