"""Making text from a user or a device safe to show."""

import re
from collections.abc import Sequence

# Controls but for tab and newline, surrogates, what XML forbids, and what reorders a line.
_UNSAFE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def visible(text: str) -> str:
    """The text, with each character that could act on its reader written as an escape."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, width: int = 200) -> str:
    line = visible(" ".join(text.split()))
    return line if len(line) <= width else line[: width - 3] + "..."


def first_lines(text: str, limit: int, width: int = 300) -> str:
    """The start of a text. Whatever is left out leaves a sign."""
    lines = text.strip("\n").split("\n")
    shown = [line if len(line) <= width else line[: width - 3] + "..." for line in lines[:limit]]
    if len(lines) > limit:
        shown.append(f"... and {counted(len(lines) - limit, 'more line')}")
    return "\n".join(shown)


def first(items: Sequence[str], limit: int) -> list[str]:
    """At most `limit` items, and how many are left out."""
    extra = len(items) - limit
    return [*items[:limit], f"and {extra:,} more"] if extra > 0 else list(items)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
