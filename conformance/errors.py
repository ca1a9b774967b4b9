"""The errors that a user is meant to read."""

import difflib
from collections.abc import Iterable


class SetupError(Exception):
    """Bad input or a missing prerequisite. Shown as one short message, with exit status 4."""


def unknown(what: str, name: str, known: Iterable[str]) -> SetupError:
    """The error for a name that is not one of `known`, with the nearest match if there is one."""
    names = sorted(set(known))
    longer = [each for each in names if name and each.startswith(name.lower())]
    near = difflib.get_close_matches(name.lower(), longer or names, n=1, cutoff=0.5 * (not longer))
    guess = f" Did you mean {near[0]!r}?" if near else ""
    choices = f" Choose from: {', '.join(names)}." if 0 < len(names) <= 15 else ""
    return SetupError(f"unknown {what} {name!r}.{guess}{choices}")


def in_brief(error: BaseException) -> str:
    """Its type and its first line."""
    line = str(error).strip().partition("\n")[0]
    line = line.partition(". This could be because")[0]  # The dispatcher goes on at length.
    return f"{type(error).__name__}: {line[:300]}".removesuffix(": ")
