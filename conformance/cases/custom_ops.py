"""Gives a vendor's op the cases that a built-in op has, from one declaration."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pytest
import torch

from conformance.cases.device import Device
from conformance.devices import torch_private
from conformance.errors import InvalidCall
from conformance.oracles.reference import ReferenceForAnyValues
from conformance.oracles.references import reference_for
from conformance.program.data import Function
from conformance.sources.custom_ops import BATCH, Arguments, Signature, Sizes

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Around the usual widths of a vector, a warp, a block and a grid.
_LENGTHS = (1, 2, 3, 8, 31, 32, 33, 64, 100, 127, 129, 256, 257, 768, 1025, 4096, 4099, 65537)
_BATCHES = ((), (0,), (1,), (2, 3), (2, 1, 3), (33,), (1025,), (65537,))
_LONGEST_WITH_A_GRADIENT = 5000  # A backward pass takes several times as long to bound.
# An `eps` matters beside small values, a 16-bit square overflows for large ones, and a variance
# that is taken in one pass cancels for those far from zero.
_SPANS = ((-0.002, 0.002), (-400, 400), (99, 101), (-9, -1), (0, 0))
_KEYWORDS_OF_CHECK = {"canonical", "device", "out", "reference"}


def custom_op_tests(
    op: Function,
    reference: Function | None,
    arguments: Mapping[str, Any],
    *,
    dtypes: Sequence[torch.dtype] = _DTYPES,
    gradients: bool = True,
) -> Callable[..., None]:
    """Makes a parametrized test, to be given a name that starts with `test_`.

    `reference` takes the op's arguments, in their order, on the CPU. With None, it is the one that
    is registered. `arguments` gives the shape of each tensor, as "... n", and may list the values
    of any other parameter.
    """
    if not (name := torch_private.custom_op_name(op)):
        raise ValueError(f"{op!r} is no custom op. Give `torch.ops.NAMESPACE.NAME`")
    if not (reference := reference or reference_for(op)):
        raise ValueError(f"{name} has no reference. Give one here, or call `register_reference`")
    declared = _DeclaredOp(torch_private.overload_of(op), reference, arguments, gradients)
    aspects = {
        "options": declared.check_options,
        "sizes": declared.check_sizes,
        "values": declared.check_values,
        "special-values": declared.check_special_values,
        **({"gradients": declared.check_gradients} if gradients else {}),
        "opcheck": declared.check_registration,
        "extremes": declared.check_extremes,
    }
    marks = {"extremes": [pytest.mark.extremes]}

    @pytest.mark.op(name.split(".")[1], name.removesuffix(".default"))
    @pytest.mark.level("standard", smoke={"dtype": dtypes[:1]})
    @pytest.mark.parametrize("dtype", dtypes)
    @pytest.mark.parametrize("aspect", [pytest.param(a, marks=marks.get(a, [])) for a in aspects])
    def test(device: Device, aspect: str, dtype: torch.dtype) -> None:
        __tracebackhide__ = True
        aspects[aspect](device, dtype)

    return test


class _DeclaredOp:
    """Each `check_` method makes the calls of one case."""

    def __init__(
        self,
        op: torch_private.Op,
        reference: Function,
        arguments: Mapping[str, Any],
        has_gradients: bool,
    ) -> None:
        self._overload, self._reference, self._has_gradients = op, reference, has_gradients
        # A failure can call an op by its own name, but not an overload.
        self._op = op.overloadpacket if len(op.overloadpacket.overloads()) == 1 else op
        self._signature = Signature(torch_private.parameters_of(op), arguments)
        named = [name for name in self._signature.dimensions if name != BATCH]
        # No two are equal, so that a kernel that mixes two up fails.
        self._usual = Sizes((3,), {name: 5 + 2 * at for at, name in enumerate(named)})

    def check_options(self, device: Device, dtype: torch.dtype) -> None:
        for variant in self._signature.variants():
            self._check(device.check, self._signature.draw(self._usual, dtype, variant))

    def check_sizes(self, device: Device, dtype: torch.dtype) -> None:
        for sizes in self._every_size():
            with suppress(InvalidCall):  # A reference may reject a size, such as an empty batch.
                self._check(device.check, self._signature.draw(sizes, dtype))

    def check_values(self, device: Device, dtype: torch.dtype) -> None:
        for span in _SPANS:
            self._check(device.check, self._signature.draw(self._usual, dtype, span=span))

    def check_special_values(self, device: Device, dtype: torch.dtype) -> None:
        """They have a case of their own, for a baseline to list if the op is not meant for them."""
        args, kwargs = self._spelled(self._signature.draw(self._usual._replace(batch=(9,)), dtype))
        device.check(self._op, *args, reference=ReferenceForAnyValues(self._on_cpu), **kwargs)

    def check_gradients(self, device: Device, dtype: torch.dtype) -> None:
        for variant in self._signature.variants():
            arguments = self._signature.draw(self._usual, dtype, variant)
            floats = _floats(arguments)
            for names in [floats, *([name] for name in floats if len(floats) > 1)]:
                self._check(device.check_gradients, _requiring_grad(arguments, names))
        for sizes in self._every_size():
            if max([*sizes.batch, *sizes.named.values()], default=0) <= _LONGEST_WITH_A_GRADIENT:
                arguments = self._signature.draw(sizes, dtype)
                leaves = _requiring_grad(arguments, _floats(arguments))
                with suppress(InvalidCall):
                    self._check(device.check_gradients, leaves)

    def check_extremes(self, device: Device, dtype: torch.dtype) -> None:
        arguments = self._signature.draw(self._usual, dtype)
        self._check(device.check, arguments)
        if self._has_gradients:
            self._check(device.check_gradients, _requiring_grad(arguments, _floats(arguments)))

    def check_registration(self, device: Device, dtype: torch.dtype) -> None:
        """Its schema, its fake kernel and its autograd formula must agree with its kernel."""
        if not device.has("eager"):
            pytest.skip("needs the feature `eager`")
        tests = ["test_schema", "test_faketensor", "test_aot_dispatch_dynamic"]
        if self._has_gradients and device.type in ("cpu", "cuda"):  # It knows no other backend.
            tests.append("test_autograd_registration")
        for variant in self._signature.variants():
            arguments = self._signature.draw(self._usual, dtype, variant)
            # With no tests it shows that the op runs, so that an error with them is no refusal.
            for chosen in [tests] if variant else [[], tests]:
                call = self._op, chosen, self._has_gradients, arguments
                device.check(opchecked, *call, reference=lambda *call: self._on_cpu(**call[-1]))

    def _every_size(self) -> Iterator[Sizes]:
        """One dimension changes at a time."""
        usual = self._usual
        found = [usual._replace(batch=b) for b in _BATCHES if BATCH in self._signature.dimensions]
        for name in usual.named:
            found += (usual._replace(named={**usual.named, name: n}) for n in _LENGTHS)
        return filter(self._signature.fits, [usual, *found])

    def _check(self, check: Callable[..., None], arguments: Arguments) -> None:
        __tracebackhide__ = True
        args, kwargs = self._spelled(arguments)
        check(self._op, *args, reference=self._on_cpu, **kwargs)

    def _spelled(self, arguments: Arguments) -> tuple[list[Any], Arguments]:
        """Uses keywords where it can, so that a failure has the op's own names in it."""
        if _KEYWORDS_OF_CHECK.isdisjoint(arguments):
            return [], arguments
        return torch_private.by_position(self._overload, arguments)

    def _on_cpu(self, *args: Any, **kwargs: Any) -> Any:
        arguments = torch_private.by_name(self._overload, args, kwargs)
        positional, keywords = torch_private.by_position(self._overload, arguments)
        return self._reference(*positional, **keywords)


def opchecked(op: Any, tests: list[str], with_gradients: bool, arguments: dict[str, Any]) -> Any:
    """Gives the op's result, once these tests of `torch.library.opcheck` have passed."""

    def own_copy(value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        return value.clone().requires_grad_(with_gradients and value.is_floating_point())

    if tests:
        copies = {name: own_copy(value) for name, value in arguments.items()}
        torch.library.opcheck(op, (), copies, test_utils=tests)
    return op(**arguments)


def _floats(arguments: Arguments) -> list[str]:
    return [name for name, v in arguments.items() if torch.is_tensor(v) and v.is_floating_point()]


def _requiring_grad(arguments: Arguments, names: list[str]) -> Arguments:
    return arguments | {name: arguments[name].detach().requires_grad_() for name in names}
