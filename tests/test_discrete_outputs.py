"""Codes and ties are right if a value within the allowance leads to them, in the census and in `check`."""

import pytest
import torch
from candidates import check, function, only_failure, problem
from discrete.judging import NORMAL, POOL_VALUES, Judges, drawn
from discrete.quantisers import QUANTISERS
from discrete.routers import ROUTERS

from kernelmut.spec.probes.recipe import Values
from kernelmut.worker.oracle.exact import Widened

OPERATORS = QUANTISERS | ROUTERS
RIGHT, WRONG = ("right", "right"), ("wrong", "wrong")
E4M3 = torch.float8_e4m3fn


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_independent_implementations_pass_and_seeded_faults_fail(name, device):
    operator, caught = OPERATORS[name], set()
    cases = [(values, dtype) for values in POOL_VALUES for dtype in ("float32", "float16", "bfloat16")]
    if device == "cpu":
        # On two cores, each operator gets the values with the most ties, and its own share of the rest.
        share = cases[list(OPERATORS).index(name) :: len(OPERATORS)]
        cases = [(each, "float32") for each in (NORMAL, Values("ties"), Values("constant"))] + share
    for values, dtype in cases:
        inputs = drawn(operator, values, dtype, device=device)
        if not inputs[0].isfinite().all():
            continue
        judges = Judges(operator.reference, inputs, values)
        assert dtype != "float32" or not judges.invalid
        alarms = [at for at, each in enumerate(operator.right) if "wrong" in judges.on(each)]
        assert alarms == [], (values, dtype)
        caught |= {fault for fault, each in operator.wrong.items() if judges.on(each) == WRONG}
    assert caught == set(operator.wrong)


def nibbles(x):
    codes = x.round().to(torch.uint8)
    return codes[::2] | codes[1::2] << 4


def top_two(x):
    return tuple(x.topk(2))


def unclamped_sample(x):
    return torch.arange(10, 12, device=x.device)[torch.searchsorted(x[:2], x[2:])]


# A reference, its input, some right results and some wrong ones.
BOUNDARIES = {
    "int8": (lambda x: x.round().char(), [2.5, 7.4], [[2, 7], [3, 7]], [[4, 7], [1, 7], [2, 8]]),
    "fp8": (lambda x: x.to(E4M3), [17.0, 20.9], [[16, 20], [18, 20]], [[20, 20], [16, 22]]),
    "fp8 beyond its range": (lambda x: x.to(E4M3), [500.0, 96], [[448, 96]], [[416, 96], [448, torch.nan]]),
    "fp8 that overflows": (lambda x: x.to(torch.float8_e5m2), [1e6, 96], [[57344, 96]], [[49152, 96]]),
    "one open nibble": (nibbles, [3.0, 4.5], [[0x43], [0x53]], [[0x44], [0x52], [0x63]]),
    "two open nibbles": (nibbles, [2.5, 4.5], [[0x42], [0x43], [0x52], [0x53]], [[0x44], [0x51]]),
    "a negative code that wraps": (lambda x: x.round().byte(), [-3.0, 2.0], [[253, 2]], [[0, 2], [254, 2]]),
    "a NaN cast to an integer": (
        lambda x: (x / x * 2.2).round().int(),
        [0.0, 1],
        [[0, 2], [-9, 2]],
        [[0, 3]],
    ),
    "dequantised": (
        lambda x: x.round() / 3,
        [2.5, 7.4],
        [[2 / 3, 7 / 3], [1, 7 / 3]],
        [[1, 8 / 3], [4 / 3, 7 / 3]],
    ),
    "a zero between two buckets": (
        lambda x: torch.bucketize(x, x[:1] * 0),
        [0.0, 1],
        [[0, 1], [1, 1]],
        [[0, 0]],
    ),
    "a zero at a threshold": (lambda x: x > 0, [0.0, 1], [[False, True]], [[True, True]]),
    "the end of a distribution": (unclamped_sample, [0.5, 1, 0.99999, 0.5], [[11, 10], [11, 11]], [[10, 10]]),
}


@pytest.mark.parametrize("name", BOUNDARIES)
def test_a_code_may_be_one_step_off_only_at_a_boundary(name, device):
    reference, x, right, wrong = BOUNDARIES[name]
    # Some versions of PyTorch cast 500 to NaN, and `check` judges a NaN only on inputs that are declared.
    judges = Judges(reference, [torch.tensor(x, device=device)], declared=True)
    found = [judges.verdicts(torch.tensor(each, device=device)) for each in (*right, *wrong)]
    assert found == [RIGHT] * len(right) + [WRONG] * len(wrong)


@pytest.mark.parametrize(
    ("values", "ids", "verdicts"),
    [
        ([[5, 2], [9, 8]], [[0, 1], [3, 2]], RIGHT),
        ([[5, 2], [9, 8]], [[0, 3], [3, 2]], RIGHT),
        ([[5, 2], [9, 8]], [[0, 0], [3, 2]], WRONG),
        ([[5, 2], [9, 8]], [[0, 4], [3, 2]], WRONG),
        ([[5, 2], [9, 8]], [[0, 2], [3, 1]], WRONG),
        ([[5, 2.1], [9, 8]], [[0, 2], [3, 2]], WRONG),
    ],
)
def test_an_open_tie_leaves_other_rows_and_outputs_to_be_judged(values, ids, verdicts, device):
    judges = Judges(top_two, [torch.tensor([[5.0, 2, 2, 2], [6, 7, 8, 9]], device=device)])
    assert judges.verdicts([torch.tensor(each, device=device) for each in (values, ids)]) == verdicts


def test_check_does_not_judge_codes_and_indices_where_the_reference_divides_zero_by_zero(device):
    def quantised(x, least=0.0):
        values = x / x.abs().amax(1, True).clamp(min=least)
        return (values * 448).to(E4M3), values.flip(1).argmax(1) * 2, (values * 7).round().char()

    judges = Judges(quantised, [torch.tensor([[0.0, 0, 0], [1, -3, 2]], device=device)])
    codes, indices, integers = quantised(*judges.inputs, least=1e-9)
    indices[0] = 4
    assert judges.verdicts([codes, indices, integers])[1] == "right"
    assert judges.verdicts([codes.float() / 2, indices, integers])[1] == "wrong"


def test_a_tie_is_open_in_the_gradients_of_its_own_row_alone(device):
    def gradient(x, flips=False):
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            ranked = (leaf.flip(1) if flips else leaf).sort(descending=True, stable=True).values
            return torch.autograd.grad(ranked[:, :2].square().sum(), leaf)[0]

    judges = Judges(gradient, [torch.tensor([[5.0, 2, 2, 2], [6, 7, 8, 9]], device=device)])
    other = gradient(*judges.inputs, flips=True)
    assert judges.verdicts(other) == RIGHT
    assert judges.verdicts(torch.stack([other[0], other[1] * 1.01])) == WRONG


def test_a_cell_shows_that_it_is_right_only_thanks_to_a_tie(device):
    judges = Judges(lambda x: x.argmax(1), [torch.tensor([[2.0, 1, 2]], device=device)])
    assert [judges.stored_error(torch.tensor([at], device=device)) for at in (0, 2)] == [0, torch.inf]


def test_a_tie_that_the_operator_defines_is_not_open(device):
    x = torch.tensor([[2.0, 1, 2], [0, 3, 1]], device=device)
    judges = Judges(lambda x: x.argmax(1), [x], defines_ties=True)
    assert [judges.verdicts(torch.tensor(ids, device=device)) for ids in ([0, 1], [2, 1])] == [RIGHT, WRONG]


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2, torch.int8])
def test_codes_as_inputs_are_exact_and_widen_no_allowance(dtype, device):
    def dequantised(codes, scales):
        return (codes.view(torch.uint8).view(dtype).float().unflatten(1, (2, -1)) * scales).flatten(1)

    generator = torch.Generator().manual_seed(0)
    codes, scales = 20 * torch.randn(4, 32, generator=generator), torch.rand(4, 2, 1, generator=generator)
    judges = Judges(dequantised, [codes.to(dtype).to(device), scales.to(device)])
    assert judges.on(dequantised) == RIGHT
    assert judges.on(lambda *inputs: dequantised(*inputs) * 1.001) == WRONG


def padded(x, dtype=torch.float32):
    y = torch.empty(len(x) + 2, x.shape[1], dtype=dtype, device=x.device)
    y[: len(x)] = (x > 0) * 3 if dtype == torch.int32 else x * 3
    return y


@pytest.mark.parametrize(
    ("dtype", "junk"), [(torch.float32, torch.nan), (torch.float32, 1e30), (torch.int32, -7)]
)
def test_what_a_reference_leaves_uninitialised_may_hold_anything(dtype, junk, device):
    x = torch.randn(4, 32, generator=torch.Generator().manual_seed(0)).to(device)
    judges, y = Judges(lambda x: padded(x, dtype), [x]), padded(x, dtype)
    y[4:] = junk
    assert judges.verdicts(y) == RIGHT
    y[3, 5] = junk
    assert judges.verdicts(y) == WRONG


def test_fresh_memory_that_a_reference_overwrites_is_judged(device):
    def reference(x):
        return torch.empty_like(x).copy_(x.relu())

    judges = Judges(reference, [torch.linspace(-1, 1, 32, device=device)])
    assert judges.on(lambda x: x.relu() + (x < 0)) == WRONG


def test_check_passes_a_kernel_that_leaves_the_same_rows_unwritten(checker, tmp_path):
    body = "y = x.new_empty(len(x) + 1, x.shape[1])\ny[{}] = {}\nreturn y"
    reference = problem(tmp_path, "torch.cat([x.relu(), x.new_empty(1, x.shape[1])])")
    result = check(checker, function(tmp_path, body.format(":-1", "relu(x)")), reference)
    assert result.verdict == "pass", result
    assert check(checker, function(tmp_path, body.format("1:", "relu(x)")), reference).verdict == "fail"


def exponents(x):
    return (x.float().abs().amax(1).view(torch.int32) >> 23).to(torch.uint8)


# A reference that reads the bits of floats, its input's dtype, and the same operator without bits.
BITS = {
    "the exponent of an fp32": (
        exponents,
        torch.float16,
        lambda x: (x.float().abs().amax(1).frexp().exponent + 126).to(torch.uint8),
    ),
    "a sign flipped in bf16": (
        lambda x: (x.view(torch.int16) ^ -0x8000).view(torch.bfloat16),
        torch.bfloat16,
        torch.neg,
    ),
    "the sign byte of a cast to fp16": (
        lambda x: x.half().view(torch.uint8)[:, 1::2] >> 7,
        torch.float32,
        lambda x: (x < 0).to(torch.uint8),
    ),
}


@pytest.mark.parametrize("name", BITS)
def test_a_reference_reads_the_bits_of_a_float_at_its_own_width(name, device):
    reference, dtype, without_bits = BITS[name]
    x = torch.randn(4, 32, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    judges = Judges(reference, [x])
    assert judges.on(without_bits) == RIGHT
    assert judges.on(lambda x: without_bits(x) + 1) == WRONG


def test_a_product_of_8_bit_floats_may_lose_digits_but_not_terms(device):
    def product(a, b):
        return a.float() @ b.float().T

    inputs = torch.randn(2, 8, 64, generator=torch.Generator().manual_seed(0)).to(E4M3).to(device)
    judges = Judges(product, list(inputs))
    assert judges.on(lambda a, b: product(a, b) * 1.002)[1] == "right"
    assert judges.on(lambda a, b: product(a[:, 1:], b[:, 1:])) == WRONG


@pytest.mark.parametrize(("draw", "is_wrong"), [(torch.randn, True), (torch.rand, False)])
def test_a_long_product_of_8_bit_floats_fails_a_gross_error_if_its_signs_are_mixed(draw, is_wrong, device):
    def product(a, b):
        return a.float() @ b.float().T

    judges = Judges(
        product, list(draw(2, 8, 8192, generator=torch.Generator().manual_seed(0)).to(E4M3).to(device))
    )
    assert (judges.on(lambda a, b: product(a, b) * 1.3)[1] == "wrong") == is_wrong
    assert judges.on(lambda a, b: product(a, b) * 1.03)[1] != "wrong"


def test_pytorchs_scaled_product_is_evaluated_in_fp64():
    a, b = torch.randn(2, 16, 32, generator=torch.Generator().manual_seed(0)).to(E4M3)
    scale = torch.tensor(0.3)
    with Widened():
        found = torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.bfloat16)
    torch.testing.assert_close(found, a.double() @ b.double().T * scale.double() ** 2, rtol=1e-12, atol=1e-12)


def test_check_judges_a_kernel_that_writes_8_bit_floats(checker, tmp_path):
    scale = "x.abs().amax(1, True).clamp(min=1e-4) / 448"
    reference = problem(tmp_path, f"(x.relu() / ({scale})).to(torch.float8_e4m3fn), {scale}")
    codes = "x.new_empty(x.shape, dtype=torch.float8_e4m3fn)"
    body = f"scale = {scale}\nreturn relu(x * ({{}} / scale), {codes}), scale"
    result = check(checker, function(tmp_path, body.format(1)), reference)
    assert result.verdict == "pass", result
    failure = only_failure(check(checker, function(tmp_path, body.format(0.99)), reference))
    assert "values of output 0 are wrong" in failure.message
