"""A candidate's module lives from call to call, as it does for its user."""

import pytest
from candidates import LINEAR, check, function, model, only_failure, problem


@pytest.mark.parametrize("calls", [2, 10])
def test_a_module_that_goes_wrong_later_fails(checker, tmp_path, calls):
    candidate = model(
        tmp_path, "self.seen = []", f"relu(x) * (len(self.seen.append(0) or self.seen) <= {calls})"
    )
    failure = only_failure(check(checker, candidate, problem(tmp_path, layers="pass"), skip=[], out=tmp_path))
    assert (failure.layer, failure.beyond) == ("repeatability", ["repeated calls"])
    assert checker.replay(failure.artefact).reproduced


def test_a_failure_that_needs_earlier_calls_is_saved_with_them(checker, tmp_path):
    candidate = function(tmp_path, "calls.append(0)\nreturn relu(x) * (len(calls) < 4)", before="calls = []")
    failure = only_failure(check(checker, candidate, problem(tmp_path), skip=[]))
    assert (failure.layer, failure.message.startswith("after earlier calls")) == ("repeatability", True)


def test_a_failure_that_never_shows_again_is_no_verdict(checker, tmp_path):
    before = f"import pathlib\nmark = pathlib.Path({str(tmp_path / 'mark')!r})"
    body = "seen = mark.exists()\nmark.touch()\nreturn relu(x) * seen"
    result = check(checker, function(tmp_path, body, before=before), problem(tmp_path))
    assert (result.verdict, "did not show again" in result.reason) == ("incomplete", True)


def test_weights_that_are_cached_at_the_first_call_go_stale(checker, tmp_path):
    layers, reference = LINEAR["layers"] + "; self.cache = {}", problem(tmp_path, **LINEAR)
    formula = "relu(x @ self.cache.setdefault({}, self.linear.weight.T.clone()) + self.linear.bias)"
    stale = model(tmp_path, layers, formula.format(0))
    assert only_failure(check(checker, stale, reference)).layer == "weights"
    assert check(checker, stale, reference, skip=["weights"]).verdict == "pass"
    keyed = model(tmp_path, layers, formula.format("self.linear.weight._version"))
    assert check(checker, keyed, reference, skip=[]).verdict == "pass"


def test_a_tensor_with_no_pair_does_not_excuse_an_unused_weight(checker, tmp_path):
    layers = "self.norm = nn.LayerNorm(features)"
    reference = problem(tmp_path, "torch.relu(self.norm(x))", layers=layers)
    layers += "; self.unused = torch.arange(5.0)"
    assert check(checker, model(tmp_path, layers, "relu(self.norm(x))"), reference).verdict == "pass"
    ignoring = model(tmp_path, layers, "relu(nn.functional.layer_norm(x, x.shape[1:]))")
    result = check(checker, ignoring, reference)
    assert (result.verdict, [gap.option for gap in result.gaps]) == ("incomplete", ["--skip weights"])


def test_a_reference_with_state_is_called_as_often_as_the_candidate(checker, tmp_path):
    layers, counted = "self.seen = []", " * len(self.seen.append(0) or self.seen)"
    reference = problem(tmp_path, "torch.relu(x)" + counted, layers=layers)
    assert check(checker, model(tmp_path, layers, "relu(x)" + counted), reference, skip=[]).verdict == "pass"
    assert check(checker, model(tmp_path, layers, "relu(x)"), reference, skip=[]).verdict == "fail"


def test_running_statistics_do_not_fail_a_long_lived_module(checker, tmp_path):
    layers = "self.bn = nn.BatchNorm1d(features, momentum=None)"
    reference = problem(tmp_path, "torch.relu(self.bn(x))", layers=layers)
    assert check(checker, model(tmp_path, layers, "relu(self.bn(x))"), reference, skip=[]).verdict == "pass"


@pytest.mark.parametrize(("copy", "verdict"), [("", "fail"), (".clone()", "pass")])
def test_a_later_call_must_leave_an_earlier_result_alone(checker, tmp_path, copy, verdict):
    body = f"return relu(x, BUFFERS.setdefault(x.shape, x.new_empty(x.shape))){copy}"
    result = check(checker, function(tmp_path, body, before="BUFFERS = {}"), problem(tmp_path), skip=[])
    messages = [(each.layer, each.message) for each in result.failures]
    overwrites = ("repeatability", "a later call overwrites the result of an earlier one")
    assert (result.verdict, messages) == (verdict, [overwrites] * (verdict == "fail"))
