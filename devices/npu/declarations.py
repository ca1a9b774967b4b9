"""What Ascend documents about its NPUs. The real adapter and the emulator share it."""

from typing import get_args

from conformance.declarations import (
    MICROSCALING_DTYPES,
    Declarations,
    Deviation,
    Float8Name,
    Unsupported,
)

DECLARATIONS = Declarations(
    unsupported=(
        Unsupported(
            dtypes=("uint16", "uint32", "uint64", "complex32", *get_args(Float8Name)),
            reason="the NPU has no float8, complex32, or unsigned type wider than 8 bits",
        ),
        Unsupported(dtypes=MICROSCALING_DTYPES, reason="the NPU has no microscaling formats"),
        Unsupported(
            ops=("histc",),
            dtypes=("bfloat16", "float64", "uint8", "int8", "int16", "int32", "int64"),
            reason="the NPU's histc takes only float16 and float32",
        ),
        Unsupported(
            ops=("bucketize", "searchsorted"),
            dtypes=("bfloat16",),  # Nor is float64 documented, but Ascend's own tests use it.
            reason="the NPU does not search bfloat16",
        ),
    ),
    deviations=(
        Deviation(
            name="float64-cast-gives-float32",
            reason="torch_npu substitutes float32 when a tensor on the NPU is cast to float64",
        ),
    ),
)

SATURATION_MODE = Declarations(
    deviations=(
        Deviation(
            name="saturates-float-overflow",
            reason="in saturation mode, the only one on first-generation chips, nothing is inf",
        ),
    )
)

NO_BFLOAT16 = Declarations(
    unsupported=(Unsupported(dtypes=("bfloat16",), reason="bfloat16 needs Ascend910B1 or later"),)
)
