"""Gives the fused recurrent cells, and the whole recurrent layers of cuDNN, MIOpen and MPS."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conformance.oracles.accelerators.layers import Results

aten = torch.ops.aten

_MODES = aten.rnn_relu, aten.rnn_tanh, aten.lstm, aten.gru  # As cuDNN and MIOpen number them.
_WITH_BIASES = 4  # Tensors to a layer, at least.


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
) -> Results:
    """The workspace is judged too, since the backward op is given nothing else to go by."""
    sums = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(4, 1)
    gates = sums[0].sigmoid(), sums[1].sigmoid(), sums[2].tanh(), sums[3].sigmoid()
    admit, keep, candidate, emit = gates
    cell = keep * cx + admit * candidate
    return emit * cell.tanh(), cell, torch.cat(gates, 1)


def lstm_cell_gradients(
    grad_hy: Tensor | None,
    grad_cy: Tensor | None,
    cx: Tensor,
    cy: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> Results:
    if grad_hy is None and grad_cy is None:
        return ()
    admit, keep, candidate, emit = workspace.chunk(4, 1)
    squashed = cy.tanh()
    of_hidden = torch.zeros_like(cy) if grad_hy is None else grad_hy
    of_cell = _biased(aten.tanh_backward(of_hidden * emit, squashed), grad_cy)
    of_each_gate = [
        aten.sigmoid_backward(of_cell * candidate, admit),
        aten.sigmoid_backward(of_cell * cx, keep),
        aten.tanh_backward(of_cell * admit, candidate),
        aten.sigmoid_backward(of_hidden * squashed, emit),
    ]
    of_gates = torch.cat(of_each_gate, 1)
    return of_gates, of_cell * keep, of_gates.sum(0) if has_bias else None


def gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
) -> Results:
    of_input = _biased(input_gates, input_bias).chunk(3, 1)
    of_hidden = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset, keep = ((of_input[at] + of_hidden[at]).sigmoid() for at in (0, 1))
    candidate = (of_input[2] + reset * of_hidden[2]).tanh()
    workspace = torch.cat([reset, keep, candidate, hx, of_hidden[2]], 1)
    return candidate + keep * (hx - candidate), workspace


def gru_cell_gradients(grad_hy: Tensor, workspace: Tensor, has_bias: bool) -> Results:
    reset, keep, candidate, previous, recalled = workspace.chunk(5, 1)
    of_candidate = aten.tanh_backward(grad_hy * (1 - keep), candidate)
    of_reset = aten.sigmoid_backward(of_candidate * recalled, reset)
    of_keep = aten.sigmoid_backward(grad_hy * (previous - candidate), keep)
    of_input = torch.cat([of_reset, of_keep, of_candidate], 1)
    of_hidden = torch.cat([of_reset, of_keep, of_candidate * reset], 1)
    of_biases = [of_input.sum(0), of_hidden.sum(0)] if has_bias else []
    return of_input, of_hidden, grad_hy * keep, *of_biases


class _Layers(NamedTuple):
    """Holds the options of a stack of recurrent layers."""

    op: Any
    has_biases: bool
    depth: int
    is_bidirectional: bool
    is_batch_first: bool
    batch_sizes: Sequence[int] = ()  # Of each step, if the sequences are packed.

    def run(self, source: Tensor, states: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        """Packs the input, so that one call serves every layout."""
        is_packed = bool(self.batch_sizes)
        steps = source.transpose(0, 1) if self.is_batch_first and not is_packed else source
        sizes = torch.tensor(self.batch_sizes or [steps.shape[1]] * len(steps))
        state = states if self.op is aten.lstm else states[0]
        options = self.has_biases, self.depth, 0.0, False, self.is_bidirectional
        with torch.backends.mkldnn.flags(False, allow_tf32=None):  # Its LSTM has no float64.
            result, *last = self.op.data(steps.flatten(0, -2), sizes, state, weights, *options)
        if not is_packed:
            result = result.unflatten(0, steps.shape[:2])
            result = result.transpose(0, 1) if self.is_batch_first else result
        return [result, *last]

    def gradients(
        self, source: Tensor, states: list[Tensor], weights: list[Tensor], upstream: Results
    ) -> list[Tensor]:
        """Gives that of the input, then those of the states, and then those of the weights."""
        with torch.enable_grad():
            leaves = [each.detach().requires_grad_() for each in (source, *states, *weights)]
            split = 1 + len(states)
            results = self.run(leaves[0], leaves[1:split], leaves[split:])
            pairs = zip(results, upstream, strict=False)
            filled = [torch.zeros_like(result) if each is None else each for result, each in pairs]
            return list(torch.autograd.grad(results, leaves, filled))


def layers(
    input: Tensor,
    weight: list[Tensor],
    weight_stride0: int,
    hx: Tensor,
    cx: Tensor | None,
    mode: int,
    num_layers: int,
    batch_first: bool,
    bidirectional: bool,
    batch_sizes: list[int],
    grad_output: Tensor | None = None,
    grad_hy: Tensor | None = None,
    grad_cy: Tensor | None = None,
    output_mask: list[bool] | None = None,
) -> Results:
    """Serves both passes of cuDNN and MIOpen. Only the backward one has `output_mask`."""
    has_biases = weight_stride0 >= _WITH_BIASES
    stack = _Layers(_MODES[mode], has_biases, num_layers, bidirectional, batch_first, batch_sizes)
    states = [hx, cx] if stack.op is aten.lstm and cx is not None else [hx]
    if output_mask is None:
        return stack.run(input, states, weight)
    found: list[Tensor | None] = [
        *stack.gradients(input, states, weight, (grad_output, grad_hy, grad_cy))
    ]
    if len(states) == 1:
        found.insert(2, None)
    return [each if output_mask[min(at, 3)] else None for at, each in enumerate(found)]


def lstm_on_mps(
    input: Tensor,
    hx: list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
    grad_y: Tensor | None = None,
    grad_hy: Tensor | None = None,
    grad_cy: Tensor | None = None,
) -> Results:
    """Serves both passes. Autograd calls the backward one with at least one gradient."""
    stack = _Layers(aten.lstm, has_biases, num_layers, bidirectional, batch_first)
    upstream = grad_y, grad_hy, grad_cy
    if all(each is None for each in upstream):
        return stack.run(input, hx, params)
    return stack.gradients(input, hx, params, upstream)
