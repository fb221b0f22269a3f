import contextlib
import gc
import json
import os
import socket
import subprocess
import sys
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matrices import Sketch, contents, store

from kernelmut import api
from kernelmut.cli.main import main
from kernelmut.errors import IncompleteError, InputError
from kernelmut.matrix.rows import FORWARD, CellRow, GateRow, Memory, Origin, Outcome, ProbeRow, ProblemRow
from kernelmut.runtime.executor import Executor
from kernelmut.spec.probes.recipe import DISTRIBUTIONS, NON_FINITE_DISTRIBUTIONS, Probe, Values
from kernelmut.spec.probes.stored import probe_from_recipe
from kernelmut.spec.targets.target import bundled_targets, resolve
from kernelmut.support.files import sole_writer_of
from kernelmut.workflows.census.mutants import MutantSelection, make_mutants
from kernelmut.workflows.census.plan import require_legal
from kernelmut.workflows.ladder import recipes
from kernelmut.workflows.ladder.answers import Answers, ProblemAnswers
from kernelmut.workflows.ladder.prompts import prompts_for
from kernelmut.workflows.ladder.recipes import UnusableRecipe, answered_probes, random_probes

ROOT = Path(__file__).parents[1]
FIXTURE = ROOT / "tests" / "fixtures" / "scaled_relu.py"
[TARGET] = resolve([str(FIXTURE)])
KEY = "sk-test-0123456789"
# It fails at two sizes that the pool lacks: at 20 it raises, and at 21 it is wrong.
FLAWED_KERNEL = """\
import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

@triton.jit
def _kernel(x_ptr, y_ptr):
    at = tl.program_id(0)
    tl.store(y_ptr + at, tl.sin(tl.abs(tl.load(x_ptr + at))))

def launch(x):
    assert len(x) != 20
    y = torch.empty_like(x)
    _kernel[(len(x),)](x, y)
    return y

def reference(x):
    return x.abs().sin() + (len(x) == 21)

SINE = Substrate(
    name="sine",
    launcher="launch",
    reference="reference",
    dims={"n": Dim()},
    tensors={"x": Tensor(("n",))},
    problems=[Problem("demo/1", "Sine", {"current": Official({"n": 4})})],
)
"""


def recipe(n=35, x="normal", gain="initial", **numbers):
    return {
        "sizes": {"n": n},
        "values": {"x": {"distribution": x, **numbers}, "gain": {"distribution": gain}},
    }


def answer(*written):
    return json.dumps({"inputs": written})


def completion(content, finish_reason="stop", **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    return 200, json.dumps({"choices": [choice]})


class Server(ThreadingHTTPServer):
    """Gives its `replies` in order, and then the last again. To None it stays silent."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.replies, self.requests, self.over = [completion(answer(recipe()))], [], threading.Event()

    @property
    def prompts(self):
        return [body["messages"][0]["content"] for _, _, body in self.requests]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append((self.path, self.headers["Authorization"], body))
        reply = server.replies.pop(0) if len(server.replies) > 1 else server.replies[0]
        if reply is None:
            server.over.wait()
            return
        status, text, *retry_after = reply
        with contextlib.suppress(ConnectionError):
            if status:
                self.send_response(status)
                self.send_header("Location", "/elsewhere")
                for value in retry_after:
                    self.send_header("Retry-After", value)
                self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("KERNELMUT_API_KEY", KEY)
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.over.set()
        server.shutdown()


@pytest.fixture
def kernelmut(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["kernelmut", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    thresholds = gc.get_threshold()
    yield run
    gc.set_threshold(*thresholds)
    gc.unfreeze()


class Demo(Sketch):
    """The fixture's problem, with faults that the official protocol misses and faults that it catches."""

    def __init__(self, missed, caught=12, id="demo/1"):
        super().__init__(id)
        self.tried = []
        for name, total, official in (("missed", missed, "....."), ("caught", caught, "R----")):
            for number in range(total):
                self.add(f"{name}{number}", ".W...", official=official)
        self.add("crashes", ".C...", official=".....")
        self.mutants[1:] = [row._replace(after=f"<{row.edit}>") for row in self.mutants[1:]]

    def ran(self, probes, catches=(), skips=(), invalid=None):
        for probe in probes:
            key = len(self.tried) + self.key
            self.tried.append(ProbeRow(key, self.key, "tried", Origin.SUITE, probe.recipe, 1, False, 1))
            self.results.append(GateRow(key, invalid))
            self.results += [
                CellRow(row.key, key, FORWARD, Memory.ZEROS, 0, Outcome.FINISHED, row.edit in catches)
                for row in self.mutants
                if row.edit not in skips and not invalid
            ]

    def rows(self):
        source, keys = TARGET.source.replace("demo/1", self.id), [row.key for row in self.tried]
        return self.tried + [
            row._replace(source=source, probes=row.probes + keys) if isinstance(row, ProblemRow) else row
            for row in super().rows()
        ]


def edit(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


def answered_by_hand(matrix, path, texts, shown=None):
    def fill_in(data):
        data["model"] = "a-model"
        sheet = data["problems"]["demo/1"]
        sheet["shown"] = shown or sheet["shown"]
        for rung, text in texts.items():
            sheet["rungs"][rung]["answer"] = text

    api.ladder(matrix=matrix, prompts=path, inputs=1)
    edit(path, fill_in)
    return path


def fates(rung):
    return {fate: total for fate, total in rung.recipes.items() if total}


@pytest.mark.parametrize(
    ("written", "fate"),
    [
        ({"sizes": {"n": 3}}, "malformed"),
        (recipe() | {"dtype": "float16"}, "malformed"),
        (recipe(n="2 ** 5"), "malformed"),
        (recipe(n=3.0), "malformed"),
        (recipe(n=True), "malformed"),
        (recipe(scale="1e3"), "malformed"),
        (recipe(mean=1), "malformed"),
        (recipe(x=["normal"]), "malformed"),
        (recipe() | {"sizes": {"rows": 3}}, "illegal"),
        (recipe() | {"values": {"x": {"distribution": "normal"}}}, "illegal"),
        (recipe(n=0), "illegal"),
        (recipe(x="initial"), "illegal"),
        (recipe(x="nan-injected"), "illegal"),
        (recipe(x="adversarial"), "illegal"),
        (recipe(scale=float("nan")), "illegal"),
        (recipe(offset=-(10**400)), "illegal"),
        (recipe(n=1025), "too-large"),
        (recipe(n=10**400), "too-large"),
    ],
)
def test_a_bad_recipe_costs_only_its_own_place(written, fate):
    bad, good = answered_probes(TARGET, answer(written, recipe(n=1024, scale=3, offset=-1)), 2, seed=0)
    assert bad.fate == fate
    assert (good.sizes, good.values) == (
        {"n": 1024},
        {"x": Values("normal", 3, -1), "gain": Values("initial")},
    )


def test_small_inputs_with_a_large_output_are_too_large():
    [matmul] = resolve(["L1/2"])
    values = {name: {"distribution": "normal"} for name in matmul.substrate.tensors}
    text = answer(*({"sizes": {"m": m, "k": 1, "n": 4096}, "values": values} for m in (1024, 1025)))
    fits, too_large = answered_probes(matmul, text, 2, seed=0)
    assert isinstance(fits, Probe)
    assert too_large.fate == "too-large"


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        (
            f"A draft: {answer(recipe(1))} [{{oops\n```json\n{answer(recipe(2), recipe(3))}\n```\nDone.",
            [2, 3],
        ),
        (json.dumps([recipe(1), recipe(2), recipe(3)]), [1, 2]),
        (answer(recipe(1)), [1, None]),
        (answer(recipe(1), recipe(2))[:-9], [None, None]),
        ("x = torch.randn(35)", [None, None]),
        ('[{"a":' * 50_000, [None, None]),
        (f'[{{"a": {"9" * 5000}}}]', [None, None]),
    ],
    ids=["prose", "more", "fewer", "cut short", "code", "deep", "long number"],
)
def test_every_answer_gives_the_same_number_of_inputs(text, sizes):
    found = answered_probes(TARGET, text, 2, seed=0)
    assert [each.sizes["n"] if isinstance(each, Probe) else None for each in found] == sizes
    assert all(each.fate == "malformed" for each in found if isinstance(each, UnusableRecipe))


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", *DISTRIBUTIONS]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["n", "x"]), inner),
    max_leaves=3,
)


@settings(max_examples=150, deadline=None, database=None)
@given(st.just(35) | ANY_JSON, st.just("ties") | ANY_JSON, st.just(2) | ANY_JSON)
def test_whatever_a_model_writes_is_discarded_or_a_legal_probe(n, distribution, scale):
    [found] = answered_probes(TARGET, answer(recipe(n, distribution, scale=scale)), 1, seed=0)
    if isinstance(found, Probe):
        require_legal(TARGET, found)
        assert probe_from_recipe(found.recipe) == found
    else:
        assert found.fate in ("malformed", "illegal", "too-large")


def test_random_inputs_keep_to_the_limits_that_a_model_has():
    assert recipes.DISTRIBUTIONS.keys() <= set(DISTRIBUTIONS) - set(NON_FINITE_DISTRIBUTIONS)
    for target in bundled_targets():
        probes = random_probes(target, 20, seed=1)
        assert probes == random_probes(target, 20, seed=1) != random_probes(target, 20, seed=2)
        offered = recipes.offered_distributions(target)
        written = [
            {"sizes": p.sizes, "values": {name: vars(p.values[name]) for name in offered}} for p in probes
        ]
        assert answered_probes(target, answer(*written), 20, seed=1) == probes


@pytest.mark.parametrize(
    ("rule", "told"),
    [
        ("multiple_of=12", "- n: 12 to 1032, a multiple of 12"),
        ("power_of_two=True", "- n: 1 to 1024, a power of two"),
        ("maximum=32", "- n: 1 to 32"),
    ],
)
def test_every_rung_keeps_to_the_sizes_that_a_schema_allows(tmp_path, rule, told):
    (tmp_path / "k.py").write_text(
        FIXTURE.read_text().replace("independent=True", rule).replace('{"n": 64}', '{"n": 32}')
    )
    [target] = resolve([str(tmp_path / "k.py")])
    assert told in prompts_for(target, 1, [])["R1"].splitlines()
    for probe in random_probes(target, 20, seed=1):
        require_legal(target, probe)
    [found] = answered_probes(target, answer(recipe(35)), 1, seed=0)
    assert isinstance(found, UnusableRecipe)


@pytest.mark.parametrize(
    ("missed", "caught", "left_out", "shown"),
    [(1, 12, 0, 10), (5, 12, 2, 10), (30, 12, 10, 10), (3, 2, 1, 3)],
)
def test_r3_shows_ten_faults_and_at_most_half_of_the_misses(tmp_path, missed, caught, left_out, shown):
    result = api.ladder(matrix=store(tmp_path / "m", Demo(missed, caught)), prompts=tmp_path / "p.json")
    assert (result.missed, result.left_out) == (missed, left_out)
    assert [(rung.scored, rung.not_run) for rung in result.rungs] == [(0, missed - left_out)] * 4

    sheet = json.loads((tmp_path / "p.json").read_text())["problems"]["demo/1"]
    generic, families, mutants = (sheet["rungs"][rung]["prompt"] for rung in ("R1", "R2", "R3"))
    assert len(sheet["shown"]) == mutants.count("\n+ <") == shown
    assert all(f"+ <{name.partition(':')[2]}>" in mutants for name in sheet["shown"])
    assert "tl.maximum(x, 0.0)" in generic
    assert "boundary" not in generic and "boundary" in families and "+ <" not in families
    assert set(generic.splitlines()) < set(families.splitlines()) < set(mutants.splitlines())


def test_the_seed_chooses_the_mutants_shown(tmp_path):
    def shown(seed, name):
        api.ladder(matrix=tmp_path / "m", prompts=tmp_path / name, seed=seed)
        return set(json.loads((tmp_path / name).read_text())["problems"]["demo/1"]["shown"])

    store(tmp_path / "m", Demo(30))
    assert shown(1, "a.json") == shown(1, "b.json") != shown(2, "c.json")


def test_every_rung_is_scored_on_the_same_faults(tmp_path):
    texts = {"R1": "I cannot help.", "R2": answer(recipe(2)), "R3": answer(recipe(3))}
    demo, unanswered = Demo(6), Demo(1, id="demo/2")
    demo.ran(random_probes(TARGET, 1, 0), catches=["missed0", "missed1", "missed5", "caught0"])
    demo.ran(answered_probes(TARGET, texts["R2"], 1, 0), invalid="ill-conditioned")
    demo.ran(answered_probes(TARGET, texts["R3"], 1, 0), ["missed1", "missed2", "missed3"], skips=["missed5"])
    matrix = store(tmp_path / "m", demo, unanswered)
    saved = answered_by_hand(matrix, tmp_path / "a.json", texts, shown=["demo/1:missed0"])
    before = contents(tmp_path)

    result = api.ladder(matrix=matrix, answers=saved)
    assert (result.model, result.missed, result.left_out, result.unanswered) == ("a-model", 7, 1, ["demo/2"])
    assert [(rung.scored, rung.not_run) for rung in result.rungs] == [(4, 2)] * 4
    assert [rung.detected for rung in result.rungs] == [1, 0, 0, 3]
    assert all(rung.interval[0] <= rung.detection <= rung.interval[1] for rung in result.rungs)
    assert list(map(fates, result.rungs)) == [{"used": 1}, {"malformed": 1}, {"refused": 1}, {"used": 1}]
    assert result.changed_prompts == ["demo/1 R3"]
    assert contents(tmp_path) == before


def test_answers_stay_usable_when_the_matrix_gains_faults(tmp_path, server):
    asking = {"answers": tmp_path / "a.json", "endpoint": server.url, "model": "a-model"}
    first = api.ladder(matrix=store(tmp_path / "before", Demo(4)), **asking)
    saved = asking["answers"].read_bytes()
    later = api.ladder(matrix=store(tmp_path / "after", Demo(40)), **asking)
    assert (first.left_out, later.left_out, later.rungs[0].not_run) == (2, 2, 38)
    assert (later.changed_prompts, len(server.requests), asking["answers"].read_bytes()) == ([], 3, saved)


def test_a_second_run_cannot_overwrite_the_answers_that_one_is_adding_to(tmp_path, server):
    matrix, answers = store(tmp_path / "m", Demo(4)), tmp_path / "a.json"
    with sole_writer_of(answers), pytest.raises(InputError, match="another run is writing"):
        api.ladder(matrix=matrix, answers=answers, endpoint=server.url, model="a-model")
    assert not server.requests and not answers.exists()


def test_mutants_that_are_gone_are_replaced_until_r3_has_answered(tmp_path, server):
    matrix = store(tmp_path / "m", Demo(4))
    saved = answered_by_hand(matrix, tmp_path / "a.json", {"R1": "text"}, shown=["demo/1:gone"])
    api.ladder(matrix=matrix, answers=saved, endpoint=server.url, model="a-model")
    assert [prompt.count("\n+ <") for prompt in server.prompts] == [0, 10]


def test_the_endpoint_gets_the_prompts_and_the_key_goes_nowhere_else(tmp_path, server, kernelmut):
    store(tmp_path / "m", Demo(4))
    server.replies = [completion(f"Your key is {KEY}"), completion(None, refusal="No."), *server.replies]
    asking = ["--endpoint", server.url, "--model", "a-model", "--answers", "a.json", "--structured"]
    settings = ["--param", "temperature=0.5", "--param", "effort=low", "--inputs", 1]
    code, out, err = kernelmut("ladder", "--matrix", "m", *asking, *settings, "--json")
    assert code == 0, err
    assert [rung["recipes"]["malformed"] for rung in json.loads(out)["rungs"]] == [0, 1, 1, 0]
    for path, authorisation, body in server.requests:
        assert (path, authorisation) == ("/v1/chat/completions", f"Bearer {KEY}")
        assert (body["model"], body["temperature"], body["effort"]) == ("a-model", 0.5, "low")
        assert body["response_format"]["json_schema"]["schema"]["properties"]["inputs"]["maxItems"] == 1

    text = Path("a.json").read_text()
    saved = json.loads(text)["problems"]["demo/1"]["rungs"].values()
    assert [each["prompt"] for each in saved] == server.prompts
    assert [each["answer"] for each in saved] == ["Your key is [key]", "No.", answer(recipe())]
    assert all(each["request"]["temperature"] == 0.5 for each in saved)
    assert KEY not in text + out + err and server.url not in text

    code, out, _ = kernelmut("ladder", "--matrix", "m", "--answers", "a.json")
    assert code == 0 and "R1 to R3 by a-model" in out and "name targets" in out
    assert "The scored faults are in" not in out


@pytest.mark.parametrize(
    ("reply", "error", "message"),
    [
        (
            (401, f'{{"error": "bad key {KEY}"}}'),
            InputError,
            r"HTTP 401; .*KERNELMUT_API_KEY.*bad key \[key\]",
        ),
        ((404, "no such model"), InputError, "HTTP 404.*no such model"),
        ((302, ""), InputError, "redirects are not followed"),
        ((429, "slow down"), IncompleteError, "HTTP 429.*slow down"),
        ((503, "loading"), IncompleteError, "HTTP 503"),
        ((429, "later", "9999"), IncompleteError, "HTTP 429; it asks for a wait of 9999 s"),
        ((429, "later", "soon"), IncompleteError, r"HTTP 429\)"),
        ((401, "no", "0"), InputError, "HTTP 401"),
        ((200, '{"error": {"message": "no provider"}}'), IncompleteError, "failed while.*no provider"),
        (
            (200, '{"choices": [{"message": {"content": "{"}, "error": {"code": 502}}]}'),
            IncompleteError,
            "502",
        ),
        (completion("half an ans", "error"), IncompleteError, "failed while answering"),
        (completion("", "abort"), IncompleteError, "failed while answering"),
        (completion(None, None), IncompleteError, "failed while answering"),
        (completion([{"type": "text", "text": 1}]), InputError, "did not send a chat completion"),
        ((200, "<html>\nWelcome"), InputError, "did not send a chat completion: <html> Welcome"),
        ((200, '{"choices": []}'), InputError, "did not send a chat completion"),
        (completion({"text": 1}), InputError, "did not send a chat completion"),
        ((200, " " * 2**23), InputError, "more than 4 MiB"),
        ((0, "not HTTP\r\n"), IncompleteError, "no answer from"),
        ((0, ""), IncompleteError, "no answer from"),
        ((0, "HTTP/1.0 200 OK\r\nContent-Length: 99\r\n\r\n{"), IncompleteError, "no answer from"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_failure_is_named_and_a_rerun_resumes(tmp_path, server, reply, error, message):
    matrix = store(tmp_path / "m", Demo(4))
    asking = {"answers": tmp_path / "a.json", "endpoint": server.url, "model": "a-model"}
    server.replies = [completion("first"), reply, completion("later")]
    with pytest.raises(error, match=f"demo/1 R2: .*{message}") as raised:
        api.ladder(matrix=matrix, **asking)
    assert KEY not in str(raised.value) and "\n" not in str(raised.value)
    assert len(server.requests) == 2

    api.ladder(matrix=matrix, **asking)
    saved = json.loads(asking["answers"].read_text())["problems"]["demo/1"]["rungs"].values()
    assert [each["answer"] for each in saved] == ["first", "later", "later"]
    assert len(server.requests) == 4


def asked(tmp_path, server):
    """The answers that are saved once the server has been asked for all."""
    saved, matrix = tmp_path / "a.json", tmp_path / "m"
    matrix = matrix if matrix.exists() else store(matrix, Demo(4))
    api.ladder(matrix=matrix, answers=saved, endpoint=server.url, model="a-model")
    return [each["answer"] for each in json.loads(saved.read_text())["problems"]["demo/1"]["rungs"].values()]


def test_content_in_parts_is_joined_and_an_answer_cut_at_its_length_counts(tmp_path, server):
    reasoning = {"type": "thinking", "thinking": [{"type": "text", "text": "[{}]"}]}
    parts = [reasoning, {"type": "text", "text": "one "}, {"type": "text", "text": "two"}]
    declined = [{"type": "refusal", "refusal": "No."}]
    server.replies = [completion(parts), completion(declined), completion(None, "length")]
    assert asked(tmp_path, server) == ["one two", "No.", ""]


def test_a_busy_server_is_asked_again_when_it_says_but_not_for_ever(tmp_path, server, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    monkeypatch.setattr(time, "time", lambda: 1e9)
    server.replies = [(429, "", "7"), (503, "", formatdate(1e9 + 60, usegmt=True)), completion("at last")]
    assert asked(tmp_path, server) == ["at last"] * 3
    assert waits == [7, 60]

    (tmp_path / "a.json").unlink()
    server.replies, server.requests = [(429, "", "1")], []
    with pytest.raises(IncompleteError, match="HTTP 429"):
        asked(tmp_path, server)
    assert len(server.requests) == 6


def test_a_saved_failure_of_the_server_is_not_scored_and_is_asked_again(tmp_path, server):
    asked(tmp_path, server)
    data = json.loads((tmp_path / "a.json").read_text())
    data["problems"]["demo/1"]["rungs"]["R2"] |= {"answer": "", "finish_reason": "error"}
    (tmp_path / "a.json").write_text(json.dumps(data))
    scored = api.ladder(matrix=tmp_path / "m", answers=tmp_path / "a.json")
    assert [rung.name for rung in scored.rungs if any(rung.recipes.values())] == ["R0", "R1", "R3"]
    server.replies = [completion("again")]
    assert asked(tmp_path, server) == [answer(recipe()), "again", answer(recipe())]


def test_a_silent_or_absent_server_and_the_time_limit(tmp_path, server):
    asking = {"matrix": store(tmp_path / "m", Demo(4)), "answers": tmp_path / "a.json", "model": "a-model"}
    with pytest.raises(IncompleteError, match="the time limit was reached"):
        api.ladder(endpoint=server.url, time_limit=0, **asking)
    assert not server.requests
    server.replies = [None]
    with pytest.raises(IncompleteError, match=r"gave no answer within 0\.05 s"):
        api.ladder(endpoint=server.url, timeout=0.05, **asking)
    with socket.socket() as deaf, pytest.raises(IncompleteError, match=r"no answer from .*refused"):
        deaf.bind(("127.0.0.1", 0))
        api.ladder(endpoint=f"http://127.0.0.1:{deaf.getsockname()[1]}/v1", **asking)


def test_only_its_own_variable_gives_the_key(tmp_path, server, monkeypatch):
    asking = {"answers": tmp_path / "a.json", "endpoint": server.url, "model": "a-model"}
    matrix = store(tmp_path / "m", Demo(4))
    monkeypatch.setenv("KERNELMUT_API_KEY", f"{KEY}\n{KEY}")
    with pytest.raises(InputError, match=r"^KERNELMUT_API_KEY holds characters that no key has$"):
        api.ladder(matrix=matrix, **asking)
    monkeypatch.delenv("KERNELMUT_API_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    api.ladder(matrix=matrix, **asking)
    assert [authorisation for _, authorisation, _ in server.requests] == [None] * 3


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--model x", "need an endpoint"),
        ("--endpoint http://HOST/v1 --answers new.json", "needs the name of a model"),
        ("--endpoint http://HOST/v1 --model x", "a file to keep its answers in"),
        ("--endpoint HOST --model x --answers new.json", "the base URL of an API"),
        ("--endpoint http://me:secret@HOST/v1 --model x --answers new.json", "holds no credentials"),
        ("--endpoint http://HOST/v1 --model x --answers new.json --param top", "KEY=VALUE"),
        ("--endpoint http://HOST/v1 --model x --answers new.json --param stream=true", "'stream' is not"),
        ("--endpoint http://HOST/v1 --model x --answers new.json --timeout 0", "timeout must be above 0"),
        ("--endpoint http://HOST/v1 --model x --answers a.json", "made with model a-model, not x"),
        ("--endpoint http://HOST/v1 --model x --answers m/matrix.json", "or is not a usable file of answers"),
        ("--endpoint http://HOST/v1 --model x --answers a.json/b.json", "cannot write"),
        ("--answers a.json --inputs 2", "made with inputs 1, not 2"),
        ("--answers a.json --seed 3", "made with seed 0, not 3"),
        ("--answers new.json", "cannot read new.json"),
        ("--prompts a.json", "a.json exists"),
        ("--prompts new.json --answers a.json", "instead of"),
        ("--prompts new.json --baseline kernelbench-v0", "nothing to ask"),
        ("--inputs 0", "from 1 to 100 inputs"),
        ("--problem demo/2", "unknown problem"),
    ],
)
def test_bad_usage_asks_nothing_and_changes_nothing(tmp_path, server, kernelmut, command, message):
    answered_by_hand(store(tmp_path / "m", Demo(4)), tmp_path / "a.json", {"R1": "text"})
    before = contents(tmp_path)
    words = command.replace("HOST", f"127.0.0.1:{server.server_port}").split()
    code, out, err = kernelmut("ladder", "--matrix", "m", *words)
    [line] = err.splitlines()
    assert (code, out) == (2, "") and message in line and "secret" not in line
    assert contents(tmp_path) == before and not server.requests


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.update(format_version=2), "newer than this kernelmut reads"),
        (lambda data: data.update(model=None), "must name the model"),
        (lambda data: data.update(inputs=10**9), "'inputs' must be less than"),
        (lambda data: data["problems"]["demo/1"].pop("shown"), "lacks .*shown"),
        (lambda data: data["problems"]["demo/1"]["rungs"].update(R4={"prompt": ""}), "'R4' is not one of"),
        (lambda data: data["problems"]["demo/1"]["rungs"]["R1"].pop("prompt"), "lacks .*R1.prompt"),
        (
            lambda data: data["problems"]["demo/1"]["rungs"]["R1"].update(answer={}),
            "answer' must be a valid string",
        ),
    ],
)
def test_a_damaged_file_of_answers(tmp_path, change, message):
    matrix = store(tmp_path / "m", Demo(4))
    edit(answered_by_hand(matrix, tmp_path / "a.json", {"R1": "text"}), change)
    with pytest.raises(InputError, match=message):
        api.ladder(matrix=matrix, answers=tmp_path / "a.json")


@pytest.fixture
def quick_runs(device, monkeypatch):
    """Every stage of every run shares one executor, and only two rules' mutants are compiled."""
    few = MutantSelection(rules=["drop-abs", "half-load"])
    monkeypatch.setattr(
        "kernelmut.workflows.census.run.make_mutants", lambda targets, _: make_mutants(targets, few)
    )
    with Executor(device) as executor:
        for module in ("workflows.census.run", "workflows.ladder.run"):
            monkeypatch.setattr(f"kernelmut.{module}.Executor", lambda *_: contextlib.nullcontext(executor))
        yield


def test_a_run_keeps_its_results_when_the_original_fails_on_a_recipe(server, kernelmut, quick_runs):
    def x(n, distribution="normal", scale=1):
        return {"sizes": {"n": n}, "values": {"x": {"distribution": distribution, "scale": scale}}}

    Path("k.py").write_text(FLAWED_KERNEL)
    Answers(None, 3, 0, {"demo/1": ProblemAnswers(shown=[], rungs={})}).save(Path("a.json"))
    server.replies = [
        completion(answer(x(5, "uniform"), x(20), x(5, scale=1e9))),
        completion(answer(x(21), x(5, "uniform", scale=-1), x(10**6))),
        completion("I cannot help."),
    ]
    command = ["ladder", "k.py", "--answers", "a.json", "--endpoint", server.url, "--model", "a-model"]
    code, out, err = kernelmut(*command)
    assert code == 3 and "kernelmut: demo/1: " in err, err
    assert "The unmutated demo/1 fails on R2's input 1 (n=21" in out

    # The official inputs are positive, so they miss the loss of `abs`. Their tolerance hides an fp16 load.
    result = api.ladder(matrix=".kernelmut", answers="a.json")
    assert [(rung.scored, rung.not_run, rung.false_rejections) for rung in result.rungs] == [(2, 0, 0)] * 4
    _, positive, negative, mute = result.rungs
    assert (positive.detected, negative.detected, mute.detected) == (1, 2, 0)
    assert fates(positive) == {"used": 1, "original-fails": 1, "refused": 1}
    assert fates(negative) == {"used": 1, "original-fails": 1, "too-large": 1}
    assert "AssertionError" in positive.discarded[0].reason
    assert "against fp64" in negative.discarded[0].reason

    # A later run would give the problem up if either probe had joined it.
    again = api.ladder("k.py", matrix=".kernelmut", answers="a.json")
    assert (again.run.cells, again.run.baseline_failures, again.matrix.original_bugs) == (0, {}, {})
    assert again.rungs == result.rungs

    code, out, _ = kernelmut("ladder", "k.py", "--seed", 1, "--time-limit", 0, "--json")
    assert code == 4
    assert [(rung["scored"], rung["not_run"]) for rung in json.loads(out)["rungs"]] == [(0, 1)] * 4


def test_the_report_names_the_few_problems_that_the_shipped_rates_rest_on(kernelmut):
    code, out, _ = kernelmut("ladder")
    assert code == 0 and "The scored faults are in 3 problems: L1/1, L1/23, L1/40" in out


def test_a_prompt_says_how_masks_and_structured_tensors_are_drawn_and_gives_every_extent():
    prompts = {target.id: prompts_for(target, 1, [])["R1"] for target in resolve(["L1/93", "L1/14", "L1/35"])}
    assert "- mask: shape [rows, cols], random booleans" in prompts["L1/93"]
    assert "- a: shape [n, n], then set to zero below the diagonal" in prompts["L1/14"]
    assert "- weight: shape [8*group_channels], a weight" in prompts["L1/35"]


def test_the_shipped_answers_are_to_the_present_prompts_and_read_without_torch():
    [path] = (ROOT / "benchmarks" / "ladder").glob("*.json")
    saved = json.loads(path.read_text())
    script = f"""
import sys
from kernelmut import api
result = api.ladder(answers={str(path)!r}, problems={list(saved["problems"])})
assert (result.model, result.unanswered) == ({saved["model"]!r}, []), result.unanswered
assert not result.changed_prompts, result.changed_prompts
assert not {{"torch", "triton"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.skipif(
    not os.environ.get("KERNELMUT_TEST_ENDPOINT"), reason="KERNELMUT_TEST_ENDPOINT is not set"
)
def test_a_real_server(tmp_path):
    asking = {
        "matrix": store(tmp_path / "m", Demo(4)),
        "endpoint": os.environ["KERNELMUT_TEST_ENDPOINT"],
        "model": os.environ.get("KERNELMUT_TEST_MODEL", "test"),
        "inputs": 1,
    }
    greedy = {"temperature": 0, "max_tokens": 300}
    held = api.ladder(answers=tmp_path / "held.json", structured=True, parameters=greedy, **asking)
    assert [sum(rung.recipes.values()) for rung in held.rungs] == [1] * 4
    assert not any(rung.recipes["malformed"] for rung in held.rungs)

    cut = api.ladder(answers=tmp_path / "cut.json", parameters=greedy | {"max_tokens": 4}, **asking)
    assert list(map(fates, cut.rungs[1:])) == [{"malformed": 1}] * 3
    saved = json.loads((tmp_path / "cut.json").read_text())["problems"]["demo/1"]["rungs"].values()
    assert [each["finish_reason"] for each in saved] == ["length"] * 3

    with pytest.raises(InputError, match="refused the request"):
        api.ladder(answers=tmp_path / "refused.json", parameters={"response_format": {"type": "?"}}, **asking)
