"""How a checker compares a candidate's output with its reference's, and which reference that is."""

import re
from typing import Literal, NamedTuple

Side = Literal["candidate", "reference"]
Rule = Literal["sum", "either", "none"]
NonFinite = Literal["nan-fails", "must-match", "candidate-fails", "any-fails"]
Source = Literal["pytorch", "fp64", "original"]
Tf32 = Literal["off", "cudnn", "on"]

EITHER_EPSILON = 1e-8
"""Under the rule `either`, this is added to the denominator of the relative error."""


class Comparison(NamedTuple):
    """A checker's rule for comparing outputs.

    By default it is `allclose`: every element has `|reference - candidate| <= atol + rtol * |relative_to|`.
    """

    atol: float
    rtol: float
    relative_to: Side = "reference"
    rule: Rule = "sum"
    """How atol and rtol combine.

    `sum` adds them, `either` passes an element within either one, and `none` passes any run that finishes.
    """
    non_finite: NonFinite = "nan-fails"
    matched_ratio: float = 1.0
    zeros_fail: bool = False
    sampled_elements: int = 0
    """How many elements of each output are compared; 0 for all."""

    @property
    def name(self) -> str:
        """The comparison's name in rows of margins. It omits `relative_to`, which is in the row's key."""
        unusual = (
            f",{field}={getattr(self, field)}"
            for field, usual in self._field_defaults.items()
            if field != "relative_to" and getattr(self, field) != usual
        )
        return f"atol={self.atol:g},rtol={self.rtol:g}{''.join(unusual)}"

    def tolerances_in(self, name: str) -> tuple[float, float] | None:
        """The atol and rtol in another comparison's name, or None if its other settings differ from ours."""
        match = re.fullmatch(r"atol=([\d.e+-]+),rtol=([\d.e+-]+)(.*)", name)
        alike = match and match[3].split(",")[1:] == self.name.split(",")[2:]
        return (float(match[1]), float(match[2])) if match and alike else None

    @property
    def forbids_non_finite(self) -> bool:
        return self.non_finite in ("candidate-fails", "any-fails")

    @property
    def sees_every_element(self) -> bool:
        return self.matched_ratio == 1 and not self.sampled_elements

    @property
    def is_allclose(self) -> bool:
        """Whether the comparison gives exactly the verdicts of `allclose`."""
        return self.rule == "sum" and self.non_finite != "must-match" and self.sees_every_element


class ReferenceKind(NamedTuple):
    """What a checker compares with: PyTorch at some TF32 setting, fp64, or the original kernel."""

    source: Source = "pytorch"
    """PyTorch in the working dtype, fp64 rounded to that dtype, or the unmutated Triton code."""
    tf32: Tf32 = "cudnn"
    own_weights: bool = False
    """Whether the reference draws its own random weights, instead of sharing the candidate's."""

    @property
    def name(self) -> str:
        """The reference's name in rows of margins."""
        return self._named(self.tf32)

    @property
    def name_at_any_tf32(self) -> str:
        """The reference's name in a row that serves all three TF32 settings, as they gave the same bits."""
        return self._named("any")

    @property
    def at_each_tf32(self) -> list["ReferenceKind"]:
        if self.source != "pytorch":
            return [self.without_tf32]
        return [self._replace(tf32=setting) for setting in ("off", "cudnn", "on")]

    @property
    def without_tf32(self) -> "ReferenceKind":
        return self._replace(tf32="off")

    def _named(self, tf32: str) -> str:
        return (tf32 if self.source == "pytorch" else self.source) + "/own-weights" * self.own_weights


EXACT = ReferenceKind("fp64", "off")
"""The exact answer, rounded to the working dtype."""
