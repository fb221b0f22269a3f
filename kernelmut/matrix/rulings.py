"""The result of `kernelmut referee` for one problem, called a ruling, and the file that stores rulings."""

import dataclasses
import json
import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import ConfigDict

from kernelmut.errors import InputError
from kernelmut.spec.targets.target import problem_order
from kernelmut.support import user_files
from kernelmut.support.files import write_atomically
from kernelmut.support.stored import FileFormat, Stored

OFFICIAL_TOLERANCE = 1e-4
REFEREEING_TOLERANCE = 1e-2
METHOD_VERSION = 1
"""The version of `referee`'s method. Increase it when results would change, so that they are remeasured."""

_FORMAT, _FORMAT_VERSION = "kernelmut-referee", 1
_INFINITY = sys.float_info.max
"""The number that is written in place of infinity, which JSON lacks."""


@dataclass(frozen=True)
class Ruling:
    """Whether one problem's reference is fit to judge a kernel, and which wrong answers pass its check.

    A margin is the smallest atol = rtol at which an answer passes. None means that a field does not apply, or
    was not measured.
    """

    problem: str
    title: str
    file: str
    key: str
    device: str
    torch: str
    cudnn: int | None = None
    error: str | None = None
    """Why one of the referee's runs failed. The fields that its other runs filled in are kept."""
    refereeable: bool | None = None
    """Whether the reference, with TF32 off, is within 1e-2 of fp64, and a rerun of it agrees within 1e-2."""
    reference_margin: float | None = None
    """The margin of the fp64 answer. `exact_passes` says whether that is within 1e-4."""
    reference_margin_no_tf32: float | None = None
    exact_passes: bool | None = None
    finite: bool | None = None
    zeros_margin: float | None = None
    zeros_pass: bool | None = None
    constant: float | None = None
    """The best value for an output that is one constant: midway between the reference's extremes."""
    constant_margin: float | None = None
    constant_passes: bool | None = None
    inputs_margin: float | None = None
    """The margin of the output computed from different inputs. If that passes, `ignores_inputs` is true."""
    ignores_inputs: bool | None = None
    weights_margin: float | None = None
    """The margin of the output computed with different weights.

    If a new seed does not change the weights, noise is added to them and `weights_perturbed` is true.
    """
    ignores_weights: bool | None = None
    weights_perturbed: bool | None = None
    random: bool | None = None
    rerun_margin: float | None = None
    """The margin of a rerun with other random numbers, if the model is `random`."""
    rerun_passes: bool | None = None
    cast_error: str | None = None
    cast_margin: float | None = None
    """The margin when integer inputs are cast to fp32, as KernelBench's harness casts them."""
    cast_breaks: bool | None = None
    reads: list[tuple[str, str, str]] | None = None
    """The kind, name and hash of each file, module and variable that the problem's code read."""

    @property
    def obstacle(self) -> str | None:
        """Why this problem's reference failed or cannot judge a kernel. None if it can judge one."""
        if self.error or self.refereeable:
            return self.error
        if self.reference_margin_no_tf32 is None:
            return "its reference was not compared with fp64"
        if (self.rerun_margin or 0) > REFEREEING_TOLERANCE:
            return f"it is random, and two runs differ by {self.rerun_margin:.2g}"
        if not self.finite and self.reference_margin_no_tf32 == math.inf:
            return "its output is not finite"
        return f"with TF32 off, its reference is {self.reference_margin_no_tf32:.2g} from fp64"


def shipped_file() -> Path:
    """The file of the shipped rulings on KernelBench's problems."""
    return Path(str(resources.files("kernelmut.kill_matrix"))) / "referee.json"


class _StoredRulings(Stored):
    model_config = ConfigDict(extra="forbid")

    format: str
    format_version: int
    problems: list[Ruling]


_FILE_FORMAT = FileFormat("a whole file of referee's results", _StoredRulings, _FORMAT_VERSION)


def read_rulings(path: Path) -> list[Ruling]:
    """Read a file that `write_rulings` wrote."""
    document = user_files.read_json(path)
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise InputError(f"{path} holds something other than referee's results, so it is left as it is")
    return list(map(_with_infinities, _FILE_FORMAT.parse(document, path).problems))


def _with_infinities(ruling: Ruling) -> Ruling:
    infinite: dict[str, Any] = {name: math.inf for name, value in vars(ruling).items() if value == _INFINITY}
    return dataclasses.replace(ruling, **infinite)


def write_rulings(path: Path, rulings: Iterable[Ruling]) -> None:
    """Write rulings with one problem on each line, so that a diff shows which changed."""
    lines = ",\n".join(
        json.dumps({name: _INFINITY if value == math.inf else value for name, value in vars(ruling).items()})
        for ruling in sorted(rulings, key=lambda ruling: problem_order(ruling.problem))
    )
    document = f'{{"format": "{_FORMAT}", "format_version": {_FORMAT_VERSION}, "problems": [\n{lines}\n]}}\n'
    write_atomically(path, document.encode())
