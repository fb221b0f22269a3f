"""Cut a run into the shards that actors take one at a time."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernelmut.matrix.tables import Matrix
from kernelmut.spec.targets.target import Target
from kernelmut.workflows.census.mutants import MutantSelection, make_mutants

# With more shards a lost node costs less work, but each shard must prepare its problems' probes again.
_SHARDS_PER_ACTOR = 4
_MOST_MUTANTS_PER_SHARD = 500


class Shard(NamedTuple):
    """One part of a run: a selection of mutants, and the problems that they belong to."""

    selection: MutantSelection
    problems: list[str]


def split(targets: Sequence[Target], selection: MutantSelection, actors: int) -> list[Shard]:
    """Split `selection` into shards that together hold exactly its mutants. It may be a shard itself."""
    count = sum(len(mutants.selected) for mutants in make_mutants(targets, selection))
    cuts = min(count, max(_SHARDS_PER_ACTOR * actors, math.ceil(count / _MOST_MUTANTS_PER_SHARD)))
    part, parts = selection.shard
    shards = []
    for cut in range(1, cuts + 1):
        narrowed = dataclasses.replace(selection, shard=((part - 1) * cuts + cut, parts * cuts))
        if problems := [mutants.target.id for mutants in make_mutants(targets, narrowed)]:
            shards.append(Shard(narrowed, problems))
    return shards


def whole_problems(folder: Path, problems: Sequence[str], selection: MutantSelection) -> list[Shard]:
    """The shards of the last pass, which tries each probe that a search found on the other mutants.

    There is one shard for each problem that has such a probe.
    """
    return [
        Shard(dataclasses.replace(selection, problems=[problem.row.id]), [problem.row.id])
        for problem in Matrix(folder).problems(problems)
        if problem.found_probes
    ]
