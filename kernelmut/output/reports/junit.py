"""Render a report as JUnit XML in Ant's schema: a suite for each check, and a test for each judged fault.

That schema has no skipped tests. Faults that were not run, and survivors that are already in the baseline,
must not count as passes. So they get no test case, and are listed in the suite's `system-out`.
"""

from datetime import UTC, datetime
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from kernelmut.output.reports.record import SIGNATURE, CheckerResult, Report
from kernelmut.output.reports.wording import details, explained, legible, place, score_in_words


def to_junit(report: Report) -> str:
    """Render a report as JUnit XML."""
    root = Element("testsuites")
    root.extend(_suite(report, tally, number) for number, tally in enumerate(report.protocols))
    ElementTree.indent(root)
    body = ElementTree.tostring(root, encoding="unicode")
    return legible(f'<?xml version="1.0" encoding="UTF-8"?>\n<!-- {SIGNATURE} -->\n{body}\n')


def _suite(report: Report, tally: CheckerResult, number: int) -> Element:
    failing = [survivor for survivor in tally.misses if survivor.new is not False]
    known = [survivor.id for survivor in tally.misses if survivor.new is False]
    suite = Element(
        "testsuite",
        name=tally.name,
        package="kernelmut",
        id=str(number),
        timestamp=f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S}",
        hostname="localhost",  # What the schema asks for where the host is not known.
        tests=str(len(tally.caught) + len(failing)),
        failures=str(len(failing)),
        errors="0",
        time="0",
    )
    properties = SubElement(suite, "properties")
    for name, value in {
        "device": report.device,
        "not_run": tally.not_run,
        "known_survivors": len(known),
    }.items():
        SubElement(properties, "property", name=name, value=str(value))
    for survivor in failing:
        case = SubElement(suite, "testcase", name=survivor.id, classname=tally.name, time="0")
        message = f"{survivor.rule} at {place(survivor)} survives. {explained(survivor.cause)}"
        failure = SubElement(case, "failure", type=survivor.family, message=message)
        failure.text = details({tally.name: survivor})
    for name in tally.caught:
        SubElement(suite, "testcase", name=name, classname=tally.name, time="0")
    lines = [score_in_words(tally), f"Measured on {report.device}", *report.notes, *tally.notes]
    unsearched = {each.id: each for each in tally.unsearched_survivors}
    lines += [f"Known survivor: {name}" for name in known]
    lines += [f"Unsearched survivor: {each.id}, {each.rule} at {place(each)}" for each in unsearched.values()]
    lines += [f"Not run: {name}" for name in tally.unjudged if name not in unsearched]
    SubElement(suite, "system-out").text = "\n".join(lines)
    SubElement(suite, "system-err")
    return suite
