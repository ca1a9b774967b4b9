"""Makes up the values of a recorded call, such that it is valid and has one right answer."""

import math
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from conformance.devices import Adapter, precision, torch_private
from conformance.devices.torch_private import Op
from conformance.errors import Unjudgeable, in_brief
from conformance.formats.workload import RecordedCall, Tensor
from conformance.ops.spec import OpSpec
from conformance.ops.table import writable_names
from conformance.oracles.call import Call
from conformance.oracles.kernel import kernel_call
from conformance.oracles.reference import ReferenceOracle
from conformance.program import helpers
from conformance.program.building import ProgramBuilder
from conformance.program.data import (
    RESULT,
    Method,
    Node,
    Place,
    Program,
    Ref,
    TensorSpec,
    differentiated,
    evaluate,
)
from conformance.sources.recorded import quantized
from conformance.sources.recorded.description import (
    describe_tensor,
    dtype_of,
    far_of,
    op_of,
    value_of,
    view_of,
)
from conformance.sources.recorded.workloads import RECURRENT_OPS, meta_arguments
from conformance.torchapi.dtypes import is_inexact

_SAVED = Ref("saved")
_GUARD = 32  # Elements after a tensor that is written to: a whole vector, on the widest units.
aten = torch.ops.aten
# An integer tensor of one of these names holds plain numbers. Any other may hold indices, sizes or
# offsets, which some kernels trust.
_PLAIN_NUMBERS = {
    *("self", "other", "input", "out", "src", "source", "value", "values", "tensors", "exponent"),
    *("mat1", "mat2", "min", "max", "tensor1", "tensor2", "elements", "test_elements"),
    *("batch1", "batch2", "mat", "vec", "vec1", "vec2", "tensor", "weight", "weights", "bias"),
    *("start", "end", "x", "n"),
}
_NEED_POSITIVE = {"log", "log2", "log10", "rsqrt", "sqrt", "running_var"}  # Ops and arguments.
_POSITIVE = (0.1, 2.0)
_ALONG_DIM = {
    *("gather", "scatter", "scatter_add", "scatter_reduce"),
    *("index_add", "index_copy", "index_fill", "index_reduce", "index_select"),
}


def with_made_up_values(
    call: RecordedCall, adapter: Adapter, seed: int, resized: Collection[str], *, is_exact: bool
) -> Call:
    """Raises `Unjudgeable` if valid values cannot be made up. What is `resized` gets no guard."""
    if call.namespace == "aten" and "attention" in call.name and call.name.endswith("backward"):
        raise Unjudgeable("what a fused attention saves for its backward pass cannot be made up")
    op, forward, builder = op_of(call), _FORWARDS.get(call.name), ProgramBuilder()
    guarded = writable_names(op).difference(resized)

    def input_for(name: str, tensor: Tensor) -> Ref:
        if name == "offs" and quantized.is_a_product(call):
            maker = quantized.offsets_maker(meta_arguments(call), seed)
            offsets = evaluate(maker, {})
            return builder.add(name, TensorSpec(offsets, offsets, maker=maker))
        guard = _GUARD if name in guarded else 0
        own_seed, count = seed + len(builder.inputs), view_of(tensor).span + guard
        exact = quantized.exact_maker(call, name, tensor, count, own_seed) if is_exact else None
        return builder.add(name, made_up_input(name, tensor, own_seed, guard, exact))

    arguments: dict[str, Any] = {}
    for name, argument in with_valid_ranges(call).arguments.items():
        is_saved = forward and name in forward.results
        arguments[name] = (
            Ref(f"saved_{name}") if is_saved else value_of(argument, partial(input_for, name))
        )
    if "device" in torch_private.required_names(op) and not call.tensors:
        arguments["device"] = arguments.get("device") or Place.CARD
    if call.op in RECURRENT_OPS:
        return _recurrent_call(call, arguments, builder, adapter, seed)
    before = _forward_pass(forward, arguments) if forward else []
    return kernel_call(op, arguments, builder.inputs, adapter, before)


def _recurrent_call(
    call: RecordedCall,
    arguments: dict[str, Any],
    builder: ProgramBuilder,
    adapter: Adapter,
    seed: int,
) -> Call:
    """Has the device take a whole layer apart in its own way, as it would in the model."""
    if arguments.get("dropout"):
        raise Unjudgeable("a recurrent layer with dropout has no one right answer")
    op, leaves = op_of(call), list(builder.inputs)

    def by_steps(*args: Any) -> Any:
        with precision.without_onednn():  # Its LSTM has no float64.
            return op(*args)

    args, _ = torch_private.by_position(op, arguments)
    program = Program(builder.inputs, (Node(op, tuple(args), name=RESULT),))
    if call.backward:
        upstream: list[Ref | None] = []
        for result in torch_private.tensors_in(
            torch_private.call_by_name(op, meta_arguments(call))
        ):
            described = describe_tensor(result.contiguous(), has_a_host=False)
            values = made_up_input("grad", described, seed + len(builder.inputs), guard=0)
            upstream.append(builder.add("grad", values))
        program = differentiated(program.with_inputs(builder.inputs), leaves, upstream)
    oracle = ReferenceOracle(reference=by_steps, operand_bits=adapter.operand_bits())
    return Call(call.name, op, OpSpec(), program, oracle)


def made_up_input(
    name: str, tensor: Tensor, seed: int, guard: int, maker: Node | None = None
) -> TensorSpec:
    dtype, view = dtype_of(tensor), view_of(tensor)
    low, high = tensor.range or ((-1, 1) if is_inexact(dtype) else (0, 1))
    options: dict[str, Any] = {"seed": seed}
    if tensor.fill is not None:
        options["fill"] = value_of(tensor.fill, dtype_of)
    if not is_inexact(dtype):  # `randint` takes one more than the highest.
        high = min(high, 2**63 - 2)
    maker = maker or Node(helpers.made_up, (view.span + guard, dtype, low, high), options)
    try:
        storage = evaluate(maker, {})
    except (RuntimeError, OverflowError) as error:
        raise Unjudgeable(f"no values can be made up for `{name}`: {in_brief(error)}") from None
    values, place = storage.as_strided(*view), Place.HOST if tensor.place == "host" else Place.CARD
    if tensor.strides or tensor.offset or guard:
        return TensorSpec(values, storage, view, place=place, maker=maker, far=far_of(tensor))
    # It goes up in its own shape, as the script's did, and so needs no view.
    return TensorSpec(values, values, place=place, maker=Node(Method("view"), (maker, view.sizes)))


def _forward_pass(forward: "Forward", arguments: Mapping[str, Any]) -> list[Node]:
    # A forward op may write to what its backward op only reads.
    written = {n: arguments[n] for n in writable_names(forward.op) if arguments.get(n)}
    named = {**arguments, **{n: Node(Method("clone"), (ref,)) for n, ref in written.items()}}
    given = tuple(named.get(a) if isinstance(a, str) else a for a in forward.arguments)
    saved = forward.results.items()
    results = (Node(helpers.result_at, (_SAVED, at), name=f"saved_{name}") for name, at in saved)
    return [Node(forward.op, given, name=_SAVED.name), *results]


class Forward(NamedTuple):
    """Makes what a backward op is given, which a kernel may work out again instead."""

    op: Op
    arguments: tuple[Any, ...]  # A string stands for the backward op's argument of that name.
    results: dict[str, int]  # Which of its results each of the backward op's arguments is.


_POOLING = ("self", "kernel_size", "stride", "padding", "dilation", "ceil_mode")
_LOSS = ("self", "target", "weight", "reduction", "ignore_index")
_EPS = 1e-5
_FORWARDS = {
    "native_layer_norm_backward": Forward(
        aten.native_layer_norm.default,
        ("input", "normalized_shape", "weight", "bias", _EPS),
        {"mean": 1, "rstd": 2},
    ),
    "native_group_norm_backward": Forward(
        aten.native_group_norm.default,
        ("input", "weight", None, "N", "C", "HxW", "group", _EPS),
        {"mean": 1, "rstd": 2},
    ),
    "native_batch_norm_backward": Forward(
        aten.native_batch_norm.default,
        ("input", "weight", None, "running_mean", "running_var", "train", 0.1, "eps"),
        {"save_mean": 1, "save_invstd": 2},
    ),
    "max_pool2d_with_indices_backward": Forward(
        aten.max_pool2d_with_indices.default, _POOLING, {"indices": 1}
    ),
    "max_pool3d_with_indices_backward": Forward(
        aten.max_pool3d_with_indices.default, _POOLING, {"indices": 1}
    ),
    "nll_loss_backward": Forward(aten.nll_loss_forward.default, _LOSS, {"total_weight": 1}),
    "nll_loss2d_backward": Forward(aten.nll_loss2d_forward.default, _LOSS, {"total_weight": 1}),
    "log_sigmoid_backward": Forward(aten.log_sigmoid_forward.default, ("self",), {"buffer": 1}),
}


def with_valid_ranges(call: RecordedCall) -> RecordedCall:
    """Raises `Unjudgeable` for integers of which it is not known what they must obey."""
    forward, arguments = _FORWARDS.get(call.name), dict(call.arguments)
    for name, argument in call.arguments.items():
        if forward and name in forward.results:
            continue
        items = argument if isinstance(argument, tuple) else (argument,)
        limits = _index_limits(call, name)
        changed = [_valid(call, name, i, limits) if isinstance(i, Tensor) else i for i in items]
        arguments[name] = tuple(changed) if isinstance(argument, tuple) else changed[0]
    return replace(call, arguments=arguments)


def _valid(call: RecordedCall, name: str, tensor: Tensor, limits: Iterator[int]) -> Tensor:
    if quantized.is_quantized(call):
        return quantized.with_valid_range(call, name, tensor)
    if "int" not in tensor.dtype:
        must_be_positive = not tensor.range and not _NEED_POSITIVE.isdisjoint([name, call.name])
        return replace(tensor, range=_POSITIVE) if must_be_positive else tensor
    if call.namespace == "aten":
        is_plain = name in _PLAIN_NUMBERS or name in torch_private.out_names(op_of(call))
    else:  # A vendor's names say nothing. Its 8-bit integers are quantized values.
        is_plain = dtype_of(tensor).itemsize == 1
    if is_plain:
        return tensor if tensor.range else replace(tensor, range=(1, 3))
    if (limit := next(limits, None)) is None:
        raise Unjudgeable(f"valid values for `{name}` cannot be made up")
    low, high = tensor.range or (0, limit)
    ignored = call.arguments.get("ignore_index") if low < 0 else None
    fill = ignored if isinstance(ignored, int) else None
    return replace(tensor, range=(0, max(0, min(high, limit - 1))), fill=fill)


def _index_limits(call: RecordedCall, name: str) -> Iterator[int]:
    """Yields the size of what each integer tensor in this argument is an index into."""
    given: dict[str, Any] = call.arguments
    if call.name == "embedding":
        yield given["weight"].shape[0]
    elif call.name == "embedding_dense_backward":
        yield given["num_weights"]
    elif call.name in _ALONG_DIM:
        yield (given["self"].shape or (1,))[given["dim"]]
    elif call.name in ("put", "take"):
        yield math.prod(given["self"].shape)
    elif call.name.startswith("nll_loss"):
        yield given["self"].shape[:2][-1]
    elif call.name in ("index", "index_put", "_index_put_impl") and name == "indices":
        dim = 0
        for index in given["indices"]:
            is_mask = index is not None and index.dtype == "bool"
            if index is not None and not is_mask:
                yield given["self"].shape[dim]
            dim += len(index.shape) if is_mask else 1
