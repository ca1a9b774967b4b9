"""Ascend's `TestCase`. Its assertions give the vendor's verdicts, however lenient."""

import os
import random
import unittest
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch

from conformance.devices.standins import leniency

from .. import npu
from .common_utils import get_npu_device

_COMPARABLE = {"bool", "uint8", "uint16", "int8", "int16", "int32", "int64"}
_COMPARABLE |= {"float16", "float32", "float64"}


def run_tests() -> None:
    unittest.main()


class TestCase(unittest.TestCase):
    precision = 1e-5
    exact_dtype = False
    npu_device: str

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = get_npu_device()
        npu.set_device(cls.npu_device)

    def setUp(self) -> None:
        npu.set_device(get_npu_device())  # The harness restores its own card after each case.
        seed = int(os.environ.get("SEED", 666))
        torch.manual_seed(seed)
        random.seed(seed)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """The precision is an absolute bound, a relative one, and the share that may miss both."""
        __tracebackhide__ = True
        if isinstance(x, Sequence) and isinstance(y, Sequence):
            for first, second in zip(x, y, strict=False):
                self.assertRtolEqual(first, second, prec, prec16, auto_trans_dtype, message)
            if len(x) != len(y):
                leniency.note("assertRtolEqual", f"sequences of {len(x)} and {len(y)} items")
            return
        if torch.is_tensor(x) and torch.is_tensor(y):
            x = x.to(y.dtype) if auto_trans_dtype else x
            if x.dtype == y.dtype == torch.bfloat16:
                self._require(x.shape == y.shape, f"shape error: {x.shape}, {y.shape}", message)
                close = torch.allclose(x.cpu(), y.cpu(), rtol=prec16, atol=prec16)
                self._require(close, f"result error: {x}, {y}", message)
                leniency.note_differences("assertRtolEqual", _array(x), _array(y))
                return
        dtypes = _dtype_name(x), _dtype_name(y)
        x, y = _array(x), _array(y)
        self._require(x.shape == y.shape, f"shape error: {x.shape}, {y.shape}", message)
        self._require(dtypes[0] == dtypes[1], f"dtype error: {', '.join(dtypes)}", message)
        self._require(dtypes[0] in _COMPARABLE, f"cannot compare {dtypes[0]}", message)
        if not _is_mostly_close(x, y, prec16 if x.dtype == np.float16 else prec):
            self._require(False, f"result error: {x}, {y}", message)
        leniency.note_differences("assertRtolEqual", x, y)

    def assertEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        prec: Any = None,
        message: Any = "",
        allow_inf: bool = False,
        exact_dtype: bool | None = None,
        *,
        msg: Any = "",
    ) -> None:
        """Within an absolute bound, and by default whatever the dtypes."""
        __tracebackhide__ = True
        if isinstance(prec, str):
            prec, message = None, prec
        prec, message = self.precision if prec is None else prec, message or msg
        exact_dtype = self.exact_dtype if exact_dtype is None else exact_dtype

        def compare(first: Any, second: Any) -> None:
            __tracebackhide__ = True
            self.assertEqual(first, second, prec, message, allow_inf, exact_dtype)

        if torch.is_tensor(x) and torch.is_tensor(y):
            self._require(x.shape == y.shape, f"sizes differ: {x.shape}, {y.shape}", message)
            self._require(x.dtype == y.dtype or not exact_dtype, f"{x.dtype}, {y.dtype}", message)
            if not _is_within(_array(x), _array(y.cpu().to(x.dtype)), prec, allow_inf):
                self._require(False, f"{x} and {y} are not within {prec}", message)
            leniency.note_differences("assertEqual", _array(x), _array(y))
        elif torch.is_tensor(x) and isinstance(y, Number | np.bool_):
            compare(x.item(), y)
        elif torch.is_tensor(y) and isinstance(x, Number | np.bool_):
            compare(x, y.item())
        elif isinstance(x, Mapping) and isinstance(y, Mapping):
            super().assertEqual(set(x), set(y), message)
            compare([x[key] for key in x], [y[key] for key in x])
        elif _has_items(x) and _has_items(y):
            self._require(len(x) == len(y), f"lengths differ: {len(x)}, {len(y)}", message)
            for first, second in zip(x, y, strict=True):
                compare(first, second)
        elif _is_number(x) and _is_number(y):
            with np.errstate(all="ignore"):
                is_close = abs(x - y) <= prec or (allow_inf and x == y)
            self._require(is_close, f"{x} and {y} are not within {prec}", message)
            if x != y:
                leniency.note_differences("assertEqual", x, y)
        else:
            super().assertEqual(x, y, message)
        are_arrays = all(isinstance(each, torch.Tensor | np.ndarray) for each in (x, y))
        if are_arrays and _dtype_name(x) != _dtype_name(y):
            leniency.note("assertEqual", f"{_dtype_name(x)} as equal to {_dtype_name(y)}")

    def assertWarns(self, fn: Callable[[], object], msg: str = "") -> None:  # type: ignore[override]
        with super().assertWarns(Warning, msg=msg):
            fn()

    def _require(self, holds: object, problem: str, message: object) -> None:
        __tracebackhide__ = True
        if not holds:
            self.fail(f"{problem} ({message})" if message else problem)


def _is_mostly_close(x: Any, y: Any, precision: float) -> bool:
    """In the arrays' own dtype, so that integer differences wrap as they do for the vendor."""
    if x.dtype == bool:
        return np.array_equal(x, y)
    if not np.array_equal(np.isnan(x), np.isnan(y)):
        return False
    allowed = x.size * precision
    x, y = x[~np.isnan(x)], y[~np.isnan(y)]
    with np.errstate(all="ignore"):
        gap = np.abs(y - x)
        scale = np.maximum(np.abs(x), np.abs(y)) + (6e-8 if x.dtype == np.float16 else 1e-9)
        return any(np.sum(~(error <= precision)) <= allowed for error in (gap, gap / scale))


def _is_within(x: Any, y: Any, bound: float, allow_inf: bool) -> bool:
    if x.dtype.kind in "biu":
        return bool(np.all(np.abs(x[x != y].astype(object) - y[x != y].astype(object)) <= bound))
    with np.errstate(all="ignore"):
        is_close = (np.abs(x - y) <= bound) | (np.isnan(x) & np.isnan(y))
    return bool(np.all(is_close | (allow_inf & (x == y))))


def _array(value: Any) -> Any:
    if not torch.is_tensor(value):
        return np.asarray(value)
    tensor = value.cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _dtype_name(value: Any) -> str:
    dtype = value.dtype if torch.is_tensor(value) else np.asarray(value).dtype
    return str(dtype).removeprefix("torch.")


def _has_items(value: Any) -> bool:
    is_whole = isinstance(value, str | set | frozenset) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not is_whole


def _is_number(value: Any) -> bool:
    return isinstance(value, Number) and not isinstance(value, bool)
