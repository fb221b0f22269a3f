"""The table of public bugs. Its upstream rows need checkouts, and are left to `benchmarks.catalogue`."""

import dataclasses
import subprocess
from pathlib import Path

import pytest

from benchmarks.catalogue.table import Claim, read_bugs
from benchmarks.catalogue.verifying import Evidence, Refuted, verify
from kernelmut.mutation.catalogue import fault_rules, select_rules
from kernelmut.mutation.python.engine import find_edits

ROOT = Path(__file__).parent.parent
BUGS = read_bugs()
BUNDLED = [claim for bug in BUGS for claim in bug.claims if claim.substrate]
FIXED = """\
import triton
import triton.language as tl
@triton.jit
def kernel(p, m):
    x = tl.load(p, mask=m)
    y = tl.load(p + 1, mask=m)
    z = tl.load(p + 2, mask=m)
"""


@pytest.mark.parametrize("claim", BUNDLED, ids=lambda claim: f"{claim.substrate}-{claim.rule}")
def test_a_bundled_substrate_has_the_edit_that_the_table_names(claim: Claim) -> None:
    assert verify(claim, Path()) is Evidence.BUNDLED
    with pytest.raises(Refuted):
        verify(dataclasses.replace(claim, rule="drop-abs"), Path())


def test_each_bug_has_rules_that_exist_or_is_named_in_the_docs() -> None:
    assert [bug.number for bug in BUGS] == list(range(1, 31))
    assert {claim.rule for bug in BUGS for claim in bug.claims} <= {rule.id for rule in fault_rules()}
    page = (ROOT / "benchmarks" / "catalogue" / "README.md").read_text()
    for bug in BUGS:
        assert bool(bug.claims) != bool(bug.not_made)
        assert bug.claims or bug.source in page


def test_an_upstream_edit_is_judged_by_what_the_fix_changed(tmp_path: Path) -> None:
    file = tmp_path / "library" / "ops" / "k.py"
    file.parent.mkdir(parents=True)
    git = ["git", "-C", tmp_path / "library", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    for source in (FIXED.replace("p, mask=m", "p").replace("p + 1, mask=m", "1 + p"), FIXED):
        file.write_text(source)
        subprocess.run([*git, "add", "."], check=True)
        subprocess.run([*git, "commit", "-qm", "Change"], check=True)
    restoring, near, unrelated = (
        Claim(edit.rule, "kernel", edit.id, repository="owner/library", commit="HEAD", path="ops/k.py")
        for edit in find_edits(FIXED, "k.py", select_rules(["drop-load-mask"]))
    )
    assert verify(restoring, tmp_path) is Evidence.RESTORES
    assert verify(near, tmp_path) is Evidence.FIXED_LINE
    with pytest.raises(Refuted, match="left line 7 alone"):
        verify(unrelated, tmp_path)
