"""Does `mutate` get through whole libraries, and does every mutant parse and differ only at its site?

Usage: python -m benchmarks.libraries CHECKOUT... [--every N] [--out FILE]
"""

import argparse
import gc
import json
import os
import platform
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from benchmarks.libraries.checking import flaws, logical_lines, top_level_statements
from kernelmut import api
from kernelmut.mutation.catalogue import fault_rules
from kernelmut.mutation.edit import Edit
from kernelmut.mutation.omission import Omission
from kernelmut.support import syntax
from kernelmut.support.languages import Language


def measure(checkout: Path, every: int) -> dict[str, Any]:
    omissions: list[Omission] = []
    started = time.process_time()
    edits = api.mutate(checkout, left_out=omissions.append)
    seconds = time.process_time() - started
    by_file: dict[str, list[Edit]] = defaultdict(list)
    for edit in edits:
        by_file[edit.file].append(edit)
    flawed: list[tuple[Edit, str]] = []
    checked_whole = lines = 0
    for file, own in by_file.items():
        source = syntax.read_source(Path(file))
        flawed += flaws(source, own, logical_lines(source))
        if sample := [edit for edit in own if int(edit.id, 16) % every == 0]:
            flawed += flaws(source, sample, top_level_statements(source))
        checked_whole += len(sample)
        lines += source.count("\n")
    return {
        "commit": _commit(checkout),
        "python_files": sum(1 for _ in checkout.rglob("*.py")),
        "files_edited": len(by_file),
        "lines_in_files_edited": lines,
        "jit_functions_edited": len({(edit.file, edit.function_line) for edit in edits if edit.in_kernel}),
        "edits": len(edits),
        "edits_outside_kernels": sum(not edit.in_kernel for edit in edits),
        "rules_that_apply": len({edit.rule for edit in edits}),
        "cpu_seconds": round(seconds, 1),
        "checked_in_top_level_statement": checked_whole,
        "flawed": [
            f"{os.path.relpath(edit.file, checkout)}:{edit.line}: {edit.rule} {flaw}" for edit, flaw in flawed
        ],
        "left_out": dict(Counter(omission.obstacle for omission in omissions).most_common()),
    }


def _commit(checkout: Path) -> str | None:
    done = subprocess.run(["git", "-C", checkout, "rev-parse", "HEAD"], capture_output=True, check=False)
    return done.stdout.decode().strip() or None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="+", type=Path)
    parser.add_argument(
        "--every", type=int, default=100, help="also check one mutant in N within its top-level statement"
    )
    parser.add_argument("--out", type=Path, help="write the figures here as JSON")
    arguments = parser.parse_args()
    gc.set_threshold(1_000_000)  # As the command does.
    libraries = {}
    for checkout in map(Path.resolve, arguments.checkouts):
        libraries[checkout.name] = measure(checkout, arguments.every)
        print(checkout.name, json.dumps(libraries[checkout.name], indent=2), flush=True)
    if arguments.out:
        setting = {"python": platform.python_version(), "machine": platform.machine()}
        result = {**setting, "rules": len(fault_rules(Language.TRITON)), "libraries": libraries}
        arguments.out.write_text(json.dumps(result, indent=2) + "\n", encoding="utf-8")
    return any(library["flawed"] for library in libraries.values())


if __name__ == "__main__":
    sys.exit(main())
