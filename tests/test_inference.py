"""Schemas inferred from an example call, on code that knows nothing of kernelmut."""

import dataclasses
import re
import shutil
from pathlib import Path

import pytest

from kernelmut import api
from kernelmut.analysis.scoring.suspected_bugs import found_by_trials
from kernelmut.errors import BaselineError, InputError
from kernelmut.runtime.executor import Executor
from kernelmut.spec.probes.directed import EditSite, aimed_probes
from kernelmut.spec.probes.pool import probe_pool
from kernelmut.spec.targets.project_code import ProjectCode
from kernelmut.spec.targets.target import targets_of
from kernelmut.substrate import Dim, Tensor
from kernelmut.workflows.census.mutants import MutantSelection, every_edit
from kernelmut.workflows.census.run import CensusRequest, extend_matrix
from kernelmut.workflows.infer.run import infer
from kernelmut.workflows.infer.schema_file import schema_text

PROJECT = (Path(__file__).parent / "fixtures" / "own_project").resolve()


@pytest.fixture(scope="module")
def executor(device):
    with Executor(device) as executor:
        yield executor


@pytest.fixture(scope="module")
def inferred(executor):
    def target_and_notes(launcher, reference, example):
        """As it is read back from its file."""
        names = launcher, f"references.py:{reference}"
        substrate, notes = infer(executor, ProjectCode.of(*names, PROJECT), *names, example)
        [target] = targets_of(schema_text(substrate, example, notes), PROJECT / "schema.py")
        return target, " ".join(notes)

    return target_and_notes


def shapes(target):
    return {name: tuple(tensor.shape) for name, tensor in target.substrate.tensors.items()}


def probed_sizes(target, dim):
    probes = [
        *(probe for _, probe in probe_pool(target)),
        *(a.probe for a in aimed_probes(target, EditSite())),
    ]
    return {probe.sizes[dim] for probe in probes}


def test_a_package_that_insists_on_cuda(inferred):
    example = "f(torch.randn(6, 1000, device='cuda'), torch.ones(1000).cuda(), eps=1e-5)"
    target, notes = inferred("ops/__init__.py:rms_norm", "rms_norm", example)
    substrate = target.substrate
    assert shapes(target) == {"x": ("rows", "cols"), "weight": ("cols",)}
    assert target.problem.official["current"].sizes == {"rows": 6, "cols": 1000}
    assert (substrate.options, substrate.reduces, substrate.batch_dim) == ({"eps": 1e-5}, ("cols",), "rows")
    assert substrate.weights == ["weight"] and substrate.tensors["weight"].domain == "real"
    assert "float16" in substrate.supports and "strides" not in substrate.supports
    assert not notes and not substrate.backward
    edited = {(Path(edit.file).name, edit.function) for edit in every_edit(target)}
    assert edited == {
        ("norm.py", "rms_norm"),
        ("kernels.py", "rms_norm_kernel"),
        ("kernels.py", "inverse_rms"),
    }


def test_a_square_product_has_three_dimensions(inferred):
    target, notes = inferred("assorted.py:matmul", "matmul", "f(torch.randn(32, 32), torch.randn(32, 32))")
    substrate = target.substrate
    (m, k), (same, n) = shapes(target).values()
    assert k == same and len({m, k, n}) == 3
    assert [substrate.dims[name].tile for name in (m, k, n)] == [16, 16, 32]
    assert (substrate.reduces, substrate.tuner_configs, substrate.precision) == ((k,), 2, "tf32")
    assert {size % 16 for size in probed_sizes(target, k)} == {0}
    assert {1, 15, 17} <= probed_sizes(target, m)
    assert "TF32" in notes and not substrate.wrong_on


def test_a_kernel_for_one_half_type_keeps_it(inferred):
    example = "f(torch.randn(20, 32).half(), torch.randn(32, 24).half())"
    substrate = inferred("assorted.py:half_matmul", "matmul", example)[0].substrate
    assert {tensor.dtype for tensor in substrate.tensors.values()} == {substrate.precision} == {"float16"}


def test_an_output_argument_a_length_and_a_domain(inferred):
    target, _ = inferred("assorted.py:log_into", "log_into", "f(torch.rand(9, 9), torch.empty(9, 9), 81)")
    assert (target.substrate.call, target.substrate.writes) == ("f(x, out, rows * cols)", ("out",))
    assert target.substrate.tensors["x"].domain == "positive"


def test_indices_powers_of_two_and_a_maximum(inferred):
    example = "f(torch.randn(12, 32), torch.randint(32, (12,), dtype=torch.int32))"
    target, _ = inferred("assorted.py:pick", "pick", example)
    index = target.substrate.tensors["index"]
    assert (index.below, index.dtype) == ("cols", "int32")
    assert probed_sizes(target, "cols") <= {1, 2, 4, 8, 16, 32, 64} and 64 in probed_sizes(target, "cols")


def test_a_backward_pass_that_works_in_place(inferred):
    substrate = inferred("assorted.py:Cube.apply", "cube", "f(torch.randn(40))")[0].substrate
    assert substrate.backward.of == ("x",)
    assert list(substrate.overwrites) == list(substrate.backward.upstream)


def test_a_silently_wrong_size_is_left_out_and_reported(inferred):
    target, _ = inferred("assorted.py:double", "double", "f(torch.randn(64))")
    assert {size % 8 for size in probed_sizes(target, "n")} == {0}
    [bug] = found_by_trials(target.substrate)
    assert bug.certain and int(bug.input.removeprefix("n = ")) % 8


def test_a_row_longer_than_its_one_block_is_reported(inferred):
    target, _ = inferred("assorted.py:softmax", "softmax", "f(torch.randn(3, 10))")
    assert list(target.substrate.wrong_on) == ["rows = 3, cols = 129"]
    assert target.substrate.dims["cols"].maximum == 128


def test_an_error_that_the_oracle_allows_is_no_bug(inferred):
    substrate = inferred("assorted.py:softplus", "softplus", "f(10 * torch.randn(16, 20))")[0].substrate
    assert not substrate.wrong_on
    assert substrate.dims["cols"].minimum == 1


def test_wrong_gradients_are_reported(inferred):
    substrate = inferred("assorted.py:WrongCube.apply", "cube", "f(torch.randn(8))")[0].substrate
    assert list(substrate.wrong_on) == ["n = 8, backward"] and not substrate.backward


def test_a_write_that_leaves_the_example_as_it_was_is_seen(inferred):
    substrate = inferred("assorted.py:relu_", "relu_", "f(torch.rand(20))")[0].substrate
    assert (substrate.writes, substrate.tensors["x"].domain) == (("x",), "real")


def test_a_size_that_ends_the_worker_is_left_out(inferred):
    target, _ = inferred("assorted.py:fragile", "double", "f(torch.randn(20))")
    assert target.substrate.dims["n"].multiple_of == 2 and not target.substrate.wrong_on


@pytest.mark.parametrize(
    ("launcher", "reference", "example", "error", "cause"),
    [
        ("assorted.py:double", "cube", "f(torch.randn(8))", BaselineError, "disagrees with its reference"),
        ("assorted.py:double", "double", "f(torch.randn(1001))", BaselineError, "outside its own tensors"),
        (
            "assorted.py:double",
            "matmul",
            "f(torch.randn(8))",
            BaselineError,
            "the reference raises TypeError",
        ),
        (
            "references.py:cube",
            "cube",
            "f(torch.randn(8))",
            BaselineError,
            "launches no Triton or CUDA kernel",
        ),
        ("assorted.py:double", "double", "f(x)", InputError, "^the example fails: NameError"),
        ("assorted.py:double", "double", "torch.randn(8)", InputError, "^the example must call f once"),
        (
            "assorted.py:double",
            "double",
            "f(torch.randn(8), {1})",
            InputError,
            "is a set, so a schema cannot",
        ),
    ],
)
def test_what_cannot_be_inferred_says_why(inferred, launcher, reference, example, error, cause):
    with pytest.raises(error, match=cause):
        inferred(launcher, reference, example)


def test_a_failing_probe_is_a_bug_only_as_far_as_no_guess_is_to_blame(inferred, executor, tmp_path):
    project = shutil.copytree(PROJECT, tmp_path / "project")
    substrate = inferred("assorted.py:uneven", "relu", "f(torch.randn(20))")[0].substrate
    assert not substrate.wrong_on

    def failures(matrix, **changes):
        plain = dataclasses.replace(substrate, supports=(), dims={"n": Dim(tile=16)}, **changes)
        (project / "schema.py").write_text(schema_text(plain, "", []))
        request = CensusRequest([str(project / "schema.py")], selection=MutantSelection(faults=False))
        return extend_matrix(executor, request, matrix, lambda *_: None).baseline_failures

    assert not failures(tmp_path / "guessed")
    bugs = api.audit("torch-assert-close", matrix=tmp_path / "guessed").matrix.suspected_bugs["uneven"]
    assert [bug.input for bug in bugs if bug.certain] == ["n = 149, normal"]
    others = [bug.input for bug in bugs if not bug.input.startswith("n = 149,")]
    assert others and all(re.search(r"[*]-?[0-9]{5}", each) for each in others), others
    assert "unmutated code" in failures(tmp_path / "vouched", inferred=False)["uneven"]


@pytest.mark.parametrize(
    ("changes", "certain"),
    [
        ({"options": {"eps": 1e-5, "dim": 1}}, True),
        ({"options": {"stride": 48}}, False),
        ({"call": "f(x, [48, 1])"}, False),
        ({"tensors": {"x": Tensor(["n"], "index", "n")}}, False),
    ],
)
def test_a_number_or_an_index_that_we_may_have_misread_leaves_a_doubt(changes, certain):
    [target] = targets_of(SCHEMA % "wrong_on={'n = 3': 'how'}", PROJECT / "schema.py")
    [bug] = found_by_trials(dataclasses.replace(target.substrate, **changes))
    assert bug.certain == certain


def test_the_ladder_refuses_a_schema_before_any_work(tmp_path):
    (tmp_path / "schema.py").write_text(SCHEMA % "")
    with pytest.raises(InputError, match="whose code is not in its schema's file"):
        api.ladder(str(tmp_path / "schema.py"), matrix=tmp_path / "matrix", prompts=tmp_path / "prompts.json")
    assert not (tmp_path / "matrix").exists()


SCHEMA = """
from kernelmut.substrate import Dim, Substrate, Tensor
S = Substrate("s", "ops/norm.py:rms_norm", "references.py:rms_norm", {"n": Dim()}, {"x": Tensor(["n"])}, %s)
"""


def test_results_depend_on_the_code_in_play_and_not_on_where_it_lies(tmp_path):
    def fingerprint(folder):
        return targets_of(SCHEMA % "", folder / "schema.py")[0].fingerprint

    project = shutil.copytree(PROJECT, tmp_path / "moved")
    kernels = project / "ops" / "kernels.py"
    kernels.write_text(kernels.read_text() + "\n\ndef unused():\n    pass\n")
    assert fingerprint(project) == fingerprint(PROJECT)
    kernels.write_text(kernels.read_text().replace("1.0 /", "2.0 /"))
    assert fingerprint(project) != fingerprint(PROJECT)


@pytest.mark.parametrize("call", ["f(y)", "f(open('x'))", "f(x.shape)", "f(**x)", "x", "f("])
def test_a_call_is_data(call, tmp_path):
    (tmp_path / "schema.py").write_text(SCHEMA % f"call={call!r}")
    with pytest.raises(InputError, match="its call"):
        api.mutate(tmp_path / "schema.py")
