"""From an example call to a test file, through the commands, with that file run against the mutants."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fixtures.runs import WARM

from kernelmut import api
from kernelmut.errors import InputError
from kernelmut.spec.targets.target import targets_in
from kernelmut.workflows.census.mutants import every_edit, mutant_id

ROOT = Path(__file__).parents[1]
EXAMPLE, PROJECT = ROOT / "examples" / "add_a_test_to_ci", ROOT / "tests" / "fixtures" / "own_project"
SEARCHED = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
SETTINGS = {"PYTHONPATH": SEARCHED, "PYTHONDONTWRITEBYTECODE": "1"}
RULES = [f"--rule={name}" for name in ("floor-for-ceiling", "drop-factor", "drop-store", "narrow-bound")]


def python(folder, *words):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, cwd=folder, env=os.environ | SETTINGS, capture_output=True, text=True)


def kernelmut(folder, *words, code=0):
    done = python(folder, *WARM, *words, "--json")
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout) | {"stderr": done.stderr}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_kills_what_it_says(project, schema, suite, device, scratch):
    """Each test fails on each fault that it lists, in a copy of the project with that fault in its file."""
    [target] = targets_in(schema)
    edits = {mutant_id(target, edit): edit for edit in every_edit(target)}
    folders = {}
    for number, name in enumerate(
        [None, *sorted({name for test in suite["tests"] for name in test["kills"]})]
    ):
        folders[name] = shutil.copytree(project, scratch / str(number), ignore=shutil.ignore_patterns(".*"))
        if name:
            file = folders[name] / Path(edits[name].file).relative_to(project.resolve())
            file.write_text(edits[name].apply(file.read_text()))
    done = python(scratch, ROOT / "tests" / "fixtures" / "pytest_per_folder.py", device, *folders.values())
    ended = {name: json.loads(done.stdout)[folder.name] for name, folder in folders.items()}
    assert ended.pop(None) == {"code": 0, "tests": ["passed"] * len(suite["tests"])}, done.stderr
    assert len(ended) == suite["detected"] > 0
    for name, outcome in ended.items():
        assert outcome["code"] != 0, name
        for test, said in zip(suite["tests"], outcome["tests"], strict=False):
            assert said == "failed" or name not in test["kills"], (name, test["name"])


@pytest.fixture(scope="module")
def walk(device, tmp_path_factory):
    """A folder after `init`, `audit` and `synth`, and what each said."""
    folder = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("walk") / "project")
    function = "mylib/ops.py:leaky_relu", "--reference", "reference.py:leaky_relu"
    commands = {
        "init": (*function, "--example", "f(torch.rand(1024), slope=0.1)"),
        "audit": ("leaky_relu_schema.py", "--protocol", "torch-assert-close", *RULES),
        "synth": ("--matrix", ".kernelmut", "--format", "pytest", "--out", "test_leaky_relu.py"),
    }
    said = {name: kernelmut(folder, name, *words, "--device", device) for name, words in commands.items()}
    return folder, said


def test_the_users_files_stay_as_they_were(walk):
    folder, _ = walk
    before = contents(EXAMPLE)
    assert {name: data for name, data in contents(folder).items() if name in before} == before


def test_the_audit_finds_what_the_example_misses_in_both_files(walk):
    folder, said = walk
    matrix, [score] = said["audit"]["matrix"], said["audit"]["protocols"]
    assert matrix["harmless"]["witnessed"] == score["false_rejections"] == 0
    assert 0 < score["detected"] < score["scored"]
    shown = [api.show(miss["id"], matrix=folder / ".kernelmut") for miss in score["misses"]]
    assert {Path(each.file).name for each in shown} == {"kernels.py", "ops.py"}
    assert {"values", "shape"} <= {miss["cause"] for miss in score["misses"]}
    for each in shown:
        assert Path(each.file).read_text().splitlines()[each.line - 1].strip() == each.before
    assert not matrix["suspected_bugs"] and not said["init"]["suspected_bugs"]


def test_a_witness_in_another_file_replays(walk, device):
    folder, said = walk
    miss = said["audit"]["protocols"][0]["misses"][0]
    assert kernelmut(folder, "replay", miss["id"], "--device", device)["reproduced"]


def test_the_file_passes_and_kills_what_it_was_chosen_for(walk, device, tmp_path):
    folder, said = walk
    suite = said["synth"]
    assert suite["detected"] == suite["scored"] >= said["audit"]["protocols"][0]["scored"]
    assert_kills_what_it_says(folder, folder / "leaky_relu_schema.py", suite, device, tmp_path)


def test_writing_the_file_imports_no_torch(walk, tmp_path):
    folder, _ = walk
    code = (
        "import sys; from kernelmut import api;"
        f"api.synth(matrix='.kernelmut', format='pytest', budget=1, out={str(tmp_path / 'test_one.py')!r});"
        "assert not {'torch', 'triton'} & set(sys.modules)"
    )
    done = python(folder, "-c", code)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "test_one.py").read_text().count("\ndef test_") == 1


def test_nothing_of_the_users_is_overwritten(walk):
    folder, _ = walk
    before = contents(folder)
    with pytest.raises(InputError, match="never overwrites"):
        api.init(f"{folder}/mylib/ops.py:leaky_relu", example="f()", out=folder / "leaky_relu_schema.py")
    with pytest.raises(InputError, match="did not write it"):
        api.synth(matrix=folder / ".kernelmut", format="pytest", out=folder / "reference.py")
    assert contents(folder) == before


def synthesised(project, device, function, example, *words, code=0):
    suite = kernelmut(
        project, "synth", function, "--example", example, *words, "--device", device,
        "--format", "pytest", "--out", "tests/test_generated.py", code=code,
    )  # fmt: skip
    [schema] = (project / ".kernelmut" / "schemas").iterdir()
    return schema, suite


def test_gradients_of_a_custom_operator(device, tmp_path):
    project = shutil.copytree(PROJECT, tmp_path / "project")
    words = "--reference", "references.py:cube", "--rule", "drop-factor"
    schema, suite = synthesised(project, device, "registered.py:cube", "f(torch.randn(40))", *words)
    assert {bool(test["probe"].get("backward")) for test in suite["tests"]} == {False, True}
    assert_kills_what_it_says(project, schema, suite, device, tmp_path)


def test_regression_values_are_written_before_a_bug_at_another_size_fails_the_command(device, tmp_path):
    project = shutil.copytree(PROJECT, tmp_path / "project", ignore=shutil.ignore_patterns("registered.py"))
    example, words = "f(torch.rand(16), torch.empty(16), 16)", ("--sample", 2, "--rule", "drop-tile-scale")
    words += "--rule", "drop-factor"
    schema, suite = synthesised(project, device, "assorted.py:double_into", example, *words, code=3)
    assert suite["regression"] == ["double_into"]
    assert "no reference" in suite["stderr"]
    assert "# Regression values" in (project / "tests" / "test_generated.py").read_text()
    assert_kills_what_it_says(project, schema, suite, device, tmp_path)
    [bug] = suite["suspected_bugs"]["double_into"]
    assert bug["certain"] and f"is wrong on {bug['input']}" in suite["stderr"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["assorted.py:double"], "needs an example call"),
        (["softmax", "--example", "f()"], "named as file.py:function"),
        (["assorted.py:absent", "--example", "f()"], "does not define absent"),
        (["assorted.py:double", "--example", "f("], "the example is not Python"),
        (["assorted.py:double", "--example", "f()", "--reference", "references.py"], "as file.py:function"),
    ],
)
def test_bad_usage_is_one_line_and_writes_nothing(words, cause, tmp_path):
    done = python(PROJECT, *WARM, "run", *words, "--out", tmp_path / "matrix")
    assert done.returncode == 2
    assert cause in " ".join(done.stderr.split())
    assert not list(tmp_path.iterdir())


DESCRIBED = """
import torch, triton, triton.language as tl

triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))

@triton.jit
def describe(pointer, rows, cols, row_stride, col_stride):
    return tl.make_tensor_descriptor(pointer, [rows, cols], [row_stride, col_stride], [16, 16])

@triton.jit
def kernel(x_ptr, y_ptr, rows, cols, row_stride, col_stride):
    corner = [tl.program_id(0) * 16, tl.program_id(1) * 16]
    x = describe(x_ptr, rows, cols, row_stride, col_stride).load(corner)
    describe(y_ptr, rows, cols, row_stride, col_stride).store(corner, 3 * x)

def triple(x):
    assert x.stride(0) % 4 == 0, "a descriptor's rows are 16-byte aligned, which a GPU does not check"
    y = torch.empty_like(x)
    kernel[triton.cdiv(x.shape[0], 16), triton.cdiv(x.shape[1], 16)](x, y, *x.shape, *x.stride())
    return y

def exact(x):
    return 3 * x
"""


def test_a_kernel_whose_descriptors_need_a_unit_stride_is_audited(tmp_path, device):
    (tmp_path / "ops.py").write_text(DESCRIBED)
    words = ["ops.py:triple", "--reference", "ops.py:exact", "--example", "f(torch.randn(32, 64))"]
    audit = kernelmut(
        tmp_path, "audit", *words, "--rule", "floor-for-ceiling", "--rule", "drop-factor", "--device", device
    )
    assert audit["protocols"][0]["detected"] >= 1
