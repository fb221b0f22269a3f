"""The HTML report, opened as a file in headless Chromium."""

import pytest
from matrices import ENVIRONMENT, LOOSE, OFFICIAL, store, typical
from reporting import MARKUP, SOURCE, Sourced, assorted, awkward, require, suite_audit
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from benchmarks.browser import chromium, find_browser, open_report, resize
from kernelmut import api
from kernelmut.cli.views.league import league_cells
from kernelmut.spec.protocols.protocol_file import built_in

pytestmark = pytest.mark.slow


class Page:
    def __init__(self, browser):
        self.browser = browser

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        """Of what can be seen."""
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter((each) => each.checkVisibility()).map((each) => each.innerText ?? each.textContent)"""
        return [" ".join(text.split()) for text in self.browser.execute_script(script, selector)]

    def awaited(self, selector):
        return WebDriverWait(self.browser, 30, 0.05).until(lambda _: self.texts(selector))

    def press(self, *keys):
        ActionChains(self.browser, duration=0).send_keys(*keys).perform()

    def tab_to(self, selector):
        for _ in range(40):
            self.press(Keys.TAB)
            if self.browser.execute_script("return document.activeElement.matches(arguments[0])", selector):
                return
        pytest.fail(f"Tab never reaches {selector}")


@pytest.fixture(scope="module")
def browser():
    require(find_browser(), "Chromium with chromedriver")
    with chromium() as started:
        yield started


@pytest.fixture
def opened(browser):
    def of(path):
        open_report(browser, path)
        return Page(browser)

    yield of
    # An error of the script, a request, or anything that the security policy had to stop.
    assert browser.get_log("browser") == []


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    checks = [OFFICIAL, LOOSE, "schema-fuzz"]
    api.report(folder / "old.json", matrix=store(folder / "old", typical()), protocols=checks)
    matrix = store(folder / "m", assorted(), assorted(id="L1/2", file="other.py", scaled=True))
    api.report(folder / "r.html", matrix=matrix, protocols=checks, baseline=folder / "old.json")
    return folder / "r.html"


@pytest.fixture
def page(opened, written):
    return opened(written)


def test_it_shows_every_section_with_the_matrixs_numbers(page, written):
    [score] = api.audit(OFFICIAL, matrix=written.parent / "m").protocols
    interval = f"{100 * score.interval[0]:.0f}-{score.interval[1]:.0%}"
    [summary] = page.texts("#summary")
    for phrase in (
        "Test GPU, torch 2.11.0",
        f"40.0-60.0% 4 of 8 witnessed faults 95% interval {interval}",
        "Not run 2",
    ):
        assert phrase in summary
    assert page.texts("#league tbody tr") == [
        f"{OFFICIAL} scaled 40-60% {interval} 8 2 baseline 0 of 4 - {built_in(OFFICIAL).upstream}",
        f"{LOOSE} scaled 20-40% 7-59% 8 2 -25.0 on 8 0 of 4 - {built_in(LOOSE).upstream}",
        "schema-fuzz - not run 0 10 - 0 of 0 - -",
    ]
    cells = page.texts("#families tbody tr:first-child td")
    assert cells == ["100% of 2", "100% of 2", "none scored", "0% of 2", "none scored", "0% of 2"]
    assert page.texts("#families tbody tr:last-child td")[0] == "not run"
    assert "witnessed An input proves it wrong 10" in page.texts("#funnel tbody tr")
    assert page.texts("#suites tbody tr")[2].startswith("at most 3 6 100.0%")
    charts = page.texts("svg.chart")
    for chart, words in zip(
        charts, ("Tolerance", "As it is", "Held out", "Left after compiling"), strict=True
    ):
        assert words in chart
    page.find("#tolerance summary").click()
    assert "1e-5 75.0% 8 2 2 of 4" in page.texts("#tolerance tbody tr")
    assert page.browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_a_survivor_opens_by_keyboard_to_its_diff_witness_cause_and_replay(page, written):
    page.press("/", "l1/1 ")
    assert page.texts("#matches") == ["2 of 4 survivors"]
    assert page.texts(".marked > summary") == ["7 a + b 1", "20 a * b new 1"]
    page.tab_to(".marked > summary")
    page.press("j", "k", "j", Keys.ENTER)
    witness, cause, replay = page.awaited(".fault dd")
    assert page.texts(".fault pre") == ["- a * b", "+ a / b"]
    assert witness.startswith("n=32; ") and "error against fp64 is 1," in witness
    assert "the tolerance hides it" in cause
    assert replay == f"kernelmut replay L1/1:cc04 --matrix {written.parent / 'm'}Copy"


def test_folded_lines_open(page):
    assert "14 pass" not in page.texts(".line")
    assert page.texts(".fold") == ["6 lines"]
    page.find(".fold > summary").send_keys(Keys.ENTER)
    assert "14 pass" in page.awaited(".fold .line")


def test_filters_narrow_the_survivors(page):
    def shown():
        return page.texts("#matches")[0], page.find("#files").text.split("\n")

    assert shown() == ("4 of 4 survivors", ["demo.py (2)", "other.py (2)"])
    page.find("#only-new").click()
    assert shown() == ("3 of 4 survivors", ["other.py (2)", "demo.py (1)"])
    page.find("#cause").send_keys("tolerance")
    assert shown()[0] == "2 of 4 survivors"
    page.find("#files").send_keys(Keys.ARROW_DOWN)
    assert page.texts("#source h3") == ["other.py"]
    page.find("#family").send_keys("boundary")
    assert (page.texts("#matches"), page.texts("#browser")) == (["0 of 4 survivors"], [])


def test_a_check_is_chosen_by_keyboard_from_the_league_or_the_heat_map(page):
    page.tab_to('#league [data-choose="2"]')
    page.press(Keys.ENTER)
    assert page.texts("h2.name") == ["schema-fuzz"]
    assert "no score" in page.texts("#summary")[0] and "no tolerance" in page.texts("#tolerance")[0]
    page.tab_to(".heat button")
    page.press(Keys.ARROW_DOWN, Keys.ARROW_RIGHT, Keys.ARROW_RIGHT, Keys.ARROW_LEFT, Keys.ENTER)
    assert Select(page.find("#check")).first_selected_option.text == LOOSE
    assert (page.find("#family").get_property("value"), page.texts("#matches")) == (
        "indexing",
        ["2 of 6 survivors"],
    )


def test_it_fits_a_phone_and_a_table_keeps_its_names_in_view(page):
    resize(page.browser, 380, 800)
    overflow, scrolled, left = page.browser.execute_script("""
        const table = document.querySelector("#league .scrolls");
        table.scrollLeft = 1000;
        const name = table.querySelector("tbody th").getBoundingClientRect();
        return [document.documentElement.scrollWidth - innerWidth, table.scrollLeft, name.left]""")
    resize(page.browser, 1200, 900)
    assert overflow <= 0 < min(scrolled, left)


def test_its_league_is_that_of_the_command_and_no_miss_is_rounded_away(opened, tmp_path):
    nearly, rejected = Sourced(file="a/kernel.py"), assorted(id="L1/2", file="b/kernel.py", official="r....")
    for number in range(250):
        nearly.add(f"z{number}", "WWWWW", official="R----" if number else ".....")
    matrix, checks = store(tmp_path / "m", nearly, rejected), ["schema-fuzz", LOOSE, OFFICIAL]
    api.report(tmp_path / "r.html", matrix=matrix, protocols=checks)
    page = opened(tmp_path / "r.html")
    standings = api.league(checks, matrix=matrix).protocols
    assert page.texts("#league tbody th") == [each.name for each in standings] == checks[::-1]
    assert page.texts("#league tbody b") == [league_cells(each)[1] for each in standings[:2]]
    assert page.texts("#families tbody td")[0] == "99% of 250"


def test_files_of_one_name_are_told_apart(opened, tmp_path):
    files = ["ops/a/kernel.py", "ops/b/kernel.py", "ops/b/other.py"]
    matrix = store(tmp_path / "m", *(assorted(id=f"L1/{at}", file=file) for at, file in enumerate(files)))
    api.report(tmp_path / "r.html", matrix=matrix, protocols=OFFICIAL)
    shown = opened(tmp_path / "r.html").find("#files").text.split("\n")
    assert shown == ["a/kernel.py (2)", "b/kernel.py (2)", "other.py (2)"]


def test_text_stays_text(opened, tmp_path):
    matrix = store(tmp_path / "m", awkward(), environment=ENVIRONMENT._replace(device=MARKUP))
    protocol = tmp_path / "<img src=x>.toml"
    protocol.write_text(f"description = '''{MARKUP}'''\nextends = '{OFFICIAL}'\n")
    api.report(tmp_path / "r.html", matrix=matrix, protocols=protocol)
    page = opened(tmp_path / "r.html")
    page.find(".marked > summary").click()
    page.awaited(".fault dd")
    assert page.texts("h2.name") == page.texts("#league tbody th") == ["<img src=x>"]
    for selector in ("#summary strong", "h2.name + p", "#source h3", ".line", ".fault b", ".removed"):
        assert MARKUP in page.texts(selector)[0]
    assert "{{ 7 * 7 }}" in page.texts(".removed")[0]
    assert not {"\x1b", "\u202e"} & set(page.texts(".fault dd")[-1])
    assert page.browser.title == "kernelmut report"
    assert len(page.browser.find_elements(By.CSS_SELECTOR, "img, script")) == 2


def test_an_edit_of_code_that_is_gone_is_still_listed(opened, tmp_path):
    api.report(tmp_path / "r.html", matrix=store(tmp_path / "m", typical()), protocols=OFFICIAL)
    assert opened(tmp_path / "r.html").texts(".marked") == ["Edits of code that this source no longer has 1"]


def test_a_suites_survivors_are_shown_in_the_file_as_it_is_now(opened, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo.py").write_text(f"# A new line\n{SOURCE}")
    suite_audit(tmp_path / "audit", {"a": "killed", "far": "witnessed"})
    api.report("r.html", matrix="audit")
    page = opened(tmp_path / "r.html")
    assert (page.texts("h2"), page.texts(".marked")) == (["pytest", "Survivors"], ["8 a + b 1"])
    page.find(".marked > summary").click()
    assert page.awaited(".fault dd") == [
        "f(x=float32[3]) It differs from the original: by 1.",
        "No test runs its line.",
    ]
