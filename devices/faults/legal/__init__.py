"""Ways to differ from the CPU and still be correct."""

from conformance.devices.faults.legal import (  # noqa: F401  (Importing registers their faults.)
    compilers,
    core_ops,
    matmuls,
    quantized,
    rounding,
    sums,
    ties,
    training,
)
