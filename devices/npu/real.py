"""A real Ascend NPU, through torch_npu."""

import importlib
import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType

from conformance.devices import execution, probe
from conformance.devices.adapter import Adapter, Watch
from conformance.devices.eager import EagerAdapter, open_backend
from conformance.devices.npu.declarations import DECLARATIONS, NO_BFLOAT16, SATURATION_MODE
from conformance.devices.precision import PrecisionSwitch
from conformance.errors import SetupError, in_brief

_FALLBACK_NOTICE = re.compile(
    r"The operator '(?:aten::)?([\w.]+)' is not currently supported on the NPU backend"
)


@dataclass(kw_only=True)
class NpuAdapter(EagerAdapter):
    # The notice comes once per op and process, so an op is overheard only until it first succeeds.
    fell_back: dict[str, bool] = field(default_factory=dict)

    @contextmanager
    def watch(self, aten_op: str) -> Iterator[Watch]:
        watch = Watch(execution.from_kernel_table(aten_op, self.type))
        if aten_op in self.fell_back:
            watch.execution = "fallback" if self.fell_back[aten_op] else watch.execution
            yield watch
            return
        try:
            with execution.overhearing_stderr() as heard:
                yield watch
            self.fell_back[aten_op] = False
        finally:
            if _FALLBACK_NOTICE.search(heard.decode(errors="replace")):
                self.fell_back[aten_op], watch.execution = True, "fallback"


def find_stack() -> tuple[bool, str]:
    if importlib.util.find_spec("torch_npu") is None:
        return False, "torch_npu is not installed"
    return True, "torch_npu is installed"


def open_real(index: int) -> Adapter:
    try:
        torch_npu = importlib.import_module("torch_npu")
    except Exception as error:
        raise SetupError(
            f"torch_npu is installed but does not import ({in_brief(error)}). "
            "Source CANN's set_env.sh, and check that torch_npu matches this torch."
        ) from error
    adapter = open_backend(NpuAdapter, "npu", index, "Check the driver with npu-smi info.")
    adapter.setup_source = f"import torch_npu\n{adapter.setup_source}".strip()
    adapter.declarations = DECLARATIONS
    # HF32 is Ascend's TF32. It is on by default for convolutions.
    adapter.precision_switches = {
        kind: PrecisionSwitch(f"npu.{name}.allow_hf32")
        for kind, name in (("matmul", "matmul"), ("convolution", "conv"))
        if hasattr(getattr(adapter.module, name, None), "allow_hf32")
    }
    if probe.attempt(lambda: adapter.module.is_support_inf_nan()) is False:
        adapter.declarations += SATURATION_MODE
    if probe.attempt(lambda: adapter.module.is_bf16_supported()) is False:
        adapter.declarations += NO_BFLOAT16
    stack = {part: _version_of(part, torch_npu) for part in ("cann", "driver")}
    adapter.versions |= {part: version for part, version in stack.items() if version}
    return adapter


def _version_of(part: str, torch_npu: ModuleType) -> str:
    return str(probe.attempt(lambda: torch_npu.utils.get_cann_version(part.upper())) or "")
