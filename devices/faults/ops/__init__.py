"""Faults in the ATen ops that the emulators run with the CPU's kernels."""

from conformance.devices.faults.ops import (  # noqa: F401  (Importing registers their faults.)
    blind_in_layers,
    blind_in_tensor_ops,
    in_elementwise,
    in_indexing,
    in_layers,
    in_reductions,
    legal_matmuls,
    legal_rounding,
    legal_sums,
    legal_ties,
)
