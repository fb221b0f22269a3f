"""Correct candidates in the styles of generated KernelBench solutions, and a broken twin of each.

A fixture holds a problem and its candidate, which the tests part into two files.
"""

from pathlib import Path

import pytest

from kernelmut.support import syntax

FIXTURES = Path(__file__).parent / "fixtures" / "ordinary"
PROBLEM = ("Model", "get_inputs", "get_init_inputs")

MISTAKES = {
    "argmax": ('other=-float("inf")', "other=0.0"),
    "atomic_loss": ("tl.where(at < n, loss, 0.0)", "loss"),
    "batch_norm": ("unbiased=True", "unbiased=False"),
    "conv_epilogue": ("0.044715", "0.04"),
    "cross_entropy": ('other=-float("inf")', "other=0.0"),
    "fixed_sizes": ("a.shape[1] != N or ", ""),
    "folded_weights": ("bias.sum()", "bias.mean()"),
    "half_linear": ("range(0, K, BLOCK)", "range(0, K - BLOCK + 1, BLOCK)"),
    "kl_divergence": ("mask=at < n, other=0.0", "mask=at < n, other=0.5"),
    "max_pool": ("other=-3.4e38", "other=0.0"),
    "own_initialisation": (" + tl.load(bias_ptr + at % width)", ""),
    "row_softmax": ('other=-float("inf")', "other=0.0"),
    "triangular_product": ("rows <= cols", "rows < cols"),
    "tuned_activation": ("x * slope", "0.0"),
}
SKIPPED = {"folded_weights": ["weights"], "half_linear": ["precision", "weights"]}
STYLES = sorted(path.stem for path in FIXTURES.glob("*.py"))


def write_pair(folder, style, *, broken):
    source = (FIXTURES / f"{style}.py").read_text("utf-8")
    module, lines = syntax.parse(source, style), list(enumerate(source.splitlines(keepends=True), 1))
    of_problem = syntax.lines_of(syntax.statements_in_play(module, PROBLEM))
    # A solution repeats the problem's imports and sizes, and drops the rest.
    dropped = syntax.lines_of(each for each in module.body if getattr(each, "name", "") in PROBLEM)
    candidate = "".join(line for number, line in lines if number not in dropped)
    if broken:
        right, wrong = MISTAKES[style]
        assert candidate.count(right) == 1
        candidate = candidate.replace(right, wrong)
    (folder / "candidate.py").write_text(candidate, "utf-8")
    (folder / "problem.py").write_text(
        "".join(line for number, line in lines if number in of_problem), "utf-8"
    )
    return str(folder / "candidate.py"), str(folder / "problem.py")


@pytest.mark.parametrize("style", STYLES)
def test_a_correct_candidate_passes(checker, tmp_path, style):
    result = checker.check(*write_pair(tmp_path, style, broken=False), skip=SKIPPED.get(style, []))
    assert result.verdict == "pass", result


@pytest.mark.parametrize("style", STYLES)
def test_its_broken_twin_fails(checker, tmp_path, style):
    result = checker.check(
        *write_pair(tmp_path, style, broken=True), skip=SKIPPED.get(style, []), diagnose=False
    )
    assert result.verdict == "fail", result
