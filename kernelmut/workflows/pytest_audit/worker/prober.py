"""Judge varied calls: on the original, to learn what rounding can explain, and then on mutants.

Inputs are drawn and outputs compared by the helpers that generated tests use, so a generated test reproduces
the witness. Expected values stay on the host, where no kernel can overwrite them.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from kernelmut.spec.allowance import Allowance, Conditioning
from kernelmut.worker import standalone as helpers
from kernelmut.worker.dtypes import dtype_name
from kernelmut.worker.low_bit import computable, is_code
from kernelmut.workflows.pytest_audit.messages import (
    CallAnswer,
    CallEffects,
    CallGate,
    ExpectedTensor,
    ReferenceImport,
    RunCall,
    Sample,
    VariedCall,
)
from kernelmut.workflows.pytest_audit.worker.boundaries import ANY_CODE, Slack, holds_codes, nudges, slack_of
from kernelmut.workflows.pytest_audit.worker.calls import (
    CallOutputs,
    Outputs,
    make_call,
    split_arguments,
    value_of,
)
from kernelmut.workflows.pytest_audit.worker.failures import failure

_PARTS = ("values", "gradient")
_ORDINARY_INPUT = 4.0
_GROSS_ERROR = 0.05
"""The error above which the original may be reported as disagreeing with its reference.

A smaller error may only mean that it uses TF32 or half precision inside.
"""
_OVERWRITTEN = 1e-3
"""The relative change at which an argument counts as overwritten.

A generated test stores only seven digits of a value, so it could not detect a tiny change.
"""
_MOVES, _OTHER_SEED = 3, 999
_SPARE_BYTES = (0, 0x7B, 0, 0x7B, 0)
"""The byte that fills the padding around new tensors in each replay. 0x7B is huge in every dtype."""
_STEADY_SHARE = 0.9


class _Expected(NamedTuple):
    """One output or gradient, and the error that it may have."""

    values: torch.Tensor
    dtype: torch.dtype
    rtol: float
    atol: float
    slack: Slack = 0.0

    @property
    def allowed(self) -> torch.Tensor:
        return helpers.allowed_error(self.values, self.dtype, self.rtol, self.atol) + self.slack

    def wrong_in(self, y: torch.Tensor) -> torch.Tensor:
        wrong: torch.Tensor = helpers.wrong_elements(y, self.values, self.allowed)
        return wrong & (not _is_placeholder(self.values))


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
        """Run a call on the original. None if it raises, or gives no element or a complex one."""
        try:
            run = self._run(probe, None, launches=launches)
            # A reference need not update its arguments, so beside one they are not taken for results.
            if not (by_reference or run.written) and (updated := self._updated(probe, run)):
                run = self._run(probe, run.effects | {"written": updated})
        except Exception as error:
            if failure(error)["outcome"] in ("no-memory", "no-disk"):
                raise
            return None
        is_real = not any(y.is_complex() for part in run.parts for y in part)
        return run if is_real and any(y.numel() for y in run.parts[0]) else None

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
        results = [y for y in original.parts[0] if by_reference or not _is_placeholder(y)]
        if not (results and all(map(_is_finite, [results, *original.parts[1:]]))):
            # The call with ordinary values showed that these sizes are legal, so these values caused the NaN
            # or infinity.
            is_wrong = (
                by_reference and not (is_plain or probe["strided"]) and self._overflows(probe, original)
            )
            return {"parts": {}, "by_reference": True, "disagrees": ["overflow"]} if is_wrong else None
        if is_plain:
            self._plain = original
        assert self._plain
        try:
            others, slacks = self._near_runs(probe, original)
        except Exception as error:
            if failure(error)["outcome"] in ("no-memory", "no-disk"):
                raise
            return None
        exact, control = self._of_reference(probe, original) if by_reference else ([], [])
        has_near_ties = bool(exact) and any(map(holds_codes, original.parts[0]))
        stored: dict[int, list[_Expected]] = {}
        parts, disagrees = {}, set()
        for at, (name, outputs) in enumerate(zip(_PARTS, original.parts, strict=False)):
            expected = exact[at] if exact else outputs
            tolerances = []
            for number, (y, e) in enumerate(zip(outputs, expected, strict=True)):
                if _is_placeholder(y):
                    tolerances.append(Allowance(0.0, 0.0))
                    continue
                slack = slacks[at][number]
                plain = self._plain.parts[at] if at < len(self._plain.parts) else []
                conditioning = _conditioning(
                    probe,
                    y,
                    inner,
                    scale=_largest(plain[number] if number < len(plain) else y),
                    movement=max(_error(each.parts[at][number], y, y.dtype, slack) for each in others),
                    control=_error(control[at][number], e, y.dtype, slack) if control else 0.0,
                    of_gradient=at > 0,
                )
                own_error = _error(y, e, y.dtype, slack)
                # Tied values lie where a function is not differentiable, so several gradients are right.
                may_be_a_kink = name == "gradient" and conditioning.flat
                is_far = not (conditioning.why_invalid() or may_be_a_kink) and own_error > _GROSS_ERROR
                if is_far and _Expected(e, y.dtype, *conditioning.allowance(), slack).wrong_in(y).any():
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
            wanted = [_Expected(e, y.dtype, rtol, atol, slack) for e, y, (rtol, atol), slack in rows]
            if has_near_ties and _compare([outputs], {0: wanted}):
                continue
            stored[at], parts[name] = wanted, list(map(_outline, wanted))
        # A call counts as a search of a survivor only if all its results can be compared.
        is_whole = len(stored) == len(original.parts) and not any(each is ... for each in original.rest)
        rest = (original.rest, max(each.rtol for each in stored[0])) if is_whole else None
        torch.save((stored, rest), self._folder / f"{probe['key']}.pt")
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
        stored, rest = self._expected(probe["key"])
        expected, passed = dict(stored), CallAnswer(outcome="passed", rest="unknown")
        # The arguments that must stay intact are compared as further outputs.
        watched = [at for at in request.watched if 0 in expected and "role" not in probe["arguments"][at]]
        own = len(expected.get(0, ()))
        for at in watched:
            x = value_of(probe["arguments"][at]).detach().cpu()
            expected[0] = [*expected[0], _Expected(x, x.dtype, _OVERWRITTEN, 0.0)]
        known = request.effects | {"written": [*request.effects["written"], *watched]}
        findings: list[_Mismatch] = []
        for spare in _SPARE_BYTES:
            try:
                run = self._run(probe, known, spare=spare)
                finding = _compare(run.parts, expected)
                if rest and not findings:
                    passed["rest"] = "same" if _is_close(run.rest, *rest) else "differs"
            except Exception as error:
                if (failed := failure(error))["outcome"] != "failed":
                    return cast(CallAnswer, failed)
                finding = _Mismatch("crash", 0, failed["detail"] or "")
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
            wanted = expected[_PARTS.index(part)][output]
            [answer["sample"]] = _samples(wanted, [at])
            if part == "values" and output >= own:
                overwritten = watched[output - own]
                answer["detail"] = f"it overwrites {probe['arguments'][overwritten]['name']}"
                answer["overwrites"] = overwritten, _outline(wanted)
                answer["output"] = own
        return answer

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

    def _run(self, probe: VariedCall, known: CallEffects | None, *, seed: int = 0, **how: Any) -> CallOutputs:
        self._reset(seed)
        return make_call(probe, known, **how)

    def _overflows(self, probe: VariedCall, original: CallOutputs) -> bool:
        """Whether the original's output is not finite, though the reference is accurate in the same dtype."""
        exact, control = self._of_reference(probe, original)
        return (
            bool(control)
            and not _is_finite(original.parts[0])
            and _is_finite([e.to(y.dtype) for e, y in zip(exact[0], original.parts[0], strict=True)])
            and all(_error(y, e, y.dtype) < _GROSS_ERROR for y, e in zip(control[0], exact[0], strict=True))
        )

    def _near_runs(
        self, probe: VariedCall, original: CallOutputs
    ) -> tuple[list[CallOutputs], list[list[Slack]]]:
        """Rerun the original with changes that should affect only rounding, such as one-ULP perturbations.

        This returns the runs, and the slack of each output and gradient.
        """
        known = original.effects
        rng = torch.Generator().manual_seed(0)
        rounded = [self._run(probe, known, change=functools.partial(_move, rng=rng)) for _ in range(_MOVES)]
        # This run also changes the seed. A generated test sets no seed, so no answer may depend on one.
        runs = [self._run(probe, known, change=_surround_with_nan, spare=_SPARE_BYTES[1], seed=1)]
        if probe["strided"] and self._plain:
            # The first call has the same values, contiguous. If the answers differ, strides are not
            # supported.
            runs.append(self._plain)
        if _precision(probe) != "float32":
            # An fp32 run adds the original's own rounding to the allowance. Otherwise a more accurate mutant
            # would count as a fault.
            with contextlib.suppress(Exception):
                rounded.append(self._run(probe, known, change=_in_fp32))
        runs += rounded
        if any(map(holds_codes, original.parts[0])):
            rounded += [self._run(probe, known, change=nudge) for nudge in nudges()]
        if any(_shapes(run.parts) != _shapes(original.parts) for run in (*runs, *rounded)):
            raise ValueError("its shapes depend on rounding")
        return runs, [
            [slack_of(y, [run.parts[at][number] for run in rounded]) for number, y in enumerate(part)]
            for at, part in enumerate(original.parts)
        ]

    def _near_ties(self, probe: VariedCall, original: CallOutputs, rtol: float) -> list[Slack]:
        """The slack of the reference's outputs, which a generated test finds in the same way."""
        args, kwargs = split_arguments(probe, [value_of(each) for each in probe["arguments"]])
        with contextlib.suppress(Exception):
            masks = helpers.near_ties(rtol, self._reference_for(probe, original), *args, **kwargs)
            return [ANY_CODE * mask.cpu() for mask in masks]
        return [0.0] * len(original.parts[0])

    def _reference_for(self, probe: VariedCall, original: CallOutputs) -> Any:
        """The user's reference, made to return the arguments that the call writes to."""
        assert self._reference
        reference, arguments = helpers.load(**self._reference), probe["arguments"]
        places = [arguments[at]["name"] if arguments[at]["keyword"] else at for at in original.written]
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
            return parts if _shapes(parts) == _shapes(original.parts) else []

        exact = evaluate(helpers.in_fp64)
        return exact, evaluate(helpers.run) if exact else []


class _Mismatch(NamedTuple):
    part: str
    output: int
    detail: str
    margins: torch.Tensor | None = None
    """Each element's error divided by its allowed error."""
    error: float = 1.0
    wrong_share: float = 1.0


def _compare(parts: list[Outputs], expected: dict[int, list[_Expected]]) -> _Mismatch | None:
    for at, wanted in expected.items():
        if len(parts[at]) != len(wanted):
            return _Mismatch(_PARTS[at], 0, f"it gives {len(parts[at])} tensors, and not {len(wanted)}")
        for number, (y, each) in enumerate(zip(parts[at], wanted, strict=True)):
            e, dtype = each.values, each.dtype
            label = f"{'gradient' if at else 'output'} {number}"
            if (y.shape, y.dtype) != (e.shape, dtype):
                return _Mismatch(_PARTS[at], number, f"{label} is {y.dtype} of shape {tuple(y.shape)}")
            if y.dtype == e.dtype and computable(y).equal(computable(e)):
                continue
            if (wrong := each.wrong_in(y)).any():
                margins = ((y.double() - e.double()).abs() / each.allowed).nan_to_num(1e300, 1e300) * wrong
                worst = int(margins.argmax())
                got, right = y.flatten()[worst].item(), e.flatten()[worst].item()
                detail = (
                    f"{int(wrong.sum()):,} of {y.numel():,} elements of {label}, as {got:.6g} for {right:.6g}"
                )
                error = ((y.double() - e.double()).norm() / e.double().norm()).nan_to_num(1.0).clamp(max=1)
                share = wrong.double().mean()
                return _Mismatch(_PARTS[at], number, detail, margins, float(error), float(share))
    return None


def _is_close(got: list[Any], expected: list[Any], rtol: float) -> bool:
    """Whether two runs agree in what they give besides the compared tensors."""

    def is_close(y: Any, e: Any) -> bool:
        if not (torch.is_tensor(y) and torch.is_tensor(e)):
            return type(y) is type(e) and y == e
        allowed = helpers.allowed_error(e, e.dtype, rtol, 0.0)
        return y.shape == e.shape and not helpers.wrong_elements(y, e, allowed).any()

    return len(got) == len(expected) and all(map(is_close, got, expected))


def _move(x: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    """Perturb a tensor's floats by about one ULP, in place."""
    if not is_code(x.dtype):
        signs = torch.empty(x.shape).random_(0, 2, generator=rng).double() * 2 - 1
        x.copy_(x.cpu().double() * (1 + 0.75 * torch.finfo(x.dtype).eps * signs))
    return x


def _in_fp32(x: torch.Tensor) -> torch.Tensor:
    return x if is_code(x.dtype) else x.float()


def _surround_with_nan(x: torch.Tensor) -> torch.Tensor:
    """Fill the storage around a tensor with NaN, which shows whether the original reads outside it."""
    if x.is_floating_point():
        values = x.clone()
        x.new_empty(0).set_(x.untyped_storage()).fill_(math.nan)
        x.copy_(values)
    return x


def _is_placeholder(y: torch.Tensor) -> bool:
    """Whether an output is empty or one unwritten element, as one that was not asked for often is."""
    return y.numel() <= 1 and bool(y.double().isnan().all())


def _is_finite(outputs: Outputs) -> bool:
    return all(bool(y.double().isfinite().all()) for y in outputs)


def _shapes(parts: list[Outputs]) -> list[list[torch.Size]]:
    return [[y.shape for y in part] for part in parts]


def _largest(y: torch.Tensor) -> float:
    return float(y.double().abs().max()) if y.numel() else 0.0


def _error(got: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype, slack: Slack = 0.0) -> float:
    """The largest relative error beyond the slack, as the oracle measures it. Infinite for integers."""
    if got is expected or not expected.numel():
        return 0.0
    difference = ((got.double() - expected.double()).abs() - slack).clamp(min=0)
    errors = difference / helpers.allowed_error(expected, dtype, 1.0, 0.0)
    return float(errors.where(difference != 0, 0.0).nan_to_num(math.inf, math.inf).max())


def _precision(probe: VariedCall, *others: str) -> str:
    dtypes = {each.get("dtype") or each.get("type") for each in probe["arguments"]} | set(others)
    return next((name for name in ("bfloat16", "float16") if name in dtypes), "float32")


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
        dtype=_precision(probe, dtype_name(y.dtype), *inner),
        terms=max((max(shape[-1], math.prod(shape[:-1])) for shape in shapes), default=1),
        operator_scale=scale,
        largest_input=max(sizes, default=0.0),
        largest_answer=_largest(y),
        movement=movement,
        control_error=control,
        flat=any(each["draw"] == ["ties"] for each in tensors),
        subtracts_sums=any(each["offset"] for each in tensors),
        largest_product=math.prod(max(1.0, size / _ORDINARY_INPUT) for size in sizes) if of_gradient else 0.0,
    )


def _rounded_up(number: float) -> float:
    """A number rounded up to two digits, so that the generated test is easy to read."""
    return float(f"{number * 1.05:.1e}")


def _outline(expected: _Expected) -> ExpectedTensor:
    e, dtype, rtol, atol, _ = expected
    places = [] if _is_placeholder(e) else sorted({0, e.numel() - 1})
    name, samples = dtype_name(dtype), _samples(expected, places)
    return ExpectedTensor(shape=list(e.shape), dtype=name, rtol=rtol, atol=atol, samples=samples)


def _samples(expected: _Expected, places: list[int]) -> list[Sample]:
    allowed, values = expected.allowed.flatten(), expected.values.flatten()
    if not expected.dtype.is_floating_point:
        return [(at, int(values[at]), int(allowed[at])) for at in places]
    return [(at, float(f"{float(values[at]):.7g}"), float(f"{float(allowed[at]):.3g}")) for at in places]
