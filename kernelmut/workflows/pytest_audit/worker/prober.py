"""Judge varied calls: on the original, to learn what rounding can explain, and then on mutants.

Inputs are drawn and outputs compared by the helpers that generated tests use, so a generated test reproduces
the witness. Expected values stay on the host, where no kernel can overwrite them.
"""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, cast

import torch

from kernelmut.spec.allowance import Allowance, Conditioning
from kernelmut.worker import standalone as helpers
from kernelmut.worker.dtypes import dtype_name
from kernelmut.workflows.pytest_audit.messages import (
    CallAnswer,
    CallEffects,
    CallGate,
    ReferenceImport,
    RunCall,
    VariedCall,
)
from kernelmut.workflows.pytest_audit.nesting import place_of
from kernelmut.workflows.pytest_audit.worker.boundaries import (
    Slack,
    holds_codes,
    slack_at,
)
from kernelmut.workflows.pytest_audit.worker.calls import (
    CallOutputs,
    Outputs,
    make_call,
    split_arguments,
    value_of,
)
from kernelmut.workflows.pytest_audit.worker.comparison import (
    PARTS,
    Expected,
    Mismatch,
    first_mismatch,
    is_rest_close,
    largest_error,
    outline_of,
    samples_of,
)
from kernelmut.workflows.pytest_audit.worker.failures import failure
from kernelmut.workflows.pytest_audit.worker.guesses import borrowed_arguments_suit, guesses_hold
from kernelmut.workflows.pytest_audit.worker.open_choices import open_choices, settled
from kernelmut.workflows.pytest_audit.worker.sensitivity import (
    HUGE_BYTE,
    precision_of,
    sensitivity,
    shapes_of,
)
from kernelmut.workflows.pytest_audit.worker.unwritten import Masks, cleared, may_be_unwritten, unwritten_in

_ORDINARY_INPUT = 4.0
_GROSS_ERROR = 0.05
"""The error above which the original may be reported as disagreeing with its reference.

A smaller error may only mean that it uses TF32 or half precision inside.
"""
_OVERWRITTEN = 1e-3
"""The relative change at which an argument counts as overwritten.

A generated test stores only seven digits of a value, so it could not detect a tiny change.
"""
_OTHER_SEED = 999
_SPARE_BYTES = (0, HUGE_BYTE, 0, HUGE_BYTE, 0)
"""The byte that fills the padding around new tensors in each replay."""
_STEADY_SHARE = 0.9


class Prober:
    """Checks on the original that a varied call is valid, and then judges mutants on that call."""

    def __init__(self, folder: Path, reference: ReferenceImport | None, reset: Callable[[int], None]) -> None:
        self._folder, self._reference, self._reset = folder, reference, reset
        self._plain: CallOutputs | None = None
        self._expected = functools.lru_cache(maxsize=256)(self._load)

    def load_reference(self) -> str | None:
        """Import the user's reference, and return the reason if that fails."""
        try:
            if self._reference:
                helpers.load(**self._reference)
        except Exception as error:
            return str(failure(error)["detail"])
        return None

    def run_original(
        self, probe: VariedCall, launches: list[set[int]], *, by_reference: bool
    ) -> CallOutputs | None:
        """Run a call on the original. None if it raises, writes no element, or gives a complex one."""
        try:
            run = self._run(probe, None, launches=launches)
            # A reference need not update its arguments, so beside one they are not taken for results.
            if not (by_reference or run.written) and (updated := self._updated(probe, run)):
                run = self._run(probe, run.effects | {"written": updated})
            if any(y.is_complex() for part in run.parts for y in part):
                return None
            if may_be_unwritten(run.parts):
                masks = unwritten_in(run.parts, self._run(probe, run.effects, with_ones=True).parts)
                run = run._replace(parts=cleared(run.parts, masks), unwritten=masks)
        except Exception as error:
            if failure(error)["outcome"] in ("no-memory", "no-disk"):
                raise
            return None
        unwritten = sum(int(mask.sum()) for (part, _), mask in run.unwritten.items() if not part)
        return run if sum(y.numel() for y in run.parts[0]) > unwritten else None

    def gate(
        self,
        probe: VariedCall,
        original: CallOutputs,
        inner: Collection[str],
        *,
        is_plain: bool,
        by_reference: bool,
    ) -> CallGate | None:
        """Store a call's expected outputs and gradients, with their tolerances, and return its gate.

        None if the call can witness nothing. `inner` holds the precisions that its kernels compute in. A
        kernel that rounds fp32 inputs, as TF32 does, is judged in that precision: a one-ULP perturbation
        seldom changes such a rounding, though a harmless rewrite may.
        """
        if not all(map(_is_finite, original.parts)):
            # The call with ordinary values showed that these sizes are legal, so these values caused the NaN
            # or infinity.
            is_wrong = (
                by_reference and not (is_plain or probe["strided"]) and self._overflows(probe, original)
            )
            return {"parts": {}, "by_reference": True, "disagrees": ["overflow"]} if is_wrong else None
        if is_plain:
            if not self._are_guesses_right(probe, original):
                return None
            self._plain = original
        assert self._plain
        exact, control = self._of_reference(probe, original) if by_reference else ([], [])
        try:
            rerun = functools.partial(self._run, known=original.effects, masks=original.unwritten)
            movements, slacks = sensitivity(probe, original, self._plain, rerun, has_reference=bool(exact))
        except Exception as error:
            if failure(error)["outcome"] in ("no-memory", "no-disk"):
                raise
            return None
        has_near_ties = bool(exact) and any(map(holds_codes, original.parts[0]))
        choices, blamed = self._choices(probe, original, inner) if exact else (None, [])
        stored: dict[int, list[Expected]] = {}
        parts, disagrees, masks = {}, set(), original.unwritten
        for at, (name, outputs) in enumerate(zip(PARTS, original.parts, strict=False)):
            expected = exact[at] if exact else outputs
            tolerances = []
            for number, (y, e) in enumerate(zip(outputs, expected, strict=True)):
                if not y.numel() or ((at, number) in masks and masks[at, number].all()):
                    tolerances.append(Allowance(0.0, 0.0))
                    continue
                slack = slacks[at][number]
                plain = self._plain.parts[at] if at < len(self._plain.parts) else []
                conditioning = _conditioning(
                    probe,
                    y,
                    inner,
                    scale=_largest(plain[number] if number < len(plain) else y),
                    movement=movements[at][number],
                    control=largest_error(control[at][number], e, y.dtype, slack) if control else 0.0,
                    of_gradient=at > 0,
                )
                own_error = largest_error(y, e, y.dtype, slack)
                # Tied values lie where a function is not differentiable, so several gradients are right.
                may_be_a_kink = name == "gradient" and conditioning.flat
                if at < len(blamed) and not (conditioning.why_invalid() or may_be_a_kink):
                    given, right = blamed[at][number], Expected(e, y.dtype, *conditioning.allowance(), slack)
                    if largest_error(given, e, y.dtype, slack) > _GROSS_ERROR and right.wrong_in(given).any():
                        disagrees.add(name)
                if not conditioning.why_invalid(own_error):
                    tolerances.append(conditioning.allowance(own_error))
            if len(tolerances) < len(outputs):
                continue
            if exact:
                # A generated test that uses a reference has one rtol and atol for all its outputs.
                tolerances = [tuple(map(max, zip(*tolerances, strict=True)))] * len(outputs)  # type: ignore[list-item]
            pairs = [[_rounded_up(each) for each in pair] for pair in tolerances]
            if has_near_ties and not at:
                slacks[at] = self._near_ties(probe, original, pairs[0][0])
            rows = zip(expected, outputs, pairs, slacks[at], strict=True)
            wanted = [
                Expected(e, y.dtype, rtol, atol, slack, masks.get((at, number)))
                for number, (e, y, (rtol, atol), slack) in enumerate(rows)
            ]
            if has_near_ties and first_mismatch([outputs], {0: wanted}):
                continue
            if any(each.values.numel() and each.allowed.isinf().all() for each in wanted):
                continue
            stored[at], parts[name] = wanted, list(map(outline_of, wanted))
        # A call counts as a search of a survivor only if all its results can be compared.
        is_whole = len(stored) == len(original.parts) and not any(each is ... for each in original.rest)
        rest = (original.rest, max(each.rtol for each in stored[0])) if is_whole else None
        # Several settings may share a call, so another worker may be reading this file.
        torch.save((stored, rest, masks, choices), temporary := self._folder / f"{os.getpid()}.tmp")
        temporary.replace(self._folder / f"{probe['key']}.pt")
        return CallGate(
            upstream=original.upstream,
            written=original.written,
            intact=original.intact,
            by_reference=bool(exact),
            near_ties=has_near_ties,
            parts=parts,
            disagrees=sorted(disagrees),
        )

    def attempt(self, request: RunCall) -> CallAnswer:
        """Judge the mutant on one call.

        To be a witness, the call must be wrong in the same elements in every replay, whatever the padding
        holds.

        If it is no witness, the answer's `rest` compares the call's other results with the original's:
        `same`, `differs` or `unknown`. Those results are never a witness, since a generated test does not
        compare them.
        """
        probe = request.call
        stored, rest, masks, choices = self._expected(probe["key"])
        expected, passed = dict(stored), CallAnswer(outcome="passed", rest="unknown")
        # The arguments that must stay intact are compared as further outputs.
        watched = [at for at in request.watched if 0 in expected and "role" not in probe["arguments"][at]]
        own = len(expected.get(0, ()))
        for at in watched:
            x = value_of(probe["arguments"][at]).detach().cpu()
            expected[0] = [*expected[0], Expected(x, x.dtype, _OVERWRITTEN, 0.0)]
        known = request.effects | {"written": [*request.effects["written"], *watched]}
        findings: list[Mismatch] = []
        for spare in _SPARE_BYTES:
            try:
                run = self._run(probe, known, masks, spare=spare)
                finding = first_mismatch(run.parts, expected)
                if finding and finding.part == "values" and choices:
                    outputs = [*settled(choices, run.parts[0][:own]), *run.parts[0][own:]]
                    finding = finding if first_mismatch(cleared([outputs], masks), {0: expected[0]}) else None
                if rest and not findings:
                    passed["rest"] = "same" if is_rest_close(run.rest, *rest) else "differs"
            except Exception as error:
                if (failed := failure(error))["outcome"] != "failed":
                    return cast(CallAnswer, failed)
                finding = Mismatch("crash", 0, failed["detail"] or "")
            if not finding or (findings and finding[:2] != findings[0][:2]):
                return passed
            findings.append(finding)
        part, output, detail, _, relative, share = findings[0]
        answer = CallAnswer(outcome="failed", part=part, output=output, detail=detail)
        answer |= {"error": float(f"{relative:.2g}"), "wrong_share": float(f"{share:.2g}")}
        margins = [each.margins for each in findings if each.margins is not None]
        if len(margins) == len(findings):
            least = torch.stack(margins).amin(0).flatten()
            ever_wrong = (torch.stack(margins) > 1).any(0).sum()
            if not (least > 1).sum() >= max(1, _STEADY_SHARE * int(ever_wrong)):
                return passed
            at = int(least.argmax())
            wanted = expected[PARTS.index(part)][output]
            [answer["sample"]] = samples_of(wanted, [at])
            if part == "values" and output >= own:
                overwritten = watched[output - own]
                answer["detail"] = f"it overwrites {probe['arguments'][overwritten]['name']}"
                answer["overwrites"] = overwritten, outline_of(wanted)
                answer["output"] = own
        return answer

    def _are_guesses_right(self, probe: VariedCall, original: CallOutputs) -> bool:
        forward_only = original.effects | {"upstream": []}
        if not guesses_hold(probe, original.parts[0], lambda call: self._run(call, forward_only).parts[0]):
            return False

        def run(call: VariedCall, *, backward: bool) -> list[Outputs]:
            return self._run(call, original.effects if backward else forward_only, original.unwritten).parts

        return borrowed_arguments_suit(probe, original, run)

    def _updated(self, probe: VariedCall, run: CallOutputs) -> list[int]:
        """The arguments that a call which returns tensors also updates in place, such as a state.

        The test gave such an argument data, and its new values depend on those. Any other that changes may be
        a workspace, and one with a gradient may be where the call keeps that.
        """
        found = []
        for at, each in enumerate(probe["arguments"]):
            if each.get("holds_data") and not (at in run.intact or each["requires_grad"] or "role" in each):
                redrawn = [
                    *probe["arguments"][:at],
                    each | {"seed": _OTHER_SEED},
                    *probe["arguments"][at + 1 :],
                ]
                effects = CallEffects(upstream=[], written=[at], intact=run.intact)
                first, second = (
                    self._run(call, effects).parts[0][-1] for call in (probe, probe | {"arguments": redrawn})
                )
                found += [at] * (not first.double().equal(second.double()))
        return found

    def _load(self, key: str) -> Any:
        return torch.load(self._folder / f"{key}.pt", weights_only=False)

    def _run(
        self,
        probe: VariedCall,
        known: CallEffects | None,
        masks: Masks | None = None,
        seed: int = 0,
        **how: Any,
    ) -> CallOutputs:
        self._reset(seed)
        run = make_call(probe, known, **how)
        return run._replace(parts=cleared(run.parts, masks)) if masks else run

    def _overflows(self, probe: VariedCall, original: CallOutputs) -> bool:
        """Whether the original's output is not finite, though the reference is accurate in the same dtype."""
        exact, control = self._of_reference(probe, original)
        return (
            bool(control)
            and not _is_finite(original.parts[0])
            and _is_finite([e.to(y.dtype) for e, y in zip(exact[0], original.parts[0], strict=True)])
            and all(
                largest_error(y, e, y.dtype) < _GROSS_ERROR for y, e in zip(control[0], exact[0], strict=True)
            )
        )

    def _choices(
        self, probe: VariedCall, original: CallOutputs, inner: Collection[str]
    ) -> tuple[Any, list[Outputs]]:
        """The reference's open choices, and those parts of the original's results that can disagree with it.

        The gradients cannot if the original made another choice. Nor can codes, if the choices are unknown.
        """
        values = original.parts[0]
        try:
            choices = open_choices(self._reference_for(probe, original), probe, precision_of(probe, *inner))
            [own] = cleared([settled(choices, values)], original.unwritten)
        except Exception as error:
            if failure(error)["outcome"] in ("no-memory", "no-disk"):
                raise
            return None, [] if any(map(holds_codes, values)) else original.parts
        is_same = all(y.double().equal(was.double()) for y, was in zip(own, values, strict=True))
        return choices, original.parts if is_same else [own]

    def _near_ties(self, probe: VariedCall, original: CallOutputs, rtol: float) -> list[Slack]:
        """The slack of the reference's outputs, which a generated test finds in the same way."""
        args, kwargs = split_arguments(probe, [value_of(each) for each in probe["arguments"]])
        with contextlib.suppress(Exception):
            masks = helpers.near_ties(rtol, self._reference_for(probe, original), *args, **kwargs)
            return list(map(slack_at, masks))
        return [0.0] * len(original.parts[0])

    def _reference_for(self, probe: VariedCall, original: CallOutputs) -> Any:
        """The user's reference, made to return the arguments that the call writes to."""
        assert self._reference
        reference, arguments = helpers.load(**self._reference), probe["arguments"]
        places = [place_of(arguments, at) for at in original.written]
        return helpers.writing(reference, *places) if places else reference

    def _of_reference(self, probe: VariedCall, original: CallOutputs) -> tuple[list[Outputs], list[Outputs]]:
        """The reference's outputs in fp64 and in the call's dtype.

        Empty if it raises or gives other shapes.
        """
        reference = self._reference_for(probe, original)

        def evaluate(run: Callable[..., Outputs]) -> list[Outputs]:
            parts = []
            with contextlib.suppress(Exception):
                for dys in ([], original.upstream)[: len(original.parts)]:
                    function = (
                        helpers.gradients(reference, *(value_of(dy) if dy else None for dy in dys))
                        if dys
                        else reference
                    )
                    args, kwargs = split_arguments(probe, [value_of(each) for each in probe["arguments"]])
                    parts.append([y.detach().cpu() for y in run(function, *args, **kwargs)])
            return cleared(parts, original.unwritten) if shapes_of(parts) == shapes_of(original.parts) else []

        exact = evaluate(helpers.in_fp64)
        return exact, evaluate(helpers.run) if exact else []


def _is_finite(outputs: Outputs) -> bool:
    return all(bool(y.double().isfinite().all()) for y in outputs)


def _largest(y: torch.Tensor) -> float:
    return float(y.double().abs().max()) if y.numel() else 0.0


def _conditioning(
    probe: VariedCall,
    y: torch.Tensor,
    inner: Collection[str],
    *,
    scale: float,
    movement: float,
    control: float,
    of_gradient: bool,
) -> Conditioning:
    """Describe a call for the oracle's allowance.

    The summed axes are unknown, so the longest sum is assumed: an input's last axis, or all its other axes.
    """
    tensors = [each for each in probe["arguments"] if "float" in each.get("dtype", "")]
    shapes = [each["shape"] for each in tensors if each["shape"]]
    sizes = [
        abs(each["offset"]) + each["scale"] * max(map(abs, each["draw"][1:]), default=_ORDINARY_INPUT)
        for each in tensors
    ]
    return Conditioning(
        dtype=precision_of(probe, dtype_name(y.dtype), *inner),
        terms=max((max(shape[-1], math.prod(shape[:-1])) for shape in shapes), default=1),
        # The size of a code or an index says nothing about rounding or overflow.
        operator_scale=0.0 if holds_codes(y) else scale,
        largest_input=max(sizes, default=0.0),
        largest_answer=0.0 if holds_codes(y) else _largest(y),
        movement=movement,
        control_error=control,
        flat=any(each["draw"] == ["ties"] for each in tensors),
        subtracts_sums=any(each["offset"] for each in tensors),
        largest_product=math.prod(max(1.0, size / _ORDINARY_INPUT) for size in sizes) if of_gradient else 0.0,
    )


def _rounded_up(number: float) -> float:
    """A number rounded up to two digits, so that the generated test is easy to read."""
    return float(f"{number * 1.05:.1e}")
