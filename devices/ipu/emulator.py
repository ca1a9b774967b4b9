"""An emulated IPU: it runs a whole function, with CPU tensors in and out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from conformance.devices import faults as known_faults
from conformance.devices import probe, torch_private
from conformance.devices.adapter import Adapter, Watch
from conformance.devices.emulation.adapter import faults_for_repro
from conformance.devices.emulation.chips import Chip
from conformance.devices.emulation.fallback import NEED_FLOAT32
from conformance.devices.ipu import kernels
from conformance.devices.ipu.declarations import DECLARATIONS
from conformance.devices.torch_private import map_leaves, name_of, tensors_in

CHIP = Chip(name="ipu", type="ipu", model="emulated Graphcore IPU", declarations=DECLARATIONS)

_KERNELS: dict[str, Callable[..., torch.Tensor]] = {
    "_to_copy": kernels.cast,
    "copy_": kernels.copy,
    "bincount": kernels.bincount,
    "bucketize": kernels.bucketize,
}


def run(function: Callable[..., Any], *tensors: torch.Tensor) -> Any:
    """Run `function` as an IPU would run its graph."""
    CHIP.require("to", *(tensor.dtype for tensor in tensors))
    inputs = [kernels.cast(tensor) for tensor in tensors]
    with torch.no_grad(), torch_private.Intercept(_run_op):
        outputs = function(*inputs)
    return map_leaves(kernels.cast, outputs)


def _run_op(op: torch_private.Op, *args: Any, **kwargs: Any) -> Any:
    dtypes = [tensor.dtype for tensor in tensors_in([*args, *kwargs.values()])]
    CHIP.require(name_of(op), *dtypes, *filter(None, [kwargs.get("dtype")]))
    if kernel := _KERNELS.get(str(op).split(".")[1]):
        return kernel(*args, **kwargs)
    if _depends_on_data(op, args):
        raise RuntimeError(f"{op} cannot be compiled: an IPU needs static shapes and values")
    if not dtypes and kwargs.get("dtype") in kernels.NARROWED:  # A factory works in 32 bits too.
        kwargs["dtype"] = kernels.NARROWED[kwargs["dtype"]]
    floats = {
        dtype for dtype in (*dtypes, kwargs.get("dtype")) if dtype and dtype.is_floating_point
    }
    is_written = torch_private.written_names(op)
    if name_of(op) in NEED_FLOAT32 and floats == {torch.float16} and not is_written:
        return _in_float32(op, args, kwargs)
    return map_leaves(_narrow, op(*args, **kwargs))


def _in_float32(op: torch_private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For an op whose float16 kernel has a bug on the CPU."""
    wide = map_leaves(lambda t: t.float() if t.is_floating_point() else t, args)
    options = {**kwargs, "dtype": torch.float32} if kwargs.get("dtype") else kwargs
    return map_leaves(torch.Tensor.half, op(*wide, **options))


def _depends_on_data(op: torch_private.Op, args: tuple[Any, ...]) -> bool:
    if name_of(op) == "index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags


def _narrow(tensor: torch.Tensor) -> torch.Tensor:
    return kernels.cast(tensor) if tensor.dtype in kernels.NARROWED else tensor


class IpuAdapter(Adapter):
    def run(self, function: Callable[..., Any], *tensors: torch.Tensor) -> Any:
        return run(function, *tensors)

    def free_memory(self) -> int | None:
        return probe.free_host_memory()

    @contextmanager
    def watch(self, aten_op: str) -> Iterator[Watch]:
        name = aten_op.partition(".")[0]
        if any(name in gap.ops for gap in DECLARATIONS.unsupported):
            yield Watch()
        else:
            yield Watch("native" if name in _KERNELS else "fallback")


def install(faults: Sequence[str] = ()) -> None:
    """Switch on these faults. CONFORMANCE_FAULTS, when set, replaces them."""
    known_faults.switch_on(known_faults.choose(faults_for_repro(faults), "ipu"))


def check_available() -> None:
    """It is no torch device, so any supported torch can run it."""


def open_emulated(index: int, faults: Sequence[str]) -> Adapter:
    probe.require_card("ipu", index, 1)
    known_faults.switch_on(known_faults.choose(faults, "ipu"))
    setup = ["from conformance.devices.ipu.emulator import run"]
    if faults:
        setup = [f"{setup[0]}, install", f"install(faults={list(faults)!r})"]
    return IpuAdapter(
        name="ipu",
        type="cpu",
        emulated=True,
        chip=CHIP.model,
        versions=probe.versions("numpy"),
        features=frozenset(),
        declarations=DECLARATIONS,
        faults=tuple(faults),
        setup_source="\n".join(setup),
    )
