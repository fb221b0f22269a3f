"""Output on a terminal and in a pipe, progress, and how commands end."""

import os
import pty
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from matrices import LOOSE, OFFICIAL, Sketch, store, typical
from reporting import SOURCE, suite_audit
from test_cli import FIXTURE, KERNEL, kernelmut  # noqa: F401

from kernelmut import api
from kernelmut.cli.output import progress_bars, show
from kernelmut.cli.progress import Lines
from kernelmut.cli.views.layout import table, text
from kernelmut.runtime.executor import Executor
from kernelmut.workflows.check.results import CheckResult, Verdict

# ruff: noqa: F811

COLOUR = re.compile(r"\x1b\[(\d+;)*[349]\d")
ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b1m\u202e"
RESULTS = [
    *(f"list {kind}" for kind in ("rules", "substrates", "problems", "protocols", "suites")),
    "mutate softmax --rule drop-store",
    "mutate k.py --out mutants",
    "merge m --out merged",
    f"audit --matrix m -p {OFFICIAL} -p {LOOSE}",
    f"audit --matrix m -p {OFFICIAL} --atol 1e-9 --rtol 0",
    "league --matrix m",
    f"league --matrix m -p {OFFICIAL}",
    f"compare {OFFICIAL} {LOOSE} --matrix m",
    f"compare {OFFICIAL} kernelbench-v0 --matrix m",
    "cheats",
    f"cheats -p {OFFICIAL}",
    "synth --matrix m",
    "synth --matrix m --out suite.json",
    f"tolerance -p {OFFICIAL} --matrix m",
    f"calibrate -p {OFFICIAL} --problem L1/19",
    "referee",
    "referee L3/24",
    "mend m",
    "report --matrix m --out r.md",
    "show bb03 --matrix m",
    "show cc04 --matrix m",
]


def started(*words, environment=(), **streams):
    plain = {"PATH": os.environ["PATH"], "PYTHONPATH": str(Path(__file__).parents[1]), "TERM": "xterm"}
    return subprocess.Popen([sys.executable, *map(str, words)], env=plain | dict(environment), **streams)


def on_a_terminal(*words, **environment):
    ours, theirs = pty.openpty()
    with started(*words, environment=environment, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as screen, pytest.raises(OSError, match="Input/output"):
            while True:
                shown += screen.read(4096)
    assert process.returncode == 0, shown
    return shown.decode()


@pytest.mark.parametrize("command", RESULTS)
def test_a_result_fits_80_columns_and_ends_with_one_next_step(kernelmut, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    result = kernelmut(command)
    assert result.code in (0, 3) or "no fault was scored" in result.err, result.err
    *lines, last = result.out.splitlines()
    assert [line for line in lines if len(line) > 80 and not line.startswith(("- ", "+ "))] == []
    assert [line for line in lines if line.endswith(" ") or line.startswith("Next") or "\x1b" in line] == []
    assert last.startswith("Next: ")


@pytest.mark.parametrize(
    "command",
    ["list problems", "list suites", "show cc04 --matrix 'my é'", "league --matrix 'my é' -p kernelgym"],
)
def test_the_next_step_can_be_pasted(kernelmut, command):
    Path("m").rename("my é")
    step = kernelmut(command).out.splitlines()[-1].removeprefix("Next: kernelmut ")
    assert kernelmut(step + " --problem L1/1" * (command == "list suites")).code == 0


def test_the_next_step_explains_a_miss_of_ones_own_protocol(kernelmut):
    Path("my own.toml").write_text(f"extends = '{OFFICIAL}'")
    step = kernelmut("audit -p 'my own.toml' --matrix m").out.splitlines()[-1]
    assert "my own" in kernelmut(step.removeprefix("Next: kernelmut ")).out


def test_the_next_step_replaces_no_test_that_was_written_earlier(kernelmut):
    Path("demo.py").write_text(SOURCE)
    suite_audit(Path("s"), {"a": "witnessed"})
    Path("test_more.py").touch()
    assert "--out test_more_2.py" in kernelmut("report --matrix s --out r.md").out


def test_the_next_step_of_a_check_keeps_its_options(kernelmut, monkeypatch):
    passed = CheckResult("/far/k.py", "softmax", Verdict.PASS, [], [], False, 1.0, "cpu")
    monkeypatch.setattr(api, "check", lambda *_, **__: passed)
    command = "check k.py --reference softmax --weights w=linear.weight"
    last = kernelmut(command).out.splitlines()[-1]
    assert last == f"Next: kernelmut {command} --claim strides --claim float16"


def test_prose_is_wrapped_between_words_and_commands_are_not(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    command = "Measure it with: kernelmut run L1 --out a-long-name"
    show(None, False, [text("  It is rejected by kernelbench-official alone"), text(command)])
    assert capsys.readouterr().out == f"  It is rejected by\n    kernelbench-official alone\n{command}\n"


def test_colour_only_on_a_terminal_and_never_under_no_color():
    command = "-m", "kernelmut", "mutate", "softmax", "--rule", "drop-store"
    assert COLOUR.search(on_a_terminal(*command))
    plain = on_a_terminal(*command, NO_COLOR="1")
    assert "drop-store" in plain
    assert not COLOUR.search(plain)


def test_a_locale_that_lacks_a_character_costs_no_result(tmp_path):
    (tmp_path / "k.py").write_text(KERNEL.replace("+ 1.0, mask=at < n)", "+ 1.0)  # ≤ é"), encoding="utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for words, expected in (("mutate", tmp_path / "k.py"), rb"# \u2264 \xe9"), (("list", "suites"), b"-----"):
        process = started("-m", "kernelmut", *words, environment=ascii_only, stdout=subprocess.PIPE)
        out, _ = process.communicate()
        assert (process.returncode, out.isascii(), expected in out) == (0, True, True)


def test_work_goes_on_when_the_reader_of_its_progress_leaves():
    script = """
from kernelmut.cli.output import complain, progress_bars
with progress_bars() as progress:
    for done in range(3):
        progress("", "problems", done, 2)
complain("nobody hears this")
print("finished")
"""
    with started("-c", script, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stderr.close()
        assert (process.stdout.read(), process.wait()) == (b"finished\n", 0)


def test_progress_in_a_log_tells_the_time_left(capsys, monkeypatch):
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    steps = {0: ("", "problems", 0, 4), 1: ("a", "pool", 10, 40), 2: ("b", "compile", 0, 5)}
    steps |= {11: ("a", "pool", 12, 40), 41: ("a", "pool", 30, 40), 120: ("", "problems", 1, 4)}
    steps |= {121: ("", "problems", 1, 4), 300: ("", "problems", 4, 4)}
    with progress_bars() as progress:
        for now in steps:
            progress(*steps[now])
    assert capsys.readouterr() == (
        "",
        "a pool: 30 of 40, about 20 s left\n1 of 4 problems done, about 6 min left\n4 of 4 problems done\n",
    )


def test_mutating_a_folder_shows_its_progress(kernelmut, monkeypatch):
    monkeypatch.setattr("kernelmut.cli.progress.QUIET_SECONDS", 0)
    Path("other.py").write_text(KERNEL)
    assert re.fullmatch(r". files: 0 of 2\n. files: 1 of 2, about \d+ s left\n", kernelmut("mutate .").err)


def test_progress_on_a_terminal_tells_the_time_left_and_shows_names_as_text():
    script = f"""
from kernelmut.cli.output import progress_bars
with progress_bars() as progress:
    for done in range(2):
        progress("", "problems", done, 3)
        progress({"[red]" + ESCAPES!a}, "pool", done, 3)
with progress_bars() as progress:
    for done, total in (1, 4), (2, 0):
        progress("endless", "", done, total)
"""
    shown = on_a_terminal("-c", script, NO_COLOR="1")
    assert re.search(r"problems .*1/3.* left", shown)
    assert re.search(r"\[red\]\?\[2J\?\]0;title.* pool .*1/3.* left", shown)
    assert re.search(r"endless .*2/\?\s*(\x1b|$)", shown)
    assert not COLOUR.search(shown)


def test_ctrl_c_in_any_command_gets_one_line(tmp_path):
    os.mkfifo(waiting := tmp_path / "my kernel.py")
    process = started("-m", "kernelmut", "mutate", waiting, stderr=subprocess.PIPE, text=True)
    # Opening one end waits for the command to open the other.
    with waiting.open("w"):
        process.send_signal(signal.SIGINT)
        _, complaint = process.communicate()
    assert process.returncode == 4
    assert complaint == f"kernelmut: it was interrupted. To go on, run: kernelmut mutate '{waiting}'\n"


@pytest.mark.parametrize(
    ("command", "saves"),
    [
        (f"run {shlex.quote(str(FIXTURE))} --out new", True),
        ("referee k.py", True),
        ("init k.py:add --example 'f(1)'", False),
        ("audit k.py:add --example 'f(1)'", False),
    ],
)
def test_ctrl_c_while_workers_start_gives_the_command(kernelmut, monkeypatch, command, saves):
    monkeypatch.setattr(Executor, "__init__", lambda *_: signal.raise_signal(signal.SIGINT))
    result = kernelmut(command)
    assert (result.code, "saved" in result.err) == (4, saves)
    assert result.err.endswith(f"un: kernelmut {command}\n")


def test_ctrl_c_keeps_the_verdicts_of_a_run_directory(kernelmut, monkeypatch):
    def report(_, problem, _stage, done, _total):
        if not problem and done == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Lines, "report", report)
    Path("run").mkdir()
    for number in range(3):
        Path(f"run/level_1_problem_23_sample_{number}_kernel.py").write_bytes(b"\xff")
    result = kernelmut("check run --device cpu")
    assert (result.code, result.out.count("level_1_problem_23_sample_2")) == (4, 0)
    assert "2 candidates in" in result.out
    assert "after 2 of 3 candidates. To start again, run: kernelmut check run --device cpu" in result.err


def test_a_run_that_stops_early_says_how_to_resume(kernelmut):
    command = f"run {shlex.quote(str(FIXTURE))} --out 'my run' --device cpu --sample 1 --time-limit 0"
    result = kernelmut(command)
    assert result.code == 4
    assert (result.out.count("Next"), result.out.splitlines()[-1]) == (1, f"Next: kernelmut {command}")
    assert result.err.endswith(f"are saved, and the same command resumes: kernelmut {command}\n")


def test_no_escape_in_a_file_a_name_or_a_matrix_reaches_the_terminal(kernelmut):
    Path(f"k{ESCAPES}.py").write_text(KERNEL.replace("n)\n", f"n)  # {ESCAPES}\n"), encoding="utf-8")
    Path(f"p{ESCAPES}.toml").write_text(f"extends = '{OFFICIAL}'")
    Path("key.toml").write_text('"\\u001b[2J" = 1')
    sketch = Sketch(f"[/]{ESCAPES}")
    sketch.add("ee06", "....W")
    store(Path("m"), sketch, typical())
    for command in (
        f"mutate 'k{ESCAPES}.py'",
        f"mutate 'missing{ESCAPES}.py'",
        f"mutate k.py 'k{ESCAPES}.py'",
        f"audit --matrix m -p 'p{ESCAPES}.toml'",
        f"compare 'p{ESCAPES}.toml' {LOOSE} --matrix m",
        "audit -p key.toml",
        "show ee06 --matrix m",
    ):
        shown = "".join(kernelmut(command)[1:])
        assert "[2J" in shown, command
        assert not set(shown) & set("\x1b\x07\x9b\u202e"), command


def test_headers_and_bare_strings_are_text_too(capsys):
    show(None, False, [table([f"[/]{ESCAPES}"], [[":smile:"]]), f"[bold]{ESCAPES}"])
    header, _, cell, bare = capsys.readouterr().out.splitlines()
    assert (header, cell, bare) == ("[/]?[2J?]0;title??1m?", ":smile:", "[bold]?[2J?]0;title??1m?")


def test_python_quotes_no_line_of_a_file_that_is_only_read(tmp_path):
    (tmp_path / "k.py").write_text(f"{KERNEL}x = 1if True else 2  # \x1b[2J\n")
    process = started(
        "-m", "kernelmut", "mutate", tmp_path / "k.py", stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    assert (process.communicate()[1], process.returncode) == (b"", 0)
