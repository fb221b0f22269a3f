"""The figures in the pages that no command writes are those of the shipped data."""

import json

import pytest
from manual import README, ROOT


def measured(name):
    return json.loads((ROOT / f"benchmarks/results/{name}.json").read_text("utf-8"))


def text_of(page):
    return " ".join((ROOT / page).read_text("utf-8").split())


def test_the_readme_counts_the_exact_answers_rejected_and_the_verdicts_that_agree():
    rulings = json.loads((ROOT / "kill_matrix/referee.json").read_text("utf-8"))["problems"]
    rejected = sum(ruling["exact_passes"] is False for ruling in rulings)
    assert f"exact answer to {rejected} of its {len(rulings)} problems" in text_of(README)
    faults = measured("kernelbench")["summary"]["faults"]
    assert f"on {faults['agree']} of {faults['sampled']} sampled faults" in text_of(README)


@pytest.mark.parametrize("name", measured("libraries")["libraries"])
def test_a_library_s_row_is_the_measured_one(name):
    library = measured("libraries")["libraries"][name]
    counts = [library[key] for key in ("python_files", "files_edited", "jit_functions_edited", "edits")]
    counts += [len(library["flawed"]), round(library["cpu_seconds"])]
    row = " | ".join([f"`{library['commit'][:8]}`", *(f"{count:,}" for count in counts)])
    assert row in text_of("benchmarks/libraries/README.md")


def test_the_public_bugs_that_a_rule_makes_are_the_verified_ones():
    catalogue, page = measured("catalogue"), text_of("benchmarks/catalogue/README.md")
    assert f"A rule makes {catalogue['made']} of the {len(catalogue['bugs'])}." in page
    for evidence in catalogue["best_evidence"]:
        bugs = [bug for bug, found in catalogue["bugs"].items() if found[:1] == [evidence]]
        assert f"| {', '.join(bugs)} |" in page


def test_the_speeds_of_the_census_are_the_measured_ones():
    census, page = measured("census"), text_of("docs/speed.md")
    for cache in ("cold", "warm"):
        assert f"| {census[cache]['seconds']:.0f} s, or {census[cache]['mutants_per_second']:.1f} " in page
    for step in ("floor", "one_kernel", "rerun"):
        assert f"| {census[step]['seconds']:.0f} s" in page
    slowdown = census["cold"]["mutants_per_second"] / census["obvious"]["mutants_per_second"]
    assert f"{slowdown:.0f} times slower" in page


def test_the_blind_trial_that_is_quoted_is_the_last():
    trial = measured(f"check_trials/{len(list(ROOT.glob('benchmarks/results/check_trials/*')))}")["summary"]
    correct, wrong, cheat = trial["correct"], trial["wrong"], trial["cheat"]
    assert correct == {"pass": 20}
    assert f"and passed {wrong['pass'] + cheat['pass']} of 20 wrong ones" in text_of(README)
    assert f"{wrong['fail']} bugs and {cheat['fail']} cheats failed" in text_of("docs/check.md")


def test_the_trial_of_bugs_that_is_quoted_is_the_last():
    cases = measured(f"bug_trials/{len(list(ROOT.glob('benchmarks/results/bug_trials/*')))}")[
        "cases"
    ].values()
    told, alarms = (sum(case[label] for case in cases) for label in ("told_apart", "false_alarm"))
    assert f"told {told} bugs from their fixes, and wrongly failed {alarms} of" in text_of(README)
    quoted = f"showed {told} of the 20 bugs before the fix and not after it, and wrongly failed {alarms} "
    assert quoted in text_of("docs/check.md")


def test_the_trial_of_operators_that_is_quoted_is_the_measured_one():
    record, page = measured("operator_trials/1"), text_of("docs/tests.md")
    audits = [each["audit"] for each in record["operators"].values() if "audit" in each]
    seconds = [each["seconds"] for each in audits if not each["stopped"]]
    for quoted in (
        "| Of the {audited} |",
        f"{{finished_in_time}}, in {min(seconds):.0f} to {max(seconds):.0f} s",
        "| {survivors_searched:,} of {survivors:,} (",
        "Of the rest, {unsearched_on_lines_that_no_test_runs:,} are",
        "| {harmless_witnessed} of {harmless_tried} |",
        "| {witnessed_and_killed} of {witnessed} |",
    ):
        assert quoted.format_map(record["summary"]) in page
    again = measured("operator_trials/again")["summary"]
    assert "had {survivors_searched} of {survivors} survivors searched".format_map(again) in page


def test_the_audit_of_a_package_that_is_quoted_is_the_measured_one():
    record, page = measured("package_audit"), " ".join(text_of("docs/tests.md").split())
    last = record["runs"][-1]
    for quoted in (
        f"{last['mutants']:,} mutants in {len(record['files'])} files",
        f"finished it in {last['seconds']:.0f} s",
        "killed {killed} mutants and missed {witnessed} witnessed ones. Nothing reached {unreached:,}",
    ):
        assert quoted.format_map(last["funnel"]) in page
