"""Ops that change only sizes, strides or the storage, for which the CPU's kernels do."""

from typing import Any

from conformance.devices import torch_private
from conformance.devices.torch_private import Op

OPS = (
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"),
    "is_set_to",
)


def run(op: Op, *args: Any, **kwargs: Any) -> Any:
    return torch_private.run_cpu_kernel(op, *args, **kwargs)
