"""The manual's links lead somewhere, it names only what exists, and its commands run."""

import importlib.util
import re
import shlex
from pathlib import Path

import pytest
import typer
from manual import (
    DOCS,
    PAGES,
    README,
    ROOT,
    anchors,
    blocks,
    commands,
    links,
    name_of,
    shell,
    shell_lines,
    spans,
)

from kernelmut import api
from kernelmut.cli.keys_page import RESULTS, keys_page
from kernelmut.cli.main import COMMANDS, app
from kernelmut.cli.options_page import options_page
from kernelmut.cli.parameters import parameters_of

CLI = typer.main.get_command(app)
WORKFLOWS = sorted(ROOT.glob("examples/github-actions/*.yml"))
each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)

# Links


@each_page
def test_every_link_and_anchor_is_alive(page):
    for path, anchor in links(page):
        assert path.exists(), path
        assert not anchor or anchor in anchors(path), f"{name_of(path)}#{anchor}"


def test_the_readme_leads_to_every_page_and_example():
    linked = {path for path, _ in links(README)}
    assert {*DOCS, *ROOT.glob("examples/*/README.md")} - linked == set()
    assert set(WORKFLOWS) <= {path for page in DOCS for path, _ in links(page)}


# Names


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", re.sub(r'"[^"]*"', "", text)))


def flags_of(command):
    return {"--help", *(flag for each in command.params for flag in (*each.opts, *each.secondary_opts))}


def assert_names_real_flags(text):
    """For a part of a command, or one that a shell has yet to expand."""
    for name, rest in re.findall(r"(?:^|\W)kernelmut ([a-z]+)((?:(?!&&|;).)*)", text):
        assert name in CLI.commands, text
        assert flags_in(rest) <= flags_of(CLI.commands[name]), text


def assert_parses(line):
    """Its options, their types and the names that they take. Nothing runs."""
    _, name, *words = shlex.split(re.split(r" (?:>|\|\|?|&&) ", line)[0])
    command = CLI.commands[name]
    given = command.make_context(name, words).params
    for parameter in parameters_of(name, command):
        if parameter.key in ("protocol", "against", "format", "device", "family", "reference-tf32"):
            values = (given[parameter.name] or ()) if parameter.is_list else [given[parameter.name]]
            names = {value for value in values if value and not value.endswith((".toml", ".json"))}
            assert {each for each in names if ".py:" not in each} <= set(parameter.known_values()), line


@each_page
def test_every_command_is_one_that_the_command_line_takes(page):
    for line in shell_lines(page):
        assert_names_real_flags(line)
    for line in commands(page):
        if "$" not in line:
            assert_parses(line)
    any_flag = flags_of(CLI).union(*map(flags_of, CLI.commands.values()))
    for span in spans(page):
        if span.startswith("--") and span[2:3].isalpha():
            assert flags_in(span) <= any_flag, span
        elif span.startswith("kernelmut ") or span.split(" -")[0] in CLI.commands:
            assert_names_real_flags(f"kernelmut {span.removeprefix('kernelmut ')}")


@pytest.mark.parametrize(("name", "entry"), [each for own in COMMANDS.values() for each in own.items()])
def test_so_is_the_example_in_each_commands_help(name, entry):
    assert_parses(f"kernelmut {name} {entry.example}")


@pytest.mark.parametrize("workflow", WORKFLOWS, ids=name_of)
def test_so_is_every_command_of_a_workflow(workflow):
    steps = re.findall(r"(?m)^\s*(?:run: )?(kernelmut .*)", workflow.read_text().replace("\\\n", " "))
    assert steps
    for line in steps:
        assert_parses(line)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("audit --protocl budget-2", "protocl"),
        ("audit -p budget-9", "budget-9"),
        ("run L1", "Missing"),
        ("synth --budget two", "integer"),
        ("synth --format toml", "toml"),
    ],
)
def test_a_wrong_command_would_be_noticed(line, complaint):
    # Typer's class for a usage error differs between its versions.
    with pytest.raises(Exception, match=complaint):
        assert_parses(f"kernelmut {line}")


@each_page
def test_every_module_that_it_runs_exists_and_has_those_flags(page):
    for text in [*shell_lines(page), *spans(page)]:
        for module, rest in re.findall(r"python -m ((?:benchmarks|kernelmut)(?:\.\w+)+)([^&]*)", text):
            found = importlib.util.find_spec(module)
            assert found, text
            file = Path(found.origin)
            source = (file.with_name("__main__.py") if file.stem == "__init__" else file).read_text("utf-8")
            assert all(f'"{flag}"' in source for flag in flags_in(rest)), text


@pytest.mark.parametrize(("name", "written"), [("options.md", options_page), ("json.md", keys_page)])
def test_a_generated_page_is_up_to_date(name, written):
    """If this fails, run scripts/reference."""
    assert written() == (ROOT / "docs" / name).read_text("utf-8")


def test_every_command_has_a_function_and_a_documented_result():
    functions = {"catalogue" if name == "list" else name for name in CLI.commands}
    assert functions | {"audit_pytest", "synth_pytest", "Checker"} == set(api.__all__)
    assert {"list", *RESULTS} == CLI.commands.keys()
    assert api.CheckResult is RESULTS["check"][0]


@pytest.mark.parametrize("name", ["architecture.md", "extending.md"])
def test_every_path_that_it_names_exists(name):
    roots = ROOT, ROOT / "kernelmut", ROOT / "kernelmut/workflows/check"
    paths = [each for each in spans(ROOT / "docs" / name) if re.fullmatch(r"[\w/]+(/|\.py)", each)]
    assert len(paths) > 10
    assert [each for each in paths if not any((root / each).exists() for root in roots)] == []


def test_the_table_of_packages_is_whole():
    parts = [path for path in (ROOT / "kernelmut").iterdir() if not path.name.startswith(("_", "."))]
    names = {path.name + "/" * path.is_dir() for path in parts if path.is_dir() or path.suffix == ".py"}
    assert names <= set(spans(ROOT / "docs/architecture.md"))


# Running

# Every command of any other page runs, unless it is of a kind in PARSED_ONLY.
PAGES_NOT_RUN = {
    "check.md": "a walk-through runs the like",
    "tests.md": "the walk-throughs run the like",
}
PARSED_ONLY = {
    r"^kernelmut (run L1 |merge )": "a whole level needs a GPU",
    r"--kernelbench": "it needs another project's checkout",
    r"small_network": "it is slow, and test_models audits that file",
    r"--endpoint": "it needs a language model",
    r"my_problem\.py": "it names a file of the reader's",
}
PAGES_RUN = [page for page in DOCS if page.name not in PAGES_NOT_RUN]
# test_shipped runs the README's, and checks their quoted output.


def runnable(page):
    return [line for line in commands(page) if not any(re.search(kind, line) for kind in PARSED_ONLY)]


def cheapened(line):
    """With a target it takes a sample of two, and with none two problems of the census."""
    _, name, *words = shlex.split(line)
    command = CLI.commands[name]
    given = command.make_context(name, words).params
    if given.get("targets"):
        return f"{line} --sample 2" if "sample" in given else line
    return f"{line} --problem L1/23 --problem L2/9" if "problem" in given and not given["problem"] else line


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """What a reader has: the checkout's fixtures, and the files that the page on protocols shows."""
    folder = tmp_path_factory.mktemp("reader")
    (folder / "tests").symlink_to(ROOT / "tests")
    for name, language in {"mine.toml": "toml", "my_check.py": "python"}.items():
        [content] = blocks(ROOT / "docs/protocols.md", language)
        (folder / name).write_text(content)
    return folder


# In the manual's order, since one may read what an earlier one wrote.
@pytest.mark.parametrize("line", list(dict.fromkeys(line for page in PAGES_RUN for line in runnable(page))))
def test_a_command_runs(line, folder):
    assert shell(cheapened(line), folder).strip()


def test_its_python_runs(capsys):
    [code] = blocks(ROOT / "docs/command-line.md", "python")
    exec(code, {})
    assert capsys.readouterr().out.strip()
