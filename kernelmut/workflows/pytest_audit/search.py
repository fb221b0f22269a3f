"""Look for a call on which a surviving mutant is more wrong than rounding can explain."""

from typing import cast

from kernelmut.workflows.pytest_audit.messages import (
    AnswerKind,
    CallAnswer,
    CallEffects,
    RunCall,
    SearchRecord,
)
from kernelmut.workflows.pytest_audit.probes import CallProbe, Pool
from kernelmut.workflows.pytest_audit.sites import MutantSite
from kernelmut.workflows.pytest_audit.trials import SLOWDOWN_LIMIT
from kernelmut.workflows.pytest_audit.workers import LOST, WorkerSlot

_PRECEDENCE: tuple[AnswerKind, ...] = ("no-memory", "passed", "unviable", "same")
_PROBE_SECONDS = 20.0
MOST_SETTINGS = 10
"""The most settings to compile one mutant for, since compiling is what a search costs."""
_STRIDED_SETTINGS = 3
"""How many of those get a strided call too, which needs binaries of its own."""


def search(slot: WorkerSlot, site: MutantSite, pool: Pool) -> SearchRecord:
    """Run a survivor on the varied calls, up to the first witness.

    The result's `tried` counts the calls on which the mutant ran changed code and all results were compared.
    It is 0 if a call differed in a way that cannot be a witness, since the mutant may then still be a fault.
    """
    tried = settings = 0
    is_open = False
    outcomes = set()
    for probes in pool:
        has_compiled = False
        for probe in probes:
            if not probe.gate["parts"] or not probe.reach.holds(site):
                continue
            if probe.call["strided"] and settings >= _STRIDED_SETTINGS:
                continue
            answer = cast(CallAnswer, slot.build(site, probe.reach.builds(site)))
            if answer["outcome"] == "differs":
                answer = _attempt(slot, site, probe)
                answer.pop("seconds", None)
                # An edit to a launcher may change a constant, and so the binaries.
                is_costly = answer.pop("compiled", False) or site.edit.in_kernel
                has_compiled |= is_costly and answer["outcome"] == "passed"
                tried += answer["outcome"] == "failed" or answer.get("rest") == "same"
                is_open |= answer.get("rest") == "differs"
            if answer["outcome"] == "failed":
                gate = probe.gate.copy()
                # Coverage is large, and a generated test has no use for it.
                del gate["lines"], gate["specialisations"]
                return {
                    "outcome": "witnessed",
                    "tried": tried,
                    "call": probe.call,
                    "gate": gate,
                    "finding": answer,
                }
            outcomes.add(answer["outcome"])
            if answer["outcome"] == "unviable":
                break
        settings += has_compiled
        if settings == MOST_SETTINGS:
            break
    outcome = next((each for each in _PRECEDENCE if each in outcomes), None)
    return {"outcome": outcome or "unreached", "tried": 0 if is_open else tried}


def _attempt(slot: WorkerSlot, site: MutantSite, probe: CallProbe) -> CallAnswer:
    """Run a mutant on one call. A witness counts only if the original then passes in the same worker."""
    upstream = probe.gate["upstream"] if "gradient" in probe.gate["parts"] else []
    # Inputs are checked for overwrites only after a launcher edit, which may pass one as an output.
    watched = [] if site.edit.in_kernel else probe.gate["intact"]
    effects = CallEffects(upstream=upstream, written=probe.gate["written"], intact=probe.gate["intact"])
    request = RunCall(probe.call, effects, watched)

    def run(mutant: MutantSite | None, patience: float = 1) -> CallAnswer:
        return slot.ask(request, mutant, patience * _PROBE_SECONDS)

    answer = run(site)
    if answer["outcome"] not in ("failed", *LOST):
        return answer
    if answer["outcome"] == "failed" and slot.swaps(site) and run(None, 3)["outcome"] == "passed":
        return answer
    slot.replace()
    if (control := run(None, 3))["outcome"] != "passed":
        slot.replace()
        return control if control["outcome"] == "no-memory" else {"outcome": "unreached"}
    # On a call that is slow anyway, a harmless rewrite may be slower still, and must not count as hanging.
    answer = run(site, max(2, SLOWDOWN_LIMIT * control["seconds"] / _PROBE_SECONDS))
    if answer["outcome"] in LOST:
        return {"outcome": "failed", "part": "crash", "detail": f"{answer['outcome']}: {answer['detail']}"}
    return answer
