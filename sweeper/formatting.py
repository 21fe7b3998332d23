"""Formats counts, dollars, durations and sizes for people to read. Standard library only."""

import time
from collections.abc import Sequence


def count(n: int, noun: str) -> str:
    """Return "1 run" or "1,200 runs"."""
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def direction(goal: str) -> str:
    """Return "lowest" for the goal minimize, and "highest" for maximize."""
    return "lowest" if goal == "minimize" else "highest"


def dollars(usd: float) -> str:
    """Return "$1,234.50", or "$0.0042" for an amount under ten cents."""
    return f"${usd:.4f}" if 0 < usd < 0.1 else f"${usd:,.2f}"


def duration(seconds: float) -> str:
    """Return "45s", "2m 05s" or "1h 30m"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02d}m" if hours else f"{minutes}m {seconds:02d}s" if minutes else f"{seconds}s"


def time_of_day(t: float) -> str:
    """Return "14:05" for a time today, and otherwise "Mon 04 Jan 14:05"."""
    today = time.localtime(t)[:3] == time.localtime()[:3]
    return time.strftime("%H:%M" if today else "%a %d %b %H:%M", time.localtime(t))


def decimal_duration(seconds: float) -> str:
    """Return "45 s", "2.1 min" or "1.50 h", for figures that a reader compares or multiplies by a price."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 3600 else f"{seconds / 3600:,.2f} h"


def size(size_bytes: float) -> str:
    """Return a file's size as "12 kB", "3.4 MB" or "1.2 GB"."""
    if size_bytes < 1e6:
        return f"{size_bytes:.0f} B" if size_bytes < 1e3 else f"{size_bytes / 1e3:.0f} kB"
    return f"{size_bytes / 1e6:.1f} MB" if size_bytes < 1e9 else f"{size_bytes / 1e9:,.1f} GB"


def span(low: str, high: str) -> str:
    """Return "1h 30m to 2h 10m", or "about 5s" if both ends read the same."""
    return f"about {low}" if low == high else f"{low} to {high}"


def gib(size_bytes: float, decimals: int = 1) -> str:
    """Return an amount of memory as "22.5 GiB"."""
    return f"{size_bytes / 2**30:.{decimals}f} GiB"


def listed(names: Sequence[str], most: int = 5, between: str = ", ") -> str:
    """Return "a, b and 3 more", with at most `most` names."""
    return between.join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def and_more(left_out: int, noun: str = "") -> str:
    """Return "… and 3 more" or "… and 3 more runs"."""
    return f"… and {count(left_out, f'more {noun}') if noun else f'{left_out:,} more'}"
