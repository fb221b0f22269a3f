"""Past a limit, the command line refuses in one line, within a cap on its memory and its CPU time."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from test_cli import FIXTURE, ROOT

from kernelmut import api
from kernelmut.spec.protocols.suite import shipped_suites
from kernelmut.support import limits

CPU_SECONDS, MEMORY = 30, 2 * 2**30
HEAD = "import triton\nimport triton.language as tl\n@triton.jit\ndef kernel(p, x):\n"
NESTINGS = {
    "sum": lambda depth: "    x = x" + " + x" * depth,
    "and": lambda depth: "    x = x" + " and x" * depth,
    "subscript": lambda depth: "    x = " + "x[" * depth + "0" + "]" * depth,
    "elif": lambda depth: "    if x: pass\n" + "    elif x: pass\n" * depth,
}


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def cap():
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))

    def run(command, limit):
        environment = os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
        words = [sys.executable, "-m", "kernelmut", *command.split()]
        done = subprocess.run(words, capture_output=True, text=True, preexec_fn=cap, env=environment)
        assert (done.returncode, done.stdout) == (2, ""), done.stderr
        [line] = done.stderr.splitlines()
        assert f"is over the limit of {limit}: " in line
        return line

    return run


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        ("mutate big.py", limits.TEXT_BYTES),
        ("check --reference softmax big.py", limits.TEXT_BYTES),
        ("audit --pytest tests big.py", limits.TEXT_BYTES),
        ("audit -p big.toml", limits.TEXT_BYTES),
        ("audit -p big.json", limits.JSON_BYTES),
    ],
)
def test_a_large_file(refusal, command, limit):
    name = command.split()[-1]
    with Path(name).open("wb") as file:
        file.truncate(4 * MEMORY)
    assert name in refusal(command, limit)


def test_a_folder_with_too_many_kernels(refusal):
    Path("first.py").write_text(HEAD + "    x = x + 1\n" * 200_000)
    for number in range(12):
        os.link("first.py", f"copy_{number}.py")
    refusal("mutate .", limits.KERNEL_BYTES)


@pytest.mark.parametrize(("shape", "depth"), [("sum", 900), ("sum", 10**5), ("and", 10**5), ("elif", 900)])
def test_deep_code(refusal, shape, depth):
    Path("k.py").write_text(HEAD + NESTINGS[shape](depth))
    refusal("mutate k.py", limits.CODE_NESTING)


@pytest.mark.parametrize("shape", NESTINGS)
def test_code_just_under_the_limit_is_mutated(tmp_path, shape):
    (tmp_path / "k.py").write_text(
        f"{HEAD}    tl.store(p, x)\n{NESTINGS[shape](limits.CODE_NESTING.most - 5)}"
    )
    assert len(api.mutate(tmp_path / "k.py", rules="drop-store")) == 1


def test_a_long_statement_unless_it_is_skipped(refusal):
    source = f"{HEAD}    tl.store(p, x)\n    x = {'x + 1, ' * 3000}"
    Path("k.py").write_text(source)
    assert "k.py:6 " in refusal("mutate k.py", limits.STATEMENT_LENGTH)
    Path("k.py").write_text(f"{source}  # kernelmut: skip\n")
    assert {edit.line for edit in api.mutate("k.py")} == {5}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("s.json", "[" * 10**6),
        ("s.json", "[" * 40 + "]" * 40),
        ("p.toml", "a = " + "[" * 10**6),
        ("p.toml", "a." * 10**6 + "a = 1"),
    ],
    ids=["endless", "deep", "lists", "dotted key"],
)
def test_deep_data(refusal, name, text):
    Path(name).write_text(text)
    refusal(f"audit -p {name}", limits.DATA_NESTING)


def test_a_long_chain_of_protocols(refusal):
    for number in range(2000):
        Path(f"{number}.toml").write_text(f"extends = '{number + 1}.toml'")
    refusal("audit -p 0.toml", limits.DATA_NESTING)


def test_too_many_cases(refusal):
    inputs = f"draws = 10000\nsizes.last = {list(range(1, 10**4))}"
    Path("p.toml").write_text(f"extends = 'kernelbench-official'\n[inputs]\n{inputs}")
    refusal("audit -p p.toml", limits.CASES)


def test_too_many_mutants(refusal):
    source = FIXTURE.read_text().replace("    if CLIP:", "    y = y * gain + x\n" * 200 + "    if CLIP:")
    problems = "".join(f'Problem("p/{number}"),\n' for number in range(2000))
    Path("k.py").write_text(source.replace("problems=[", f"problems=[{problems}"))
    refusal("run k.py --out m --device cpu", limits.MUTANTS)
    assert not Path("m").exists()


def test_a_suite_with_a_huge_input(refusal):
    suite = json.loads(shipped_suites()["budget-1"].read_bytes())
    suite["problems"]["L1/23"][0]["probe"]["sizes"] = {"rows": 2**20, "cols": 2**20}
    Path("s.json").write_text(json.dumps(suite))
    assert "L1/23" in refusal("run L1/23 -p s.json --out m --device cpu --sample 1", limits.TENSOR_BYTES)


def test_a_substrate_with_a_huge_least_size(refusal):
    Path("k.py").write_text(FIXTURE.read_text().replace("independent=True", "minimum=2**30"))
    assert "demo/1" in refusal("run k.py --out m --device cpu --sample 1", limits.INTERPRETED_BYTES)


def test_every_limit_is_documented():
    page = (ROOT / "docs" / "formats.md").read_text(encoding="utf-8")
    stated = [each for each in vars(limits).values() if isinstance(each, limits.Limit)]
    assert len(stated) > 4
    assert [each for each in stated if str(each) not in page] == []
