"""What the engine knows about an op: its oracle, its simplest call, and the ways to spell it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from conformance.dtypes import INDEX_DTYPES, REAL_DTYPES
from conformance.engine.source.literals import literal
from conformance.oracles.bincount import bincount
from conformance.oracles.cast import cast
from conformance.oracles.expected import Expected, Oracle, Outcome
from conformance.oracles.histc import histc
from conformance.oracles.searchsorted import bucketize, searchsorted

Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class Op:
    """A form is a Python expression, so what runs is the text that a failure shows."""

    name: str
    oracle: Callable[..., Expected | Outcome]  # Its parameters name the op's arguments.
    # By name, "plain" first. Tensors go by their argument's name, and "out" writes to `out`.
    forms: Callable[[Arguments], dict[str, str]]
    simplest: Callable[[Arguments], Arguments]  # A tiny valid call with the same dtypes.
    aten: Callable[[Arguments], str] | None = None  # The overload, for detecting fallback.
    is_transfer: bool = False  # It can move data, so copies are its business.
    scope: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # Names in its forms.
    # The rest is for an op that `functions.op_of` made.
    function: Callable[..., Any] | None = None
    runs_on_cpu: bool = False  # So the CPU can say whether a variation of it is valid.
    canonical: str = ""  # Source that makes unique tensors of `actual`.
    result_names: Sequence[str] = ()

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.oracle)

    @property
    def takes_special_values(self) -> bool:
        """Core suites choose their own, a vendor's kernel has a domain, and NaN has no slope."""
        return self.runs_on_cpu and not self.result_names

    @property
    def reads_storage(self) -> bool:
        """Its result rightly depends on its input's layout."""
        return getattr(self.function, "__name__", "").startswith("as_strided")


def spell(function: str, arguments: Arguments, positional: int, *more: str) -> str:
    """A call's source, with the first `positional` arguments by position."""
    texts = {
        name: name if isinstance(value, torch.Tensor) else literal(value)
        for name, value in arguments.items()
    }
    parts = [
        text if at < positional else f"{name}={text}"
        for at, (name, text) in enumerate(texts.items())
    ]
    return f"{function}({', '.join([*parts, *more])})"


def _torch_forms(name: str, arguments: Arguments, positional: int, has_out: bool) -> dict[str, str]:
    forms = {"plain": spell(f"torch.{name}", arguments, positional)}
    if hasattr(torch.Tensor, name):
        first, *rest = arguments
        forms["method"] = spell(f"{first}.{name}", {n: arguments[n] for n in rest}, positional - 1)
    if has_out and "out" not in arguments:
        forms["out"] = forms["empty_out"] = spell(f"torch.{name}", arguments, positional, "out=out")
    return forms


def _tiny(like: Any, allowed: tuple[torch.dtype, ...], otherwise: torch.dtype) -> torch.Tensor:
    dtype = getattr(like, "dtype", None)
    return torch.tensor([0, 1], dtype=dtype if dtype in allowed else otherwise)


def _simplest_bincount(arguments: Arguments) -> Arguments:
    simplest = {"input": _tiny(arguments["input"], INDEX_DTYPES, torch.int32), "minlength": 2}
    if (weights := arguments.get("weights")) is not None:
        simplest["weights"] = torch.ones(2).to(weights.dtype)
    return simplest


def _simplest_histc(arguments: Arguments) -> Arguments:
    values = _tiny(arguments["input"], REAL_DTYPES, torch.float32)
    return {"input": values, "bins": 2, "min": 0, "max": 2}


def _search_op(name: str, oracle: Oracle, boundaries: str, has_scalar_out: bool) -> Op:
    def is_tensor(arguments: Arguments) -> bool:
        return isinstance(arguments["input"], torch.Tensor)

    def simplest(arguments: Arguments) -> Arguments:
        edges = _tiny(arguments[boundaries], REAL_DTYPES, torch.float32)
        tiny = {boundaries: edges, "input": _tiny(arguments["input"], REAL_DTYPES, edges.dtype)}
        return {name: tiny[name] for name in arguments if name in tiny}

    return Op(
        name,
        oracle,
        forms=lambda given: _torch_forms(name, given, 2, has_scalar_out or is_tensor(given)),
        simplest=simplest,
        aten=lambda given: f"{name}.{'Tensor' if is_tensor(given) else 'Scalar'}",
    )


_CAST_METHODS = {
    torch.bool: "bool",
    torch.uint8: "byte",
    torch.int8: "char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long",
    torch.float16: "half",
    torch.bfloat16: "bfloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.complex32: "chalf",
    torch.complex64: "cfloat",
    torch.complex128: "cdouble",
}


def _cast_forms(arguments: Arguments) -> dict[str, str]:
    dtype = arguments["dtype"]
    forms = {
        "plain": f"input.to({dtype})",
        "out": "out.copy_(input)",
        "type": f"input.type({dtype})",
        "copy": f"input.to({dtype}, copy=True)",
    }
    if method := _CAST_METHODS.get(dtype):
        forms["method"] = f"input.{method}()"
        if hasattr(torch, legacy := f"_cast_{method.title()}"):
            forms["_cast"] = f"torch.{legacy}(input)"
    if dtype == arguments["input"].dtype:
        forms["clone"] = "input.clone()"
        forms["contiguous"] = "input.contiguous()"
        forms["resolve"] = "input.resolve_conj().resolve_neg()"
    return forms


OPS: dict[Callable[..., Any], Op] = {
    torch.bincount: Op(
        "bincount",
        bincount,
        forms=lambda given: _torch_forms("bincount", given, 1, has_out=False),
        simplest=_simplest_bincount,
        aten=lambda given: "bincount",
    ),
    torch.histc: Op(
        "histc",
        histc,
        forms=lambda given: _torch_forms("histc", given, 1, has_out=True),
        simplest=_simplest_histc,
        aten=lambda given: "histc",
    ),
    torch.bucketize: _search_op("bucketize", bucketize, "boundaries", has_scalar_out=False),
    torch.searchsorted: _search_op(
        "searchsorted", searchsorted, "sorted_sequence", has_scalar_out=True
    ),
    torch.Tensor.to: Op(
        "to",
        cast,
        forms=_cast_forms,
        simplest=lambda given: {**given, "input": torch.ones(2).to(given["input"].dtype)},
        aten=lambda given: "_to_copy",
        is_transfer=True,
    ),
}
