"""Keeps a script's data out of the scalar arguments of a workload.

A number that has left a tensor cannot be followed through Python's arithmetic, or numpy's. So each
scalar is cut to one digit, as ranges are, unless it is known to be a constant.
"""

import ast
import linecache
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from decimal import ROUND_DOWN, Context, Decimal
from functools import cache, wraps
from types import FrameType
from typing import Any, cast
from unittest import mock

import torch

from conformance.devices.torch_private import Op, integer_list_names, integer_names, name_of

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_LIMITS = {torch.finfo(dtype).max for dtype in _FLOATS} | {2**bits - 1 for bits in (31, 63)}
# The integer parameters that no shape depends on. Any other is a size or a setting, and is kept.
_POSITIONS = {"index", "shifts", "diagonal", "ignore_index", "padding_idx"}
_POSITIONS |= {"low", "high", "from", "to"}
_ENDS = ("start", "end"), ("low", "high"), ("from", "to"), ("min", "max"), ("min_val", "max_val")
_MOST_ELEMENTS_NOTED = 1024  # A larger tensor is not spelled out in a script.
_MOST_NUMBERS_NOTED = 2**20


class ScalarFilter:
    """Rounds the scalars of each call, other than those that the calling code spells out."""

    def __init__(self) -> None:
        # A script may spell out its data too, so a number that it has read is no constant.
        self._read: set[float] = set()

    @contextmanager
    def watching_reads(self) -> Iterator[None]:
        """Notes what `tolist` and `numpy` give in any thread, since they make no ATen call."""
        tolist = torch.Tensor.tolist

        def noting(method: Any) -> Any:
            @wraps(method)
            def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                result = method(tensor, *args, **kwargs)
                if tensor.numel() <= _MOST_ELEMENTS_NOTED:
                    self.note_read(result if method is tolist else result.tolist())
                return result

            return read

        with ExitStack() as stack:
            for name in ("tolist", "numpy"):
                noted = noting(getattr(torch.Tensor, name))
                stack.enter_context(mock.patch.object(torch.Tensor, name, noted))
            yield

    def note_read(self, value: object) -> None:
        """Notes any numbers that a call has returned."""
        if isinstance(value, list):
            for item in value:
                self.note_read(item)
        elif isinstance(value, int | float) and len(self._read) < _MOST_NUMBERS_NOTED:
            self._read.add(abs(value))

    def without_data(self, op: Op, arguments: dict[str, Any]) -> dict[str, Any]:
        """Returns the arguments of a call that is as valid as the real one."""
        sizes, kept = (integer_names(op) | integer_list_names(op)) - _POSITIONS, dict(arguments)
        for name, value in arguments.items():
            if name not in sizes or (op.is_view and name in ("start", "end")):
                kept[name] = self._rounded(value)
            if name.startswith("scales") and isinstance(value, float) and kept[name] != value:
                kept[name] = None  # It must fit the output's size, from which it then follows.
        for low, high in _ENDS:
            ends = arguments.get(low, 0), arguments.get(high)
            if not all(isinstance(end, int | float) for end in ends):
                continue
            first, last = cast(tuple[float, float], ends)
            if name_of(op) == "arange" and isinstance(last - first, int):
                kept[high] = kept.get(low, 0) + last - first  # The length is a size.
            elif first < last and kept.get(low, 0) >= kept[high]:
                kept[high] = kept[low] + (1 if isinstance(last, int) else abs(kept[low]))
        return kept

    def _rounded(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._rounded(item) for item in value]
        if isinstance(value, complex):
            return complex(self._rounded(value.real), self._rounded(value.imag))
        if not isinstance(value, int | float) or not math.isfinite(value):
            return value
        rounded, size = _to_one_digit(value), abs(value)
        is_round = rounded == value or size in _LIMITS or math.frexp(size)[0] == 0.5
        if is_round or (size not in self._read and _is_spelled_out(size)):
            return value
        return rounded


def _to_one_digit(value: float) -> float:
    """It rounds towards zero, so a probability or an index stays in range, and none becomes 0."""
    rounded = Context(prec=1, rounding=ROUND_DOWN).plus(Decimal(str(value + 0)))
    if isinstance(value, int):
        return int(rounded)
    # A factor or an exponent of 1 would leave the kernel nothing to do.
    return math.copysign(2.0, value) if 1 < abs(value) < 2 else float(rounded)


def _is_spelled_out(number: float) -> bool:
    """Says whether it stands in the source of any code that is making the current call."""
    frame: FrameType | None = sys._getframe()
    while frame and number not in _numbers_in(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None


@cache
def _numbers_in(file: str) -> frozenset[float]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # It has changed on disk, or is no Python.
        return frozenset()
    values = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return frozenset(value for value in values if isinstance(value, int | float))
