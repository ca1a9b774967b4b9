"""The private APIs that need a backend are tested in `eager_scenarios.py`."""

import torch
from torch.overrides import TorchFunctionMode

from conformance.devices import torch_private

aten = torch.ops.aten


class Recorder(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def test_this_torch_can_emulate():
    assert torch_private.can_emulate()


def test_a_generic_kernel_is_one_that_the_device_has_not_replaced():
    kernel = torch_private.generic_kernel(aten.logsumexp.default, "cpu")
    assert kernel(torch.zeros(1), [0]).item() == 0
    assert torch_private.generic_kernel(aten.flip.default, "cpu") is None


def test_host_storage_aliases():
    tensor = torch.zeros(2, dtype=torch.uint8)
    torch_private.host_storage(tensor.untyped_storage())[1] = 7
    assert tensor.tolist() == [0, 7]


def test_lazy_bits_are_copied():
    target = torch.tensor([1 + 2j])
    torch_private.copy_lazy_bits(torch._neg_view(target.conj()), target)
    assert target.tolist() == [-1 + 2j]


def test_the_cpu_kernel_makes_views_of_any_device():
    view = torch_private.run_cpu_kernel(aten.view.default, torch.empty(6, device="meta"), [2, 3])
    assert (view.shape, view.is_meta) == ((2, 3), True)


def test_schemas_are_read():
    assert torch_private.written_names(aten.add_.Tensor) == {"self"}
    assert torch_private.written_names(aten.sort.values) == {"values", "indices"}
    assert torch_private.positions_that_refuse_numbers(aten.add.out) == ()
    assert torch_private.positions_that_refuse_numbers(aten.remainder.Tensor_out)[:2] == (0, 1)


def test_the_kernel_table_is_read():
    assert torch_private.has_kernel("histc", torch_private.dispatch_key("cpu"))
    assert not torch_private.has_kernel("histc", "XLA")
    assert not torch_private.has_kernel("no_such_op", "CPU")
    assert torch_private.has_backend_fallback("Conjugate")
    assert not torch_private.has_backend_fallback("CPU")


def test_a_mode_switched_on_inside_with_blocks_outlives_them():
    mode = Recorder()
    with torch.device("meta"), Recorder():
        torch_private.set_function_mode(mode, active=True)
    torch.ones(1)
    torch_private.set_function_mode(mode, active=False)
    torch.zeros(1)
    assert mode.seen[-1] is torch.ones


def test_a_mode_does_not_disturb_the_default_device():
    mode = Recorder()
    torch.set_default_device("meta")
    torch_private.set_function_mode(mode, active=True)
    chosen = torch_private.default_device()
    torch.set_default_device(None)
    torch_private.set_function_mode(mode, active=False)
    assert (chosen, torch.ones(1).is_cpu) == (torch.device("meta"), True)


def test_intercept_sees_aten_ops():
    one = torch.ones(1)
    with torch_private.Intercept(lambda op, x: x + 1 if op is aten.neg.default else x):
        result = one.neg()
    assert result.tolist() == [2]


def test_python_overrides_switch_dispatch_modes_too():
    seen = []
    with torch_private.Intercept(
        lambda op, *args, **kwargs: seen.append(op) or op(*args, **kwargs)
    ):
        with torch_private.python_overrides(enabled=False):
            x = torch.ones(2)
            with torch_private.python_overrides(enabled=True):
                x.neg()
            x.abs()
        x.sin()
    assert seen == [aten.neg.default, aten.sin.default]


def test_an_op_is_called_again_from_its_named_arguments():
    add, x = torch.ops.aten.add_.Tensor, torch.ones(2)
    given = torch_private.by_name(add, (x, x.clone()), {"alpha": 2})
    assert list(given) == ["self", "other", "alpha"]
    assert torch_private.call_by_name(add, given).tolist() == [3, 3]
    assert (torch_private.name_of(add), torch_private.writes_to(x)) == ("add", 1)


def test_ops_are_listed_with_their_views_and_out_forms():
    aten = torch.ops.aten
    assert aten.add.Tensor in set(torch_private.aten_overloads())
    assert torch_private.is_view(aten.t.default) and not torch_private.is_view(aten.flip.default)
    assert torch_private.out_overloads("add") == ("add.out",)
    assert torch_private.out_overloads("flip") == ()  # It has one, but not for Python.


def test_a_symbolic_zero_has_no_memory_and_passes_through_a_mode():
    zero = torch.ops.aten._efficientzerotensor([2])
    assert torch_private.is_symbolic_zero(zero) and torch_private.storage_id(zero) == id(zero)
    with torch_private.Intercept(lambda op, *args, **kwargs: op(*args, **kwargs)):
        product = torch.ops.aten.mul.Scalar(zero, 3)
    assert product.clone().tolist() == [0, 0]


def test_autocast_is_listed_and_can_be_passed_by():
    assert torch.ops.aten.mm.default in torch_private.overloads_with_a_kernel("AutocastCUDA")
    square = torch.ones(2, 2)
    with torch.autocast("cpu"), torch_private.without_dispatch_key("AutocastCPU"):
        assert square.mm(square).dtype == torch.float32


def test_a_schema_gives_its_parameters():
    *_, alpha = torch_private.parameters_of(torch.ops.aten.add.Tensor)
    assert alpha == ("alpha", "number", [1], True)
