"""Check that varied calls give no harmless rewrite a witness.

No test vouches for the results of a function that no test calls. They may depend on a tile size, as partial
sums do, and a difference in them is then no fault.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence

from kernelmut.matrix.witness import RESIZE_TILE
from kernelmut.mutation.catalogue import harmless_rewrites
from kernelmut.mutation.python.engine import NoKernelError, find_edits
from kernelmut.support import hashing
from kernelmut.workflows.pytest_audit.probes import Pool
from kernelmut.workflows.pytest_audit.search import search
from kernelmut.workflows.pytest_audit.siblings import Sibling
from kernelmut.workflows.pytest_audit.sites import Layout, MutantSite
from kernelmut.workflows.pytest_audit.workers import PytestWorkers, WorkerSlot

_MOST_OWN, _SETTINGS_FOR_OWN = 4, 4
"""How many rewrites to try beside the audit's, and on how many settings."""


class RewriteCheck:
    """Runs harmless rewrites on varied calls. It keeps its answers, since a pool may be built many times."""

    def __init__(self, workers: PytestWorkers) -> None:
        self._workers = workers
        self._has_witness: dict[str, bool] = {}

    def passes(self, pool: Pool, controls: Sequence[MutantSite], sibling: Sibling, source: str) -> bool:
        """Whether a function's calls give no witness to the audit's `controls`, or to a few other rewrites.

        The audit prefers controls that its tests reach, so those may miss the code that only this pool runs.
        """
        jobs = [(site, pool) for site in controls]
        first = pool[:_SETTINGS_FOR_OWN]
        jobs += [(site, first) for site in _reached_rewrites(first, controls, sibling, source)]
        return not any(self._workers.map(lambda slot, job: self._is_witnessed(slot, *job), jobs))

    def _is_witnessed(self, slot: WorkerSlot, site: MutantSite, pool: Pool) -> bool:
        key = hashing.digest(site.edit.id, [probe.call["key"] for probes in pool for probe in probes])
        if key not in self._has_witness:
            outcome = search(slot, site, pool)["outcome"]
            slot.finish_mutant()
            self._workers.note(f"{site.edit.rule} at line {site.edit.line} on guessed calls: {outcome}")
            if outcome == "no-memory":
                return True
            self._has_witness[key] = outcome == "witnessed"
        return self._has_witness[key]


def _reached_rewrites(
    pool: Pool, controls: Sequence[MutantSite], sibling: Sibling, source: str
) -> list[MutantSite]:
    """A few rewrites that the pool reaches, of as many rules as possible. Tiles come first."""
    file, roots = sibling.file, [sibling.name.removesuffix(".apply")]
    layout, sites = Layout(file, source), []
    taken = {(each.file, each.edit.start, each.edit.replacement) for each in controls}
    with contextlib.suppress(NoKernelError):
        for edit in find_edits(source, file, harmless_rewrites(), roots=roots):
            place = file, edit.start, edit.replacement
            # A copy of the kernel in another file would give its rewrite the same id.
            site = layout.site(dataclasses.replace(edit, id=hashing.digest(*place)[:16]))
            if place not in taken and any(probes[0].reach.holds(site) for probes in pool):
                sites.append(site)
    sites.sort(key=lambda site: (site.edit.rule != RESIZE_TILE, site.edit.rule, -site.edit.line))
    by_rule = [list(some) for _, some in itertools.groupby(sites, key=lambda site: site.edit.rule)]
    return [site for turn in itertools.zip_longest(*by_rule) for site in turn if site][:_MOST_OWN]
