"""Plans programs so that ops meet by design: each pair of ops, and each triple of their kinds.

In a *chain*, each op takes what the one before it gave. A pair that no sound program can hold,
such as `floor` after `sin`, is given up after a few tries.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch

from conformance.program.data import Ref
from conformance.sources.generated import recipes
from conformance.sources.generated.data import Generated
from conformance.sources.generated.drawing import Drawing
from conformance.sources.generated.generator import OPS, Generator
from conformance.sources.generated.soundness import Unsound

Chain = Sequence[Sequence[str]]  # For each step, the ops that it may be.

_LONGEST = 6  # Ops in a chain of pairs.
_ATTEMPTS_AT_A_STEP = 3
# Each try at a chain starts from an input of the next of these.
_DTYPES = (torch.float32, torch.float32, torch.int32, torch.float32, torch.bool, torch.float32)
_TO_A_TEMPORARY = ["scalar_mul"]


class Planned(NamedTuple):
    """Holds a program, with the ops of its chain."""

    program: Generated
    ops: list[str]


def pairs(generator: Generator, part: int, parts: int) -> Iterator[Planned]:
    """Strings pairs together, so most of them meet on a temporary.

    A part has the pairs whose second op is listed a certain number of places after the first.
    """
    names = list(OPS)
    for distance in range(part, len(names), parts):
        left = dict.fromkeys(range(len(names)))  # The first op of each pair that is still wanted.
        while left:
            places = [next(iter(left))]
            while len(places) < _LONGEST and places[-1] in left and places[-1] not in places[:-1]:
                places.append((places[-1] + distance) % len(names))
            planned = _draw(generator, [[names[at]] for at in places], least=2)
            for at in places[: len(planned.ops) - 1 if planned else 1]:
                del left[at]
            yield from filter(None, [planned])


def pairs_on_inputs(generator: Generator, part: int, parts: int) -> Iterator[Planned]:
    return _each(generator, list(itertools.product(OPS, OPS))[part::parts])


def writes_on_inputs(generator: Generator, part: int, parts: int) -> Iterator[Planned]:
    """Has the pairs in which the second op may write to the caller's own tensor."""
    aliasing = *recipes.VIEWS, *recipes.IDENTITIES, *recipes.WRITES
    return _each(generator, list(itertools.product(aliasing, recipes.WRITES))[part::parts])


def triples(generator: Generator, part: int, parts: int) -> Iterator[Planned]:
    """Has each triple of kinds once on an input, and once on a temporary."""
    for kinds in list(itertools.product(map(list, recipes.KINDS), repeat=3))[part::parts]:
        for chain in (kinds, (_TO_A_TEMPORARY, *kinds)):
            yield from filter(None, [_draw(generator, chain, least=len(chain))])


PLANS = {
    "pairs": pairs,
    "pairs-on-inputs": pairs_on_inputs,
    "writes-on-inputs": writes_on_inputs,
    "triples": triples,
}


def _each(generator: Generator, wanted: Sequence[tuple[str, str]]) -> Iterator[Planned]:
    return filter(
        None, (_draw(generator, [[first], [second]], least=2) for first, second in wanted)
    )


def _draw(generator: Generator, chain: Chain, *, least: int) -> Planned | None:
    """Follows the chain for as long as its ops suit each other, and at least so far."""
    dtypes = [
        each for each in _DTYPES if each.is_floating_point or not generator.theme.has_gradients
    ]
    for dtype in dtypes * (2 if len(chain[-1]) > 1 else 1):
        draw = replace(generator, dtype=dtype).new_drawing()
        value: Ref | None = Ref([*draw.program.parameters, *draw.program.values][-1])
        ops: list[str] = []
        for names in chain:
            value = value and _follow(draw, names, value, ops)
        if len(ops) >= least:
            with suppress(Unsound):
                return Planned(generator.finished(draw), ops)
    return None


def _follow(draw: Drawing, names: Sequence[str], value: Ref, ops: list[str]) -> Ref | None:
    for _ in range(_ATTEMPTS_AT_A_STEP):
        name = draw.one_of(names)
        if result := draw.attempt(OPS[name], value):
            ops.append(name)
            return result
    return None
