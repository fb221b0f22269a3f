"""A user's protocol as a file: what it means, and how its mistakes are reported. No kernel runs here."""

import ast
import re

import pytest
from fixtures.runs import FIXTURES
from matrices import Sketch, store

from kernelmut import api
from kernelmut.errors import InputError
from kernelmut.spec.probes.shapes import edge_sizes
from kernelmut.spec.protocols.comparison import Comparison, ReferenceKind
from kernelmut.spec.protocols.lookup import find_checkers
from kernelmut.spec.protocols.protocol_file import built_in
from kernelmut.spec.targets.target import resolve, targets_of

OFFICIAL = built_in("kernelbench-official").usual
BASE = 'extends = "kernelbench-official"\n'


@pytest.fixture
def read(tmp_path):
    def read(text, name="mine.toml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        [protocol] = find_checkers([tmp_path / name])
        return protocol

    return read


def probes(protocol, problem):
    [target] = resolve([problem])
    return [case.probe(target) for case in protocol.procedure(target.substrate.name).cases]


def test_a_file_changes_only_what_it_names(read):
    mine = read(BASE + "[comparison]\natol = 1e-6\n[reference]\ntf32 = 'off'\n")
    assert mine.name == "mine"
    assert mine.usual.cases == OFFICIAL.cases
    assert mine.usual.comparisons["float32"] == Comparison(1e-6, 1e-4, "candidate")
    assert mine.usual.reference == ReferenceKind("pytorch", "off")


def test_more_inputs_follow_the_inherited_ones_and_scale_no_weight(read):
    mine = read(BASE + "[[more_inputs]]\ndraws = 2\nvalues = 'normal'\nscales = [1, -30]\n")
    assert mine.usual.cases[:5] == OFFICIAL.cases
    drawn = [(str(probe.values["x"]), str(probe.values["weight"])) for probe in probes(mine, "L1/40")[4:]]
    assert drawn == [("uniform", "initial"), ("normal", "initial"), ("normal*-30", "initial")]


def test_the_manuals_example_adds_one_case(read):
    manual = (FIXTURES.parent.parent / "docs" / "protocols.md").read_text()
    [example] = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)
    assert len(example.splitlines()) <= 10
    assert [probe.sizes["cols"] for probe in probes(read(example), "L1/23")] == [393216] * 5 + [4099]


def test_a_file_can_extend_its_neighbour_but_not_itself(read):
    read(BASE + "[comparison]\natol = 0.5\n", "base.toml")
    assert read('extends = "base.toml"\n').usual.comparisons["float32"].atol == 0.5
    with pytest.raises(InputError, match="in the end extends this file"):
        read('extends = "mine.toml"\n', "base.toml")


def test_an_exception_holds_for_its_substrates_alone(read):
    mine = read(BASE + "[[exceptions]]\nsubstrates = ['softmax']\ncomparison.atol = 1e-9\n")
    assert [mine.procedure(name).comparisons["float32"].atol for name in ("softmax", "relu")] == [1e-9, 1e-4]


def test_a_kind_stands_for_its_bundled_substrates_and_each_gets_an_exception_once(read):
    text = "[[exceptions]]\nkinds = 'scan'\nsubstrates = ['cumsum', 'relu']\nmore_inputs = [{ draws = 1 }]"
    mine = read(BASE + text)
    names = ("cumsum", "cumprod", "relu", "softmax", "my_cumsum")
    assert [len(mine.procedure(name).cases) for name in names] == [6, 6, 6, 5, 5]


def test_a_files_own_keys_win_over_inherited_exceptions_which_otherwise_stay(read):
    base = built_in("gpu-mode")
    mine = read(
        'extends = "gpu-mode"\ncomparison.atol = 7\n[[exceptions]]\nsubstrates = "gelu"\ncomparison.atol = 8'
    )
    atols = [mine.procedure(name).comparisons["float32"].atol for name in ("sigmoid", "matmul", "gelu")]
    assert atols == [7, 7, 8]
    assert all(mine.procedure(name).cases == own.cases for name, own in base.exceptions.items())


def test_more_inputs_add_fresh_draws_to_the_inherited_ones_unless_cleared(read):
    verified, text = built_in("kernelbench-verified").usual.cases, 'extends = "kernelbench-verified"\n'
    cases = read(text + "[[more_inputs]]\ndraws = 1\n" * 2).usual.cases
    assert (cases[:-2], len({case.seed for case in cases[-2:]})) == (verified, 2)
    assert read(text + "more_inputs = []").usual.cases == OFFICIAL.cases


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[exceptions]]\nsubstrates = ['sofmax']", ":3: .* did you mean 'softmax'"),
        ("[[exceptions]]\nsubstrates = ['Sofmax']", "did you mean 'softmax'"),
        ("[[exceptions]]\nsubstrates = ['L1/23']", "did you mean 'softmax'"),
        ("[[more_inputs]]\ndraws = 1\nsizes.lsat = 3", ":4: .* did you mean 'last'"),
    ],
)
def test_a_misspelt_substrate_or_dimension_is_refused_before_anything_runs(read, tmp_path, text, message):
    path = read(BASE + text).path
    new, stored = tmp_path / "matrix", FIXTURES / "format-1" / "matrix"
    for call in (
        lambda: api.run("L1/19", new, protocols=path),
        lambda: api.tolerance(path, targets="L1/19", matrix=new),
        lambda: api.cheats("L1/19", protocols=path, matrix=new),
        lambda: api.ladder("L1/19", baseline=path, matrix=new),
        lambda: api.audit(path, matrix=stored),
        lambda: api.tolerance(path, matrix=stored),
        lambda: api.calibrate(path, matrix=stored),
        lambda: api.ladder(baseline=path, matrix=stored),
        lambda: api.cheats(protocols=path),
    ):
        with pytest.raises(InputError, match=message):
            call()
    assert not new.exists()


def test_stored_cheats_do_not_guess_at_the_dimensions_of_a_users_kernel(read, tmp_path):
    store(tmp_path / "matrix", Sketch("mine/1"))
    mine = read(BASE + "inputs.sizes.col = 3")
    assert len(api.cheats(protocols=mine.path, matrix=tmp_path / "matrix").protocols) == 1


def test_a_file_may_name_a_kernel_that_is_not_in_play(read):
    mine = read(BASE + "[[exceptions]]\nsubstrates = 'my_attention'\ninputs.sizes.heads = 3")
    assert api.audit(mine.path, matrix=FIXTURES / "format-1" / "matrix").protocols[0].scored == 4


def test_a_function_keeps_the_statements_that_alter_what_it_uses_and_no_others(tmp_path):
    kept = [
        "import sys",
        "import torch",
        "sys.path.insert(0, 'lib')",
        "torch.backends.cudnn.allow_tf32 = False",
        "LIMITS, TIGHT = ({}, 1e-05)",
        "for name in ('atol', 'rtol'):\n    LIMITS[name] = TIGHT",
        "def check(a, b, c):\n    return LIMITS",
    ]
    dropped = [
        "from kernelmut import api",
        "print(api.run('L1', 'm', protocols=check))",
        "sys.exit(api.doctor())",
    ]
    (tmp_path / "check.py").write_text("\n".join(kept + dropped))
    [protocol] = find_checkers([tmp_path / "check.py:check"])
    assert list(map(ast.unparse, protocol.usual.function.statements)) == kept


def test_a_dimension_takes_the_first_key_that_fits_it(read):
    sizes = "[inputs.sizes]\nchannels = 2\nlast = [3, 30]\nsecond_last = 4\nfirst = 5\nothers = 6\n"
    mine = read(BASE + "[inputs]\ndraws = 1\n" + sizes)
    assert [list(probe.sizes.values()) for probe in probes(mine, "L1/40")] == [[5, 2, 4, 3], [5, 2, 4, 30]]
    # An image cannot be smaller than the filter.
    [conv] = resolve(["L1/50"])
    assert list(probes(mine, "L1/50")[1].sizes.values()) == [5, 6, 6, conv.minimum("height"), 30]


def test_random_sizes_cover_the_schemas_edges_within_the_limit(read):
    mine = read(
        BASE + "[inputs]\ndraws = 80\npick = 'random'\nmost_elements = 50_000\nsizes.others = 'edges'\n"
    )
    [softmax], drawn = resolve(["softmax"]), probes(mine, "softmax")
    assert {probe.sizes["cols"] for probe in drawn} == set(edge_sizes(softmax, "cols"))
    assert max(softmax.elements(probe.sizes) for probe in drawn) <= 50_000


def test_cases_have_one_name_exactly_when_they_draw_the_same(read):
    changes = [
        "[inputs]\nvalues = 'normal'",
        "[inputs]\nweights = 'normal'",
        "[inputs]\nweight_seed = 'per-draw'",
        "[inputs]\nscales = 3",
        "[inputs]\ndtypes = 'float16'",
        "[inputs]\nmost_elements = 999",
        "[inputs]\nsizes.last = 7",
        "[inputs]\nsizes.first = 7",
        "[inputs]\nrevision = 'v0'",
        "[model]\nmode = 'eval'",
        "[comparison]\natol = 1",
    ]
    names = [read(BASE + change).usual.cases[0].name for change in changes]
    assert len(set(names)) == len(names)
    assert names[-1] == OFFICIAL.cases[0].name


def test_the_mode_reaches_a_substrate_that_has_one(read):
    source = (FIXTURES / "scaled_relu.py").read_text()
    [target] = targets_of(source.replace("dims=", 'options={"training": False}, dims='), FIXTURES / "x.py")
    modes = [read(f"{BASE}model.mode = '{mode}'").usual.cases[0].probe(target) for mode in ("train", "eval")]
    assert [probe.options for probe in modes] == [{"training": True}, {"training": False}]


def test_a_file_as_windows_saves_it_means_the_same(read):
    plain = read(BASE + "[comparison]\natol = 1e-6\nrelative_to = 'reference'\n")
    lines = [
        'extends = "KernelBench-Official"',
        "[comparison]",
        '\tatol = "1e-6"',
        "relative_to = 'Reference'",
    ]
    assert read("\ufeff" + "\r\n".join(lines)) == plain


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (
            "\n# a note\n[comparison]\natoll = 1\n",
            5,
            r"unknown key 'atoll' in \[comparison\]; did you mean 'atol'",
        ),
        ("[comparison]\natol = 1\nrtol = -1e-3\n", 4, "comparison.rtol must be a number of at least 0"),
        ("[comparison]\r\natol = 1\r\nrtol = nan\r\n", 4, "must be a number"),
        ("[comparison.float16]\natol = -1\n", 3, "comparison.float16.atol"),
        ("colour = 1\n", 2, "unknown key 'colour'"),
        ("[inputs]\nseeds = [\n  1,\n  -2,\n]\n", 3, "inputs.seeds must be a list"),
        ("[inputs]\nseeds = [1]\nscales = [1, 2]\n", 4, "2 scales need at least as many draws"),
        ("[inputs]\nvalues = 'cauchy'\n", 3, "one of 'uniform'"),
        ("[inputs]\nsizes.last = 'edges'\n", 3, 'need pick = "random"'),
        ("[inputs]\nsizes = { last = [1, 2], first = [1, 2, 3] }\n", 3, "lists of one length"),
        ("[inputs]\nseeds = [1]\ndraws = 2\n", 2, "either seeds or a number of draws"),
        ("[[more_inputs]]\ndraws = 1\n[[more_inputs]]\ndraws = 0\n", 5, "more_inputs.draws"),
        ("[[exceptions]]\ncomparison.atol = 1\n", 2, "must name its substrates"),
        ("[[exceptions]]\nkinds = ['matmull']\n", 3, "exceptions.kinds must be .* 'matmul'"),
        ("[more_inputs]\ndraws = 1\n", 2, "list of tables"),
        ("[inputs]\nseed = 3\n", 3, "seed needs a number of draws"),
        ("[comparison]\nrule = 'none'\natol = 1\n", 2, "has no effect"),
        ("model = 'eval'\n", 2, "model must be a table"),
        ("[model]\nmode = 'test'\n", 3, "one of 'train', 'eval'"),
    ],
)
def test_a_mistake_is_reported_with_its_line(read, text, line, message):
    with pytest.raises(InputError, match=rf"mine\.toml:{line}: .*{message}"):
        read(BASE + text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nextends = 'kernelbench-oficial'", ":2: unknown protocol .* did you mean 'kernelbench-official'"),
        ("extends = 'absent.toml'", "cannot read .*absent.toml"),
        ("[inputs]\ndraws = 1", r"\[comparison\] needs atol and rtol"),
        ("", "either seeds or a number of draws"),
        ("[inputs\n", "is not TOML.*line 1"),
        (b"\xff\xfe", "is not TOML"),
    ],
)
def test_a_file_that_is_no_protocol_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("naming", "message"),
    [
        ("check.py", "name the function too"),
        ("check.py:chek", "did you mean 'check'"),
        ("check.py:two", r"check\.py:2: a check takes three arguments"),
    ],
)
def test_a_function_that_is_no_check_is_refused_without_running_its_file(tmp_path, naming, message):
    (tmp_path / "check.py").write_text("def check(a, b, c): pass\ndef two(a, b): pass\nraise SystemExit\n")
    with pytest.raises(InputError, match=message):
        find_checkers([tmp_path / naming])


def test_a_function_that_workers_could_not_find_is_refused():
    with pytest.raises(InputError, match="at the top level of a file"):
        find_checkers([lambda candidate, reference, inputs: True])
