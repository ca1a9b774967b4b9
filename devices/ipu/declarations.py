"""What PopTorch does and does not do."""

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
        Unsupported(ops=("histc", "searchsorted"), reason="PopTorch has no handler for this op"),
        Unsupported(
            ops=(
                *("fft.hfft", "fft.hfft2", "fft.hfftn", "fft.irfft", "fft.irfft2", "fft.irfftn"),
                "stft",
            ),
            reason="it computes with complex numbers, which an IPU lacks",
        ),
        Unsupported(
            ops=(
                *("avg_pool1d", "avg_pool2d", "avg_pool3d", "local_response_norm"),
                *("conv1d", "conv2d", "conv3d"),
                *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
            ),
            dtypes=("int64",),
            reason="it has a kernel for 64-bit integers, and none for 32-bit ones",
        ),
        Unsupported(
            ops=("max_pool2d_with_indices_backward",),
            reason="it takes only 64-bit indices, which an IPU lacks",
        ),
        Unsupported(
            dtypes=(
                *("bfloat16", "complex32", "complex64", "complex128"),
                *("uint16", "uint32", "uint64", *get_args(Float8Name)),
            ),
            reason="PopTorch cannot move this dtype to or from an IPU",
        ),
        Unsupported(dtypes=MICROSCALING_DTYPES, reason="an IPU has no microscaling formats"),
    ),
    deviations=(
        Deviation(
            name="narrows-64-bit-types",
            reason="an IPU has no 64-bit types: PopTorch uses int32 and float32 instead",
        ),
        Deviation(
            name="needs-static-shapes",
            reason="a graph is compiled before its data is known, and cannot read it on the way",
        ),
        Deviation(
            name="bincount-length-is-minlength",
            reason="shapes are fixed at compilation, so the length cannot follow the data",
        ),
        Deviation(
            name="bincount-keeps-weights-dtype",
            reason="PopTorch scatters the weights into a tensor of their own dtype",
        ),
    ),
)
