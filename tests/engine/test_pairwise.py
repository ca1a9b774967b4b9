"""Covering arrays, views of one dimension, and the planner that crosses them."""

import itertools

import pytest
import torch
from torch.overrides import TorchFunctionMode

from conformance.cases.case_run import CaseRun, Conditions
from conformance.devices import Adapter
from conformance.formats.results import Case
from conformance.inputs.covering import CoveringArray
from conformance.suites.pairwise.draw import MANY, Draw, arguments
from conformance.suites.pairwise.options import with_options
from conformance.variations.layouts import lay_out

X = torch.arange(120.0).view(2, 3, 4, 5)


def rows(factors, count, is_valid=lambda row: True):
    array, made = CoveringArray("seed"), []
    for _ in range(count):
        array.start_row()
        made.append({name: array.choose(name, values) for name, values in factors.items()})
        array.end_row(is_valid=is_valid(made[-1]))
    return list(filter(is_valid, made))


def pairs_in(made):
    return {pair for row in made for pair in itertools.combinations(row.items(), 2)}


def test_few_rows_cover_every_pair():
    factors = {
        name: range(size) for name, size in zip("abcdefgh", (6, 5, 4, 3, 2, 2, 2, 2), strict=True)
    }
    every = sum(len(one) * len(other) for one, other in itertools.combinations(factors.values(), 2))
    assert len(pairs_in(rows(factors, 60))) == every  # Of 5,760 rows. None can take fewer than 30.


def test_each_value_comes_before_any_comes_twice():
    assert sorted(row["a"] for row in rows({"b": range(3), "a": range(9)}, 9)) == list(range(9))


def test_a_pair_in_an_invalid_row_is_tried_again():
    made = rows(dict.fromkeys("abc", range(3)), 45, lambda row: (row["a"], row["b"]) != (0, 0))
    assert len(pairs_in(made)) == 26


def test_equal_values_of_other_types_are_other_choices():
    assert [type(row["a"]) for row in rows({"a": (0, False)}, 2)] in ([int, bool], [bool, int])


@pytest.mark.parametrize(
    ("traits", "as_a_user_makes_it"),
    [
        ({"sliced_2"}, torch.empty(2, 3, 7, 5)[:, :, :4]),
        ({"stepped_1"}, torch.empty(2, 6, 4, 5)[:, ::2]),
        ({"innermost_2"}, torch.empty(2, 3, 5, 4).mT),
        (
            {"sliced_1", "channels_last"},
            torch.empty(2, 6, 4, 5, memory_format=torch.channels_last)[:, :3],
        ),
    ],
)
def test_a_view_has_the_strides_that_a_user_gets(traits, as_a_user_makes_it):
    spec = lay_out(X, {*traits, "unaligned"})
    view = spec.view_of(spec.storage)
    assert (view.stride(), view.storage_offset()) == (as_a_user_makes_it.stride(), 3)
    assert torch.equal(view, X)


class Breaking(TorchFunctionMode):
    def __init__(self, is_hit):
        super().__init__()
        self.is_hit = is_hit

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result + 1 if func is torch.maximum and not kwargs and self.is_hit(*args) else result


@pytest.mark.parametrize(
    ("is_hit", "smallest"),
    [
        (lambda x, y: y.stride(3) == 0, "arg1=expanded_3"),
        (
            lambda x, y: x.stride() == (1, 2, 6, 24) and y.storage_offset() == 3,
            "arg1=unaligned+input=transposed",
        ),
    ],
)
def test_a_failure_names_only_the_choices_that_matter(is_hit, smallest):
    def test(device):
        for _ in range(150):
            device.check(torch.maximum, X, -X)

    case = Case(id="suite/case", suite="suite", op="op", status="skipped")
    adapter = Adapter(name="device", type="cpu", features=frozenset({"eager"}))
    conditions = Conditions(level="standard", seed=0, shields_inputs=True, planner="pairwise")
    running = CaseRun(case, adapter, conditions)
    with Breaking(is_hit):
        running.run(lambda: test(running.device), test, {"device": running.device})
    assert running.case.variations == [smallest]


def calls_of(function, *shapes):
    array = CoveringArray("seed")
    for _ in range(12):
        array.start_row()
        draw = Draw(array, "op", torch.float32, MANY)
        yield draw, with_options(draw, function, arguments(*map(draw.tensor, shapes)))
        array.end_row()


@pytest.mark.parametrize(
    ("function", "option", "values"),
    [
        (torch.nn.functional.embedding, "scale_grad_by_freq", {False, True}),
        (torch.div, "rounding_mode", {None, "trunc", "floor"}),
        (torch.nn.functional.mse_loss, "reduction", {None, "none", "sum"}),
    ],
)
def test_options_come_from_the_schema(function, option, values):
    assert {call.kwargs.get(option) for _, call in calls_of(function, 3, 3)} == values


def test_a_default_appears_in_the_data():
    planted = [
        c for draw, c in calls_of(torch.nn.functional.softplus, 99) if draw.data == "sentinels"
    ]
    assert planted
    assert all(20 in call.args[0] for call in planted)  # Its threshold.
