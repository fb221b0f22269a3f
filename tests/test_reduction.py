"""A witness is brought back to the suite's own call, except for what its fault needs."""

import json
import shutil
from pathlib import Path

from kernelmut import api
from kernelmut.workflows.pytest_audit import run, variation
from kernelmut.workflows.pytest_audit.reduction import _nearest, _Reduction, differences, steps_towards
from kernelmut.workflows.pytest_audit.selection import EditSelection

EXAMPLE = Path(__file__).parents[1] / "examples" / "audit_a_test_suite"


def recorded(name, shape, low=-3.0, high=3.0, **more):
    return {"name": name, "shape": shape, "dtype": "float16", "low": low, "high": high} | more


def varied(name, shape, draw=("normal",), **more):
    drawn = {"draw": list(draw), "scale": 1.0, "offset": 0.0, "then": [], "strides": []}
    return {"name": name, "shape": shape, "dtype": "float32"} | drawn | more


def test_undoing_every_step_gives_the_recorded_call():
    own = [recorded("x", [4, 64]), recorded("w", [64, 8], 1.0, 1.0, order=[1, 0])]
    own = {"arguments": [*own, {"name": "cols", "value": 64}, {"name": "eps", "value": 1e-6}]}
    call = [varied("x", [3, 37], scale=300.0, strides=[74, 2])]
    call += [varied("w", [37, 5], ("between", 0.5, 2), strides=[2, 74])]
    call += [{"name": "cols", "value": 37}, {"name": "eps", "value": 0.1}]
    call = {"arguments": call, "strided": True}
    assert differences(call, own) == ["shape", "dtype", "layout", "x", "w", "eps"]
    for step in steps_towards(call, own):
        call = step(call)
        x, w, cols, _ = call["arguments"]
        assert x["shape"][1] == w["shape"][0] == cols["value"]
    assert differences(call, own) == []
    assert (x["strides"], w["strides"], w["draw"]) == ([], [1, 64], ["full", 1.0])


def test_sizes_stay_where_integers_were_drawn_for_them():
    own = {"arguments": [recorded("x", [8]), recorded("cu", [2], dtype="int64", related="offsets")]}
    cu = varied("cu", [3], ("given", 0, 5, 13), dtype="int64", related="offsets")
    call = {"arguments": [varied("x", [13], offset=3.0), cu], "strided": False, "resizable": False}
    for step in steps_towards(call, own):
        call = step(call)
    assert differences(call, own) == ["shape"] and call["arguments"][1] == cu


def test_a_witness_returns_to_bfloat16_only_where_its_test_can_run():
    def dtypes(budget):
        own = {"arguments": [recorded("x", [8], dtype="bfloat16")]}
        call = {"arguments": [varied("x", [13])], "strided": False}
        reduction = _Reduction(None, {"call": call}, own, steps_towards(call, own))
        return {each["arguments"][0]["dtype"] for each in iter(lambda: reduction.next_call(budget), None)}

    assert (dtypes(variation.ON_INTERPRETER), dtypes(variation.ON_GPU)) == (
        {"float32"},
        {"float32", "bfloat16"},
    )


def test_a_call_with_an_empty_tuple_is_not_brought_back_to_one_with_none():
    def call(x, **dims):
        return {"module": "m", "name": "f", "arguments": [x, {"name": "dims"} | dims], "strided": False}

    calls = [call(recorded("x", [8]), value=None), call(recorded("x", [9]), items=[])]

    assert _nearest(call(varied("x", [13]), items=[]), calls) is calls[1]


def test_each_written_test_changes_one_thing(tmp_path, monkeypatch, device):
    monkeypatch.chdir(shutil.copytree(EXAMPLE, tmp_path / "project"))
    monkeypatch.setattr(run, "_LEAST_REDUCING_SECONDS", 600.0)
    wanted = ("x * scale, mask", "cols <= n_cols, other")
    ids = [next(edit.id for edit in api.mutate("norm.py") if text in edit.after) for text in wanted]
    request = run.PytestRequest(
        [Path("norm.py")],
        "test_norm.py -k shape",
        Path("audit"),
        EditSelection(ids=ids),
        device=device,
        workers=1,
    )
    calls = {each.id: each.witness.call for each in run.audit_suite(request, lambda *_: None).edits}
    assert calls[ids[0]] == "rms_norm(x=float32[2, 16], weight=float32[16] in [0.5, 2), eps=1e-06)"
    assert calls[ids[1]] == "rms_norm(x=float32[2, 37], weight=float32[37] all 1, eps=1e-06)"

    # A wrong stored value makes one test fail on the original, so `synth` must notice and remove it.
    stored = json.loads((file := Path("audit/witnesses.json")).read_text())
    stored["witnesses"][ids[1]]["finding"]["sample"][1] += 100
    file.write_text(json.dumps(stored))
    added = api.synth_pytest("test_added.py", audit="audit")
    assert added.tests == {"test_rms_norm_arithmetic_with_other_weight": [ids[0]]}
    assert (added.left_out, added.not_killed) == (["test_rms_norm_bounds_at_size_2x37"], [ids[1]])
    assert Path("test_added.py").read_text().count("def test_") == 1
