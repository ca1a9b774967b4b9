"""A stand-in for PopART, on the emulated IPU: what tests that use `op_tester` ask of it."""

from conformance.devices.standins.graph import GRADIENT_PREFIX
from conformance.devices.standins.op_tester import ReductionType as ReductionType


def reservedGradientPrefix() -> str:
    return GRADIENT_PREFIX
