"""The `op_tester` of PopART's test tree: it builds a graph, runs it, and compares."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from conformance.devices.emulation.dtypes import Array
from conformance.devices.standins import leniency
from conformance.devices.standins.graph import GRADIENT_PREFIX, Builder


class ReductionType(Enum):
    Sum = "sum"
    Mean = "mean"


@dataclass(frozen=True)
class Session:
    """A finished run. A test's reference function may read the device's outputs from it."""

    outputs: Sequence[str]
    values: Mapping[str, Array]

    def getOutputTensor(self, index: int) -> Array:
        return self.values[self.outputs[index]]

    def getOutputTensorGrad(self, index: int) -> Array:
        return self.values[GRADIENT_PREFIX + self.outputs[index]]


class OpTester:
    def __init__(self) -> None:
        np.random.seed(0)
        self.rtol, self.atol = 1e-5, 1e-8
        self.equal_nan, self.check_shapes, self.check_dtypes = False, True, True
        self.options = SimpleNamespace()
        self.lossReduction = ReductionType.Mean

    def setPatterns(self, patterns: object, enableRuntimeAsserts: bool = True) -> None:
        """Patterns rewrite a graph and keep its results. The emulator runs it as it was built."""
        self.patterns = patterns

    def run(
        self,
        init_builder: Callable[[Builder], Sequence[str]],
        reference: Callable[[Session], Sequence[Any]],
        step_type: str = "infer",
        opsets: object = None,
        optimizer: object = None,
        seed: int | None = None,
    ) -> Session:
        """One step. In training the loss is the first tensor, reduced, and no weight is updated."""
        __tracebackhide__ = True
        if step_type not in ("infer", "train"):
            raise ValueError(f"unknown step type {step_type!r}")
        builder = Builder()
        names = init_builder(builder)
        reduce = getattr(torch, self.lossReduction.value)
        loss = (lambda values: reduce(values[names[0]])) if step_type == "train" else None
        session = Session(builder.outputs, builder.run(loss))
        references = reference(session)
        for at, name in enumerate(names):
            if references[at] is not None:
                self._compare(name, session.values[name], references[at])
        return session

    def _compare(self, name: str, actual: Array, reference: Any) -> None:
        __tracebackhide__ = True
        if isinstance(reference, torch.Tensor):
            reference = reference.numpy(force=True)
        if not isinstance(reference, np.ndarray | np.float32 | np.float16 | np.int32):
            raise TypeError(f"a reference cannot be a {type(reference).__name__}")
        expected = np.asarray(reference)
        for what, is_checked in (("shape", self.check_shapes), ("dtype", self.check_dtypes)):
            found, wanted = getattr(actual, what), getattr(expected, what)
            if is_checked and found != wanted:
                raise AssertionError(f"the {what} of {name} is {found}, expected {wanted}")
        if not np.allclose(actual, expected, self.rtol, self.atol, self.equal_nan):
            raise AssertionError(f"{name} is {actual.tolist()}, expected {expected.tolist()}")
        leniency.note_differences("op_tester", actual, expected)
