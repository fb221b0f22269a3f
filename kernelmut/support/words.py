"""Format numbers and lists for messages, terminal output and reports."""

from collections.abc import Sequence


def percent(share: float | None) -> str:
    """A share as a percentage with one decimal, or `-` for None."""
    return "-" if share is None else f"{share:.1%}"


def percent_range(shares: tuple[float, float] | None) -> str:
    """Two shares as a range such as `83-93%`, or `-` for None."""
    return f"{100 * shares[0]:.0f}-{shares[1]:.0%}" if shares else "-"


def wide_bounds(bounds: tuple[float, float] | None) -> str | None:
    """A detection rate's bounds as a range, or None if they are under one percentage point apart."""
    return percent_range(bounds) if bounds and bounds[1] - bounds[0] >= 0.01 else None


def some_of(names: Sequence[str], most: int = 4) -> str:
    """The first few names, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def count(number: int, noun: str) -> str:
    """A number with its noun, such as `1 fault` or `2 faults`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def number(value: float | None) -> str:
    """A number with two significant digits, or `-` for None."""
    return "-" if value is None else f"{value:.2g}"
