"""Each bundled CUDA substrate is declared like its Triton twin. Nothing here compiles or imports one."""

import ast
import dataclasses

import pytest
import torch

from kernelmut.errors import InputError
from kernelmut.spec.probes.directed import EditSite, Rank, aimed_probes
from kernelmut.spec.probes.pool import RANDOM_WEIGHTS, probe_of
from kernelmut.spec.probes.recipe import Values
from kernelmut.spec.probes.shapes import small_sizes
from kernelmut.spec.targets.target import (
    bundled_substrate,
    bundled_targets,
    is_bundled,
    names_selecting,
    resolve,
    targets_at,
)
from kernelmut.support import cuda_syntax, syntax
from kernelmut.support.languages import CUDA_PROBLEM_PREFIX, Language
from kernelmut.worker.inputs import draw_inputs, keyword_options
from kernelmut.workflows.census.mutants import every_edit

LEAGUE = "1 2 6 8 19 20 21 23 24 25 26 29 30 31 32 36 37 39 40 42 44 47 48 49 50 51 62 88 89 94 96"
TARGETS = bundled_targets(Language.CUDA)
FILES = {target.path.name: target for target in TARGETS}

every_problem = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.id)
every_file = pytest.mark.parametrize("target", FILES.values(), ids=FILES)


def twin_of(target):
    [twin] = resolve([target.id.removeprefix(CUDA_PROBLEM_PREFIX)])
    return twin


def defined(target, name):
    """The value of one of a file's names, from running only the statements that it needs."""
    statements = syntax.statements_in_play(ast.parse(target.source), [name])
    namespace = {}
    exec(compile(ast.Module(statements, []), target.path, "exec"), namespace)
    return namespace[name]


def ids_of(*names):
    return [target.id for target in resolve(names)]


@every_problem
def test_it_is_declared_like_its_twin(target):
    def without_tiles(substrate):
        dims = [
            (name, dataclasses.replace(dim, tile=1, extra_sizes=())) for name, dim in substrate.dims.items()
        ]
        return dims, list(substrate.tensors), {**vars(substrate), **dict.fromkeys(differing)}

    differing, twin = ("dims", "problems", "supports", "excludes"), twin_of(target)
    assert without_tiles(target.substrate) == without_tiles(twin.substrate)
    assert dataclasses.replace(target.problem, id=twin.id) == twin.problem
    assert set(target.substrate.supports) == set(twin.substrate.supports) - {"float16", "bfloat16"}
    assert set(target.substrate.excludes) <= set(twin.substrate.excludes)


@every_problem
def test_its_reference_gives_its_twins_results(target):
    probe = probe_of(target, small_sizes(target), Values("normal", scale=3), RANDOM_WEIGHTS)
    inputs, options = draw_inputs(target.substrate, probe, "cpu"), keyword_options(target.substrate, probe)
    ours, twins = (defined(each, each.substrate.reference) for each in (target, twin_of(target)))
    assert torch.equal(ours(*inputs, **options), twins(*inputs, **options))


@every_file
def test_its_cuda_parses(target):
    root = cuda_syntax.parse(defined(target, "CUDA_SOURCE").encode())
    assert not root.has_error
    assert any(node.type == "kernel_call_syntax" for node in cuda_syntax.walk(root))


@every_file
def test_it_is_found_again_by_its_location(target):
    assert target.location == f"kernelmut:cuda/{target.path.name}"
    assert is_bundled(target.location)
    assert target in targets_at(target.location)


@pytest.mark.parametrize(
    "name", ["cuda/../softmax.py", "../softmax.py", "/softmax.py", "/cuda/softmax.py", "other/softmax.py"]
)
def test_a_bundled_location_names_no_other_folder(name):
    with pytest.raises(InputError, match="no file that kernelmut comes with"):
        targets_at(f"kernelmut:{name}")


def test_prefixed_names_select_cuda():
    assert ids_of("cuda") == [f"cuda/L1/{number}" for number in LEAGUE.split()]
    assert ids_of("cuda/L1/23") == ids_of("cuda/softmax") == ["cuda/L1/23"]
    assert ids_of("CUDA/matmul") == ["cuda/L1/1", "cuda/L1/2", "cuda/L1/8"]
    assert names_selecting("cuda/L1/23", "softmax") == {"cuda", "cuda/L1/23", "cuda/softmax"}
    assert bundled_substrate("cuda/softmax").id == "cuda/L1/23"


def test_plain_names_select_only_triton():
    assert ids_of("softmax") == ids_of("L1/23") == ["L1/23"]
    assert ids_of("L1") == [f"L1/{number}" for number in range(1, 101)]
    assert bundled_substrate("softmax").id == "L1/23"
    assert not any(target.id.startswith(CUDA_PROBLEM_PREFIX) for target in bundled_targets())


@pytest.mark.parametrize(
    ("name", "functions"),
    [
        ("cuda/L1/19", {"Relu::operator()", "activate", "activation_kernel", "is_aligned"}),
        ("cuda/L1/44", {"avg_pool1d_forward", "avg_pool1d_kernel"}),
    ],
)
def test_only_the_functions_that_a_problems_launcher_reaches_are_edited(name, functions):
    assert {edit.function for edit in every_edit(*resolve([name]))} == functions


def test_a_search_aims_at_the_constants_of_an_edited_line():
    [target], site = resolve(["cuda/L1/32"]), EditSite(cuda_lines="return fminf(x2, 6.0f) * .25 + 3;")
    aims = [aim.probe.values["x"] for aim in aimed_probes(target, site) if aim.rank == Rank.CONSTANTS]
    assert {values.scale for values in aims if values.distribution == "ties"} == {6.0, 0.25}
