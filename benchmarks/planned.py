"""How much of what the plans aim at they really cover: pairs of ops, and triples of choices."""

import itertools
import os
import random
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Hashable
from unittest import mock

import pytest
import torch
from measuring import PYTEST

from conformance.inputs.covering import TripleArray
from conformance.sources.generated import planning, recipes
from conformance.sources.generated.generator import OPS, WRITES, Generator, Theme

KERNELS = "add", "mm", "softmax", "gather", "nn.functional.layer_norm"


def generator(*, backward: bool) -> Generator:
    return Generator(
        random=random.Random(0),
        theme=Theme(families=(WRITES,), has_gradients=backward),
        dtype=torch.float32,
        takes_views=True,
        writes_inputs=True,
    )


def programs() -> None:
    planned = planning.pairs(generator(backward=False), 0, 1)
    pairs = {pair for each in planned for pair in itertools.pairwise(each.ops)}
    print(f"Pairs of ops: {len(pairs):,} of {len(OPS) ** 2:,}")
    count = sum(
        len(list(planning.triples(generator(backward=backward), 0, 1)))
        for backward in (False, True)
    )
    print(f"Triples of kinds: {count:,} of {4 * len(recipes.KINDS) ** 3:,}")


def kernels() -> None:
    """Which triples are valid is unknown, so those of the exhaustive level stand for all."""
    met: dict[str, set[Hashable]] = defaultdict(set)
    end_row = TripleArray.end_row

    def noting(array: TripleArray, *, is_valid: bool = True) -> None:
        choices = list(array._ids)
        row = sorted(repr(choices[at]) for at in array._row) if is_valid else []
        name = os.environ["PYTEST_CURRENT_TEST"].partition("::")[2]
        test = re.sub(r"-\d(?=\])| \(call\)", "", name)  # All the parts of a test count as one.
        met[test].update(itertools.combinations(row, 3))
        end_row(array, is_valid=is_valid)

    cases = [f"--case=pairwise/more_triples[op={op}]" for op in KERNELS]
    cases += [f"--case=pairwise/triples[op={op},part={at}]" for op in KERNELS for at in range(4)]
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(TripleArray, "end_row", noting):
        if pytest.main([*PYTEST[2:], "-qq", "-n0", f"--report-dir={folder}", *cases]):
            sys.exit("the run did not pass")
    for op in KERNELS:
        standard, more = met[f"test_triples[{op}]"], met[f"test_more_triples[{op}]"]
        print(f"Triples of {op} at the standard level: {len(standard) / len(standard | more):.0%}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    kernels()
    programs()
