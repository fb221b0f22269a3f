"""Write benchmarks/gpuemu/README.md from the stored results. Usage: python -m benchmarks.gpuemu.page"""

import json
import string
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpuemu.trial import CORRECT, FAULTY
from benchmarks.results_page import published

_FOLDER = Path(__file__).parent
RESULTS = _FOLDER.parent / "results" / "gpuemu.json"
PAGE = _FOLDER / "README.md"


def render(results: dict[str, Any]) -> str:
    totals, entries = results["totals"], results["entries"]
    if results["reduced"] or results["errors"] or not all(map(_is_finished, entries.values())):
        raise ValueError("these results are from a reduced or unfinished run")
    twins = (
        [
            f"`{name}`",
            twin["fault"],
            f"`{twin['rule']}` in `{twin['function']}`" if "rule" in twin else "Written out",
            _of(own["oracle"]["twin_failures"], own["oracle"]["valid"]),
        ]
        for name, own in entries.items()
        if (twin := own.get("twin"))
    )
    strategies = (
        [f"`{name}`", _of(*ours[FAULTY]), faulty, _of(*ours[CORRECT]), correct]
        for name, (faulty, correct) in published.STRATEGIES.items()
        for ours in [totals["strategies"][name]]
    )
    return string.Template((_FOLDER / "template.md").read_text("utf-8")).substitute(
        {key: _of(*totals[key]) for key in ("flagged", "passed", "replayed")},
        device=results["device"],
        seconds=f"{results['seconds']:.0f}",
        valid=_of(*(sum(own["oracle"][key] for own in entries.values()) for key in ("valid", "probes"))),
        twins=_rows(twins),
        strategies=_rows(strategies),
    )


def _is_finished(entry: dict[str, Any]) -> bool:
    return "oracle" in entry and "strategies" in entry and ("replay" in entry) == entry["has_twin"]


def _of(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,}"


def _rows(rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(render(json.loads(RESULTS.read_text("utf-8"))), encoding="utf-8")
