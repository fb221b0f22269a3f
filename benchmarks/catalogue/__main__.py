"""Does a rule make at least 27 of the 30 bugs in bugs.toml?

Usage: python -m benchmarks.catalogue CHECKOUTS [--out FILE]
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

from benchmarks.catalogue.table import Bug, read_bugs
from benchmarks.catalogue.verifying import Evidence, Refuted, verify
from kernelmut.errors import InputError

LEAST_MADE = 27


def check(bug: Bug, checkouts: Path) -> tuple[list[Evidence], list[str]]:
    evidence, failures = [], []
    for claim in bug.claims:
        try:
            evidence.append(verify(claim, checkouts))
        except (Refuted, InputError) as error:
            failures.append(f"bug {bug.number}: {error}")
    return sorted(evidence, key=list(Evidence).index), failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", type=Path, help="a folder of clones by name, and of unpacked wheels")
    parser.add_argument("--out", type=Path, help="write the outcome here as JSON")
    arguments = parser.parse_args()
    found, failures = {}, []
    for bug in read_bugs():
        found[bug.number], failed = check(bug, arguments.checkouts.absolute())
        failures += failed
        print(f"{bug.number:2}  {', '.join(found[bug.number]) or 'not made':22}{bug.fault}", flush=True)
    best = Counter(evidence[0] for evidence in found.values() if evidence)
    print(*failures, f"{best.total()} of {len(found)} made (target: {LEAST_MADE})", sep="\n")
    if arguments.out:
        result = {"made": best.total(), "best_evidence": best, "bugs": found, "failures": failures}
        arguments.out.write_text(json.dumps(result, indent=2) + "\n", encoding="utf-8")
    return bool(failures) or best.total() < LEAST_MADE


if __name__ == "__main__":
    sys.exit(main())
