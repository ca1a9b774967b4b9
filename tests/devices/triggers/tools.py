"""What the triggers are written with."""

import torch

from conformance.devices.emulation import chips

NAN, INF = float("nan"), float("inf")
RAISES = "raises"


def device():
    return chips.installed.type


def t(data, dtype=None, card=0):
    return torch.tensor(data, dtype=dtype).to(f"{device()}:{card}")


def after(change, tensor):
    change(tensor)
    return tensor


def is_nan(tensor):
    return tensor.cpu().float().isnan()


def ramp(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape).to(device())


def rounded(tensor, decimals=2):
    """Flat, and with no digits that depend on the CPU."""
    return [round(value, decimals) for value in tensor.detach().cpu().flatten().tolist()]


def gradient(function, tensor):
    return torch.autograd.grad(function(tensor.requires_grad_()).sum(), tensor)[0]


def backend():
    return getattr(torch, device())
