"""Notes what a vendor's assertion has passed, where an exact comparison would not have."""

from typing import Any

import numpy as np

# Not Python warnings, which a project's filters could hide, or turn into another verdict.
notes: list[str] = []


def note(assertion: str, what: str) -> None:
    notes.append(f"{assertion} passed {what}")


def note_differences(assertion: str, first: Any, second: Any) -> None:
    """For two arrays or numbers that `assertion` has just accepted."""
    first, second = np.broadcast_arrays(first, second)
    differ = (first != second) & ((first == first) | (second == second))  # NaN matches NaN.
    if differ.any():
        first, second = first[differ], second[differ]
        with np.errstate(all="ignore"):
            worst = np.argmax(np.abs(first.astype(complex) - second.astype(complex)))
        counted = f"{differ.sum()} of {differ.size} {first.dtype} values"
        note(assertion, f"{counted} that differ, as {first[worst]} and {second[worst]}")
