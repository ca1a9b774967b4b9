"""What the faulty kernels ask about CPU tensors, and do to them."""

import torch
from torch import Tensor

from conformance.devices.emulation import memory
from conformance.devices.emulation.dtypes import FLOATS
from conformance.devices.faults.tools import addressing

HALVES = (torch.float16, torch.bfloat16)
INEXACT = (*FLOATS, torch.complex64, torch.complex128)


def is_permuted(tensor: Tensor) -> bool:
    return not tensor.is_contiguous() and memory.is_dense(tensor)


def is_channels_last(tensor: Tensor) -> bool:
    """Whether it is so, and not contiguous as well."""
    return not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)


def misread(tensor: Tensor) -> Tensor:
    """What a kernel sees that takes the tensor to be contiguous."""
    return addressing.beside(tensor, addressing.read_densely(tensor))


def widened(tensor: Tensor) -> Tensor:
    """In the dtype that a device computes in: float32 for the 16-bit floats."""
    return tensor.float() if tensor.dtype in HALVES else tensor


def positions(length: int) -> Tensor:
    return torch.arange(length, device=memory.CPU)
