"""`[tool.kernelmut]` in pyproject.toml, and completion. Both are read off the commands' declarations."""

import shlex
from pathlib import Path

import pytest
import typer
from matrices import LOOSE, OFFICIAL
from reporting import SOURCE, suite_audit
from test_cli import kernelmut  # noqa: F401
from typer.core import TyperCommand

from kernelmut import api
from kernelmut.cli.main import app
from kernelmut.cli.parameters import parameters_of
from kernelmut.cli.settings import Settings

# ruff: noqa: F811


def settle(text):
    Path("pyproject.toml").write_text(
        f"[project]\nname = 'mine'\n\n[tool.kernelmut]\n{text}", encoding="utf-8"
    )


def audited(result):
    return [each["name"] for each in result.json()["protocols"]]


def test_a_flag_wins_over_a_commands_table_and_that_over_the_shared_one(kernelmut):
    settle(f"matrix = 'm'\nprotocol = '{OFFICIAL}'\n")
    assert audited(kernelmut("audit --json")) == [OFFICIAL]
    settle(f"matrix = 'm'\nprotocol = '{OFFICIAL}'\n[tool.kernelmut.audit]\nprotocol = ['{LOOSE}']\n")
    assert audited(kernelmut("audit --json")) == [LOOSE]
    assert audited(kernelmut("league --json")) == [OFFICIAL]
    result = kernelmut(f"audit -p {OFFICIAL} --json")
    assert audited(result) == [OFFICIAL]
    assert result.err == "kernelmut: from pyproject.toml: --matrix m\n"


def test_settings_as_people_type_them(kernelmut):
    text = (
        f"[tool.kernelmut.Audit]\r\n\tFail_Under = '66.7'\r\nJSON = 'True'\r\nprotocol = '{OFFICIAL.upper()}'"
    )
    Path("pyproject.toml").write_text(text, encoding="utf-8-sig")
    result = kernelmut("AUDIT --matrix m")
    assert (result.code, result.out[0]) == (1, "{")
    assert "under 66.7%" in result.err
    assert kernelmut("audit --matrix m --fail-under 0").code == 0


@pytest.mark.parametrize(
    "text",
    [
        "[tool]\nkernelmut.fail-under = 100",
        "tool = { kernelmut = { fail-under = 100 } }",
        "['tool'.kernelmut]\nfail-under = 100",
        '[tool."kernel\\u006dut".audit]\nfail-under = 100',
    ],
)
def test_a_gate_holds_in_every_spelling_of_toml(kernelmut, text):
    Path("pyproject.toml").write_text(text)
    assert kernelmut(f"audit --matrix m -p {OFFICIAL}").code == 1


def test_a_file_that_does_not_parse_is_refused_since_it_may_hold_a_gate(kernelmut):
    Path("pyproject.toml").write_text("[tool]\nkernelmut.fail-under = 100\nbroken")
    assert "pyproject.toml is not TOML" in kernelmut(f"audit --matrix m -p {OFFICIAL}").complaint()


def test_arguments_and_required_options_can_be_settings(kernelmut):
    settle("mutate = { target = 'k.py', rule = 'drop-store' }\nmerge = { sources = ['m'], out = 'joined' }")
    assert [(edit["file"], edit["rule"]) for edit in kernelmut("mutate --json").json()] == [
        ("k.py", "drop-store")
    ]
    assert kernelmut("merge --json").json()["mutants"] == 4
    assert "not a kill matrix" in kernelmut("merge nowhere").err


def test_paths_start_at_the_file_and_names_stay_names(kernelmut, monkeypatch):
    Path("my check.toml").write_text(f"extends = '{OFFICIAL}'")
    Path(LOOSE).mkdir()
    Path("L1/1").mkdir(parents=True)
    settle(f"matrix = 'm'\nproblem = 'L1/1'\nprotocol = ['my check.toml', '{LOOSE}']")
    Path("deep/inside").mkdir(parents=True)
    Path("deep/pyproject.toml").write_text("# Not about [tool.kernelmut]\n[tool.other]")
    monkeypatch.chdir("deep/inside")
    assert audited(kernelmut("audit --json")) == ["my check", LOOSE]
    Path(".git").mkdir()
    assert "name a protocol" in kernelmut("audit").complaint()


def test_a_setting_never_clashes_with_a_flag(kernelmut):
    settle("matrix = 'm'\nsample = 5\nbudget = 1")
    assert kernelmut("synth --json").json()["detection"] == 2 / 3
    assert kernelmut("synth --target 100 --json").json()["detection"] == 1
    assert audited(kernelmut(f"audit -p {OFFICIAL} --json")) == [OFFICIAL]


OWN_KERNEL = "reference = 'ref.py:f'\nexample = 'f(x)'\n"
SUITE = "targets = 'k.py'\npytest = 'test_k.py'\nreference = 'ref.py:f'\n"


def test_the_settings_of_a_function_leave_a_stored_matrix_alone(kernelmut):
    settle(f"{OWN_KERNEL}matrix = 'm'")
    assert audited(kernelmut(f"audit -p {OFFICIAL} --json")) == [OFFICIAL]
    assert kernelmut("synth --json").json()["detection"] == 1


@pytest.fixture
def noted(kernelmut, monkeypatch):
    """The settings that a command line names as taking effect. The command itself does not run."""
    monkeypatch.setattr(TyperCommand, "invoke", lambda *_: None)

    def ask(command):
        result = kernelmut(command)
        assert result.code == 0, result.err
        return result.err.partition("pyproject.toml: ")[2].strip()

    return ask


@pytest.mark.parametrize(
    ("text", "command", "in_effect"),
    [
        (OWN_KERNEL, "audit k.py:f", "--reference ref.py:f --example 'f(x)'"),
        (OWN_KERNEL, "init k.py:f", "--example 'f(x)' --reference ref.py:f"),
        (OWN_KERNEL, "audit k.py --pytest t.py", "--reference ref.py:f"),
        (OWN_KERNEL, "run softmax --out m", ""),
        (SUITE, "audit", "k.py --pytest test_k.py --reference ref.py:f"),
        (SUITE, "audit --against kernelgym", "k.py"),
        (SUITE, "audit k.py:f", "--reference ref.py:f"),
        (f"{SUITE}sample = 5", "synth --format pytest", ""),
        (f"{SUITE}[tool.kernelmut.synth]\ntargets = 'softmax'", "synth", "softmax"),
        ("targets = 'k.py'", "synth --matrix s", ""),
        ("targets = 'k.py'", "synth --matrix m", "k.py"),
        ("matrix = 'm'", "audit k.py --pytest t.py", ""),
        ("matrix = 's'", "audit k.py --pytest t.py", "--matrix s"),
        ("device = 'cpu'\n[tool.kernelmut.check]\ncandidate = 'k.py'", "check", "k.py --device cpu"),
    ],
)
def test_which_settings_take_effect(noted, text, command, in_effect):
    suite_audit(Path("s"), {"a": "killed"})
    settle(text)
    assert noted(command) == in_effect


def test_each_path_for_pytest_starts_at_the_file(noted, monkeypatch):
    Path("my tests").mkdir()
    Path("slow").mkdir()
    settle("""pytest = "'my tests' -k slow k.py::test_a" """)
    monkeypatch.chdir("slow")
    _, arguments = shlex.split(noted("audit"))
    assert shlex.split(arguments) == ["../my tests", "-k", "slow", "../k.py::test_a"]


@pytest.mark.parametrize("status", ["killed", "witnessed"])
def test_the_report_of_a_suite_takes_no_protocol_and_ends_with_a_next_step(kernelmut, status):
    Path("demo.py").write_text(SOURCE)
    suite_audit(Path("s"), {"a": status})
    settle(f"protocol = '{OFFICIAL}'\nproblem = 'L1/1'\n[tool.kernelmut.report]\nout = 'r.md'")
    result = kernelmut("report --matrix s")
    assert (result.code, result.out.splitlines()[-1][:6]) == (0, "Next: ")
    assert result.out.count("kernelmut synth") == (status == "witnessed")
    assert "no protocols" in kernelmut(f"report --matrix s -p {OFFICIAL}").err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("devise = 'cpu'", ":5: unknown key 'devise' in [tool.kernelmut]; did you mean 'device'?"),
        ("[tool.kernelmut.audti]", ":5: unknown key 'audti' in [tool.kernelmut]; did you mean 'audit'?"),
        ("[tool.kernelmut.synth]\nbudgt = 1", ":6: unknown key 'budgt' in [tool.kernelmut.synth]; did you"),
        ("[tool.kernelmut.tolerance]\nsample = 1", ":6: unknown key 'sample' in [tool.kernelmut.tolerance]"),
        ("seed = 1.5", ":5: tool.kernelmut.seed must be a whole number"),
        ("\nfail-under = 101", ":6: fail-under: "),
        ("fail-under = 1\nfail_under = 2", ":5: 'fail-under' and 'fail_under' are one key, given twice"),
        ("out = 'here'", ":5: 'out' means something else to each command"),
        ("matrix = ['a', 'b']", ":5: tool.kernelmut.matrix must be text"),
        ("audit = 3", ":5: tool.kernelmut.audit must be a table"),
        ("device = cpu", " is not TOML"),
    ],
)
def test_a_mistake_is_named_with_its_line(kernelmut, text, message):
    settle(text)
    assert f"pyproject.toml{message}" in kernelmut(f"audit -p {OFFICIAL}").complaint()


def test_broken_settings_leave_a_way_in(kernelmut):
    settle("devise = 'cpu'")
    assert kernelmut("audit --help").code == kernelmut("--no-settings list suites").code == 0


def test_every_parameter_of_every_command_can_be_set(tmp_path):
    group = typer.main.get_command(app)
    commands = {name: parameters_of(name, command) for name, command in group.commands.items()}
    path = tmp_path / "pyproject.toml"
    for name, parameters in commands.items():
        assert len(parameters) == len(group.commands[name].params)
        lines = [f"{each.key} = {'true' if each.kind is bool else 1}" for each in parameters]
        path.write_text("\n".join([f"[tool.kernelmut.{name}]", *lines]))
        context = group.commands[name].make_context(name, [], resilient_parsing=True)
        assert list(Settings(path, commands).defaults(name, (), context)) == parameters


@pytest.fixture
def complete(kernelmut, monkeypatch):
    """Asks as Bash does."""

    def ask(line):
        monkeypatch.setenv("_KERNELMUT_COMPLETE", "complete_bash")
        monkeypatch.setenv("COMP_WORDS", f"kernelmut {line}")
        monkeypatch.setenv("COMP_CWORD", str(len(line.split(" "))))
        return kernelmut("").out.split()

    return ask


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("aud", ["audit"]),
        ("audit --fail-u", ["--fail-under"]),
        ("audit -p kernelbench-o", [OFFICIAL]),
        ("audit --against budget-", ["budget-1", "budget-2", "budget-3"]),
        (f"compare {OFFICIAL} KernelBench-Ver", ["kernelbench-verified"]),
        ("mutate softmax --rule drop-squa", ["drop-square"]),
        ("mutate softmax --family b", ["boundary"]),
        ("audit --problem l1/10", ["L1/10", "L1/100"]),
        ("run L1/1 log_soft", ["log_softmax"]),
        ("run --device c", ["cuda", "cpu"]),
        ("mutate ./k", []),
    ],
)
def test_completion(complete, line, expected):
    settle("devise = 'cpu'")
    assert complete(line) == expected


def test_each_catalogue_that_is_offered_exists(complete):
    kinds = complete("list ")
    assert len(kinds) == 5
    assert all(map(api.catalogue, kinds))
