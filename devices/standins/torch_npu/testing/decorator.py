"""Turns one test method into one for each dtype and storage format."""

import inspect
from collections.abc import Callable
from itertools import product
from typing import Any

import torch

Test = Callable[..., Any]


def Dtypes(*dtypes: torch.dtype) -> Callable[[Test], Test]:
    return _varying("dtype", dtypes)


def Formats(*formats: int) -> Callable[[Test], Test]:
    return _varying("format", formats)


def _varying(axis: str, values: tuple[object, ...]) -> Callable[[Test], Test]:
    def mark(test: Test) -> Test:
        vars(test).setdefault("axes", {})[axis] = values
        return test

    return mark


def instantiate_tests(cls: type) -> type:
    for name, test in list(vars(cls).items()):
        if axes := dict(sorted(getattr(test, "axes", {}).items())):
            delattr(cls, name)
            for values in product(*axes.values()):
                suffix = "_".join(str(value).removeprefix("torch.") for value in values)
                setattr(cls, f"{name}_{suffix}", _given(test, dict(zip(axes, values, strict=True))))
    return cls


def _given(test: Test, values: dict[str, object]) -> Test:
    """An axis goes to the parameter whose name holds its own, as "format" to `npu_format`."""
    parameters = inspect.signature(test).parameters
    offered = {**values, "device": "npu"}
    arguments = {name: offered[axis] for name in parameters for axis in offered if axis in name}
    return lambda self: test(self, **arguments)
