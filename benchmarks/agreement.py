"""Usage: python -m benchmarks.agreement MATRIX MATRIX

Whether two matrices hold the same verdicts, on the programs and probes that both have. They may come from
different devices. Prints JSON.
"""

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kernelmut.matrix.margins import NOT_RUN
from kernelmut.matrix.rows import ProgramKind
from kernelmut.matrix.tables import Matrix, ProblemMatrix
from kernelmut.matrix.verdicts import case_verdicts, rejects
from kernelmut.matrix.witness import MutantClass, findings
from kernelmut.spec.protocols.protocol import Protocol
from kernelmut.spec.protocols.protocol_file import built_in_protocols

_VERDICT = ["outcome", "wrong", "stray_write"]


def compare_verdicts(first: Path, second: Path, protocols: Sequence[Protocol]) -> dict[str, Any]:
    matrices = Matrix(first), Matrix(second)
    counts: Counter[str] = Counter()
    differences: dict[str, list[str]] = defaultdict(list)
    other_cells: dict[str, int] = {}
    others = {problem.row.id: problem for problem in matrices[1].problems()}
    for ours in matrices[0].problems():
        if (theirs := others.get(ours.row.id)) is None:
            continue
        verdicts, cells = (dict(_verdicts(each, protocols)) for each in (ours, theirs)), _cells(ours, theirs)
        our_verdicts, their_verdicts = verdicts
        for mutant in (row for row in ours.mutants if row.id in our_verdicts and row.id in their_verdicts):
            counts["mutants" if mutant.kind == ProgramKind.FAULT else "correct_programs"] += 1
            said = our_verdicts[mutant.id], their_verdicts[mutant.id]
            for judge in (name for name in said[0] if name in said[1]):
                kind = "classes" if judge == "class" else "protocol_verdicts"
                counts[kind] += 1
                counts[f"equal_{kind}"] += said[0][judge] == said[1][judge]
                if said[0][judge] != said[1][judge]:
                    race = " (marked as a race)" * mutant.race
                    differences[mutant.id].append(f"{judge}: {said[0][judge]} or {said[1][judge]}{race}")
            compared, unequal = cells[mutant.id]
            counts.update(cells=compared, equal_cells=compared - unequal)
            other_cells |= {mutant.id: unequal} if unequal else {}
    return {
        "devices": [str(matrix.environment) for matrix in matrices],
        **counts,
        "programs_with_another_verdict": differences,
        "programs_with_other_cells": other_cells,
    }


def _verdicts(problem: ProblemMatrix, protocols: Sequence[Protocol]) -> Iterator[tuple[str, dict[str, str]]]:
    """For each program that ran: its class, and the verdict of each protocol that has one."""
    said = {protocol.name: list(map(rejects, case_verdicts(problem, protocol))) for protocol in protocols}
    for found in findings(problem):
        if found.verdict != MutantClass.NOT_RUN:
            known = {name: own[found.index] for name, own in said.items() if own[found.index] is not None}
            by_protocol = {name: "rejects" if rejected else "accepts" for name, rejected in known.items()}
            yield found.mutant.id, {"class": f"{found.verdict}/{found.exposure.label}", **by_protocol}


def _cells(ours: ProblemMatrix, theirs: ProblemMatrix) -> dict[str, tuple[int, int]]:
    """For each program: the pool's cells that both ran, and how many of those differ."""
    pools = [
        {row.recipe: at for at, row in enumerate(each.probes) if each.in_pool[at]} for each in (ours, theirs)
    ]
    shared = sorted(pools[0].keys() & pools[1].keys())
    our_rows, their_rows = (
        dict(
            zip(
                (row.id for row in each.mutants),
                each.cells[..., 0][:, [pool[r] for r in shared]],
                strict=True,
            )
        )
        for each, pool in zip((ours, theirs), pools, strict=True)
    )
    counts = {}
    for name in our_rows.keys() & their_rows.keys():
        a, b = our_rows[name], their_rows[name]
        both = (a["outcome"] != NOT_RUN) & (b["outcome"] != NOT_RUN)
        counts[name] = int(both.sum()), int(np.count_nonzero(both & (a[_VERDICT] != b[_VERDICT])))
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("matrices", type=Path, nargs=2)
    compared = compare_verdicts(*parser.parse_args().matrices, list(built_in_protocols().values()))
    print(json.dumps(compared, indent=1))
