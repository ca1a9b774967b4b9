"""Switches such as TF32, which let a device cut the float32 operands of some ops short."""

import operator
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

_BITS = {"highest": 0, "high": 11, "medium": 8, False: 0, True: 11}
_BITS |= {"": 0, "none": 0, "ieee": 0, "tf32": 11, "bf16": 8}
# From torch 2.9, a switch that is off inherits from these. Each stands before those that it rules.
_INHERITED = ("backends", "backends.cudnn", "backends.mkldnn.conv", "backends.mkldnn.rnn")


@dataclass(frozen=True)
class PrecisionSwitch:
    """One switch, which is an attribute below `torch`, or a function whose name starts `set_`."""

    path: str  # As in "backends.cudnn.allow_tf32".
    on: bool | str = True
    off: bool | str = False
    getter: Callable[[], bool | str] | None = None  # It is needed if the path cannot be read.

    def read(self) -> bool | str:
        return self.getter() if self.getter else bool(_in_torch(self.path))

    def operand_bits(self) -> int:
        """Returns how many bits an operand keeps just now, or 0 if it keeps all."""
        return _BITS[self.read()]

    def source(self) -> str:
        """Returns the Python that puts the switch as it is now."""
        is_function = self.path.rpartition(".")[2].startswith("set_")
        return f"torch.{self.path}" + ("({!r})" if is_function else " = {!r}").format(self.read())


def set_switch(path: str, value: bool | str) -> None:
    *owners, name = path.split(".")
    owner: Any = torch
    for each in owners:
        owner = getattr(owner, each)
    # Importing PyTorch's test utilities, as a vendor's tests do, freezes `torch.backends`.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        if name.startswith("set_"):
            getattr(owner, name)(value)
        else:
            setattr(owner, name, value)


def switched(path: str, inside: bool | str, afterwards: bool | str) -> ExitStack:
    """Sets a switch for the length of a `with` block. Repro scripts hold a copy of this."""
    set_switch(path, inside)
    stack = ExitStack()
    stack.callback(set_switch, path, afterwards)
    return stack


def without_onednn() -> ExitStack:
    """Switches oneDNN off for the length of a `with` block, and touches no other switch.

    `torch.backends.mkldnn.flags` would leave oneDNN's precision fixed at what it had inherited.
    """
    return switched("backends.mkldnn.enabled", False, bool(torch.backends.mkldnn.enabled))


def clear_inherited_precision() -> None:
    for owner in _INHERITED:
        if _fp32_precision(owner) in ("tf32", "bf16"):
            set_switch(f"{owner}.fp32_precision", "ieee")


def _in_torch(path: str) -> Any:
    return operator.attrgetter(path)(torch)


def _fp32_precision(owner: str) -> str:
    """Reads the API of torch 2.9, whose getters never raise. An older torch gives ""."""
    try:
        return str(_in_torch(f"{owner}.fp32_precision"))
    except (AttributeError, AssertionError):  # Some versions of `cuda.matmul` raise the second.
        return ""


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # A script has used the newer API.
        found = {_fp32_precision(f"backends.{name}.matmul") for name in ("cuda", "mkldnn")}
        return "medium" if "bf16" in found else "high" if "tf32" in found else "highest"


def _allows_tf32(newer: str, older: str) -> bool:
    precision = _fp32_precision(newer)
    return precision == "tf32" if precision else bool(_in_torch(older).allow_tf32)


def _cublas_precision() -> str:
    """cuBLAS has no mode below TF32, so "medium" means to it what "high" does."""
    return "high" if _allows_tf32("backends.cuda.matmul", "backends.cuda.matmul") else "highest"


def _cudnn_allows_tf32() -> bool:
    return _allows_tf32("backends.cudnn.conv", "backends.cudnn")


def _accumulates_in_float16() -> bool:
    return bool(getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))


def _newer_switch(owner: str) -> PrecisionSwitch:
    """Makes a switch that only the API of torch 2.9 has. In an older torch it is always off."""
    path = f"backends.{owner}"
    return PrecisionSwitch(f"{path}.fp32_precision", "tf32", "ieee", partial(_fp32_precision, path))


# These are set through the older API, which every supported torch has. It sets the newer one's
# state too, whereas the newer one leaves the older getters raising, and torch still calls those.
MATMUL = PrecisionSwitch("set_float32_matmul_precision", "high", "highest", _matmul_precision)
CUDA_SWITCHES = {
    "matmul": PrecisionSwitch(MATMUL.path, MATMUL.on, MATMUL.off, _cublas_precision),
    "convolution": PrecisionSwitch("backends.cudnn.allow_tf32", getter=_cudnn_allows_tf32),
}
CUDA_UNVARIED_SWITCHES = {
    "recurrent": _newer_switch("cudnn.rnn"),
    "float16 sums": PrecisionSwitch(
        "backends.cuda.matmul.allow_fp16_accumulation", getter=_accumulates_in_float16
    ),
}
ONEDNN_SWITCHES = {
    "convolution": _newer_switch("mkldnn.conv"),
    "recurrent": _newer_switch("mkldnn.rnn"),
}
