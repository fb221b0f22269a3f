"""A census of PyTorch models, from the command line."""

import json
import shutil

import numpy as np
import pytest
from fixtures.runs import FIXTURES, OFFICIAL, all_details, kernelmut

from kernelmut import api
from kernelmut.cli.endings import require_finished
from kernelmut.errors import BaselineError, InputError
from kernelmut.matrix.tables import Matrix
from kernelmut.runtime.executor import Executor
from kernelmut.spec.targets.lookup import without_models
from kernelmut.spec.targets.target import bundled_substrate
from kernelmut.workflows.census.mutants import MutantSelection
from kernelmut.workflows.census.run import CensusRequest, extend_matrix

NETWORK = (FIXTURES / "small_network.py").read_text()
RULES = ("drop-clamp", "drop-store-mask")
SELECTION = [word for rule in RULES for word in ("--rule", rule)]
FICKLE = f"""{NETWORK}
class Model(Model):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.has_values = not torch.empty(1).is_meta

    def forward(self, x):
        return super().forward(x.relu() if self.has_values else x)
"""
PROBLEMS = {
    "level2/1_Network.py": NETWORK,
    "level2/2_Lacks_A_Package.py": f"import no_such_package\n{NETWORK}",
    "level2/3_Too_Large.py": NETWORK.replace("12, 20", "2**20, 2**20"),
    "level2/4_Dies.py": f"import os\nos.abort()\n{NETWORK}",
    "level3/1_Other.py": NETWORK,
}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name, source in PROBLEMS.items():
        (folder / "KernelBench" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "KernelBench" / name).write_text(source)
    return folder


@pytest.fixture(scope="module")
def audited(checkout, device, tmp_path_factory):
    matrix = tmp_path_factory.mktemp("matrix")
    words = ["--kernelbench", checkout, "--matrix", matrix, "--device", device, *SELECTION]
    return kernelmut("audit", "l2", "-p", OFFICIAL, *words), matrix


def verdicts(matrix):
    return {name: each.verdict for name, each in all_details(matrix).items()}


def dropped_clamps(matrix):
    return {each.call.site: each for each in all_details(matrix).values() if each.rule == "drop-clamp"}


def test_a_model_with_an_operator_that_we_lack_is_audited_by_one_command(audited):
    result = audited[0].result(code=3)
    [coverage], [score] = result["matrix"]["models"].values(), result["protocols"]
    assert result["matrix"]["problems"] == ["L2/1"]
    assert coverage == {"calls": 6, "left_in_pytorch": {"atan": 1}, "share": 6 / 7}
    assert result["matrix"]["harmless"] == {"tried": 4, "witnessed": 0}
    assert result["matrix"]["funnel"]["not-run"] == score["false_rejections"] == 0
    assert score["detected"] > 0
    assert sum(rate["scored"] for rate in score["depth"]["distances"].values()) == score["scored"]


def test_models_that_fail_are_named_with_their_causes(audited):
    complaint = audited[0].stderr
    assert "L2/2: it cannot be imported: ModuleNotFoundError: No module named 'no_such_package'" in complaint
    assert "L2/3: it needs a GPU" in complaint or "L2/3: it does not fit this device" in complaint
    assert "L2/4: it ended the worker" in complaint


def test_a_model_that_makes_other_calls_on_its_pool_fails_and_stores_no_gate(device, tmp_path):
    (model := tmp_path / "fickle.py").write_text(FICKLE)
    with pytest.raises(BaselineError, match="other calls than when it was lowered"):
        require_finished(api.run([model], tmp_path / "matrix", device=device, sample=1))
    assert not any(problem.gates for problem in Matrix(tmp_path / "matrix").problems())


def test_one_edit_at_two_calls_is_two_mutants(audited):
    first, last = (dropped_clamps(audited[1])[site] for site in ("relu.1", "relu.2"))
    assert first.edit == last.edit
    assert (first.verdict, last.verdict) == ("witnessed", "witnessed")
    assert (first.call.distance, last.call.distance) == (4, 0)
    assert first.protocols[0].tolerance_needed != last.protocols[0].tolerance_needed


def test_a_stray_store_inside_a_model_is_seen_by_the_guards(audited):
    unmasked = [each for each in all_details(audited[1]).values() if each.rule == "drop-store-mask"]
    assert {each.witness.exposure for each in unmasked if each.call.site.startswith("relu")} == {"guard"}


def test_the_matrix_keeps_neither_the_model_s_code_nor_the_checkout_s_path(audited):
    row = Matrix(audited[1]).problem_rows["L2/1"]
    assert (row.file, row.source) == ("kernelbench:level2/1_Network.py", "")


def test_a_witness_replays_from_any_checkout(audited, checkout, device, tmp_path):
    witness = tmp_path / "witness.json"
    name = dropped_clamps(audited[1])["relu.1"].id
    witness.write_text(json.dumps(kernelmut("show", name, "--matrix", audited[1]).result()))
    shutil.copytree(checkout / "KernelBench", tmp_path / "levels")
    assert api.replay(witness, device=device, kernelbench=tmp_path / "levels").reproduced
    with pytest.raises(InputError, match="--kernelbench DIR"):
        api.replay(witness)


def test_no_verdict_depends_on_the_order_or_on_batches(audited, checkout, device, tmp_path):
    selection = MutantSelection(rules=RULES)
    request = CensusRequest(["L2/1"], selection=selection, device=device, reverse=True, kernelbench=checkout)
    with Executor(device) as executor:
        executor.connect()
        executor.batches = not executor.batches
        extend_matrix(executor, request, tmp_path, lambda *_: None)
        assert extend_matrix(executor, request, tmp_path, lambda *_: None).cells == 0
    [ours], [theirs] = (Matrix(folder).problems() for folder in (tmp_path, audited[1]))
    assert verdicts(tmp_path) == verdicts(audited[1])
    first, second = (each.cells[:, each.in_pool] for each in (ours, theirs))
    # Unmasked, these kernels' programs store over each other's rows, and the GPU decides which lands last.
    racing = {
        name
        for name, each in all_details(tmp_path).items()
        if device == "cuda" and each.rule == "drop-store-mask" and not each.call.site.startswith("relu")
    }
    differing = [
        (ours.mutants[at[0]].id, ours.mutants[at[0]].rule, at[1:], field, first[at], second[at])
        for field in ("outcome", "wrong", "stray_write")
        for at in map(tuple, np.argwhere(first[field] != second[field]))
        if ours.mutants[at[0]].id not in racing
    ]
    assert not differing, "\n".join(map(str, differing))


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("L2/1", {}, "name a checkout with --kernelbench"),
        ("L2/1", {"kernelbench": FIXTURES}, "is no KernelBench checkout"),
        (FIXTURES / "small_network.py", {"ray": "local"}, "run it with --shard"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(target, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        api.run([target], tmp_path / "matrix", **options)
    assert not (tmp_path / "matrix").exists()


@pytest.mark.parametrize("target", ["L2/1", str(FIXTURES / "small_network.py")])
@pytest.mark.parametrize("command", ["mutate", "cheats", "tolerance", "ladder"])
def test_a_command_that_takes_no_models_names_those_that_do(command, target, tmp_path):
    matrix = tmp_path / "matrix"
    calls = {
        "mutate": lambda: api.mutate(target),
        "cheats": lambda: api.cheats(target, matrix=matrix),
        "tolerance": lambda: api.tolerance(OFFICIAL, targets=target, matrix=matrix),
        "ladder": lambda: api.ladder(target, matrix=matrix),
    }
    with pytest.raises(InputError, match=f"`{command}` does not take PyTorch models.*`audit`"):
        calls[command]()
    assert not matrix.exists()


def test_such_a_command_takes_the_substrates_of_a_folder_that_also_has_models(tmp_path):
    (tmp_path / "network.py").write_text(NETWORK)
    kernel = shutil.copy(bundled_substrate("softmax").path, tmp_path)
    assert without_models([str(tmp_path), "L1/19"], "cheats") == [kernel, "L1/19"]
