"""What the journal says of each mutant: which of its records still hold, and which are missing."""

from kernelmut.workflows.pytest_audit.journal import Journal
from kernelmut.workflows.pytest_audit.messages import SearchRecord, TrialRecord
from kernelmut.workflows.pytest_audit.sites import MutantSite


class Verdicts:
    """The records of an audit's mutants. There are none until the journal is opened."""

    def __init__(self, *, searches: bool) -> None:
        self.journal: Journal | None = None
        self.has_whole_baseline = False
        """Whether every test has run on the original. Until then, a mutant that passes has no verdict."""
        self._searches = searches

    def trial(self, site: MutantSite) -> TrialRecord | None:
        journal = self.journal
        trial: TrialRecord | None = journal.get("trial", site.edit.id) if journal else None
        if not (journal and trial):
            return None
        if not trial["tests"]:
            return trial if self.has_whole_baseline and not trial.get("outdated") else None
        trusted = [test for test in trial["tests"] if not journal.get("left out", test)]
        return trial | {"tests": trusted} if trusted else None

    def search(self, site: MutantSite) -> SearchRecord | None:
        if not self._searches:
            return {"outcome": "unreached", "tried": 0}
        return self.journal.get("search", site.edit.id) if self.journal else None

    def lacks_trial(self, site: MutantSite) -> bool:
        return _is_open(self.trial(site))

    def takes_search(self, site: MutantSite) -> bool:
        """Whether the tests leave an edit to the search. A harmless rewrite is, even if a test rejects it."""
        outcome = trial["outcome"] if (trial := self.trial(site)) else None
        return outcome not in (None, "unviable", "no-memory") and (outcome != "killed" or site.is_harmless)

    def lacks_search(self, site: MutantSite) -> bool:
        return self.takes_search(site) and _is_open(self.search(site))

    def is_provisional(self, site: MutantSite) -> bool:
        return self.takes_search(site) and "provisional" in (self.search(site) or ())


def _is_open(record: TrialRecord | SearchRecord | None) -> bool:
    return record is None or record["outcome"] == "no-memory"
