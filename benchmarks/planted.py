"""Faults that only show in a model or a stack: late, at one size, in one layer, and so on."""

import itertools

import torch
import torch.distributed as dist

from conformance.devices.faults.fault import Fault
from conformance.devices.faults.tools.kernels import overrides_kernel

_CALLS = itertools.count(1)


@overrides_kernel(Fault("planted-one-size", "all", "A tail is lost at a width of 1,500"), "bmm")
def _one_size(call, *_):
    if (result := call.run()).shape[-1] == 1500:
        result[..., -4:] = 0


@overrides_kernel(
    Fault("planted-backward-only", "all", "The weight's gradient is 5% too small"),
    "convolution_backward",
)
def _backward_only(call, *_):
    call.run()[1].mul_(0.95)


@overrides_kernel(Fault("planted-hundredth-call", "all", "3% off from call 100 on"), "addmm")
def _hundredth_call(call, *_, **__):
    if next(_CALLS) >= 100:
        call.run().mul_(1.03)


# These are for `audit_stacks.py`. They wait for `for_the_stacks`, so that no other model gets them.
def for_the_stacks():
    weights = {}

    @overrides_kernel(Fault("planted-one-layer", "all", "1% off for one weight and one row"), "mm")
    def _one_layer(call, left, right):
        if weights.setdefault(float(right[0, 0]), len(weights)) == 123 and len(left) == 1:
            call.run().mul_(1.01)

    @overrides_kernel(Fault("planted-in-a-custom-op", "all", "1% off"), "silu")
    def _in_a_custom_op(call, *_):
        call.run().mul_(1.01)

    @overrides_kernel(Fault("planted-in-a-child", "all", "1% off"), "_softmax")
    def _in_a_child(call, *_):
        call.run().mul_(1.01)


def in_inductor():
    """Has a pass of Inductor's add a thousand times the epsilon before each `rsqrt`."""
    import torch._inductor.config

    def spoil(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.rsqrt.default):
            added = node.args[0]
            if added.target is torch.ops.aten.add.Tensor:
                added.args = added.args[0], 1000 * added.args[1]

    torch._inductor.config.post_grad_custom_post_pass = spoil


_LIBRARY = torch.library.Library("c10d", "IMPL")


def in_a_collective():
    """Has rank 0 send its last element of a reduce-scatter 1% too large."""
    kernel = torch.library.get_kernel("c10d::_reduce_scatter_base_", "CPU")

    # Gloo writes the output again at each wait, which would undo a change to that.
    def spoiled(keys, output, input, *arguments):
        sent = torch.from_numpy(input.numpy().copy())
        if dist.get_rank() == 0:
            sent.numpy()[-1] *= 1.01
        return kernel.call_boxed(keys, output, sent, *arguments)

    _LIBRARY.impl("_reduce_scatter_base_", spoiled, "CPU", with_keyset=True, allow_override=True)
