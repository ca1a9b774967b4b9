"""Backends of `torch.compile`, and faults of collectives, for the tests of audits."""

import os

import torch
import torch.distributed as dist

_libraries = []


def _rewriting(change):
    def backend(graph, _):
        for node in graph.graph.nodes:
            if node.target is torch.tanh and os.environ.get("CONFORMANCE_FAULTS") != "":
                change(node)
        graph.recompile()
        return graph.forward

    return backend


@_rewriting
def drops_a_factor(node):
    node.args = node.args[0].args[:1]


@_rewriting
def passes_the_gradient_through(node):
    node.target = straight_through


def straight_through(x):
    return x + (torch.tanh(x) - x).detach()


def spoil(name, output):
    """Makes one collective of the CPU give rank 1 a last element that is 1% too large."""
    kernel = torch.library.get_kernel(f"c10d::{name}", "CPU")

    def wrong(keys, *args):
        result = kernel.call_boxed(keys, *args)
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        if dist.get_rank() == 1:
            output(args).view(-1).numpy()[-1] *= 1.01
        return result

    _libraries.append(torch.library.Library("c10d", "IMPL"))
    _libraries[-1].impl(name, wrong, "CPU", with_keyset=True, allow_override=True)


def spoil_all_reduce():
    spoil("allreduce_", lambda args: args[0][0])


def loses_the_history(graph, _):
    is_fixed = os.environ.get("CONFORMANCE_FAULTS") == ""
    return graph.forward if is_fixed else torch.no_grad()(graph.forward)


def forgets_the_update(graph, _):
    for node in graph.graph.find_nodes(op="call_function", target=torch._foreach_addcdiv_):
        graph.graph.erase_node(node)
    graph.recompile()
    return graph.forward
