"""Makes an emulator act as a real stack is read to, in the way that STACK names."""

import os
import time
from pathlib import Path

import torch

from conformance.devices import torch_private
from conformance.devices.emulation import (
    attention,
    bincount,
    copies,
    fallback,
    memory,
    recurrent,
    streams,
)

STACK = os.environ["STACK"]
STATE = Path(os.environ["MOCK_STATE"])


def acts_as(stack, module, step):
    def register(replacement):
        if stack == STACK:
            clean = getattr(module, step)
            setattr(module, step, lambda *args, **kwargs: replacement(clean, *args, **kwargs))

    return register


has_failed = False


@acts_as("a queue that drops kernels after a failed launch", fallback, "run")
def _(clean, op, *args, **kwargs):
    global has_failed
    if torch_private.name_of(op) == "exp" and args[0].dtype == torch.float64:
        has_failed = True
        raise RuntimeError("call aclnnExp failed, error code is 161002")
    result = clean(op, *args, **kwargs)
    if has_failed:
        memory.on_host(result).zero_()
    return result


@acts_as("kernels that refuse float64", fallback, "run")
def _(clean, op, *args, **kwargs):
    dtypes = [kwargs.get("dtype"), *(t.dtype for t in torch_private.tensors_in(args))]
    if torch.float64 in dtypes:
        raise RuntimeError("Required aspect fp64 is not supported on the device")
    return clean(op, *args, **kwargs)


@acts_as("a full second card", memory, "adopt")
def _(clean, buffer, card):
    if card == 1:
        raise torch.OutOfMemoryError("NPU out of memory")
    return clean(buffer, card)


@acts_as("a workspace for each stream", streams, "set_stream")
def _(clean, stream, held=set()):  # noqa: B006
    held.add(stream)
    (STATE / "streams").write_text(str(len(held)))
    clean(stream)


@acts_as("an abort for an index out of range", fallback, "run")
def _(clean, op, *args, **kwargs):
    try:
        return clean(op, *args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if "out of bounds for dimension" in str(error):
            os.abort()
        raise


@acts_as("a slow compiler", bincount, "kernel")
def _(clean, *args, **kwargs):
    time.sleep(0.4)
    return clean(*args, **kwargs)


@acts_as("a forked helper", bincount, "kernel")
def _(clean, *args, **kwargs):
    if os.fork() == 0:
        while not (STATE / "over").exists():
            time.sleep(0.1)
        os._exit(0)
    os.abort()


@acts_as("a float8 cast that spoils the device", copies, "to_copy")
def _(clean, tensor, **options):
    global has_failed
    if options.get("dtype") == torch.float8_e5m2:
        has_failed = True
    if has_failed:
        raise RuntimeError("call aclnnCast failed")
    return clean(tensor, **options)


@acts_as("a young backend", recurrent, "run")
def _(clean, name, *args):
    if name == "_thnn_fused_gru_cell_backward":
        args = args[0] * 1.01, *args[1:]
    if name == "_thnn_fused_lstm_cell":
        raise NotImplementedError(f"Could not run 'aten::{name}' with arguments from this backend")
    return clean(name, *args)


@acts_as("a young backend", fallback, "run")
def _(clean, op, *args, **kwargs):
    if torch_private.name_of(op) == "native_dropout":
        raise NotImplementedError("Could not run 'aten::native_dropout' with these arguments")
    return clean(op, *args, **kwargs)


@acts_as("attention that loses its scale in the backward pass", attention, "efficient_backward")
def _(clean, *args, scale=None):
    return clean(*args)


@acts_as("products that add up in float16", fallback, "run")
def _(clean, op, *args, **kwargs):
    result = clean(op, *args, **kwargs)
    if torch_private.name_of(op) == "mm":
        left, right, total = map(memory.on_host, (*args, result))
        total.zero_()
        for first, second in zip(left.split(8, 1), right.split(8), strict=True):
            total.copy_(total + first.float() @ second.float())
    return result


def linear_backward(x, gradient, weight, wanted):
    rows = gradient.reshape(-1, len(weight))
    return gradient @ weight, rows.t() @ x.reshape(len(rows), -1), rows.sum(0)


if STACK == "a kernel for linear":
    library = torch.library.Library("aten", "IMPL")
    library.impl("linear_backward", linear_backward, "PrivateUse1")
    library.impl("linear", lambda x, w, b=None: x @ w.t() + (0 if b is None else b), "PrivateUse1")
