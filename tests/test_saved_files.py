"""Kernels, models, protocols and suites as people save them give the results of clean ones."""

import json
import re
from pathlib import Path

import pytest
from fixtures import runs
from matrices import OFFICIAL

from kernelmut import api
from kernelmut.errors import InputError, match_name
from kernelmut.spec.protocols.check_function import read_function
from kernelmut.spec.protocols.lookup import find_checkers
from kernelmut.spec.protocols.suite import shipped_suites
from kernelmut.spec.targets.lookup import resolve_named
from kernelmut.spec.targets.lowered_model import digest_of_file
from kernelmut.spec.targets.target import targets_in
from kernelmut.support import user_files

KERNEL = (runs.FIXTURES / "scaled_relu.py").read_text() + "# Café\n"
MODEL = (runs.FIXTURES / "small_network.py").read_text() + "# Café\n"
PROTOCOL = f"""\
extends = "{OFFICIAL}"
description = "Café"
[inputs]
    draws = 3
    most_elements = 100000
    values = {{ distribution = "normal", scale = 0.5 }}
[[exceptions]]
    substrates = ["softmax"]
    comparison = {{ atol = 1e-4, zeros_fail = true }}
"""
SAVINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}
PYTHON_SAVINGS = SAVINGS | {"declared": lambda text: f"# -*- coding: cp1252 -*-\n{text}".encode("cp1252")}


@pytest.fixture
def save(tmp_path):
    """Returns a clean file, and one of the same name in an awkward folder."""

    def both(name, text, saving):
        clean, awkward = tmp_path / name, tmp_path / "Zoë's [new] folder" / name
        awkward.parent.mkdir(exist_ok=True)
        clean.write_bytes(text.encode())
        awkward.write_bytes(saving(text))
        return clean, awkward

    return both


def aliased(source):
    source = source.replace(
        "import triton.language as tl", "from triton import language as L, jit as compiled"
    )
    source = source.replace("import torch\n", "import torch as th\n").replace("torch.", "th.")
    source = source.replace("Substrate, Tensor", "Substrate as S, Tensor as T")
    source = source.replace("Substrate(", "S(").replace("Tensor(", "T(")
    return re.sub(r"\btl\.", "L.", source).replace("@triton.jit", "@compiled")


@pytest.mark.parametrize("saving", PYTHON_SAVINGS)
def test_a_kernel_has_the_same_edits_and_keys(save, saving):
    paths = save("kernel.py", KERNEL, PYTHON_SAVINGS[saving])
    clean, awkward = ([(e.id, e.before, e.after) for e in api.mutate(path)] for path in paths)
    assert clean == awkward != []
    assert len({target.fingerprint for path in paths for target in targets_in(path)}) == 1


def test_import_aliases_change_only_the_spelling(save):
    paths = save("kernel.py", KERNEL, lambda text: aliased(text).encode())
    clean, awkward = map(api.mutate, paths)
    assert {(e.rule, e.line, aliased(e.after)) for e in clean} == {(e.rule, e.line, e.after) for e in awkward}
    [[first], [second]] = map(targets_in, paths)
    assert first.substrate == second.substrate


@pytest.mark.parametrize("saving", PYTHON_SAVINGS)
def test_a_model_has_the_same_keys(save, saving):
    paths = save("my modèle.py", MODEL, PYTHON_SAVINGS[saving])
    [[clean], [awkward]] = (resolve_named([str(path)], None).models for path in paths)
    assert (clean.id, digest_of_file(clean.path)) == (awkward.id, digest_of_file(awkward.path))


def test_a_kernel_and_a_model_run_with_all_of_that_at_once(save, tmp_path):
    def saving(text):
        return PYTHON_SAVINGS["declared"](aliased(text).replace("    ", "\t").replace("\n", "\r\n"))

    save("kernel é.py", KERNEL, saving)
    _, model = save("my modèle.py", MODEL, saving)
    words = "--device", "cpu", "--rule", "drop-store", "--per-problem", 1
    result = runs.kernelmut("run", model.parent, "--out", tmp_path / "my matrix é", *words).result()
    assert sorted(result["problems"]) == ["demo/1", "my modèle"]
    assert (result["mutants"], result["funnel"]["witnessed"], result["harmless"]["witnessed"]) == (2, 2, 0)


def test_a_folder_stands_for_its_own_code_alone(tmp_path):
    others = [".ipynb_checkpoints/k.py", "._k.py", "env/lib/k.py", "conda/lib/k.py"]
    for name in ["src/k.py", "env/pyvenv.cfg", "conda/conda-meta/history", *others]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(KERNEL, encoding="utf-8")
    assert {edit.file for edit in api.mutate(tmp_path, rules="drop-store")} == {str(tmp_path / "src/k.py")}
    assert [each.path.parent.name for each in resolve_named([str(tmp_path)], None).substrates] == ["src"]
    assert api.mutate(tmp_path / ".ipynb_checkpoints", rules="drop-store")


def test_a_skip_comment_in_capitals_is_obeyed(tmp_path):
    (tmp_path / "k.py").write_text(re.sub(r"(tl\.store.*)", r"\1  # KernelMut: SKIP", KERNEL), "utf-8")
    assert api.mutate(tmp_path / "k.py", rules="drop-store") == []


def test_a_check_keeps_what_its_file_sets_through_an_alias(tmp_path):
    lines = ["import torch as th, sys as system", "th.backends.cuda.matmul.allow_tf32 = False"]
    lines += ["def check(candidate, reference, inputs): pass", "system.exit(0)"]
    (tmp_path / "mine.py").write_text("\n".join(lines))
    assert [each.lineno for each in read_function(tmp_path / "mine.py", "CHECK").statements] == [1, 2, 3]


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_protocol_is_the_same(save, saving):
    assert len(find_checkers(save("mine.TOML", PROTOCOL, SAVINGS[saving]))) == 1


def test_a_protocol_in_capitals_and_with_its_numbers_in_quotes_is_the_same(save):
    def saving(text):
        text = re.sub(r"= ([\d.e-]+|true)", r'= "\1"', text.replace("100000", "1e5"))
        return text.upper().replace("CAFÉ", "Café").replace("_", "-").encode()

    [protocol] = find_checkers(save("mine.toml", PROTOCOL, saving))
    assert protocol.procedure("Softmax") == protocol.procedure("softmax") != protocol.usual


@pytest.mark.parametrize("saving", [*SAVINGS.values(), lambda text: text.encode("utf-16")])
def test_a_suite_is_the_same(save, saving):
    suite = json.loads(shipped_suites()["budget-1"].read_bytes())
    suite |= {"description": "Café", "problems": {"L1/23": suite["problems"]["L1/23"]}}
    assert len(find_checkers(save("mine.json", json.dumps(suite, indent=4, ensure_ascii=False), saving))) == 1


def test_a_suite_with_names_in_capitals_and_numbers_in_quotes_is_the_same(save):
    def saving(text):
        text = re.sub(
            r'(kind|dtype|layout|distribution)": "(.*?)"', lambda m: f'{m[1]}": "{m[2].upper()}"', text
        )
        return re.sub(r'": ([\d.e+-]+)', r'": "\1"', text).encode()

    suite = json.loads(shipped_suites()["budget-1"].read_bytes())
    suite["problems"] = {"L1/23": suite["problems"]["L1/23"]}
    assert len(find_checkers(save("mine.json", json.dumps(suite), saving))) == 1


@pytest.mark.parametrize(
    ("name", "content", "read", "message"),
    [
        ("k.py", KERNEL.encode("cp1252"), api.mutate, "save it as UTF-8, or declare its encoding"),
        ("k.py", KERNEL.encode("utf-16"), api.mutate, "save it as UTF-8, or declare its encoding"),
        ("k.py", b"# coding: hex\n", api.mutate, "not a text encoding"),
        ("k.py", b"if 1:\n\tx = 1\n        y = 2\n", api.mutate, r"k\.py:3: .*tabs and spaces"),
        ("p.toml", PROTOCOL.encode("cp1252"), api.audit, "line 2 is not UTF-8"),
        ("p.toml", b"[comparison]\natol = 1\nATOL = 2", api.audit, ":2: 'atol' and 'ATOL' are one key"),
        ("p.toml", b"[comparison]\natol = '1,5'", api.audit, ":2: comparison.atol must be a number"),
        ("p.toml", b"description = '''\n[ \"\n''' # ]\nx = [\n1]", api.audit, ":4: unknown key 'x'"),
        ("s.json", b'{"format_version": "one"}', api.audit, "format_version' must be a whole number"),
        ("s.json", b'{"a": {"b": 1, "b": 2}}', user_files.read_json, "the key 'b' is given twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_ambiguous_is_refused_with_its_cause(tmp_path, name, content, read, message):
    Path(tmp_path, name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_letter_case_matters_only_where_it_tells_two_names_apart():
    known = ["Add", "add", "cafe\u0301"]
    assert [match_name("problem", name, known) for name in ("Add", "add", "CAFÉ")] == known
    with pytest.raises(InputError, match="'ADD' may be 'Add' or 'add'"):
        match_name("problem", "ADD", known)
