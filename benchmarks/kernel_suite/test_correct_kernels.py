"""Holds each correct kernel of the harness's own tests to its contract."""

import runpy
from pathlib import Path

from conformance.api import kernel_tests

KERNELS = runpy.run_path(str(Path(__file__).parents[2] / "tests" / "engine" / "correct_kernels.py"))

for contract, function in KERNELS["USUAL"].items():
    globals()[f"test_usual_{contract}"] = kernel_tests(contract, function)
for name, (contract, function) in KERNELS["VARIANTS"].items():
    globals()[f"test_variant_{name}"] = kernel_tests(contract, function)
