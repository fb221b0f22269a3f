import pytest

from kernelmut.errors import InputError
from kernelmut.spec.targets.declarations import declared_substrates
from kernelmut.spec.targets.target import bundled_targets, resolve, targets_at, targets_in
from kernelmut.substrate import Dim, Substrate

PREAMBLE = """\
from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor
def launch(x): return x
def reference(x): return x
"""


def declaration(before="", name="S", **changes):
    arguments = {
        "name": "'demo'",
        "launcher": "'launch'",
        "reference": "'reference'",
        "dims": "{'n': Dim(tile=16)}",
        "tensors": "{'x': Tensor(('n',))}",
    } | changes
    call = ", ".join(f"{key}={value}" for key, value in arguments.items())
    return f"{before}\n{name} = Substrate({call})\n"


def write(path, source):
    path.write_text(PREAMBLE + source)
    return path


def test_a_file_is_read_and_never_run(tmp_path):
    marker = tmp_path / "ran"
    path = write(tmp_path / "k.py", declaration(f"FILE = open({str(marker)!r}, 'w')\nimport no_such_module"))
    [target] = targets_in(path)
    assert (target.id, target.substrate.dims) == ("demo", {"n": Dim(tile=16)})
    assert not marker.exists()


@pytest.mark.parametrize(
    "source",
    [
        declaration("B = 2**5 // 4 * 3 - 1 + 2", dims="{'n': Dim(tile=B)}"),
        declaration("B: int = 8", name="S: Substrate", dims="{'n': Dim(B)}"),
        declaration("E = 1 / 4", options="{'low': -E, 'flag': True, 'none': None}"),
        declaration("D = {'n': Dim()}\nK = {'tile': 4}", dims="{**D, 'm': Dim(**K)}"),
        declaration("B = 4\nB = B * 2", dims="{'n': Dim(B)}")
        + declaration("B = 64", "T", dims="{'n': Dim(B)}"),
    ],
)
def test_a_declaration_reads_as_python_would_run_it(source):
    names = {}
    exec(PREAMBLE + source, names)
    expected = [value for value in names.values() if isinstance(value, Substrate)]
    assert declared_substrates(PREAMBLE + source, "k.py") == expected != []


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (declaration(dims="{'n': Dim(tile=block())}"), r"`block\(\)` is not plain data"),
        (declaration("B = block()", dims="{'n': Dim(B)}"), r"`block\(\)` is not plain data"),
        (declaration("B = 4\nB *= 2", dims="{'n': Dim(B)}"), "`B` is not plain data"),
        (declaration("B = 4\nif big:\n    B = 8", dims="{'n': Dim(B)}"), "`B` is not plain data"),
        (declaration(dims="{'n': Dim(9**9**9)}"), "is not plain data"),
        (declaration(dims="{'n': Dim(1 // 0)}"), "by zero"),
        (declaration(dims="{'n': Dim(tile=0)}"), "at least 1"),
        (declaration(dims="{'n': Dim(size=3)}"), "unexpected keyword argument 'size'"),
        (declaration(supports="('float8',)"), "an entry of `supports` is 'float8'"),
        (declaration(supports="('huge-tensors',)"), "needs an independent dimension"),
        (declaration(tensors="{'x': Tensor(('2*m',))}"), "a size in tensor 'x' is 'm'"),
        (declaration(tensors="{'x': Tensor(('n',), structure='symmetric')}"), "last two axes"),
        (declaration(backward="Backward(('w',), {'dy': Tensor(('n',))})"), "a tensor with a gradient is 'w'"),
        (declaration(backward="Backward(('x',), {'x': Tensor(('n',))})"), "names both a tensor and"),
        (declaration(launcher="launch"), "`launch` is not plain data"),
        (declaration(launcher="'lunch'"), "does not define 'lunch'"),
        (declaration(launcher="{}"), "does not define {}"),
        (declaration(tensors="{}"), "at least one tensor"),
        (declaration(tensors="{'x': Tensor(('m',))}"), "'m', not one of 'n'"),
        (declaration(tensors="{'x': Tensor(('n',), 'index')}"), "needs `below`"),
        (declaration(problems="[Problem('a/1', '', {'current': Official({})})]"), "a size for each of n"),
        ("S = Substrate(", "syntax error"),
    ],
)
def test_a_bad_declaration_is_named_with_its_line(source, message):
    line = len((PREAMBLE + source).splitlines())
    with pytest.raises(InputError, match=f"^k.py:{line}: .*{message}"):
        declared_substrates(PREAMBLE + source, "k.py")


def test_every_bundled_problem_is_found_again_by_its_location():
    for target in {target.path: target for target in bundled_targets()}.values():
        assert target.location == f"kernelmut:{target.path.name}"
        assert target in targets_at(target.location)


def test_names_select_each_problem_once():
    assert [target.id for target in resolve(["SOFTMAX", "l1/23", "L1/24"])] == ["L1/23", "L1/24"]
    assert resolve(["L1"]) == [target for target in bundled_targets() if target.id.startswith("L1/")]


def test_a_bundled_name_wins_over_a_folder(tmp_path, monkeypatch):
    (tmp_path / "softmax").mkdir()
    write(tmp_path / "softmax" / "k.py", declaration())
    monkeypatch.chdir(tmp_path)
    assert [target.id for target in resolve(["softmax", "./softmax"])] == ["L1/23", "demo"]


@pytest.mark.parametrize("name", ["", "x" * 300])
def test_a_name_that_cannot_be_a_path_is_unknown(name):
    with pytest.raises(InputError, match="unknown substrate or problem"):
        resolve([name])


def test_a_problem_cannot_be_declared_twice(tmp_path):
    for name in ("a.py", "b.py"):
        write(tmp_path / name, declaration())
    with pytest.raises(InputError, match="demo is declared twice"):
        resolve([str(tmp_path)])


def test_the_fingerprint_follows_the_code_in_play_and_nothing_else(tmp_path):
    def fingerprint(before="", **changes):
        return targets_in(write(tmp_path / "k.py", declaration(before, **changes)))[0].fingerprint

    assert fingerprint("# A comment.\ndef unused(): pass") == fingerprint()
    assert fingerprint("def launch(x): return -x") != fingerprint()
    assert fingerprint(tensors="{'x': Tensor(('n',), 'positive')}") != fingerprint()


@pytest.mark.parametrize(
    ("file", "old", "new", "changes"),
    [
        ("helper.py", "2.0", "3.0", True),
        ("helper.py", "GAIN", "# A comment.\nGAIN", False),
        ("unused.py", "2.0", "3.0", False),
        ("kernel.py", "= 16", "= 32", True),
        ("kernel.py", "print(1)", "print(2)", False),
    ],
)
def test_the_fingerprint_covers_imported_neighbours_and_side_effects(tmp_path, file, old, new, changes):
    (tmp_path / "helper.py").write_text("GAIN = 2.0\n")
    (tmp_path / "unused.py").write_text("GAIN = 2.0\n")
    (tmp_path / "kernel.py").write_text(
        "import helper\nimport unused\nTILES = {}\nTILES['x'] = 16\n"
        "def run(x):\n    return x * helper.GAIN * TILES['x']\n"
        "S = Substrate('s', 'run', 'run', {'n': Dim()}, {'x': Tensor(('n',))})\n"
        "if __name__ == '__main__':\n    print(1)\n"
    )
    [before] = targets_in(tmp_path / "kernel.py")
    fingerprint = before.fingerprint
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    [after] = targets_in(tmp_path / "kernel.py")
    assert (after.fingerprint != fingerprint) == changes
