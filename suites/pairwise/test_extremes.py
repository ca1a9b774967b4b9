"""Takes small calls of each op to extremes, and crosses the choices of models' ops in threes."""

from collections.abc import Iterator
from functools import partial

import pytest
import torch

from conformance.api import Device, is_asked_for
from conformance.inputs.covering import CoveringArray, TripleArray
from conformance.suites.common.families import FLOATS
from conformance.suites.pairwise import pointwise
from conformance.suites.pairwise.cases import Level, dtypes_of, names_of, op_of
from conformance.suites.pairwise.checks import check_gradients, check_row, check_values
from conformance.suites.pairwise.draw import RECIPES, SmallDraw, TripleDraw

# The kernels that language and vision models lean on.
MODEL_KEYS = """add mul div where masked_fill pow cat mm addmm bmm baddbmm matmul F.linear
    softmax log_softmax sum mean amax argmax cumsum sort topk gather scatter_add index_select
    index_add index_put __getitem__ tril F.embedding F.gelu F.silu F.layer_norm F.rms_norm
    F.group_norm F.batch_norm F.scaled_dot_product_attention F.cross_entropy F.conv1d F.conv2d
    F.conv_transpose2d F.max_pool2d F.avg_pool2d F.adaptive_avg_pool2d F.pad:constant
    F.interpolate:bilinear2d""".replace("F.", "nn.functional.").split()
_TRIPLE_ROWS = {"test_triples": 120, "test_more_triples": 1200}
_EMPTY_EVERY = 5  # An empty call shows nothing of its other choices, so it has an array of its own.


def _extreme_cases(key: str) -> Iterator[tuple[torch.dtype, Level]]:
    for at, dtype in enumerate(dtypes_of(op_of(key))):
        is_standard = at == 0 or (key in MODEL_KEYS and dtype in FLOATS)
        yield dtype, "standard" if is_standard else "exhaustive"


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    test, cases = metafunc.function.__name__, []
    for key in sorted(RECIPES) if test == "test_extremes" else MODEL_KEYS:
        names = names_of(key)
        found: list[tuple[tuple[torch.dtype, ...], Level]]
        if not is_asked_for(metafunc.config, *names):
            found = []
        elif test == "test_extremes":
            found = [((dtype,), level) for dtype, level in _extreme_cases(key)]
        else:
            found = [((), "standard" if test == "test_triples" else "exhaustive")]
        for values, level in found:
            if is_asked_for(metafunc.config, *names, level=level):
                marks = [pytest.mark.op(*names), pytest.mark.level(level)]
                cases.append(pytest.param(key, *values, marks=marks))
    metafunc.parametrize([n for n in ("op", "dtype") if n in metafunc.fixturenames], cases)


@pytest.mark.extremes
def test_extremes(device: Device, op: str, dtype: torch.dtype) -> None:
    counts = (3, 1) if RECIPES[op].__module__ == pointwise.__name__ else (7, 4)
    checks = partial(check_values, device), partial(check_gradients, device, of_all=True)
    for for_gradients, count, check in zip((False, True), counts, checks, strict=True):
        array = CoveringArray(f"extremes {op} {dtype} {for_gradients}")
        for turn in range(count * (dtype in dtypes_of(op_of(op), for_gradients=for_gradients))):
            array.start_row()
            draw = SmallDraw(array, op_of(op), dtype, turn, for_gradients=for_gradients)
            check_row(array, op, draw, check)


@pytest.mark.triples
@pytest.mark.parametrize("part", range(4))
def test_triples(device: Device, op: str, part: int) -> None:
    """It comes in parts, so that a run with a budget can leave the later ones for last."""
    _cover_triples(device, op, "test_triples", part)


@pytest.mark.triples
def test_more_triples(device: Device, op: str) -> None:
    _cover_triples(device, op, "test_more_triples")


def _cover_triples(device: Device, key: str, test: str, part: int = 0) -> None:
    op, arrays = op_of(key), [TripleArray(f"{test} {key} {each} {part}") for each in (False, True)]
    for row in range(_TRIPLE_ROWS[test]):
        is_empty = row % _EMPTY_EVERY == _EMPTY_EVERY - 1
        array = arrays[is_empty]
        array.start_row()
        dtype = array.choose("dtype", [each for each in FLOATS if each in dtypes_of(op)])
        has_gradients = dtype in dtypes_of(op, for_gradients=True)
        is_backward = array.choose("backward", [False, True][: 1 + has_gradients])
        draw = TripleDraw(array, op, dtype, is_empty=is_empty, for_gradients=is_backward)
        check_row(
            array, key, draw, partial(check_gradients if is_backward else check_values, device)
        )
