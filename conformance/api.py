"""All that a suite may import."""

from conformance.cases.custom_ops import custom_op_tests
from conformance.cases.device import Device
from conformance.cases.kernels import kernel_tests
from conformance.declarations import CastPolicy
from conformance.errors import InvalidCall
from conformance.formats.settings import is_asked_for
from conformance.inputs import (
    SHAPES,
    SIZES,
    edge_values,
    every_value,
    neighbours,
    random_tensor,
    rounding_ties,
    tensors,
)
from conformance.oracles.references import register_reference
from conformance.program.helpers import assert_same, home_of, rejected
from conformance.program.printing import function_named
from conformance.sources.products import Product
from conformance.sources.recorded.workloads import workload_cases
from conformance.torchapi.dtypes import (
    ALL_DTYPES,
    COMPLEX_DTYPES,
    FLOAT8_DTYPES,
    FLOAT_DTYPES,
    INDEX_DTYPES,
    REAL_DTYPES,
    STANDARD_DTYPES,
)

__all__ = [
    "ALL_DTYPES",
    "COMPLEX_DTYPES",
    "FLOAT8_DTYPES",
    "FLOAT_DTYPES",
    "INDEX_DTYPES",
    "REAL_DTYPES",
    "SHAPES",
    "SIZES",
    "STANDARD_DTYPES",
    "CastPolicy",
    "Device",
    "InvalidCall",
    "Product",
    "assert_same",
    "custom_op_tests",
    "edge_values",
    "every_value",
    "function_named",
    "home_of",
    "is_asked_for",
    "kernel_tests",
    "neighbours",
    "random_tensor",
    "register_reference",
    "rejected",
    "rounding_ties",
    "tensors",
    "workload_cases",
]
