"""Known bugs, and legal differences, that can be switched on in an emulator."""

from conformance.devices.faults import (  # noqa: F401  (Importing registers their faults.)
    bincount,
    casts,
    compilers,
    convolution,
    copies,
    derivatives,
    elementwise,
    extremes,
    factories,
    histc,
    indexing,
    legal,
    linalg,
    losses,
    matmul,
    narrowing_casts,
    normalization,
    quantized,
    random,
    recurrent,
    reductions,
    runtime,
    search,
    sequences,
    shapes,
    sorting,
    training,
)
from conformance.devices.faults.fault import FAULTS, Fault, choose, switch_on

# Known bugs and differences that are no fault here, and why.
NOT_CARRIED = {
    "cuda-bincount-value-above-int-max": "its result needs 17 GB of host memory",
    "flaggems-bucketize-tail-overread": "it changes no value, and the emulators map no guard pages",
    "mps-pin-memory-wrong-device": "a Python backend cannot pin memory",
    "xpu-solve-nan-called-singular": "PyTorch promises nothing of linalg for a matrix with NaN",
    "legal-histc-counts-exactly": "it is always on: the clean emulators count in integers",
}

__all__ = ["FAULTS", "NOT_CARRIED", "Fault", "choose", "switch_on"]
