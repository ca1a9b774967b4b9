"""One call that an audited script is making: what is read before it, and judged after it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from conformance.audit import sampling
from conformance.devices import Adapter, torch_private
from conformance.devices.torch_private import Op, python_overrides, tensors_in
from conformance.engine.check_results import NotChecked, Notes, Passed
from conformance.ops.open_choices import UNINITIALISED
from conformance.ops.table import spec_of
from conformance.oracles.expected import Gap, Unjudgeable
from conformance.recorded.conventions import acts_on_memory, unchecked
from conformance.recorded.description import describe_tensor, span_of
from conformance.recorded.ruled import on_meta
from conformance.recorded.snapshot import Snapshot, download, take_snapshot
from conformance.results import SAMPLED_OUT, Execution

_LEFT_OUT = NotChecked(SAMPLED_OUT, gap=Gap.HARMLESS)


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

    @property
    def _has_no_values(self) -> bool:
        """Whether it only allocates, or points a tensor at memory that is there already."""
        name = torch_private.name_of(self.op)
        points = self.op.is_view or torch.Tag.inplace_view in self.op.tags
        return spec_of(name).is_uninitialised or (points and acts_on_memory(self.op))

    def keep_inputs(self) -> None:
        if self._has_no_values:
            if self.is_due:
                with suppress(Exception), on_the_cpu():
                    self.blank = on_meta(self.op, self.arguments)
            return
        if self.why_not_judged or self.op.is_view:
            return
        with suppress(Exception), _reading():  # As when memory is short.
            torch_private.run_pending_graph(self.adapter.type)
            if self.is_due:
                self.before = _downloaded(self.arguments)
            else:
                self.before = sampling.with_copies_of_the_written(self.op, self.arguments)

    def run(self, make_the_call: Callable[[], Any]) -> Any:
        if self.why_not_judged or not self.is_due:
            return make_the_call()
        with self.adapter.watch(str(self.op).removeprefix("aten.")) as watch:
            result = make_the_call()
        self.execution = watch.execution
        return result

    def after_a_result(self, result: Any) -> Snapshot | Passed | NotChecked:
        """A snapshot, if the call is to be judged by its values."""
        op, before = self.op, self.before
        if self._has_no_values:
            return self._by_its_sizes(result) if self.is_due else _LEFT_OUT
        if self.why_not_judged:
            return unchecked(self.why_not_judged)
        if op.is_view:
            return self._after_a_view(result) if self.is_due else _LEFT_OUT
        if before is None:
            return unchecked(Unjudgeable("its inputs could not be read"))
        with _reading():
            try:
                if not self.is_due:
                    if not sampling.makes_nan_or_infinity(op, before, self.arguments, result):
                        return _LEFT_OUT
                    before = _downloaded(before)
                snapshot = take_snapshot(op, before, self.arguments, result, self.adapter)
                is_in_autograd = torch_private.running_autograd_node() is not None
                return replace(snapshot, follows_its_forward=is_in_autograd)
            except RuntimeError as error:  # An asynchronous device raises only now.
                if self.is_due:
                    return Snapshot(op, before, before, [], error=error, is_private=True)
                # Any call may be the cause.
                return unchecked(Unjudgeable("its results could not be read"))

    def after_an_error(self, error: Exception) -> Snapshot | NotChecked:
        operands = tensors_in(list(self.arguments.values()))
        is_mixed = len({each.device for each in operands if each.ndim or not each.is_cpu}) > 1
        if self.op.namespace != "aten":
            return unchecked(Unjudgeable("the call raised, and the script may be at fault"))
        if is_mixed and "device" in str(error).lower():
            return NotChecked("the script mixed tensors of two devices", gap=Gap.HARMLESS)
        try:
            with _reading():
                before = _downloaded(self.before or self.arguments)
        except RuntimeError:
            return unchecked(Unjudgeable("the call raised, and its inputs could not be read"))
        return Snapshot(self.op, before, before, [], error=error, is_private=True)

    def _by_its_sizes(self, result: torch.Tensor) -> Snapshot | Passed | NotChecked:
        blank = self.blank
        if blank is None:
            return unchecked(self.why_not_judged or Unjudgeable("its sizes cannot be worked out"))
        if self.why_not_judged:
            source = self.arguments.get("source", self.arguments["self"])
            is_apart = torch.is_tensor(source) and not torch_private.share_memory(source, result)
            # A backend may choose the strides of a tensor that it resizes.
            compared = 2 if "resize" in str(self.op) else 4
            if is_apart or _geometry(result)[:compared] != _geometry(blank)[:compared]:
                return unchecked(Unjudgeable("its sizes or its strides are not those of the CPU"))
            return Passed(notes=Notes(aten_ops={torch_private.name_of(self.op): self.execution}))
        if (result.dtype, result.shape) == (blank.dtype, blank.shape):
            return NotChecked(UNINITIALISED.reason, gap=UNINITIALISED.gap)
        with _reading():
            before = _downloaded(self.arguments)
            return take_snapshot(self.op, before, self.arguments, result, self.adapter)

    def _after_a_view(self, result: Any) -> Snapshot | Passed:
        """One with the CPU's sizes, strides and offset is right. Any other has its values read."""
        with on_the_cpu(), suppress(RuntimeError):
            if self._has_the_cpus_geometry(tensors_in(result)):
                return Passed(
                    notes=Notes(aten_ops={torch_private.name_of(self.op): self.execution})
                )
        with _reading():
            torch_private.run_pending_graph(self.adapter.type)
            before = _downloaded(self.arguments)
            return take_snapshot(self.op, before, self.arguments, result, self.adapter)

    def _has_the_cpus_geometry(self, views: list[torch.Tensor]) -> bool:
        name, base = next(iter(self.arguments.items()))
        offset = base.storage_offset()
        span = offset + span_of(describe_tensor(base, has_a_host=False))
        blank = torch.empty(span, dtype=base.dtype, device="cpu")  # It is never touched.
        alike = blank.as_strided(base.shape, base.stride(), offset)
        theirs = tensors_in(torch_private.call_by_name(self.op, self.arguments | {name: alike}))
        are_of_the_base = all(torch_private.share_memory(base, view) for view in views)
        return are_of_the_base and list(map(_geometry, views)) == list(map(_geometry, theirs))


def _geometry(view: torch.Tensor) -> tuple[object, ...]:
    lazy_bits = view.is_conj(), view.is_neg()
    return view.dtype, view.shape, view.stride(), view.storage_offset(), lazy_bits


def _downloaded(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: download(value) for name, value in arguments.items()}


@contextmanager
def _reading() -> Iterator[None]:
    """For the audit's own calls on the device, which autograd and autocast must not see."""
    with torch_private.usual_dispatch(), python_overrides(enabled=True):
        yield


@contextmanager
def on_the_cpu() -> Iterator[None]:
    """For its calls on the CPU, which the script's modes and warning filters must not reach."""
    with torch_private.usual_dispatch(), python_overrides(enabled=False), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
