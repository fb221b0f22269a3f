"""The lowered models and their hidden tests. Each function also gives rows for "What was not run"."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from benchmarks.results_page.markdown import Values, counted, named, of, table
from benchmarks.results_page.shipped import LEVELS, OFFICIAL, Shipped, at_level, protocol, results
from kernelmut.analysis.scoring.scores import headline_verdicts, is_scaled, verdicts_on
from kernelmut.analysis.scoring.summary import JudgedProblems
from kernelmut.errors import IncompleteError
from kernelmut.matrix.rows import Origin, ProgramKind
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.matrix.witness import MutantClass, original_bugs
from kernelmut.output.tests.hidden_tests import HiddenTests, export
from kernelmut.support.words import count, percent

Gaps = list[tuple[str, str]]
"""What was not run, and why."""
_BUDGET = 2


def gate_failure(problem: ProblemMatrix) -> str | None:
    """None too while some of its pool has not met the gate."""
    if bugs := original_bugs(problem):
        return bugs[0]
    gates = [problem.gates.get(probe.key) for probe in problem.probes if probe.origin == Origin.POOL]
    if all(gate and gate.invalid for gate in gates):
        return f"no probe is valid: {', '.join(sorted({gate.invalid for gate in gates}))}"
    return None


def model_values(shipped: Shipped) -> tuple[Values, Gaps]:
    levels = {level: own for level in LEVELS if (own := at_level(shipped.models, level))}
    columns = [_funnel(shipped, level, own) for level, own in levels.items()]
    rows = ([name, *(column[name] for column in columns)] for name in (columns[0] if columns else ()))
    failures = {p.row.id: why for p, _ in shipped.models if (why := gate_failure(p))}
    summary, whole = shipped.summary(shipped.models), shipped.summary(shipped.judged)
    left = sum((Counter(each.left_in_pytorch) for each in summary.models.values()), Counter())
    official, lowering = protocol(OFFICIAL), results("lowering")
    said = [verdicts_on(each, official) for each in shipped.models]
    rejected = [own for own in said if own[own[0].problem.original].rejected]
    values: Values = {
        "models": count(len(shipped.models), "lowered model"),
        "all_witnessed": f"{whole.funnel['witnessed']:,}",
        "model_funnel": table(["Level", *(f">{level}" for level in levels)], rows),
        "left_in_pytorch": counted({f"`{name}`": total for name, total in left.items()}),
        "model_failures": "; ".join(f"{name} ({why})" for name, why in failures.items()) or "none",
        "model_crashes": ", ".join(summary.crashed_rewrites) or "none",
        "models_rejected": of(len(rejected), len(said)),
        "lowering": _lowering(lowering, shipped) if lowering else "",
    }

    absent = [each for each in shipped.rulings if each.problem not in shipped.matrix.problem_rows]
    unfinished = {
        problem.row.id: total
        for problem, found in shipped.models
        if problem.row.id not in failures and (total := sum(f.verdict == MutantClass.NOT_RUN for f in found))
    }
    known = {name for name, each in (lowering or {}).get("problems", {}).items() if each["failure"]}
    refereeable = {each.problem for each in absent if each.refereeable}
    gaps = [
        (f"The faults of {named(problems)}", why)
        for problems, why in (
            ({each.problem for each in absent} - refereeable, "The problem cannot be refereed"),
            (refereeable & known | failures.keys(), "The model could not be lowered, or fails its gate"),
            (refereeable - known, "The shipped census lacks the model"),
        )
        if problems
    ]
    if unfinished:
        why = "They allocate far more than the original, or their run is unfinished"
        gaps.append((f"{sum(unfinished.values()):,} mutants of {named(unfinished)}", why))
    if unmet := [own[0].problem.row.id for own in said if own[own[0].problem.original].rejected is None]:
        gaps.append((f"The official sizes of {named(unmet)}", "GPU time. Their faults count as open above"))
    met = (own for own in said if own[0].problem.row.id not in unmet)
    if undecided := sum(fault.rejected is None for own in met for fault in headline_verdicts(own)):
        why = (
            "They outran our time limit or the arena, or stopped at a wrong shape that a later pool may hide"
        )
        gaps.append((f"{undecided:,} more witnessed faults of models, at the official sizes", why))
    if scaled := [problem.row.id for problem, _ in shipped.models if is_scaled(problem, official)]:
        gaps.append((f"The official sizes of {named(scaled)}", "They did not fit, and ran smaller"))
    if not lowering:
        why = "`benchmarks.lowering` has not been run. Level 1 is measured on its bundled substrates"
        gaps.append(("Lowering level 1, and the models that the census lacks", why))
    return values, gaps


def _funnel(shipped: Shipped, level: str, judged: Sequence[JudgedProblems]) -> dict[str, str]:
    summary, problems = shipped.summary(judged), [each.problem for each in judged]
    calls = sum(each.calls for each in summary.models.values())
    left = sum(sum(each.left_in_pytorch.values()) for each in summary.models.values())
    drawn = sorted(sum(row.kind == ProgramKind.FAULT for row in each.mutants) for each in problems)
    valid = [each.valid[each.in_pool] for each in problems]
    passing = sum(own.any() and not gate_failure(each) for each, own in zip(problems, valid, strict=True))
    return {
        "Models": of(len(judged), sum(each.problem.startswith(f"{level}/") for each in shipped.rulings)),
        "That pass their gate": f"{passing}",
        "Valid probes": of(sum(int(own.sum()) for own in valid), sum(map(len, valid))),
        "Calls of a kernel": f"{calls:,}",
        "Their share of the operators": percent(calls / (calls + left)),
        "Faults drawn for a model": " to ".join(map(str, dict.fromkeys((drawn[0], drawn[-1])))),
        "Faults drawn in all": f"{summary.mutants:,}",
        **{f"`{name}`": f"{total:,}" for name, total in summary.funnel.items()},
        "Witnessed by `values`, the headline": f"{summary.witnessed_by['values']:,}",
        "Harmless rewrites with a witness": of(summary.harmless.witnessed, summary.harmless.tried),
    }


def _lowering(lowering: Any, shipped: Shipped) -> str:
    problems = lowering["problems"]
    passing = {name for name, each in problems.items() if not each["failure"] and each.get("valid_probes")}
    unrefereeable = {each.problem for each in shipped.rulings if each.refereeable is False}
    witnessed, tried = (
        sum(each.get(key, 0) for each in problems.values()) for key in ("harmless_witnessed", "harmless")
    )
    text = (
        f"\n`benchmarks.lowering` lowered level 1 as well, and ran only the correct programs,"
        f" on {lowering['device']}.\n"
        f"**{of(len(passing), len(problems))}** problems are lowered and pass their gate."
        f" Harmless rewrites with a witness: {of(witnessed, tried)}.\n"
    )
    failing = [
        [name, "No" if name in unrefereeable else "Yes", each["failure"] or "No probe is valid"]
        for name, each in problems.items()
        if name not in passing
    ]
    return text + (f"\n{table(['The others', 'Refereeable', 'Why'], failing)}\n" if failing else "")


def hidden_test_values(shipped: Shipped) -> tuple[Values, Gaps]:
    levels = {level: tests for level in LEVELS if (tests := _hidden_tests(shipped, level))}
    problems = {name: own for tests in levels.values() for name, own in tests.problems.items()}
    rows = (
        [
            level,
            sum(not own.rejects_original for own in tests.problems.values()),
            f"{every.scored:,}",
            *(percent(every.share(n)) for n in (every.standard, every.with_same_size, every.with_resized)),
            *(percent(held_out.share(n)) for n in (held_out.with_same_size, held_out.with_resized)),
        ]
        for level, tests in levels.items()
        for every, held_out in [(tests.faults, tests.held_out)]
    )
    headers = ["Problems", "Faults", "Five trials", "With same-size tests", "With resized too"]
    headers += ["Held out: same size", "Held out: resized too"]
    scored = {name: own for name, own in problems.items() if not own.rejects_original}
    checked = results("hidden_tests")
    values: Values = {
        "hidden_tests": table(["Level", *(f">{each}" for each in headers)], rows),
        "hidden_without_tf32": of(sum(own.reference_tf32 == "off" for own in scored.values()), len(scored)),
        "hidden_rejected": named(problems.keys() - scored.keys()),
        "hidden_empty": named(name for name, own in scored.items() if not own.same_size),
        "hidden_not_run": f"{sum(tests.faults.not_run for tests in levels.values()):,}",
        "hidden_checked": _checked(checked) if checked else "",
    }

    gaps = []
    in_census = {each.problem for each in shipped.rulings} & shipped.matrix.problem_rows.keys()
    if unmeasured := in_census - problems.keys():
        gaps.append((f"Hidden tests for {named(unmeasured)}", "They have not met `kernelbench-candidates`"))
    if partly := [name for tests in levels.values() for name in tests.partly_measured]:
        why = "Their hidden tests are chosen and scored on the rest"
        gaps.append((f"Some of `kernelbench-candidates` on {named(partly)}", why))
    loader = "in KernelBench-Verified's own loader"
    if not checked:
        gaps.append((f"The hidden tests {loader}, on a GPU", "`benchmarks.hidden_tests` has not been run"))
    elif unchecked := problems.keys() - {
        name for name, own in checked["problems"].items() if "seconds" in own
    }:
        gaps.append((f"The hidden tests of {named(unchecked)} {loader}", "That run did not get through them"))
    return values, gaps


def _hidden_tests(shipped: Shipped, level: str) -> HiddenTests | None:
    if not (judged := at_level(shipped.judged, level)):
        return None
    try:
        return export(
            judged, shipped.matrix.environment, budget=_BUDGET, tolerance=None, matrix=None, out=None
        )
    except IncompleteError:
        return None


def _checked(checked: Any) -> str:
    rows = (
        [f"`{folder}`", counted({f"`{outcome}`": total for outcome, total in outcomes.items()})]
        for folder, outcomes in checked["summary"].items()
    )
    return (
        "\nKernelBench-Verified's own loader and hidden check ran the files, with each problem's reference\n"
        f"as the candidate, on {checked['device']} with torch {checked['torch']}.\n"
        "`benchmarks/results/hidden_tests.json` names the problems.\n\n"
        f"{table(['Folder', 'Outcomes'], rows)}\n"
    )
