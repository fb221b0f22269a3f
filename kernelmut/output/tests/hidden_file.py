"""Build the source of a hidden test file.

Text from a matrix appears only in literals and sanitised comments, so it cannot inject code.
"""

import textwrap
from collections.abc import Iterator, Sequence

from kernelmut.output.tests.hidden_choice import HiddenTestChoice, caught
from kernelmut.output.tests.hidden_evidence import ROOM, CandidateInput, InputEvidence
from kernelmut.output.tests.hidden_template import TEMPLATE
from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.targets.target import Target, extents_of
from kernelmut.substrate.sizes import size_of
from kernelmut.support.python_text import plain

MARK = "# Written by `kernelmut synth --format kernelbench`, which may overwrite it.\n"
_REFERENCES = {
    "cudnn": "PyTorch in fp32 with its defaults, so cuDNN may use TF32.",
    "off": "PyTorch in fp32 with TF32 OFF. With cuDNN's TF32 on, the standard trials reject a correct kernel."
    " Set torch.backends.cudnn.allow_tf32 = False in the harness.",
}


def file_text(
    evidence: InputEvidence,
    selection: HiddenTestChoice,
    problem: str,
    tolerance: float,
    device: str,
    *,
    resized: bool,
) -> str:
    """The source of one hidden test file.

    `problem` is a glob for the problem's file, relative to the tests.
    """
    tests = selection.resized if resized else selection.same_size
    earlier = selection.same_size if resized else []
    paragraphs = [
        f"Hidden tests for {evidence.target.id} {evidence.target.problem.title}".strip()
        + (", at other sizes than the official ones." if resized else ", at its official sizes."),
        f"Tolerance: atol = rtol = {tolerance:g}.",
        f"Reference: {_REFERENCES[evidence.tf32]}",
        f"Measured on: {device}.",
        *_findings(evidence, earlier, tests, tolerance, resized=resized),
    ]
    header = [line for each in paragraphs for line in textwrap.wrap(plain(each), 100)]
    entries = [line for test in tests for line in _entry(evidence, earlier, test)]
    body = TEMPLATE.format(problem=ascii(problem), tests="\n".join(["[", *entries, "]"]) if tests else "[]")
    # Leave the second line's comment empty, since Python could read it as an encoding declaration.
    return MARK + "#\n" + "".join(f"# {line}\n" for line in header) + body


def _findings(
    evidence: InputEvidence,
    earlier: Sequence[CandidateInput],
    tests: Sequence[CandidateInput],
    tolerance: float,
    *,
    resized: bool,
) -> Iterator[str]:
    if evidence.rejects_original:
        yield "There are no tests: the standard trials reject a correct kernel even with TF32 off."
        return
    if evidence.scaled and not resized:
        yield "SCALED: that device could not take the official sizes, so this was measured on smaller ones."
    before, after = (caught(evidence, each).sum() for each in (earlier, [*earlier, *tests]))
    others = "the standard trials" + " and the same-size tests" * resized
    yield f"Of {len(evidence.standard)} seeded faults, {others} catch {before}. These add {after - before}."
    if tests:
        yield f"Every correct kernel tried passes them at {tolerance * ROOM:g}."
    else:
        yield "There are no tests: no input was shown to be safe for correct kernels."


def _entry(evidence: InputEvidence, earlier: Sequence[CandidateInput], test: CandidateInput) -> Iterator[str]:
    gain = caught(evidence, [*earlier, test]).sum() - caught(evidence, earlier).sum()
    yield f"    [  # {plain(test.values)}, which alone adds {gain}"
    for name, draw in _draws(evidence.target, test.probe):
        yield f"        {draw!a},  # {plain(name)}"
    yield "    ],"


def _draws(target: Target, probe: Probe) -> Iterator[tuple[str, dict[str, object]]]:
    """Yield a label and the replacement's settings for each random draw in the problem's `get_inputs`."""
    official = target.problem.official["current"]
    usual, own = (extents_of(sizes, probe.options) for sizes in (official.sizes, probe.sizes))

    def changed(size: str) -> int | None:
        return size_of([size], own) if size_of([size], own) != size_of([size], usual) else None

    if "uniform-times-scalar" in (official.values, *official.exceptions.values()):
        yield "the factor that the problem draws first", {"seed": 0, "scale": 0.0, "offset": 1.0}
    for position, (name, tensor) in enumerate(target.substrate.tensors.items()):
        if tensor.initialiser:
            continue
        draw: dict[str, object] = {"seed": probe.seed_at(position, is_weight=False)}
        if tensor.is_real:
            # Every candidate is a normal draw.
            draw |= {"scale": probe.values[name].scale, "offset": probe.values[name].offset}
        elif tensor.below and changed(tensor.below):
            draw["choices"] = changed(tensor.below)
        if any(sizes := [changed(size) for size in tensor.shape]):
            draw["sizes"] = sizes
        yield name, draw
