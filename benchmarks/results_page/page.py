"""Each function gives the values of some of the template's placeholders."""

import string
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.results_page import published
from benchmarks.results_page.cuda import cuda_values
from benchmarks.results_page.depth import depth_values
from benchmarks.results_page.markdown import Values, counted, named, of, table, table_row
from benchmarks.results_page.models import hidden_test_values, model_values
from benchmarks.results_page.referee import referee_values
from benchmarks.results_page.shipped import (
    BENCHMARKS,
    LOOSE,
    OFFICIAL,
    Shipped,
    at_level,
    bundled,
    protocol,
    results,
)
from kernelmut import api
from kernelmut.analysis.cover.synthesis import synthesise
from kernelmut.analysis.scoring.league import League
from kernelmut.analysis.scoring.scores import score
from kernelmut.analysis.scoring.summary import JudgedProblems
from kernelmut.cli.views.league import efficiency_cells, league_cells, points
from kernelmut.matrix.rows import ProgramKind
from kernelmut.matrix.witness import MutantClass, WitnessDefinition
from kernelmut.mutation.catalogue import fault_rules
from kernelmut.mutation.rule import FAMILIES
from kernelmut.output.reports.league_wording import ranking_in_words
from kernelmut.support.languages import Language
from kernelmut.support.words import number, percent, percent_range, wide_bounds

PAGES = {"template.md": BENCHMARKS.parent / "docs" / "results.md", "studies.md": BENCHMARKS / "README.md"}
_VERIFIED = "kernelbench-verified"
_BROKEN_BY_CAST = "L1/95"
_MOST_RULES = 8


def render() -> dict[Path, str]:
    """The text of each page."""
    shipped, league, tolerance = Shipped(), api.league(), api.tolerance(OFFICIAL, problems="L1")
    problems = league.matrix.problems
    vacuous = [name for name, each in tolerance.problems.items() if each.vacuity.zeros_pass]
    values = _census(shipped) | _league(league) | _efficiency(league)
    values |= _kernelbench(at_level(shipped.judged, "L1")) | _differences(shipped, problems, vacuous)
    values |= _tolerances(tolerance, vacuous) | _cheats() | _agreement() | _ladder() | _suites(shipped)
    values |= depth_values(shipped, problems) | referee_values(shipped.rulings) | cuda_values(shipped)
    (models, model_gaps), (tests, test_gaps) = model_values(shipped), hidden_test_values(shipped)
    values |= models | tests | {"gaps": "".join(f"{table_row(gap)}\n" for gap in model_gaps + test_gaps)}
    templates = {page: Path(__file__).with_name(name).read_text("utf-8") for name, page in PAGES.items()}
    return {page: string.Template(text).substitute(values) for page, text in templates.items()}


def _census(shipped: Shipped) -> Values:
    matrix = shipped.summary(shipped.bundled)
    faults = [each for _, found in shipped.bundled for each in found if each.mutant.kind == ProgramKind.FAULT]
    witnessed = [finding.mutant for finding in faults if finding.witness]
    families, shown = Counter(mutant.family for mutant in witnessed), {mutant.rule for mutant in witnessed}
    searched = sum(matrix.funnel[name] for name in ("witnessed", "unwitnessed", "always-fails"))
    survivors = Counter(
        finding.mutant.rule for finding in faults if finding.verdict == MutantClass.UNWITNESSED
    )
    return {
        "device": f"{matrix.device} with torch {matrix.torch} and Triton {matrix.triton}",
        "other_problems": sum(not name.startswith("L1/") for name in matrix.problems),
        "mutants": f"{matrix.mutants:,} mutants of {matrix.edits:,} edits",
        "funnel": counted(matrix.funnel),
        "by_family": counted({name: families[name] for name in FAMILIES}),
        "by_exposure": counted({f"`{name}`": total for name, total in matrix.witnessed_by.items()}),
        "rules": of(len(shown), len(fault_rules(Language.TRITON))),
        "idle_rules": ", ".join(
            f"`{name}`" for name in sorted({rule.id for rule in fault_rules(Language.TRITON)} - shown)
        ),
        "harmless": of(matrix.harmless.witnessed, matrix.harmless.tried),
        "crashed_rewrites": ", ".join(matrix.crashed_rewrites),
        "witnessed_share": percent(matrix.funnel["witnessed"] / searched),
        "survivors": counted({f"`{name}`": total for name, total in survivors.most_common(_MOST_RULES)}),
    }


def _league(league: League) -> Values:
    matrix, rows = league.matrix, []
    for row in league.protocols:
        name, detection, *others = league_cells(row)
        rows.append(
            [
                f"`{name}`",
                row.upstream or "None: our own",
                detection,
                percent_range(row.interval),
                *others,
                published.DETECTION.get(name, ""),
            ]
        )
    headers = ["Detects", "Interval", "Of", "Gain", "On", "False rejections", "Cheats stopped", "Seconds"]
    as_named = sorted(league.protocols, key=lambda each: each.position)
    some = (each for each in as_named if 0 < each.false_rejections < each.correct_programs)
    return {
        "league_problems": len(matrix.problems),
        "league_named": named(league.problems),
        "league_scope": league.scope,
        "league_ranking": ranking_in_words(league),
        "caveats": "\n".join(f"- `{each.name}`: {each.caveat}" for each in league.protocols if each.caveat),
        "league_targets": " ".join(matrix.problems),
        "league": table(
            ["Protocol", "Our model of", *(f">{each}" for each in (*headers, "Published"))], rows
        ),
        "judged_by_all": f"{sum(league.judged_by_all.values()):,}",
        "judged_by_family": ", ".join(f"{total} {name}" for name, total in league.judged_by_all.items()),
        "false_rejections": table(
            ["Protocol", "Rejects the original of"],
            (
                [f"`{each.name}`", ", ".join(each.originals_rejected) or "None: only rewrites"]
                for each in some
            ),
        ),
    }


def _efficiency(league: League) -> Values:
    cells = {each.name: efficiency_cells(each)[1:] for each in league.protocols}
    by_name = {each.name: each for each in league.protocols}
    strategies = (
        [
            f"`{name}`",
            *cells[name][:2],
            percent(faulty / published.FAULTY_CASES),
            cells[name][2],
            percent(correct / published.CORRECT_CASES),
        ]
        for name, (faulty, correct) in published.STRATEGIES.items()
    )
    fuzzers = (
        [f"`{name}`", percent(by_name[name].detection), cells[name][0]]
        for name in ("schema-fuzz", "uniform-fuzz", "gpuemu", OFFICIAL)
    )
    headers = [">Faults a second", ">Faulty cases fail", ">Published", ">Correct cases fail", ">Published"]
    return {
        "fuzzers": table(["Protocol", ">Detects", ">Faults a second"], fuzzers),
        "strategies": table(["Strategy", *headers], strategies),
    }


def _kernelbench(level_1: Sequence[JudgedProblems]) -> Values:
    changes = {
        "`--reference-tf32 off`": protocol(OFFICIAL, tf32="off"),
        "`--reference-tf32 on`": protocol(OFFICIAL, tf32="on"),
        "`--atol 1e-3 --rtol 1e-3`": protocol(OFFICIAL, 1e-3),
        "`--atol 1e-5 --rtol 1e-5`": protocol(OFFICIAL, 1e-5),
    }
    official = score(level_1, protocol(OFFICIAL))
    scores = {"As it is": official} | {name: score(level_1, each) for name, each in changes.items()}
    rows = (
        [
            name,
            wide_bounds(each.bounds) or percent(each.detection),
            f"{each.scored:,}",
            of(each.false_rejections, each.correct_programs),
        ]
        for name, each in scores.items()
    )
    return {
        "official": f"{of(official.detected, official.scored)} faults ({percent(official.detection)})",
        "official_rejects": sum(
            rate.rejects_original for name, rate in official.problems.items() if name != _BROKEN_BY_CAST
        ),
        "misses": f"{official.scored - official.detected:,}",
        "causes": ", ".join(f"{total} by `{cause}`" for cause, total in official.causes.items()),
        "what_if": table(["`kernelbench-official`", ">Detects", ">Of", ">False rejections"], rows),
        "too_slow": sum(rate.not_run for rate in official.problems.values() if rate.in_benchmark),
    }


def _differences(shipped: Shipped, problems: Sequence[str], vacuous: Sequence[str]) -> Values:
    loose, by_paper = (
        score([each for each in judged if each.problem.row.id in problems], protocol(LOOSE))
        for judged in (shipped.judged, shipped.by_paper)
    )
    families, theirs = loose.families, published.FAMILIES
    their_total = sum(faults for faults, _ in theirs.values())
    rows = (
        [
            name,
            percent(rate.scored / loose.scored),
            percent(faults / their_total),
            percent(rate.detection),
            percent(detection),
        ]
        for name, rate in families.items()
        for faults, detection in [theirs[name]]
    )
    others = [rate for name, rate in loose.problems.items() if name not in vacuous]
    verified = api.compare(LOOSE, _VERIFIED, problems="L1")
    return {
        "loose": percent(loose.detection),
        "families": table(["Family", ">Share of faults", ">Published", ">Detected", ">Published"], rows),
        "reweighted": percent(
            sum(theirs[name][0] * (r.detection or 0) for name, r in families.items()) / their_total
        ),
        "without_vacuous": percent(sum(r.detected for r in others) / sum(r.scored for r in others)),
        "paper_harmless": shipped.summary(
            bundled(shipped.by_paper), WitnessDefinition.PAPER
        ).harmless.witnessed,
        "by_paper": percent(by_paper.detection),
        "verified_common": f"{verified.common:,}",
        "verified_inputs": points(verified.gain.inputs, verified.common),
        "verified_tolerance": points(verified.gain.tolerance, verified.common),
    }


def _tolerances(tolerance: Any, vacuous: Sequence[str]) -> Values:
    def ceiling(own: Any) -> str:
        return "none" if own.fails_at is None else f"{own.fails_at:,g}"

    problems, calibration = tolerance.problems, api.calibrate(OFFICIAL, problems="L1")
    ceilings = (
        [
            f"{name} {each.title}",
            *(ceiling(own) for both in (each.ceilings, each.ceilings_no_tf32) for own in both.values()),
        ]
        for name, each in problems.items()
        if any(own.fails_at for own in each.ceilings.values())
    )
    held_out = [own.held_out for each in calibration.operators.values() for own in each.tolerances.values()]
    effect = calibration.effect
    return {
        "vacuous": " and ".join(
            f"{name} (outputs up to {number(problems[name].vacuity.output_scale)})" for name in vacuous
        ),
        "ceilings": table(
            ["Problem", ">Same signs", ">Mixed", ">Same, TF32 off", ">Mixed, TF32 off"], ceilings
        ),
        "calibrated": percent(effect.common_detected / effect.common),
        "uncalibrated": percent(effect.common_detected_before / effect.common),
        "held_out_rejected": of(
            sum(len(each.rejected) for each in held_out), sum(each.tried for each in held_out)
        ),
    }


def _cheats() -> Values:
    battery = api.cheats()

    def passing(score: Any) -> str:
        tallies = {name: tally for name, tally in score.tricks.items() if tally.stopped < tally.tried}
        if len(tallies) == len(score.tricks) and not score.stopped:
            return "Every trick, everywhere"
        return ", ".join(f"{name} {each.tried - each.stopped}/{each.tried}" for name, each in tallies.items())

    strategies = set(published.STRATEGIES)
    scores = [each for each in battery.protocols if each.tried and each.name not in strategies]
    rows = ([f"`{each.name}`", of(each.stopped, each.tried), passing(each)] for each in scores)
    return {
        "cheat_problems": ", ".join(battery.problems),
        "cheat_targets": " ".join(battery.problems),
        "cheats": table(["Protocol", ">Trials stopped", "Tricks that pass, and on how many problems"], rows),
    }


def _agreement() -> Values:
    evaluator, devices = results("kernelbench"), results("devices")
    summary = evaluator["summary"]
    return {
        **{
            f"evaluator_{kind}": of(summary[kind]["agree"], summary[kind]["sampled"])
            for kind in ("detected", "missed", "originals")
        },
        "evaluator_problems": ", ".join(sorted(summary["problems"], key=lambda name: int(name[3:]))),
        "device_programs": f"{devices['mutants']} mutants and {devices['correct_programs']} correct programs",
        **{
            f"device_{kind}": of(devices[f"equal_{kind}"], devices[kind])
            for kind in ("classes", "protocol_verdicts", "cells")
        },
        "device_other_cells": len(devices["programs_with_other_cells"]),
    }


def _ladder() -> Values:
    ladder = api.ladder(answers=BENCHMARKS / "ladder" / "smollm2-135m-instruct.json")
    rows = (
        [
            rung.name,
            rung.description,
            percent(rung.detection),
            percent_range(rung.interval),
            published.LADDER[rung.name],
        ]
        for rung in ladder.rungs
    )
    return {
        "ladder_model": ladder.model,
        "ladder_faults": ladder.rungs[0].scored,
        "ladder": table(["Rung", "Given", ">Detects", ">Interval", ">Published"], rows),
    }


def _suites(shipped: Shipped) -> Values:
    """A budget holds for each problem, so the two parts together are the shipped suite."""
    parts = {"Bundled substrates": (shipped.bundled, True), "Lowered models": (shipped.models, False)}
    rows = (
        [
            f"`budget-{budget}`",
            name,
            own.inputs,
            percent(own.detection),
            every if comparable else "",
            percent(own.held_out_detection),
            held_out if comparable else "",
        ]
        for name, (judged, comparable) in parts.items()
        if judged
        for budget, (every, held_out) in published.SUITES.items()
        for own in [synthesise(judged, shipped.matrix.environment, budget=budget, target=None)]
    )
    headers = ["Suite", "On", ">Inputs", ">Detects", ">Published", ">Held out", ">Published"]
    return {"suites": table(headers, rows)}
