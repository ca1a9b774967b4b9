"""Bends the emulated npu in the ways that BENT names, separated by commas."""

import os
import signal
from pathlib import Path

import torch

from conformance.devices import torch_private
from conformance.devices.emulation import bincount, copies, fallback, histc, memory, search

WAYS = os.environ.get("BENT", "").split(",")
STATE = Path(os.environ["MOCK_STATE"])


def bends(way, module, step):
    """The function takes the place of a step of the emulator, and is given the clean one."""

    def register(bent):
        if way in WAYS:
            clean = getattr(module, step)
            setattr(module, step, lambda *args, **kwargs: bent(clean, *args, **kwargs))
        return bent

    return register


def bends_op(way, name):
    """The function is given the clean call, ready to be made, and then its arguments."""

    def register(bent):
        @bends(way, fallback, "run")
        def run(clean, op, *args, **kwargs):
            if torch_private.name_of(op) != name:
                return clean(op, *args, **kwargs)
            return bent(lambda: clean(op, *args, **kwargs), *args)

        return bent

    return register


def changed(result, change):
    host = memory.on_host(result)
    host.copy_(change(host))
    return result


@bends("large uploads are zeros", copies, "transfer")
def _(clean, source, target, *rest):
    is_large = source.ndim == 2 and min(source.shape) >= 64 and source.is_floating_point()
    clean(torch.zeros_like(source) if source.is_cpu and is_large else source, target, *rest)


@bends("long int64 downloads lose their end", copies, "transfer")
def _(clean, source, target, *rest):
    clean(source, target, *rest)
    if target.is_cpu and target.dtype == torch.int64 and target.shape == (4097,):
        target[-1] = -5


def _mixed(args):
    return len({a.dtype for a in args if torch.is_tensor(a) and a.is_floating_point()}) > 1


@bends_op("mul refuses mixed floats", "mul")
def _(clean, *args):
    if _mixed(args):
        raise NotImplementedError("no mixed floats")
    return clean()


@bends_op("maximum asserts on mixed floats", "maximum")
def _(clean, *args):
    if _mixed(args):
        raise RuntimeError("INTERNAL ASSERT FAILED at kernel.cpp")
    return clean()


@bends("histc loses integers", histc, "kernel")
def _(clean, x, *args, **kwargs):
    if not x.is_floating_point():
        raise NotImplementedError("no integers")
    return clean(x, *args, **kwargs)


@bends("casts lose uint16", copies, "to_copy")
def _(clean, x, **options):
    if torch.uint16 in (x.dtype, options.get("dtype")):
        raise NotImplementedError("no uint16")
    return clean(x, **options)


@bends_op("sigmoid is a little off", "sigmoid")
def _(clean, *args):
    return changed(clean(), lambda result: result * 1.0001)


@bends_op("sigmoid is 42", "sigmoid")
def _(clean, *args):
    return changed(clean(), lambda result: torch.full_like(result, 42))


@bends("one bin is wrong", bincount, "count")
def _(clean, *args):
    counts = clean(*args)
    counts[-1:] += 1
    return counts


@bends("all bins are wrong", bincount, "count")
def _(clean, *args):
    return clean(*args) + 1


@bends("bincount is int32", bincount, "count")
def _(clean, *args):
    return clean(*args).astype("int32")


@bends("buckets are wrong", search, "find")
def _(clean, *args):
    return clean(*args) + 1


@bends_op("neg is the identity", "neg")
def _(clean, x):
    return changed(clean(), lambda result: -result)


@bends_op("fill raises", "fill")
def _(clean, *args):
    raise RuntimeError("the launch failed")


@bends_op("no flip", "flip")
@bends_op("no roll", "roll")
def _(clean, *args):
    raise NotImplementedError("no such kernel")


def _dies_once(how):
    def bent(clean, *args, **kwargs):
        if not (STATE / "died").exists():
            (STATE / "died").touch()
            os.kill(os.getpid(), how)
        return clean(*args, **kwargs)

    return bent


bends("bincount is killed once", bincount, "kernel")(_dies_once(signal.SIGKILL))
bends("bucketize aborts once", search, "bucketize")(_dies_once(signal.SIGABRT))
