"""With every legal variant on, the emulator must still be correct. Fails by raising."""

import itertools

import torch
from torch.nn import functional

from conformance.devices.faults import FAULTS
from conformance.devices.npu import emulator

NAN, INF = float("nan"), float("inf")


def same(found, expected):
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def ties_point_at_their_values():
    x = torch.tensor([0, 1, 2, NAN, INF])[torch.randint(5, (6, 7))].T
    for dim, (name, *args) in itertools.product(
        (0, -1), [("sort",), ("topk", 3), ("kthvalue", 2), ("median",), ("nanmedian",)]
    ):
        options = {"dim": dim} if name in ("sort", "topk") else {"dim": dim, "keepdim": True}
        values, indices = getattr(x.npu(), name)(*args, **options)
        same(values, getattr(x, name)(*args, **options).values)
        same(values, x.gather(dim, indices.cpu()))
        assert indices.cpu().sort(dim).values.diff(dim=dim).all()


def sums_of_small_integers_are_exact():
    x = torch.randint(-3, 4, (3, 5000, 2)).float().permute(2, 0, 1)
    weight = torch.randint(-3, 4, (6, 2, 3, 2)).float()
    image = x.flatten()[:240].view(2, 4, 6, 5)
    for function in (
        lambda x, *_: x.sum((0, -1)),
        lambda x, *_: x.cumsum_(2),
        lambda x, *_: x @ x.mT,
        lambda x, *_: x.add_(x, alpha=3),
        lambda x, *_: x.scatter_add(2, x.long().abs(), x),
        lambda _, image, weight: functional.conv2d(image, weight, None, (2, 1), (1, 0), 1, 2),
    ):
        inputs = (x, image, weight)
        same(function(*(t.npu() for t in inputs)), function(*(t.clone() for t in inputs)))


def functions_stay_in_range_and_within_an_ulp():
    for dtype, name in itertools.product(
        (torch.float16, torch.bfloat16), ("sin", "cosh", "tanh", "atan", "exp", "erfc", "sigmoid")
    ):
        x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
        found, expected = getattr(x.npu(), name)().cpu(), getattr(x, name)()
        assert (found.view(torch.int16) - expected.view(torch.int16)).abs().max() == 1
        for kind in (torch.isnan, torch.isinf, torch.logical_not):
            same(kind(found), kind(expected))
        found, expected = found[~found.isnan()], expected[~expected.isnan()]
        assert expected.min() <= found.min()
        assert found.max() <= expected.max()


if __name__ == "__main__":
    emulator.install([name for name, fault in FAULTS.items() if fault.legal])
    torch.manual_seed(0)
    ties_point_at_their_values()
    sums_of_small_integers_are_exact()
    functions_stay_in_range_and_within_an_ulp()
