"""Which faults count in the headline of a checker that runs only in fp16 or bf16."""

import dataclasses
from collections.abc import Collection, Sequence

from kernelmut.matrix.margins import NOT_RUN
from kernelmut.matrix.probe_traits import traits_of
from kernelmut.matrix.rows import Origin, Outcome
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.matrix.witness import Classification, Exposure, Witness, ended


def in_half_types(
    problem: ProblemMatrix, findings: Sequence[Classification], dtypes: Collection[str]
) -> list[Classification]:
    """Reclassify a problem's faults for a checker that runs only in these half-precision dtypes.

    A fault then counts in the headline only if it gives wrong values in one of `dtypes`. A fault that has not
    run on all probes of those dtypes, and has failed none, keeps its fp32 exposure.
    """
    probes = [
        at
        for at, row in enumerate(problem.probes)
        if row.origin == Origin.VARIANT and problem.is_valid(row)
        if traits_of(row).dtype in dtypes and not traits_of(row).backward
    ]
    cells = problem.cells[:, probes, 0, 0]
    wrong = cells["wrong"] | ended(cells, Outcome.WRONG_SHAPE)
    met_all = (cells["outcome"] != NOT_RUN).all(axis=1)

    def rejudged(finding: Classification) -> Classification:
        if finding.witness and wrong[finding.index].any():
            witness = Witness(probes[wrong[finding.index].argmax()], 0, Exposure.VALUES)
        elif finding.witness and finding.is_headline and met_all[finding.index]:
            witness = finding.witness._replace(exposure=Exposure.DTYPE)
        else:
            return finding
        return dataclasses.replace(finding, witness=witness)

    return list(map(rejudged, findings)) if probes else list(findings)
