"""Numbers and lists as messages, the terminal and reports put them."""

from collections.abc import Sequence


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def percent_range(shares: tuple[float, float] | None) -> str:
    return f"{100 * shares[0]:.0f}-{shares[1]:.0%}" if shares else "-"


def wide_bounds(bounds: tuple[float, float] | None) -> str | None:
    """Where faults with no verdict could move a detection by a point or more."""
    return percent_range(bounds) if bounds and bounds[1] - bounds[0] >= 0.01 else None


def some_of(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2g}"
