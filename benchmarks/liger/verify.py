"""Run a generated test file on each witnessed survivor, and print the result as JSON."""

import json
import shlex
import sys
from pathlib import Path

from kernelmut.support.as_json import to_json
from kernelmut.workflows.pytest_audit.run import PytestRequest, audit_suite
from kernelmut.workflows.pytest_audit.selection import EditSelection


def main(audit_file: str, tests: str, folder: str, workers: str, seconds: str) -> None:
    audit = json.loads(Path(audit_file).read_text(encoding="utf-8"))
    survivors = [edit["id"] for edit in audit["edits"] if edit["status"] == "witnessed"]
    request = PytestRequest(
        [Path(audit["file"])],
        shlex.quote(tests),
        Path(folder),
        EditSelection(ids=survivors),
        workers=int(workers),
        time_limit=float(seconds),
        skip_failing=True,
        searches=False,
    )
    print(to_json(audit_suite(request, lambda *_: None)))


if __name__ == "__main__":
    main(*sys.argv[1:])
