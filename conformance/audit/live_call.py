"""Reads what lies around one call of an audited script, as far as judging it needs."""

import cmath
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from conformance.devices import Adapter, following_private, torch_private
from conformance.devices.torch_private import Op, map_leaves, python_overrides, tensors_in
from conformance.engine.executors import Observation, Phase
from conformance.engine.live import download, downloaded, live_call, observe
from conformance.engine.trial import NotChecked, Notes, Passed, not_checked
from conformance.errors import Gap, Unjudgeable
from conformance.formats.results import SAMPLED_OUT, Execution
from conformance.ops.open_choices import UNINITIALISED
from conformance.ops.table import spec_of, writable_names
from conformance.oracles.call import Call
from conformance.oracles.kernel.conventions import acts_on_memory
from conformance.oracles.kernel.differences import on_meta
from conformance.program.data import View
from conformance.sources.recorded.description import is_dense
from conformance.torchapi.dtypes import numbers

LEFT_OUT = NotChecked(SAMPLED_OUT, gap=Gap.HARMLESS)
_FEW_ELEMENTS = 2**14  # Reading so many takes no longer than a call on the device does.
_TRACING = ("lazy", "xla")  # These must first run what is pending.
# These do not read what they write to.
_OVERWRITE = ("bernoulli", "copy", "exponential", "fill", "normal", "random", "uniform", "zero")


Seen = tuple[Call, Observation]  # A call that is to be judged by its values.


def unjudged(reason: Unjudgeable) -> NotChecked:
    return not_checked(reason, is_of_a_model=True)


@cache
def has_no_values(op: Op) -> bool:
    """Tells whether it only allocates, or points a tensor at memory that is there already."""
    points = op.is_view or torch.Tag.inplace_view in op.tags
    return spec_of(torch_private.full_name_of(op)).is_uninitialised or (
        points and acts_on_memory(op)
    )


@dataclass
class LiveCall:
    op: Op
    arguments: dict[str, Any]
    adapter: Adapter
    is_due: bool  # It is to be judged, whatever it gives.
    why_not_judged: Unjudgeable | None
    before: dict[str, Any] | None = None  # On the CPU if it is due, and else on the device.
    execution: Execution = "unknown"
    blank: torch.Tensor | None = None  # With the sizes of the result, if only those can be judged.

    def __post_init__(self) -> None:
        is_intact = not writable_names(self.op) and self.adapter.type not in _TRACING
        self.needs_its_inputs_read = self.is_due or not is_intact
        if not self.needs_its_inputs_read:
            self.before = self.arguments

    def keep_inputs(self) -> None:
        if has_no_values(self.op):
            if self.is_due:
                with suppress(Exception), on_the_cpu():
                    self.blank = on_meta(self.op, self.arguments)
            return
        if self.why_not_judged or self.op.is_view:
            return
        with suppress(Exception), reading():  # As when memory is short.
            torch_private.run_pending_graph(self.adapter.type)
            if self.is_due:
                self.before = downloaded(self.arguments)
            else:
                self.before = with_copies_of_the_written(self.op, self.arguments)

    def run(self, make_the_call: Callable[[], Any]) -> Any:
        if self.why_not_judged or not self.is_due:
            return make_the_call()
        with self.adapter.watch(str(self.op).removeprefix("aten.")) as watch:
            result = make_the_call()
        self.execution = watch.execution
        return result

    def after_a_result(self, result: Any) -> Seen | Passed | NotChecked:
        """Reads what the call gave, unless it is left out or its sizes alone settle it."""
        op, before = self.op, self.before
        if has_no_values(self.op):
            return self._by_its_sizes(result) if self.is_due else LEFT_OUT
        if self.why_not_judged:
            return unjudged(self.why_not_judged)
        if not all(map(is_dense, tensors_in(result))):
            return unjudged(Unjudgeable("only dense tensors are judged"))
        if op.is_view:
            return self._after_a_view(result) if self.is_due else LEFT_OUT
        if before is None:
            return unjudged(Unjudgeable("its inputs could not be read"))
        try:
            if not (self.is_due or self._has_made_a_nan(before, result)):
                return LEFT_OUT
            with reading():
                return self._seen(before if self.is_due else downloaded(before), result)
        except RuntimeError as error:  # An asynchronous device raises only now.
            if self.is_due:
                with reading():
                    return self._raised(before, error)
            return unjudged(Unjudgeable("its results could not be read"))  # Any call may be why.

    def _has_made_a_nan(self, before: dict[str, Any], result: Any) -> bool:
        outputs = tensors_in([result, *map(self.arguments.get, writable_names(self.op))])
        # Nearly every call comes here, and a plain tensor can be read with no preparation.
        is_plain = self.adapter.type not in _TRACING and all(map(_is_plain, outputs))
        with following_private.without_torch_functions() if is_plain else reading():
            return makes_nan_or_infinity(self.op, before, outputs)

    def after_an_error(self, error: Exception, *, is_left_out: bool) -> Seen | NotChecked:
        if is_left_out:
            return LEFT_OUT
        operands = tensors_in(list(self.arguments.values()))
        is_mixed = len({each.device for each in operands if each.ndim or not each.is_cpu}) > 1
        generator = self.arguments.get("generator")
        if (
            generator
            and generator.device.type != self.adapter.type
            and "generator" in str(error).lower()
        ):
            return NotChecked("the script gave a generator of another device", gap=Gap.HARMLESS)
        if is_mixed and "device" in str(error).lower():
            return NotChecked("the script mixed tensors of two devices", gap=Gap.HARMLESS)
        try:
            with reading():
                before = downloaded(self.before or self.arguments)
        except RuntimeError:
            return unjudged(Unjudgeable("the call raised, and its inputs could not be read"))
        return self._raised(before, error)

    def _seen(self, before: dict[str, Any], result: Any) -> Seen:
        call = live_call(self.op, self.arguments, before, self.adapter)
        seen = observe(call, self.arguments, result, self.adapter)
        seen.execution = self.execution
        return call, seen

    def _raised(self, before: dict[str, Any], error: Exception) -> Seen:
        call = live_call(self.op, self.arguments, before, self.adapter)
        return call, Observation(error=error, phase=Phase.CALL)

    def _by_its_sizes(self, result: torch.Tensor) -> Seen | Passed | NotChecked:
        blank = self.blank
        if blank is None:
            return unjudged(self.why_not_judged or Unjudgeable("its sizes cannot be worked out"))
        if self.why_not_judged:
            source = self.arguments.get("source", self.arguments["self"])
            is_apart = torch.is_tensor(source) and not torch_private.share_memory(source, result)
            # A backend may choose the strides of a tensor that it resizes.
            compared = 2 if "resize" in str(self.op) else 4
            if is_apart or _geometry(result)[:compared] != _geometry(blank)[:compared]:
                return unjudged(Unjudgeable("its sizes or its strides are not those of the CPU"))
            return Passed(
                notes=Notes(aten_ops={torch_private.full_name_of(self.op): self.execution})
            )
        if (result.dtype, result.shape) == (blank.dtype, blank.shape):
            return NotChecked(UNINITIALISED.reason, gap=UNINITIALISED.gap)
        with reading():
            return self._seen(downloaded(self.arguments), result)

    def _after_a_view(self, result: Any) -> Seen | Passed:
        """One with the CPU's sizes, strides and offset is right. Any other has its values read."""
        with on_the_cpu(), suppress(RuntimeError):
            if self._has_the_cpus_geometry(tensors_in(result)):
                return Passed(
                    notes=Notes(aten_ops={torch_private.full_name_of(self.op): self.execution})
                )
        with reading():
            torch_private.run_pending_graph(self.adapter.type)
            return self._seen(downloaded(self.arguments), result)

    def _has_the_cpus_geometry(self, views: list[torch.Tensor]) -> bool:
        name, base = next(iter(self.arguments.items()))
        view = View.of(base)
        blank = torch.empty(view.span, dtype=base.dtype, device="cpu")  # It is never touched.
        alike = blank.as_strided(*view)
        theirs = tensors_in(torch_private.call_by_name(self.op, self.arguments | {name: alike}))
        are_of_the_base = all(torch_private.share_memory(base, view) for view in views)
        return are_of_the_base and list(map(_geometry, views)) == list(map(_geometry, theirs))


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and not tensor.requires_grad


def _geometry(view: torch.Tensor) -> tuple[object, ...]:
    lazy_bits = view.is_conj(), view.is_neg()
    return view.dtype, view.shape, view.stride(), view.storage_offset(), lazy_bits


@contextmanager
def reading() -> Iterator[None]:
    """Hides the audit's own calls on the device from autograd and autocast."""
    with torch_private.usual_dispatch(), python_overrides(enabled=True):
        yield


@contextmanager
def on_the_cpu(*, backend_modes: bool = False) -> Iterator[None]:
    """Hides the audit's own calls from the script's modes and warning filters."""
    overrides = python_overrides(enabled=backend_modes)
    with torch_private.usual_dispatch(), overrides, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def with_copies_of_the_written(op: Op, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps the arguments as they are now, on the device, in case the call makes a NaN."""
    kept = writable_names(op) - _never_read(op)
    return {n: map_leaves(torch.clone, v) if n in kept else v for n, v in arguments.items()}


def makes_nan_or_infinity(op: Op, before: Mapping[str, Any], outputs: list[torch.Tensor]) -> bool:
    read = [value for name, value in before.items() if name not in _never_read(op)]
    return has_new_non_finite(read, outputs)


def has_new_non_finite(inputs: list[Any], outputs: list[torch.Tensor]) -> bool:
    """Tells whether an output holds NaN, or an infinity of a sign, that no input holds.

    So the -inf of a mask excuses no NaN. A NaN that an input has is another call's doing.
    """
    made = set().union(*map(_non_finite_in, {id(each): each for each in outputs}.values()))
    if not made:
        return False
    given = {repr(value) for value in inputs if isinstance(value, float)}
    return bool(made - given.union(*map(_non_finite_in, tensors_in(inputs))))


@cache
def _never_read(op: Op) -> set[str]:
    overwritten = (
        torch_private.written_names(op) if torch_private.full_name_of(op) in _OVERWRITE else ()
    )
    return {*torch_private.out_names(op), *overwritten}


def _non_finite_in(tensor: torch.Tensor) -> set[str]:
    """Gives those of "nan", "inf" and "-inf" that it holds.

    A sum is the cheapest way to ask a device about a large tensor. Only if that is not finite is
    the tensor read.
    """
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return set()
    summed = tensor.cpu() if tensor.numel() <= _FEW_ELEMENTS else tensor
    with suppress(Exception):  # The device cannot add this tensor, which is no fault of the call.
        total = summed.sum(dtype=torch.float32 if tensor.dtype == torch.float16 else None)
        if cmath.isfinite(total.cpu().item()):
            return set()
    values = numbers(download(summed))
    found = {"nan": np.isnan(values), "inf": values == np.inf, "-inf": values == -np.inf}
    return {name for name, mask in found.items() if mask.any()}
