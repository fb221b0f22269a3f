"""Functions, modules and solutions as their authors wrote them, given an example call or a problem file."""

import shutil
from pathlib import Path

import pytest

from kernelmut import api
from kernelmut.api.init import infer_solution
from kernelmut.errors import InputError
from kernelmut.runtime.executor import Executor
from kernelmut.spec.targets.project_code import ProjectCode
from kernelmut.spec.targets.target import targets_in, targets_of
from kernelmut.substrate import Dim, Substrate, Tensor
from kernelmut.workflows.check.lookup import solutions_named
from kernelmut.workflows.infer.run import infer
from kernelmut.workflows.infer.schema_file import schema_text

PROJECT = (Path(__file__).parent / "fixtures" / "entry_points").resolve()
AFFINE = "lib/ops/affine.py"
BRIEF = {"probes": 3, "diagnose": False, "skip": ["edges", "repeatability"], "allow_scaled": True}


@pytest.fixture(scope="module")
def inferred(device):
    with Executor(device) as executor:

        def substrate(launcher, reference, example):
            """As it is read back from its file."""
            code = ProjectCode.of(launcher, reference, PROJECT)
            found, notes = infer(executor, code, launcher, reference, example)
            return targets_of(schema_text(found, example, notes), PROJECT / "schema.py")[0].substrate

        yield substrate


@pytest.fixture(scope="module")
def related(inferred):
    return lambda name, example: inferred(f"related.py:{name}", f"related.py:{name}_reference", example)


@pytest.fixture(scope="module")
def checker(device):
    with api.Checker(device) as checker:
        yield checker


def shapes(substrate):
    return {name: list(tensor.shape) for name, tensor in substrate.tensors.items()}


def test_a_module_in_a_namespace_package_passes_with_its_weights_varied(checker, tmp_path):
    example = "f(32, shift=0.5).cuda().eval()(torch.randn(4, 32))"
    names = f"{PROJECT / AFFINE}:Affine", f"{PROJECT}/plain.py:Affine"
    assert checker.check(*names, example=example, out=tmp_path, **BRIEF).verdict == "pass"
    [schema] = tmp_path.glob("schemas/*.py")
    substrate = targets_in(schema)[0].substrate
    assert substrate.call == "f(features, shift=shift).eval()(x)"
    assert substrate.launcher_weights == {"gain": "weight", "offset": "bias"}
    # This method ignores a weight that starts at zero.
    assert checker.check(f"{names[0]}.without_offset", schema, **BRIEF).verdict == "fail"


def test_a_size_at_which_the_kernel_is_wrong_fails_the_check_and_replays(checker, tmp_path):
    names = f"{PROJECT / AFFINE}:whole_blocks_only", f"{PROJECT}/plain.py:affine"
    result = checker.check(*names, example="f(torch.randn(2, 32), torch.randn(32))", out=tmp_path, **BRIEF)
    assert result.verdict == "fail" and result.failures[0].probe["sizes"]["cols"] % 16
    assert checker.replay(result.failures[0].artefact).reproduced


def test_a_kernel_that_is_wrong_on_the_example_fails(checker):
    names = f"{PROJECT / AFFINE}:whole_blocks_only", f"{PROJECT}/plain.py:affine"
    result = checker.check(*names, example="f(torch.randn(2, 20), torch.randn(20))", **BRIEF)
    assert result.verdict == "fail" and result.failures[0].beyond == []


def test_a_schema_that_leaves_out_a_wrong_input_gives_no_pass(checker, tmp_path):
    substrate = Substrate(
        "s",
        f"{PROJECT / AFFINE}:whole_blocks_only",
        f"{PROJECT}/plain.py:affine",
        {"n": Dim(multiple_of=16, minimum=16)},
        {"x": Tensor(["2", "n"]), "weight": Tensor(["n"])},
        wrong_on={"n = 31": "it differs"},
    )
    (tmp_path / "schema.py").write_text(schema_text(substrate, "", []))
    result = checker.check(substrate.launcher, tmp_path / "schema.py", **BRIEF)
    assert result.verdict == "incomplete" and "n = 31" in result.reason


def test_a_plain_reference_needs_an_example():
    with pytest.raises(InputError, match="--example"):
        api.check(f"{PROJECT / AFFINE}:affine", f"{PROJECT}/plain.py:affine")


def test_a_dictionary_argument_and_a_dataclass_result(inferred):
    example = "f({'x': torch.randn(2, 16), 'weight': torch.randn(16)})"
    substrate = inferred(f"{AFFINE}:as_dataclass", "plain.py:as_dictionary", example)
    assert shapes(substrate) == {"x": ["rows", "cols"], "weight": ["cols"]} and not substrate.wrong_on


def test_a_tensor_descriptor_gets_only_aligned_rows(inferred):
    substrate = inferred("descriptors.py:made_in_the_kernel", "plain.py:double", "f(torch.randn(20, 32))")
    assert (substrate.dims["rows"].multiple_of, substrate.dims["cols"].multiple_of) == (1, 4)
    assert not substrate.wrong_on and not substrate.supports


def test_unaligned_rows_do_not_fail_a_kernel_that_makes_descriptors(checker, tmp_path):
    (tmp_path / "schema.py").write_text(
        schema_text(
            Substrate(
                "s",
                f"{PROJECT}/descriptors.py:made_in_the_kernel",
                f"{PROJECT}/plain.py:double",
                {"cols": Dim(tile=4)},
                {"x": Tensor(["5", "cols"])},
            ),
            "",
            [],
        )
    )
    result = checker.check(f"{PROJECT}/descriptors.py:made_in_the_kernel", tmp_path / "schema.py", **BRIEF)
    assert not result.failures and result.probes


def test_offsets_with_their_longest_segment(related):
    example = "f(torch.randn(30), torch.tensor([0, 5, 21, 30], dtype=torch.int32), 16)"
    substrate = related("segment_mean", example)
    offsets = substrate.tensors["cu_seqlens"]
    assert substrate.call == "f(x, cu_seqlens, longest(cu_seqlens))"
    # The mean of an empty segment is not finite, so every segment needs an element.
    assert (offsets.domain, offsets.least, offsets.upto) == ("offsets", 1, "segments+spare")
    assert shapes(substrate) == {"x": ["segments+spare"], "cu_seqlens": ["segments+1"]}


def test_packed_codes_with_a_group_size_that_varies(related):
    packed = "torch.randint(-2**31, 2**31, (2, 5), dtype=torch.int32)"
    substrate = related("unpack", f"f(torch.randn(16), {packed}, torch.rand(4, 5), 4)")
    assert [shapes(substrate)[name][0] for name in ("packed", "scales")] == ["n//8", "cdiv(n, group)"]
    assert substrate.tensors["packed"].domain == "code" and substrate.dims["n"].multiple_of == 8
    assert (substrate.dims["group"].minimum, substrate.dims["group"].maximum) == (2, 8)


def test_a_page_table_with_lengths_and_grouped_heads(related):
    table = "torch.randperm(7)[:6].view(3, 2), torch.tensor([3, 10, 7])"
    substrate = related("paged", f"f(torch.randn(3, 4), torch.randn(7, 5, 2), {table})")
    (rows, width), (pages, page, kv_heads) = shapes(substrate)["block_table"], shapes(substrate)["cache"]
    assert pages == substrate.tensors["block_table"].below == f"{rows}*{width}+spare"
    assert substrate.tensors["seq_lens"].upto == f"{width}*{page}"
    assert shapes(substrate)["q"] == [rows, f"{kv_heads}*ratio"]


def test_integers_of_unknown_role_keep_their_values_and_sizes(related):
    indices = "torch.tensor([4, 0, 3]), torch.tensor([1, 1, 6])"
    substrate = related("scatter_pairs", f"f(torch.randn(3, 6), torch.randn(10, 6), {indices})")
    assert "[1, 1, 6]" in substrate.tensors["second"].generator_code
    assert list(substrate.dims) == ["cols"] and substrate.writes == ("cache",)
    assert [substrate.tensors[name].shape[0] for name in ("x", "cache")] == ["3", "10"]


def test_a_solution_takes_its_sizes_and_weights_from_its_problem(device, tmp_path):
    folder = PROJECT / "benchmark"
    schema = infer_solution(tmp_path, folder / "solution.py", folder / "problem.py", device)
    [target] = targets_in(Path(schema.file))
    assert target.problem.official["current"].sizes == {"rows": 8, "in_features": 24, "out_features": 16}
    assert target.substrate.launcher_weights["layer.bias"] == "linear_bias"
    assert target.substrate.tensors["linear_bias"].fan_in == ("in_features",)


def test_a_run_directory_pairs_each_solution_with_its_problem(tmp_path):
    (level := tmp_path / "KernelBench" / "level2").mkdir(parents=True)
    (run := tmp_path / "run").mkdir()
    problem = Path(shutil.copy(PROJECT / "benchmark" / "problem.py", level / "7_Leaky.py"))
    solution = run / "level_2_problem_7_sample_0_kernel.py"
    shutil.copy(PROJECT / "benchmark" / "solution.py", solution)
    assert solutions_named([str(run)], None, tmp_path) == {solution: problem}
    with pytest.raises(InputError, match="--kernelbench DIR"):
        solutions_named([str(solution)], "L1/19", None)


@pytest.mark.parametrize("call", ["f(longest(x))", "f(n).cuda()(x)", "f(x, x + 1)", "f(**x)(x)"])
def test_a_call_that_means_nothing_is_refused(call):
    with pytest.raises(ValueError, match="its call"):
        Substrate("s", "a.py:f", "a.py:g", {"n": Dim()}, {"x": Tensor(["n"])}, call=call)
