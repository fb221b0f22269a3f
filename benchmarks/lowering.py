"""Lower every problem of KernelBench, and check each lowered model against fp64 on its pool.

    python -m benchmarks.lowering --kernelbench DIR --matrix DIR

`--matrix` is a copy of the shipped census, which already holds the gates of levels 2 and 3. Level 1 is
bundled there, so its lowered models go into a matrix of their own, beside that one.
"""

import argparse
import json
from pathlib import Path

from kernelmut.analysis.scoring.summary import judge, summarise
from kernelmut.matrix.tables import Matrix
from kernelmut.matrix.witness import WitnessDefinition
from kernelmut.spec.targets.model_files import checkout_problems, problems_named
from kernelmut.workflows.census.mutants import MutantSelection
from kernelmut.workflows.census.run import CensusRequest, run_census

RESULTS = Path(__file__).parent / "results" / "lowering.json"


def gates(request: CensusRequest, folder: Path, ids: dict[str, str]) -> dict[str, dict[str, object]]:
    """`ids` gives KernelBench's id for each problem of the run."""
    report = run_census(request, folder)
    if report.stopped:
        raise SystemExit(f"{report.stopped}; the same command resumes")
    matrix = Matrix(folder)
    found: dict[str, dict[str, object]] = {
        name: {"failure": report.baseline_failures.get(name)} for name in ids
    }
    for each in judge(matrix.problems(report.problems), WitnessDefinition.ORACLE):
        problem, summary = each.problem, summarise(matrix, [each], WitnessDefinition.ORACLE)
        coverage = summary.models[problem.row.id]
        found[problem.row.id] |= {
            "calls": coverage.calls,
            "left_in_pytorch": coverage.left_in_pytorch,
            "valid_probes": int((problem.valid & problem.in_pool).sum()),
            "probes": int(problem.in_pool.sum()),
            "harmless": summary.harmless.tried,
            "harmless_witnessed": summary.harmless.witnessed,
        }
    return {ids[name]: entry for name, entry in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kernelbench", type=Path, required=True)
    parser.add_argument("--matrix", type=Path, required=True)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args()

    def request(targets: list[str]) -> CensusRequest:
        return CensusRequest(
            targets, (), MutantSelection(faults=False), options.device, kernelbench=options.kernelbench
        )

    checkout = checkout_problems(options.kernelbench)
    first = problems_named("L1", checkout)
    others = [*problems_named("L2", checkout), *problems_named("L3", checkout)]
    beside = options.matrix.with_name(f"{options.matrix.name}-level1")
    problems = gates(
        request([str(each.path) for each in first]), beside, {each.path.stem: each.id for each in first}
    )
    problems |= gates(request(["L2", "L3"]), options.matrix, {each.id: each.id for each in others})
    results = {"device": str(Matrix(options.matrix).environment), "problems": problems}
    options.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
