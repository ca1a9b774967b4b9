"""The entries of PyTorch's OpInfo database, as this suite needs them."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from conformance.api import STANDARD_DTYPES, function_named
from conformance.suites.common.families import first_result
from conformance.torchapi.opinfo import database

# The database wraps these so that the tensor under test comes first.
_SWAPS_ARGUMENTS = {"einsum", "polygamma", "special.polygamma", "where"}
_SWAPS_ARGUMENTS |= {"nn.functional.embedding", "nn.functional.embedding_bag"}
_HAS_SIDE_RESULTS = {"native_batch_norm", "native_group_norm", "native_layer_norm"}
_HAS_SIDE_RESULTS |= {"_batch_norm_with_update", "_native_batch_norm_legit"}
_SEEDING_WRAPPER = "wrapper_set_seed"


Domain = tuple[float | None, float | None]  # None is an open end.


class Sample(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Entry:
    name: str  # "div"
    variant: str  # "div.floor_rounding", or the name again.
    _info: Any

    @cached_property
    def aliases(self) -> set[str]:
        aten = (self._info.aten_name or "").partition(".")[0]
        return {self.variant, aten, *(alias.name for alias in self._info.aliases)} - {""}

    @cached_property
    def function(self) -> Callable[..., Any]:
        """The public one where it takes the samples, so that a failure shows a plain call."""
        if self.name in _HAS_SIDE_RESULTS:
            return first_result
        wrapper: Callable[..., Any] = self._info.op
        names = set(getattr(getattr(wrapper, "__code__", None), "co_names", ()))
        if names == {self.name} and callable(method := getattr(torch.Tensor, self.name, None)):
            return method  # type: ignore[no-any-return]
        is_seeded = _SEEDING_WRAPPER in names
        return function_named(self.name) if is_seeded or self.name in _SWAPS_ARGUMENTS else wrapper

    @cached_property
    def dtypes(self) -> list[torch.dtype]:
        known = self._info.supported_dtypes("cpu")
        return [dtype for dtype in STANDARD_DTYPES if dtype in known]

    @property
    def gradient_dtypes(self) -> list[torch.dtype]:
        known = self._info.supported_backward_dtypes("cpu")
        return [dtype for dtype in self.dtypes if dtype in known]

    @property
    def operands(self) -> int:
        """Of a pointwise op that OpInfo describes as one, and else 0."""
        return {"UnaryUfuncInfo": 1, "BinaryUfuncInfo": 2}.get(type(self._info).__name__, 0)

    @property
    def domains(self) -> list[Domain]:
        """Of each operand of a pointwise op."""
        if self.operands != 2:
            return [getattr(self._info, "domain", (None, None))]
        sides = self._info.lhs_make_tensor_kwargs, self._info.rhs_make_tensor_kwargs
        return [(side.get("low"), side.get("high")) for side in sides]

    @property
    def takes_a_scalar(self) -> bool:
        return bool(self._info.supports_rhs_python_scalar)

    @property
    def has_second_derivatives(self) -> bool:
        return bool(self._info.supports_autograd and self._info.supports_gradgrad)

    @property
    def has_forward_mode(self) -> bool:
        return bool(self._info.supports_forward_ad)

    @property
    def has_invalid_calls(self) -> bool:
        return self._info.error_inputs_func is not None

    def samples(
        self, dtype: torch.dtype, *, requires_grad: bool = False, further: bool = False
    ) -> list[Sample]:
        """They are drawn from torch's default generator, and so follow from the case's seed."""
        make = (further and self._info.reference_inputs_func) or self._info.sample_inputs_func
        _seed_every_generator()
        # Torch's own imports sympy, which would add an eighth to the time of running one case.
        with mock.patch("torch.broadcast_shapes", np.broadcast_shapes):
            return self._unpacked(make(self._info, "cpu", dtype, requires_grad))

    def invalid_calls(self) -> list[Sample]:
        _seed_every_generator()
        errors = self._info.error_inputs_func(self._info, "cpu")
        return self._unpacked(error.sample_input for error in errors)

    def _unpacked(self, samples: Iterable[Any]) -> list[Sample]:
        found = []
        for sample in samples:
            args, kwargs = [sample.input, *sample.args], dict(sample.kwargs)
            if self.name in _SWAPS_ARGUMENTS:
                args[:2] = args[1::-1]
            if self.name in _HAS_SIDE_RESULTS:
                args.insert(0, self.name)
            if self._info.is_factory_function:
                kwargs["device"] = "cpu"
            found.append(Sample(tuple(args), kwargs))
        return found


@cache
def entries() -> dict[str, Entry]:
    """By variant."""
    return {info.full_name: Entry(info.name, info.full_name, info) for info in database()}


@cache
def entries_named(name: str) -> list[Entry]:
    """Every variant of one op."""
    return [entry for entry in entries().values() if entry.name == name]


def _seed_every_generator() -> None:
    seed = int(torch.randint(2**31, ()))
    random.seed(seed)
    np.random.seed(seed)
