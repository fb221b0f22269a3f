"""`check` compiles a tile that unofficial sizes have made too large for the registers at one shape only."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from candidates import check, function, only_failure, problem

COMPILING = """
import json, torch, triton, triton.language as tl
from kernelmut.worker.triton_backend.compilation import compile_without_device
from kernelmut.workflows.check.worker import hooks
from kernelmut.workflows.check.worker.launch_log import LaunchLog
from kernelmut.workflows.check.worker.tile_limits import CompiledTiles, OversizedTile, TileLimits

@triton.jit
def kernel(x_ptr, N: tl.constexpr, TILE: tl.constexpr):
    tl.store(x_ptr, tl.max(tl.arange(0, TILE)) + N)

def compiled(tiles, n, tile, *, dtype=torch.float32, is_official=False, long_axis=0):
    try:
        limits = TileLimits(tiles, None if is_official else {"n": n}, long_axis)
        with LaunchLog(tiles=limits).watching(60, on_gpu=True):
            binary = kernel.warmup(torch.empty(1, dtype=dtype), n, tile, grid=(1,), num_warps=1)
    except OversizedTile as error:
        return str(error)
    return "spills" if binary.spills else "fits"

compile_without_device()
hooks.install_hooks(on_gpu=True)
grows, fixed = CompiledTiles(), CompiledTiles()
print(json.dumps({
    "small": [compiled(grows, 1, 32), compiled(grows, 2, 4096), compiled(grows, 3, 4096)],
    "first shape": [compiled(grows, 4, 8192), compiled(grows, 4, 8192, dtype=torch.float16)],
    "second shape": compiled(grows, 5, 8192),
    "official": compiled(grows, 6, 8192, is_official=True),
    "large at all sizes": [compiled(fixed, n, 8192) for n in (7, 8)],
    "long axis": compiled(grows, 9, 32768, long_axis=20000),
}))
"""
GROWING = """
@triton.jit
def first(x_ptr, y_ptr, N: tl.constexpr, TILE: tl.constexpr):
    at = tl.arange(0, TILE)
    tl.store(y_ptr, tl.sum(tl.load(x_ptr + at, at < 1, 0.0)))

def with_a_tile_for_odd_widths(x):
    y, n = relu(x), x.shape[1]
    first[(1,)](y, y, x.numel(), 8192 if n % 2 else 32, num_warps=1)
    return y
"""


def test_a_tile_that_spills_is_compiled_for_one_unofficial_shape(tmp_path, monkeypatch):
    (script := tmp_path / "compiling.py").write_text(COMPILING)
    root = Path(__file__).parents[1]
    for name, value in {"PYTHONPATH": root, "TRITON_CACHE_DIR": tmp_path, "TRITON_INTERPRET": 0}.items():
        monkeypatch.setenv(name, str(value))
    found = json.loads(subprocess.run([sys.executable, script], stdout=subprocess.PIPE, check=True).stdout)
    assert found.pop("second shape").startswith("kernel would be compiled again with a tile of 256 elements")
    assert "spans the whole axis" in found.pop("long axis")
    assert found == {
        "small": ["fits"] * 3,
        "first shape": ["spills"] * 2,
        "official": "fits",
        "large at all sizes": ["fits"] * 2,
    }


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_the_one_shape_is_judged_and_the_others_are_reported(checker, tmp_path):
    # A binary in Triton's disk cache costs nothing and is never refused, so the source must be new.
    source = GROWING.replace("    at =", f"    # {tmp_path}\n    at =")
    reference, body = problem(tmp_path), "return with_a_tile_for_odd_widths(x)"
    result = check(checker, function(tmp_path, body, before=source), reference, probes=None)
    assert result.verdict == "pass"
    assert any("would be compiled again" in each.message for each in result.findings)
    wrong = function(tmp_path, f"{body} * (1 + x.shape[1] % 2)", before=source)
    assert only_failure(check(checker, wrong, reference, probes=None)).layer == "probes"
