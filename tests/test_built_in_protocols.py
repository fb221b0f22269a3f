"""The built-in protocols are data about other people's checkers, so these hold them to known facts."""

import dataclasses
import functools
import importlib
import math
import re

import pytest
import torch
from triton.runtime.jit import KernelInterface

from kernelmut.runtime.probe_jobs import MemoryTier
from kernelmut.spec.probes.recipe import Probe, Values
from kernelmut.spec.protocols.comparison import Comparison
from kernelmut.spec.protocols.operator_kinds import KINDS
from kernelmut.spec.protocols.protocol_file import built_in, built_in_files
from kernelmut.spec.targets.target import bundled_targets
from kernelmut.worker.inputs import blank_inputs, keyword_options
from kernelmut.workflows.census.plan import require_legal

TARGETS = {each.id: each for each in bundled_targets() if each.substrate.name not in KINDS["model-part"]}
MATMUL, RELU, SOFTMAX, LAYER_NORM = "L1/1", "L1/19", "L1/23", "L1/40"
GRID_LIMITS = (2**31 - 1, 65535, 65535)
STRATEGIES = [name for name in built_in_files() if name.startswith("gpuemu-")]
WITHOUT_A_REPOSITORY = {
    "log-uniform-fuzz": "arXiv:2609.22220",
    "schema-fuzz": "kernelmut",
    "uniform-fuzz": "kernelmut",
}


@functools.cache
def probes(name: str, problem: str) -> list[Probe]:
    target = TARGETS[problem]
    drawn = (case.probe(target) for case in built_in(name).procedure(target.substrate.name).cases)
    return [probe for probe in drawn if probe]


def comparison(name: str, problem: str, dtype: str = "float32") -> Comparison:
    return built_in(name).procedure(TARGETS[problem].substrate.name).comparisons[dtype]


@pytest.mark.parametrize("name", built_in_files())
def test_each_names_its_source_and_what_it_leaves_out(name):
    protocol = built_in(name)
    if name in WITHOUT_A_REPOSITORY:
        assert protocol.upstream == WITHOUT_A_REPOSITORY[name]
    else:
        assert re.fullmatch(r"[\w.-]+/[\w.-]+@[0-9a-f]{7,40}", protocol.upstream)
    assert protocol.leaves_out.endswith(".")
    assert protocol.description and not protocol.description.startswith("Extends")


@pytest.mark.parametrize("name", built_in_files())
def test_each_has_cases_for_every_problem_of_its_revision(name):
    protocol = built_in(name)
    revision = protocol.usual.inputs[0].revision
    covered = {problem for problem in TARGETS if probes(name, problem)}
    official = {problem for problem, target in TARGETS.items() if revision in target.problem.official}
    assert covered == (set(TARGETS) if any(each.sizes for each in protocol.usual.inputs) else official)
    # A misspelt substrate or dimension would change nothing, in silence.
    assert set(protocol.exceptions) <= {target.substrate.name for target in TARGETS.values()}
    dims = {dim for target in TARGETS.values() for dim in target.substrate.dims}
    for procedure in (protocol.usual, *protocol.exceptions.values()):
        assert set(procedure.inputs[0].sizes) <= dims | {"first", "second_last", "last", "others"}


@pytest.mark.parametrize(
    ("name", "most_cases", "most_elements"),
    [
        ("tritonbench", 2, 2**23),
        ("geak", 7, 2**27),
        ("backendbench", 12, 2**13),
        ("flashinfer-bench", 9, 2**26 + 2**11),
        ("sol-execbench", 20, 2**26),
        ("gpu-mode", 5, 2**23),
        ("gpuemu", 100, 2**22),
        *((strategy, 8, 2**22) for strategy in STRATEGIES),
        ("schema-fuzz", 16, 2**21),
        ("uniform-fuzz", 16, 2**21),
    ],
)
def test_sizes_of_their_own_stay_affordable(name, most_cases, most_elements):
    for problem, target in TARGETS.items():
        drawn = probes(name, problem)
        assert len(drawn) <= most_cases, problem
        assert max(target.elements(probe.sizes) for probe in drawn) <= most_elements, problem


def test_every_bundled_substrate_is_of_one_kind():
    listed = [name for kind, names in KINDS.items() if kind != "rounds-once" for name in names]
    assert sorted(listed) == sorted({target.substrate.name for target in bundled_targets()})
    assert set(KINDS["rounds-once"]) <= set(listed)


@pytest.mark.parametrize("name", built_in_files())
def test_cases_are_legal_and_in_a_dtype_that_the_substrate_claims(name):
    for problem, target in TARGETS.items():
        for probe in probes(name, problem):
            # A benchmark may scale its finished inputs out of their domain.
            require_legal(target, dataclasses.replace(probe, factor=1.0))
            assert probe.dtype in ("float32", *target.substrate.supports), problem


@pytest.mark.parametrize("problem", TARGETS)
def test_cases_can_be_launched_and_their_outputs_fit_their_workers(problem, monkeypatch):
    """On meta tensors. Each launch is left out once its grid and its tensors have been checked."""
    target = TARGETS[problem]
    substrate = target.substrate

    def launch(grid, *args, **kwargs):
        # A grid that depends on an autotuner's choice is a function.
        if not callable(grid):
            assert all(1 <= size <= most for size, most in zip(grid, GRID_LIMITS, strict=False)), probe
        if "huge-tensors" not in substrate.supports:
            assert all(arg.numel() <= 2**31 for arg in args if isinstance(arg, torch.Tensor)), probe

    monkeypatch.setattr(KernelInterface, "__getitem__", lambda _, grid: functools.partial(launch, grid))
    launcher = getattr(
        importlib.import_module(f"kernelmut.substrates.{target.path.stem}"), substrate.launcher
    )
    official = [each.sizes for each in target.problem.official.values()]
    by_sizes = {
        str(probe.sizes): probe
        for name in built_in_files()
        for probe in sorted(probes(name, problem), key=lambda each: math.prod(each.sizes.values()))[-3:]
    }
    for probe in by_sizes.values():
        outputs = launcher(*blank_inputs(substrate, probe, "meta"), **keyword_options(substrate, probe))
        elements = sum(each.numel() for each in (outputs if isinstance(outputs, tuple) else [outputs]))
        # A case goes to a worker by the size of its inputs, and the smallest workers have no share for more.
        most = 2**24 if MemoryTier.of(target.elements(probe.sizes)) == MemoryTier.SMALL else 2**27
        assert 0 < elements <= (math.inf if probe.sizes in official else most), probe


@pytest.mark.parametrize(
    "name", ["kernelbench-official", "kernelbench-v0.1", "kernelbench-v0", "kernelgym", "robust-kbench"]
)
def test_kernelbench_seeds_are_those_that_pytorch_draws_from_42(name):
    generator = torch.Generator().manual_seed(42)
    seeds = [torch.randint(2**32 - 1, (1,), generator=generator).item() for _ in range(5)]
    assert [probe.seed for probe in probes(name, SOFTMAX)] == seeds


def test_verified_repeats_the_fifth_trial_and_then_scales_fresh_draws():
    official, verified = (
        probes("kernelbench-official", LAYER_NORM),
        probes("kernelbench-verified", LAYER_NORM),
    )
    assert verified[:6] == [*official, official[-1]]
    assert [probe.values["x"].scale for probe in verified[6:]] == [3, 0.01, -1]
    assert len({probe.seed for probe in verified}) == 8
    assert {probe.values["weight"] for probe in verified} == {Values("initial")}


def test_checkers_that_borrow_kernelbench_inputs_get_the_same_probes():
    official = probes("kernelbench-official", MATMUL)
    assert probes("kernelgym", MATMUL) == probes("kernelbench-v0.1", MATMUL) == official
    assert probes("torch-assert-close", MATMUL) == official[:1]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_assert_close_has_the_defaults_that_pytorch_reports(dtype):
    ours = comparison("torch-assert-close", RELU, dtype)
    zeros = torch.zeros(2, dtype=getattr(torch, dtype))
    with pytest.raises(AssertionError) as failure:
        torch.testing.assert_close(zeros, zeros + 1)
    allowed = re.findall(r"up to (\S+) allowed", str(failure.value))
    assert [ours.atol, ours.rtol] == [float(number) for number in allowed]


def test_gpuemu_draws_the_sizes_and_dtypes_of_its_corpus():
    softmax = probes("gpuemu", SOFTMAX)
    assert {probe.sizes["cols"] for probe in softmax} == {1, 3, 256, 1025}
    assert {probe.dtype for probe in softmax} == {"float32", "float16"}
    assert {probe.dtype for probe in probes("gpuemu", MATMUL)} == {"float32"}
    assert comparison("gpuemu", SOFTMAX, "float16")[:2] == (2e-2, 0)
    assert comparison("gpuemu", MATMUL)[:2] == (5e-2, 0)


@pytest.mark.parametrize(
    ("strategy", "changed"),
    [
        ("default", set()),
        ("boundary", {"sizes"}),
        ("regular", {"sizes"}),
        ("single-dtype-f32", {"dtypes"}),
        ("single-dtype-f16", {"dtypes"}),
        ("nan-injected", {"values"}),
        ("adversarial", {"values"}),
    ],
)
def test_a_gpuemu_strategy_changes_one_thing(strategy, changed):
    base, own = built_in("gpuemu"), built_in(f"gpuemu-{strategy}")
    before, after = vars(base.usual.inputs[0]), vars(own.usual.inputs[0])
    assert {key for key in before if before[key] != after[key]} == changed | {"seeds", "stop"}
    # Three strategies have to repeat lists from gpuemu's file, which must not drift from it.
    for substrate in {target.substrate.name for target in TARGETS.values()}:
        usual, varied = base.procedure(substrate), own.procedure(substrate)
        assert {**varied.inputs[0].sizes, "last": ()} == {**usual.inputs[0].sizes, "last": ()}
        assert all(varied.comparisons[dtype] == usual.comparisons[dtype] for dtype in usual.inputs[0].dtypes)


def test_the_fp16_strategy_reaches_even_matmuls():
    claiming = [problem for problem, target in TARGETS.items() if "float16" in target.substrate.supports]
    drawn = [probe for problem in claiming for probe in probes("gpuemu-single-dtype-f16", problem)]
    assert {probe.dtype for probe in drawn} == {"float16"}


def test_the_two_fuzzers_differ_in_their_sizes_alone():
    schema, uniform = probes("schema-fuzz", LAYER_NORM), probes("uniform-fuzz", LAYER_NORM)
    assert schema != uniform
    assert [dataclasses.replace(probe, sizes={}) for probe in schema] == [
        dataclasses.replace(probe, sizes={}) for probe in uniform
    ]
    assert comparison("schema-fuzz", LAYER_NORM) == comparison("uniform-fuzz", LAYER_NORM)
