import pytest
import torch
from torch import tensor

from conformance.cases.case_run import CaseRun, Conditions
from conformance.devices import open_device
from conformance.formats.results import Case

IPU = open_device("ipu")
NAN = float("nan")


@pytest.mark.parametrize(
    ("function", "inputs", "expected"),
    [
        (lambda x: x, [tensor([2**32 + 5])], tensor([5]).int()),
        (lambda x: x.double(), [tensor([1])], tensor([1.0])),
        (lambda x: x.type(torch.int64), [tensor([-1.5])], tensor([-1]).int()),
        (lambda x: torch._cast_Char(x), [tensor([300])], tensor([44]).char()),
        (lambda x: x.bincount(minlength=3), [tensor([1, 1, 7])], tensor([0, 2, 0]).int()),
        (
            lambda x, w: x.bincount(w, 1),
            [tensor([0, 0]), tensor([200, 100]).byte()],
            tensor([44]).byte(),
        ),
        (
            lambda x, w: x.bincount(w, 2),
            [tensor([0, 0]), tensor([True, True])],
            tensor([True, False]),
        ),
        (lambda x, w: x.bincount(w, 1), [tensor([]).int(), tensor([]).half()], tensor([0]).half()),
        (torch.bucketize, [tensor([3, NAN]), tensor([3, 1, 2])], tensor([0, 3]).int()),
        (torch.bucketize, [tensor(3), tensor([])], tensor(0).int()),
        (
            lambda x: torch.stack([row.bincount(minlength=2) for row in x]),
            [tensor([[0, 0], [0, 1]])],
            tensor([[2, 0], [1, 1]]).int(),
        ),
    ],
)
def test_computes_with_its_deviations(function, inputs, expected):
    torch.testing.assert_close(IPU.run(function, *inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("length", [1, 9, 200])
def test_the_scan_matches_the_cpu_on_sorted_boundaries(length, right):
    boundaries = torch.arange(length) // 2
    values = torch.cat([torch.arange(-1, length, 0.5), tensor([NAN])])
    result = IPU.run(lambda x, b: torch.bucketize(x, b, right=right), values, boundaries)
    assert result.tolist() == torch.bucketize(values, boundaries, right=right).tolist()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.bincount(), "minlength"),
        (lambda x: x.float().bincount(minlength=1), "not implemented"),
        (lambda x: x.float().histc(), "no handler"),
        (lambda x: torch.searchsorted(x, x), "no handler"),
        (lambda x: x.bfloat16(), "this dtype"),
        (lambda x: x.nonzero(), "static shapes"),
        (lambda x: x[x > 0], "static shapes"),
        (lambda x: torch.bucketize(x, x[None]), "1 dimension"),
    ],
)
def test_refuses(function, message):
    with pytest.raises(RuntimeError, match=message):
        IPU.run(function, tensor([1]))


def test_a_graph_cannot_change_its_inputs():
    values = tensor([1.0])
    assert (IPU.run(lambda x: x.add_(1), values).item(), values.item()) == (2, 1)


def test_setup_source_defines_run():
    scope = {}
    exec(IPU.setup_source, scope)
    assert scope["run"](torch.Tensor.long, tensor([1.0])).dtype == torch.int32


def test_a_narrowed_input_may_meet_indices_that_an_op_has_made():
    def function(x, y):
        return x.argsort().scatter_add(0, y, y)

    def test(device):
        device.check(function, tensor([2.0, 1.0]), tensor([0, 1]))

    case = Case(id="suite/case", suite="suite", op="op", status="skipped")
    running = CaseRun(case, IPU, Conditions(level="smoke", seed=0))
    running.run(lambda: test(running.device), test, {"device": running.device})
    assert running.case.status == "deviation"
