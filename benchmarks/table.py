"""Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print each row as it arrives, so that a slow benchmark shows progress."""
    print("| " + " | ".join(header) + " |")
    print("|" + "---|" * len(header), flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def format_duration(seconds: float) -> str:
    """Format `seconds` with a unit, for a column whose figures run from milliseconds to minutes."""
    return f"{1e3 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def format_size(size: Mapping[str, int]) -> str:
    """Format a workload's size, such as "bars 2,500, sets 24"."""
    return ", ".join(f"{name} {count:,}" for name, count in size.items())
