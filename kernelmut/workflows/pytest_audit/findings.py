"""What an audit has found so far, and the files in which that is saved."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from kernelmut.support.as_json import to_json
from kernelmut.support.files import write_atomically, writing
from kernelmut.workflows.pytest_audit import baseline, fast_tier, scoring
from kernelmut.workflows.pytest_audit.messages import ReferenceImport, SuiteDescription, TrialRecord
from kernelmut.workflows.pytest_audit.request import PytestRequest
from kernelmut.workflows.pytest_audit.results import FastTier, PytestAudit, TestCounts
from kernelmut.workflows.pytest_audit.saved import RESULT_FILE, UNFINISHED_FILE, WITNESS_FILE
from kernelmut.workflows.pytest_audit.selection import AuditedCode
from kernelmut.workflows.pytest_audit.sites import MutantSite
from kernelmut.workflows.pytest_audit.verdicts import Verdicts

RUNNING = "the audit was still running"


class Findings:
    """The facts that an audit gathers as it runs, from which its result is made."""

    def __init__(
        self, request: PytestRequest, code: AuditedCode, reference: ReferenceImport | None, python: str
    ) -> None:
        self._request, self.code, self._reference, self._python = request, code, reference, python
        self.suite = SuiteDescription(outcome="uncollected")
        self.verdicts = Verdicts(searches=request.searches)
        self.emulates_cuda = self.passes_cpu_tensors = False
        self.earlier: dict[str, TrialRecord] = {}
        """The records of an earlier audit that this one has not replaced."""
        self.pieces: Sequence[Sequence[MutantSite]] = ()
        self.started: set[str] = set()
        """The ids of the mutants on which this audit has begun to run tests."""
        self.why_not_reused: str | None = None

    def save(self, stopped: str | None, seconds: float) -> PytestAudit:
        """Write the result so far and its witnesses, and return the result."""
        journal, names = self.verdicts.journal, self.suite.get("tests", [])
        tests = baseline.usable_tests(journal, names) if journal else []
        left_out = defaultdict(list)
        for name in names:
            if journal and (reason := journal.get("left out", name)):
                left_out[reason].append(name)
        reached = set(baseline.reached_by(tests, self.code.sites))
        verdicts = {
            site: scoring.verdict(
                site,
                self.verdicts.trial(site),
                # Resuming may find a witness where a provisional search found none.
                None if stopped and self.verdicts.is_provisional(site) else self.verdicts.search(site),
                reached=site in reached,
            )
            for site in self.code.sites
        }
        faults = [site for site in self.code.sites if not site.is_harmless]
        killers = [t["tests"] for site in faults if (t := self.verdicts.trial(site)) and t["tests"]]
        pieces = [[verdicts[site] for site in piece if not site.is_harmless] for piece in self.pieces]
        started = self.started.union(journal.all("trial") if journal else ())
        result = PytestAudit(
            file=self._request.title,
            pytest=self._request.pytest,
            device=self.suite.get("device"),
            versions=self.suite.get("versions", {}),
            stopped=stopped,
            **scoring.scores(
                [verdicts[site] for site in faults], [v for s, v in verdicts.items() if s.is_harmless]
            ),
            original_differs=sorted(journal.all("disagreement").values()) if journal else [],
            tests=TestCounts(
                len(names), len(tests), round(sum(test.seconds for test in tests), 3), dict(left_out)
            ),
            fast_tier=FastTier([], 0.0, False)
            if stopped == RUNNING
            else fast_tier.fastest_tests(killers, tests),
            seconds=round(seconds, 1),
            emulates_cuda=self.emulates_cuda,
            passes_cpu_tensors=self.passes_cpu_tensors,
            held_fixed=sorted(journal.all("held fixed")) if journal else [],
            reused=sum(map(self._is_reused, faults)),
            why_not_reused=self.why_not_reused,
            fair_sample=scoring.fair_sample(pieces, started) if stopped else None,
        )
        witnessed = {
            site.edit.id: self.verdicts.search(site)
            for site in faults
            if verdicts[site].status == "witnessed"
        }
        witnesses = {
            "file": next(iter(self.code.named or self.code.sources)),
            "reference": self._reference,
            "witnesses": witnessed,
            "journal": journal.path.name if journal else None,
            "emulates_cuda": self.emulates_cuda,
            "test_files": sorted(map(os.path.realpath, {test.id.partition("::")[0] for test in tests})),
            "rerun": {
                "paths": [str(path.absolute()) for path in self._request.paths],
                "rules": list(self._request.selection.rules),
                "families": list(self._request.selection.families),
                "python": str(Path(self._python).absolute()),
                "workers": self._request.workers,
            },
        }
        write_atomically(self._request.folder / WITNESS_FILE, json.dumps(witnesses).encode())
        write_atomically(self._request.folder / RESULT_FILE, f"{to_json(result)}\n".encode())
        with writing(marker := self._request.folder / UNFINISHED_FILE):
            marker.unlink(missing_ok=True)
        return result

    def _is_reused(self, site: MutantSite) -> bool:
        return site.edit.id in self.earlier and not self.verdicts.lacks_trial(site)
