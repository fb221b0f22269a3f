"""Look for a call on which a surviving mutant is more wrong than rounding can explain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelmut.suite_audit.crew import LOST, Bench, Crew
from kernelmut.suite_audit.inside import Message
from kernelmut.suite_audit.sites import Reach, Site
from kernelmut.suite_audit.thresholds import Thresholds
from kernelmut.suite_audit.variation import Entry, Setting

_GATE_SECONDS, _PROBE_SECONDS = 120.0, 20.0
_MOST_SETTINGS = 10
"""That change a kernel's binary, for one mutant. Compiling is what a search costs."""
_MOST_REGIMES = 2
_OPTIONS_BEFORE_SIZES = 4


@dataclass(frozen=True)
class Probe:
    """A call that the original takes, and that is well conditioned."""

    call: Message
    gate: Message
    reach: Reach


Pool = list[list[Probe]]
"""By setting, the most promising first."""


def build_pool(
    crew: Crew, entries: Sequence[Entry], thresholds: Thresholds, advance: Callable[[], None]
) -> Pool:
    """It depends on the suite's calls and the original alone, so every mutant meets the same one."""

    disagreeing: list[Probe] = []

    def gated(settings: Sequence[tuple[Entry, Setting]]) -> list[list[Probe]]:
        def gate(bench: Bench, job: tuple[Entry, Setting]) -> list[Probe]:
            calls = job[0].probes(job[1])
            answer = bench.ask("gate", None, _GATE_SECONDS, probes=calls)
            advance()
            pairs = zip(calls, answer.get("gates", ()), strict=False)
            found = [Probe(call, each, Reach.of(each)) for call, each in pairs if each]
            disagreeing.extend(probe for probe in found if probe.gate["disagrees"])
            valid = sum(bool(probe.gate["parts"]) for probe in found)
            crew.note(f"{job[0].name} {job[1]}: {answer['outcome']}, {valid} of {len(calls)} valid")
            return found

        return crew.map(gate, settings)

    # The expected values come from workers that no test has changed.
    for bench in crew.benches:
        bench.replace()
    pool: Pool = []
    for entry in entries:
        starts = [Setting(0, dtype, sizes) for dtype in entry.dtypes for sizes in entry.plain_sizes()]
        tried = ((setting, gated([(entry, setting)])[0]) for setting in starts)
        plain, probes = next(
            ((s, found) for s, found in tried if any(p.gate["parts"] for p in found)), (None, [])
        )
        # A function that another one calls may add nothing.
        if not plain or _lines([probes]) <= _lines(pool):
            continue
        dtypes = entry.dtypes[entry.dtypes.index(plain.dtype) :]
        sized = [Setting(0, plain.dtype, sizes) for sizes in entry.other_sizes(plain.sizes, thresholds)]
        varied = _varied(entry, plain, dtypes)
        first = [
            *sized[:2],
            *varied[:_OPTIONS_BEFORE_SIZES],
            *sized[2:4],
            *varied[_OPTIONS_BEFORE_SIZES:],
            *sized[4:],
        ]
        found = dict(zip(first, gated([(entry, setting) for setting in first]), strict=True))
        # Sizes that take another path meet every option too.
        known, regimes = _lines([probes]), []
        for setting in sized:
            if (lines := _lines([found[setting]])) - known:
                known |= lines
                regimes.append(setting)
        more = [each for setting in regimes[:_MOST_REGIMES] for each in _varied(entry, setting, dtypes[:2])]
        pool += [probes, *found.values(), *gated([(entry, setting) for setting in more])]
    # If the original is far from its reference on every call, that is the finding.
    return [probes for probes in pool or [disagreeing] if probes]


def search(bench: Bench, site: Site, pool: Pool) -> Message:
    """Stops at the first witness. `tried` counts the probes on which the mutant was not the original."""
    tried = settings = 0
    outcomes = set()
    for probes in pool:
        before = tried
        for probe in probes:
            if not probe.gate["parts"] or not probe.reach.holds(site):
                continue
            answer = bench.build(site, probe.reach.builds(site))
            if answer["outcome"] == "differs":
                answer = _attempt(bench, site, probe)
                tried += answer["outcome"] in ("passed", "failed")
            if answer["outcome"] == "failed":
                gate = {
                    key: probe.gate[key] for key in ("parts", "upstream", "written", "by_reference", "tuned")
                }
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
        settings += tried > before and site.edit.in_kernel
        if settings == _MOST_SETTINGS:
            break
    outcome = next((each for each in ("no-memory", "passed", "unviable", "same") if each in outcomes), None)
    return {"outcome": outcome or "unreached", "tried": tried}


def _attempt(bench: Bench, site: Site, probe: Probe) -> Message:
    """A witness counts only where the original passes: a test or a mutant may have changed the worker."""
    upstream = probe.gate["upstream"] if "gradient" in probe.gate["parts"] else []
    # Only a launcher can hand a kernel an input in place of an output.
    intact = [] if site.edit.in_kernel else probe.gate["intact"]
    call = probe.call | {"upstream": upstream, "written": probe.gate["written"], "intact": intact}

    def run(mutant: Site | None, patience: int = 1) -> Message:
        return bench.ask("probe", mutant, patience * _PROBE_SECONDS, probe=call)

    answer = run(site)
    if answer["outcome"] not in ("failed", *LOST):
        return answer
    if answer["outcome"] == "failed" and bench.swaps(site) and run(None, 3)["outcome"] == "passed":
        return answer
    bench.replace()
    if (control := run(None, 3))["outcome"] != "passed":
        bench.replace()
        return control if control["outcome"] == "no-memory" else {"outcome": "unreached"}
    answer = run(site, 2)
    if answer["outcome"] in LOST:
        return {"outcome": "failed", "part": "crash", "detail": f"{answer['outcome']}: {answer['detail']}"}
    return answer


def _varied(entry: Entry, setting: Setting, dtypes: Sequence[str]) -> list[Setting]:
    """The other options, and the other dtypes. Only the first options meet a third dtype."""
    options = range(len(entry.options))
    pairs = [
        *((0, dtype) for dtype in dtypes[1:]),
        *((at, dtype) for dtype in dtypes[:2] for at in options[1:]),
    ]
    pairs.sort(key=lambda pair: pair != (1, dtypes[0]))
    return [Setting(at, dtype, setting.sizes) for at, dtype in pairs]


def _lines(pool: Pool) -> frozenset[tuple[str, int]]:
    return frozenset().union(*(probe.reach.everything for probes in pool for probe in probes))
