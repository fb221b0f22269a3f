"""`check` judges code that runs its own backward pass, and allows for how flash attention rounds in it."""

import pytest
import torch
from candidates import RELU_FUNCTION, check, function, problem, with_backward

from kernelmut.matrix.rows import Outcome
from kernelmut.spec.allowance import Conditioning
from kernelmut.substrate import Substrate, Tensor
from kernelmut.worker.execution.batches import ProgramRun
from kernelmut.worker.oracle.comparers import take_readings
from kernelmut.worker.oracle.exact import Reference
from kernelmut.worker.oracle.oracle import Oracle
from kernelmut.worker.oracle.row_sums import ROW_SUMS, RowSumErrors
from kernelmut.worker.probe_job import measure_gate

GRADIENT = """
def gradient(f, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(f(x), x, x.detach() + 1)[0]
"""


@pytest.mark.parametrize(("formula", "verdict"), [("dy * (x > 0)", "pass"), ("dy * (x > 1)", "fail")])
def test_code_that_returns_its_gradients_needs_no_second_derivative(checker, tmp_path, formula, verdict):
    before = RELU_FUNCTION.format(formula) + GRADIENT
    candidate = function(tmp_path, "return gradient(Relu.apply, x)", before=before)
    reference = problem(tmp_path, "gradient(torch.relu, x)", "torch.randn(8, 32)", more=GRADIENT)
    result = check(checker, candidate, reference, skip=["launch", "edges"])
    assert result.verdict == verdict, (result.reason, result.failures)
    assert not [finding for finding in result.findings if "NoGradient" in finding.message]


def test_a_backward_pass_that_the_reference_lacks_is_left_unjudged(checker, tmp_path):
    result = check(checker, with_backward(tmp_path, "dy"), problem(tmp_path, "torch.relu(x).detach()"))
    assert result.verdict == "incomplete"
    assert "no probe could judge its backward pass" in result.reason


ATTENTION = """
import torch, triton, triton.language as tl

@triton.jit
def row_sums(o_ptr, do_ptr, sums_ptr, width):
    row, total = tl.program_id(0), 0.0
    for at in range(row * width, row * width + width):
        total += tl.load(o_ptr + at).to(tl.float32) * tl.load(do_ptr + at).to(tl.float32)
    tl.store(sums_ptr + row, total)

def flash(q, k, v, do, gain):
    p = (q.float() @ k.float().T).softmax(-1)
    o, sums = (p @ v.float()).to(q.dtype), q.new_empty(len(q), 1, dtype=torch.float32)
    row_sums[(len(q),)](o, do.contiguous(), sums, o.shape[1])
    ds = p * (do.float() @ v.float().T - gain * sums)
    return (ds @ k.float()).to(q.dtype), (ds.T @ q.float()).to(q.dtype), (p.T @ do.float()).to(q.dtype)

def by_autograd(attend, q, k, v, do):
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(attend(*(x.float() for x in leaves)).to(q.dtype), leaves, do)

def unfused(q, k, v, do, gain):
    return by_autograd(lambda q, k, v: (q @ k.T).softmax(-1) @ v, q, k, v, do)

def by_einsum(q, k, v, do, gain):
    attend = lambda q, k, v: torch.einsum("qk,kd->qd", torch.einsum("qd,kd->qk", q, k).softmax(-1), v)
    return by_autograd(attend, q, k, v, do)

def fused(q, k, v, do, gain):
    attention = torch.nn.functional.scaled_dot_product_attention
    attend = lambda *xs: attention(*(x[None, None] for x in xs), scale=1.0)[0, 0]
    return by_autograd(attend, q, k, v, do)
"""


def attention(folder, reference, dtype, gain):
    (file := folder / "attention.py").write_text(ATTENTION)
    tensors = "".join(f"torch.randn({rows}, 8).{dtype}(), " for rows in (3, 5, 5, 3))
    return {"reference": f"{file}:{reference}", "example": f"f({tensors}gain={gain})"}, f"{file}:flash"


@pytest.mark.parametrize(
    ("reference", "dtype"), [("unfused", "half"), ("by_einsum", "half"), ("fused", "float")]
)
@pytest.mark.parametrize(("gain", "verdict"), [(1, "pass"), (2, "fail")])
def test_row_sums_from_a_rounded_output_are_no_fault(checker, tmp_path, reference, dtype, gain, verdict):
    given, candidate = attention(tmp_path, reference, dtype, gain)
    result = checker.check(candidate, **given, skip=["edges", "repeatability", "launch"], diagnose=False)
    assert result.verdict == verdict, (result.reason, result.failures)


PEAKED = """
def dropping(q, k, v, do):
    p = (q.float() @ k.float().mT / 4).softmax(-1)
    sums = ((p @ v.float()).to(q.dtype).float() * do.float()).sum(-1, keepdim=True)
    ds = p * (do.float() @ v.float().mT - sums) * (p < {}) / 4
    return (ds @ k.float()).to(q.dtype), (ds.mT @ q.float()).to(q.dtype), (p.mT @ do.float()).to(q.dtype)

class Model(torch.nn.Module):
    def forward(self, q, k, v, do):
        return by_autograd(lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v, q, k, v, do)

def get_inputs():
    return [torch.randn(2, 24, 16).half() for _ in range(4)]

def get_init_inputs():
    return []
"""


@pytest.mark.parametrize(("dropped_from", "verdict"), [(2, "pass"), (0.99, "fail"), (0.95, "fail")])
def test_rounded_row_sums_hide_no_fault_in_nearly_one_hot_rows(checker, tmp_path, dropped_from, verdict):
    "At 0.99 the fault first shows on a probe that is too noisy, so it needs the milder ones."
    (file := tmp_path / "peaked.py").write_text(ATTENTION + PEAKED.format(dropped_from))
    result = checker.check(f"{file}:dropping", str(file), skip=["edges", "launch"], diagnose=False)
    assert result.verdict == verdict, (result.reason, result.failures)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("queries", "keys", "width"), [(1, 2, 1), (1, 2, 64), (7, 7, 7), (64, 64, 128)])
def test_the_limit_covers_row_sums_that_are_added_in_the_half_type(dtype, queries, keys, width):
    code, generator = {"torch": torch}, torch.Generator().manual_seed(0)
    exec(ATTENTION[ATTENTION.index("def by_autograd") :], code)
    substrate = Substrate("a", "f", "f", {}, {name: Tensor(()) for name in ("q", "k", "v", "do")})
    for _ in range(10):
        inputs = [
            torch.randn(n, width, generator=generator).to(dtype) for n in (queries, keys, keys, queries)
        ]
        reference = Reference(code["unfused"], substrate, inputs, {"gain": 1})
        exact, (q, k, v, do) = reference.exact(), (x.double() for x in inputs)
        p = (q @ k.T).softmax(-1)
        sums = ((p.to(dtype).double() @ v).to(dtype) * inputs[3]).sum(-1, keepdim=True)
        ds = p * (do @ v.T - sums)
        settled = RowSumErrors(reference, exact, torch.finfo(dtype).eps).settled([ds @ k, ds.T @ q, exact[2]])
        assert all(map(torch.equal, settled, exact))


def test_row_sums_are_measured_where_queries_are_rotated_as_complex_numbers():
    def attend(q, k, v):
        pairs = torch.view_as_complex((q @ k.T @ k).view(-1, 4, 2)) * (0.6 + 0.8j)
        return ((torch.view_as_real(pairs).flatten(1) * 0.1) @ k.T).softmax(-1) @ v

    code = {"torch": torch}
    exec(ATTENTION[ATTENTION.index("def by_autograd") :], code)
    inputs = list(torch.randn(4, 5, 8, generator=torch.Generator().manual_seed(0)))
    substrate = Substrate("a", "f", "f", {}, {name: Tensor(()) for name in ("q", "k", "v", "do")})
    reference = Reference(lambda *xs: code["by_autograd"](attend, *xs), substrate, inputs, {})
    exact = reference.exact()
    settled = RowSumErrors(reference, exact, 2**-10).settled([exact[0] + 1e-9, 2 * exact[1], exact[2]])
    assert list(map(torch.equal, settled, exact)) == [True, False, True]


@pytest.mark.parametrize(("gain", "is_bug"), [(1, False), (2, True)])
def test_an_audit_does_not_blame_its_original_for_rounded_row_sums(gain, is_bug):
    code = {"torch": torch}
    exec(ATTENTION[ATTENTION.index("def by_autograd") :], code)
    q, k, v, do = torch.randn(4, 8, 16, generator=torch.Generator().manual_seed(0))
    inputs = [q, k[:1], v[:1], do]
    substrate = Substrate("a", "f", "f", {}, {name: Tensor(()) for name in ("q", "k", "v", "do")})
    reference = Reference(code["unfused"], substrate, inputs, {"gain": gain})
    oracle = Oracle.of(torch.device("cpu"), reference)
    # With one key, the sum cancels the other term exactly, except for its own rounding.
    ds = do @ v[:1].T - gain * (do * v[:1]).flip(1).cumsum(1)[:, -1:]
    outputs = [ds @ k[:1], ds.T @ q, do.sum(0, keepdim=True)]

    def run_original(judge):
        found = take_readings(torch.device("cpu"), judge.readings, lambda out: judge.measure(out, outputs))
        return ProgramRun(Outcome.FINISHED, readings=found)

    gate, _ = measure_gate(
        oracle, reference, Conditioning("float32", 1, 0.0, 0.0, 0.0, 0.0, 0.0), run_original
    )
    assert (gate.invalid == ROW_SUMS, gate.original_bug is not None) == (not is_bug, is_bug)


LOSS = """
def loss_gradient(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(-x.float().softmax(-1)[:, 0].log().sum(), x)[0]
"""


@pytest.mark.parametrize(("least", "verdict"), [(0, "pass"), (1e-4, "fail")])
def test_a_softmax_outside_attention_gets_no_such_allowance(checker, tmp_path, least, verdict):
    body = f"p = x.float().softmax(-1)\nkept = p[:, :1] >= {least}\np[:, 0] -= 1\nreturn (p * kept).half()"
    reference = problem(tmp_path, "loss_gradient(x)", "3 * torch.randn(32, 64).half()", more=LOSS)
    result = check(checker, function(tmp_path, body), reference, official_sizes=True, skip=["launch"])
    assert result.verdict == verdict, (result.reason, result.failures)
