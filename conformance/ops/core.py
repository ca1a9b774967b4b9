"""The core ops: for each, its numpy oracle and its simplest call."""

from typing import Any

import torch

from conformance.dtypes import INDEX_DTYPES, REAL_DTYPES
from conformance.ops.spec import Arguments, CoreOp
from conformance.oracles.exact.bincount import bincount
from conformance.oracles.exact.cast import cast
from conformance.oracles.exact.histc import histc
from conformance.oracles.exact.searchsorted import bucketize, searchsorted


def _tiny(like: Any, allowed: tuple[torch.dtype, ...], otherwise: torch.dtype) -> torch.Tensor:
    """Two elements in the dtype of `like`, unless that dtype is what makes a call invalid."""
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


def _simplest_search(arguments: Arguments) -> Arguments:
    name = "boundaries" if "boundaries" in arguments else "sorted_sequence"
    boundaries = _tiny(arguments[name], REAL_DTYPES, torch.float32)
    return {name: boundaries, "input": _tiny(arguments["input"], REAL_DTYPES, boundaries.dtype)}


def _tensor_or_scalar(arguments: Arguments) -> str:
    return "Tensor" if isinstance(arguments["input"], torch.Tensor) else "Scalar"


BINCOUNT = CoreOp(
    function=torch.bincount,
    oracle=bincount,
    simplest=_simplest_bincount,
    positional=1,
    overload=lambda arguments: "bincount",
)
HISTC = CoreOp(
    function=torch.histc,
    oracle=histc,
    simplest=_simplest_histc,
    positional=1,
    overload=lambda arguments: "histc",
)
BUCKETIZE = CoreOp(
    function=torch.bucketize,
    oracle=bucketize,
    simplest=_simplest_search,
    positional=2,
    overload=lambda arguments: f"bucketize.{_tensor_or_scalar(arguments)}",
)
SEARCHSORTED = CoreOp(
    function=torch.searchsorted,
    oracle=searchsorted,
    simplest=_simplest_search,
    positional=2,
    overload=lambda arguments: f"searchsorted.{_tensor_or_scalar(arguments)}",
)
CAST = CoreOp(
    function=torch.Tensor.to,
    oracle=cast,
    simplest=lambda arguments: {**arguments, "input": torch.ones(2).to(arguments["input"].dtype)},
    positional=2,
    overload=lambda arguments: "_to_copy",
    method="to",
)
