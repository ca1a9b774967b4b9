"""Faults for the tests of audits and workloads. `--device-import=model_faults` registers them."""

import itertools
import math
import os
import signal
import time

import torch

from conformance.devices.faults.fault import Fault
from conformance.devices.faults.tools.kernels import overrides_kernel

CALLS = itertools.count(1)


def fault(name, *ops):
    return overrides_kernel(Fault(name, "all", name), *ops)


@fault("backward", "gelu_backward")
def _(call, *_, **__):
    call.run()[..., -2:] = 0


@fault("late", "gelu")
def _(call, *_, **__):
    if next(CALLS) >= 100:
        call.run().mul_(1.01)


@fault("nan-once", "addcdiv")
def _(call, parameter, *_, **__):
    result = call.run()
    if parameter.shape == (50,) and next(CALLS) == 5:
        result[0] = math.nan


@fault("one-value", "tanh")
def _(call, input):
    call.run().masked_fill_(input == 0.123456, 5)


@fault("crash", "gelu")
def _(call, *_, **__):
    if next(CALLS) == 4:
        os.kill(os.getpid(), signal.SIGSEGV)


@fault("hang", "gelu")
def _(call, *_, **__):
    if next(CALLS) == 4:
        print("hanging", flush=True)
        time.sleep(600)


@fault("missing", "gelu")
def _(call, *_, **__):
    raise NotImplementedError("no kernel for aten::gelu")


@fault("second-rank", "gelu")
def _(call, *_, **__):
    if os.environ["RANK"] == "1":
        call.run().add_(torch.tensor(0.5))


@fault("unscaled-dropout", "native_dropout")
def _(call, input, p, train):
    call.run()[0].mul_(1 - p)


@fault("total-weight", "nll_loss_forward")
def _(call, *_, **__):
    call.run()[1].mul_(2)


@fault("nan-q", "linalg_qr")
def _(call, *_, **__):
    call.run()[0].fill_(math.nan)


@fault("large-gradient", "native_group_norm_backward")
def _(call, upstream, *_, **__):
    gradient = call.run()[0]
    if gradient.numel() > 1000:
        gradient.zero_()


@fault("no-room", "mm")
def _(call, left, right):
    if left.shape == (8, 144):
        raise torch.OutOfMemoryError("out of memory")


@fault("quotes-its-input", "abs")
def _(call, input):
    if input.item() == 86753:
        raise RuntimeError(f"int64 value {input.item()} is too odd")


@fault("past-a-row", "mul")
def _(call, *_):
    view = call.run()
    if view.shape == (4, 5) and view.stride(0) > 5:
        view.as_strided([1], [1], view.storage_offset() + 5).zero_()
