"""A device's features in words, for a reader who has not seen its adapter."""

import re

from conformance.formats.results import DeviceInfo

MEANINGS = {
    "eager": "ops that run one at a time, on tensors that stay on the device",
    "own_memory": "device tensors that are not CPU tensors",
    "current_card": "a way to get and set the current card",
    "named_method": "a tensor method that is named after the device, like `Tensor.cuda()`",
    "synchronize": "a way to wait for the device",
    "rng_state": "a way to seed, save and restore the device's random state",
    "generators": "a `torch.Generator` on the device",
    "streams": "streams on the device",
    "events": "events on the device",
    "pinned_memory": "pinned host memory",
    "non_blocking": "copies with `non_blocking=True`",
    "compiles": "a compiler, chosen with `--compile`",
    "graph_gradients": "gradients of a graph's results",
    "graph_layouts": "graph inputs with any strides",
    "graph_in_place": "graphs that write to their inputs",
    "graph_reuse": "a graph that is called again with other values and shapes",
    "graph_arguments": "graph arguments that are no tensors",
    "graph_packing": "many calls in one graph",
}
_NEEDS_A_FEATURE = re.compile(r"needs the feature (?:`eager` or )?`(\w+)`")


def explained(reason: str) -> str:
    """A reason for a skip, with the feature that it names put in words."""
    match = _NEEDS_A_FEATURE.fullmatch(reason)
    if match and match[1] in MEANINGS:
        return f"needs {MEANINGS[match[1]]} (the feature `{match[1]}`)"
    return reason


def fallback_target(device: DeviceInfo) -> str:
    """Where a call goes that the device, or the compiler under test, does not run itself."""
    return "eager mode" if "compiles" in device.features else "the CPU"
