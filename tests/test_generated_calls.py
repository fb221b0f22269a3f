"""Generated tests make each kind of call that a schema can describe, and fail only on a wrong kernel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from kernelmut.matrix.rows import GateRow
from kernelmut.output.tests.pytest_file import write_tests
from kernelmut.output.tests.pytest_probes import case_of
from kernelmut.spec.probes.pool import probe_of
from kernelmut.spec.probes.recipe import Values
from kernelmut.spec.targets.target import targets_of

SCHEMAS = """
from kernelmut.substrate import Dim, Substrate, Tensor

DESCRIBED = Substrate(
    "described", "descriptors.py:into", "plain.py:double_into", {"n": Dim()},
    {"x": Tensor(["n", "8"]), "y": Tensor(["n", "8"], "zero")},
    call="f(descriptor(x, [16, 16]), descriptor(y, [16, 16]))", writes=["y"],
)
PACKED = Substrate(
    "packed", "related.py:segment_sum", "related.py:segment_sum_reference", {"n": Dim()},
    {"x": Tensor(["n"]), "offsets": Tensor(["3"], "offsets", upto="n")},
    call="f(x, offsets, longest(offsets))",
)
BUILT = Substrate(
    "built", "lib/ops/affine.py:Affine", "plain.py:Affine", {"n": Dim()}, {"x": Tensor(["2", "n"])},
    call="f(n, 0.5)(x)",
)
"""


def last_line(file, device):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    command = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(command, cwd=file.parent, env=environment, capture_output=True, text=True)
    return done.stdout.splitlines()[-1]


def test_descriptors_longest_segments_and_modules(tmp_path, device):
    project = shutil.copytree(Path(__file__).parent / "fixtures" / "entry_points", tmp_path / "project")
    gate, normal = GateRow(0, None, rtol=1e-4, atol=1e-6), Values("normal")
    cases = [
        case_of(target, probe_of(target, {"n": 20}, normal, normal), gate, {"offsets": [0, 3, 20]})
        for target in targets_of(SCHEMAS, project / "schema.py")
    ]
    write_tests(file := project / "tests" / "test_calls.py", cases)
    for words in ("parents[1]", "max_seqlen=17", "seeded(Affine, features=20, shift=0.5)"):
        assert words in file.read_text()

    assert last_line(file, device).startswith("3 passed")
    kernels = project / "descriptors.py"
    kernels.write_text(kernels.read_text().replace("2 * source", "source"))
    assert last_line(file, device).startswith("1 failed, 2 passed")


WITH_OBJECTS = """
from kernelmut.substrate import Dim, Substrate, Tensor

SHIFT = Substrate(
    "shift", "arguments.py:shift", "arguments.py:shift_reference", {"n": Dim()},
    {"x": Tensor(["n"], dtype="float64"), "gain": Tensor([])},
    call='f(named("arguments:Batch")(x=x, gains=named("arguments:Gains")(gain=gain,'
    ' mode=named("arguments:Mode.SUBTRACT"))), (1, 2), device(), torch.float64,'
    ' named("triton.language:float64"), named("torch:relu"), False)',
)
CODES = Substrate(
    "codes", "arguments.py:top_bits", "arguments.py:top_bits_reference", {"n": Dim()},
    {"x": Tensor(["n"], "code", dtype="uint64")}, call="f(x, False)",
)
WIDE = Substrate(
    "wide", "arguments.py:top_bits", "arguments.py:top_bits_reference", {"n": Dim()},
    {"x": Tensor(["n"], "index", "4294967296", dtype="uint32")}, call="f(x, False)",
)
"""


def test_records_devices_enums_and_unsigned_integers(tmp_path, device):
    project = shutil.copytree(Path(__file__).parent / "fixtures" / "entry_points", tmp_path / "project")
    gate, normal = GateRow(0, None, rtol=1e-4, atol=1e-6), Values("normal")
    targets = targets_of(WITH_OBJECTS, project / "schema.py")
    cases = [case_of(each, probe_of(each, {"n": 20}, normal, normal), gate, {}) for each in targets]
    write_tests(file := project / "tests" / "test_calls.py", cases)
    assert "Mode.SUBTRACT" in file.read_text() and "in_int64(integers(0, 4294967296))" in file.read_text()
    assert last_line(file, device).startswith("3 passed")
