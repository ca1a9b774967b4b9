"""For tests that need several cards."""

from collections.abc import Callable
from typing import Any
from unittest import skipIf

from .. import npu


def skipIfUnsupportMultiNPU(npu_number: int) -> Callable[[Any], Any]:
    return skipIf(npu.device_count() < npu_number, f"needs {npu_number} cards")
