"""Matches case ids with patterns. Only `*` is special, since ids are full of brackets."""

import bisect
import fnmatch
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Set

FEWEST_FOR_A_PATTERN = 3

_VALUE = re.compile(r"(?<=[=\[,])([^\[\],=]+)(?=[,\]])")


def split(case_id: str) -> list[str]:
    """Splits an id into pieces, with the values of its parameters at the odd positions."""
    return _VALUE.split(case_id)


def stem(name: str) -> str:
    """Returns what comes before the parameters."""
    return name.partition("[")[0]


def suite_of(name: str) -> str:
    return name.partition("/")[0]


@functools.cache
def matcher(pattern: str) -> Callable[[str], object]:
    return re.compile(fnmatch.translate(re.sub(r"[\[?]", r"[\g<0>]", pattern))).match


def matching(name: str, sorted_ids: Sequence[str]) -> Iterator[str]:
    """Yields the ids that an id or a pattern stands for."""
    prefix, star, _ = name.partition("*")
    for index in range(bisect.bisect_left(sorted_ids, prefix), len(sorted_ids)):
        case_id = sorted_ids[index]
        if not (case_id.startswith(prefix) if star else case_id == name):
            return
        if not star or matcher(name)(case_id):
            yield case_id


def abbreviate(ids: Set[str], sorted_ids: Sequence[str]) -> list[str]:
    """Finds a few ids and patterns that match `ids`, and nothing else in `sorted_ids`."""
    counts = Counter(pattern for case_id in ids for pattern in _generalisations(case_id))
    names, left = [], set(ids)
    for pattern in sorted(counts, key=lambda each: (-counts[each], -each.count("*"), each)):
        if counts[pattern] < FEWEST_FOR_A_PATTERN:
            break
        if all(case_id in ids for case_id in matching(pattern, sorted_ids)):
            gained = left.intersection(matching(pattern, sorted_ids))
            if len(gained) > 1:
                names.append(pattern)
                left -= gained
    return sorted([*names, *left])


def _generalisations(case_id: str) -> set[str]:
    """Spells the id with a star for every value, for one value, or for all but one."""
    pieces = split(case_id)
    values = set(range(1, len(pieces), 2))
    choices = [values, *({at} for at in values), *(values - {at} for at in values)]
    return {
        "".join("*" if at in starred else piece for at, piece in enumerate(pieces))
        for starred in choices
        if starred
    }
