"""Restates a device's call as the CPU would have got it, where backends rightly differ.

Each backend has fused ops of its own, and keeps what it likes for its backward pass.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from conformance.devices import torch_private
from conformance.devices.torch_private import Op, map_leaves, tensors_in
from conformance.errors import Gap, InvalidCall, Unjudgeable, in_brief
from conformance.ops.table import is_random, spec_of, works_on_lists
from conformance.oracles import accelerators, custom_ops
from conformance.oracles.kernel.snapshot import Outputs, Snapshot, on_the_cpu, with_arguments
from conformance.program.helpers import leaves_of

aten = torch.ops.aten

# A statistic that is this near to the CPU's is the same quantity, rounded. A variance in place of
# an inverse deviation is not.
_SAME_STATISTIC = 0.05
_MEAN = 1  # The reduction of a loss.
_SET_BY_MEMORY = {"_reshape_alias", "resize", "resize_as", "set"}
_QUESTIONS = {
    "_linalg_check_errors",
    "_fused_sdp_choice",
    "is_pinned",
    "is_set_to",
    "record_stream",
}
# PyTorch marks time, orders streams and hands out memory with these. None gives values to compare.
_BOOKKEEPING = {
    *("debug_mode_ops", "export", "inductor_prims", "prim", "profiler", "streams"),
    *("_dtensor::mesh_get_process_group", "_inductor_test::realize"),
    *("inductor::_alloc_from_pool", "inductor::_reinterpret_tensor", "inductor::accumulate_grad"),
    *("inductor::resize_storage_bytes", "prims::_make_token", "prims::_sink_tokens"),
}


def why_not_judged(op: Op, device_type: str = "") -> Unjudgeable | None:
    """Gives the reason, if no copy of its tensors could settle a call of this op."""
    name = torch_private.full_name_of(op)
    if is_a_collective(op) or custom_ops.needs_other_ranks(op):
        return Unjudgeable("a collective depends on the other ranks")
    if name in _QUESTIONS or is_bookkeeping(op):
        return Unjudgeable("it has no result that the CPU could be asked for", Gap.HARMLESS)
    if reason := accelerators.why_left_out(op):
        return reason
    if custom_ops.is_custom(op) and not accelerators.has_a_reference(op):
        return custom_ops.why_no_reference(op, device_type)
    if acts_on_memory(op):
        return Unjudgeable("it acts on a tensor's memory, and not on its values")
    return None


def is_bookkeeping(op: Op) -> bool:
    return not _BOOKKEEPING.isdisjoint([op.namespace, torch_private.full_name_of(op)])


def is_a_collective(op: Op) -> bool:
    return "c10d" in op.namespace


def acts_on_memory(op: Op) -> bool:
    name = torch_private.full_name_of(op)
    return spec_of(name).reads_storage or name in _SET_BY_MEMORY or name in _QUESTIONS


def has_only_a_rule(op: Op, arguments: Mapping[str, Any]) -> bool:
    """Tells whether the call draws random numbers, or may give its results in any order."""
    takes_any_order = torch_private.full_name_of(op) in ("topk", "_unique", "_unique2")
    return is_random(op, arguments) or (takes_any_order and not arguments.get("sorted", True))


def as_on_the_cpu(snapshot: Snapshot) -> Iterator[Snapshot]:
    """Yields one call, or for an op on lists, one for each position in them."""
    name = torch_private.full_name_of(snapshot.op)
    if name == "_amp_foreach_non_finite_check_and_unscale" and snapshot.written:
        yield from _unscaling(snapshot)
        return
    restate = _RESTATED.get(name)
    try:
        snapshot = restate(snapshot) if restate else snapshot
    except RuntimeError as error:
        raise InvalidCall(in_brief(error)) from None
    # A result that the mask does not ask for may hold anything.
    wanted = snapshot.before.get("output_mask") or [True] * len(snapshot.results)
    results = [
        result if is_wanted and at not in snapshot.spec.free_results else None
        for at, (result, is_wanted) in enumerate(zip(snapshot.results, wanted, strict=False))
    ]
    snapshot = replace(snapshot, results=results)
    if "pin_memory" in snapshot.before:
        snapshot = with_arguments(snapshot, lambda n, value: None if n == "pin_memory" else value)
    if not works_on_lists(snapshot.op):
        yield snapshot
        return
    count = max(len(value) for value in snapshot.before.values() if isinstance(value, list))
    for at in range(count):
        yield _at_one_position(snapshot, at)


def _at_one_position(snapshot: Snapshot, at: int) -> Snapshot:
    def item(name: str, value: Any) -> Any:
        return value[at : at + 1] if isinstance(value, list) or name == "scalars" else value

    return replace(with_arguments(snapshot, item), results=snapshot.results[at : at + 1])


def _unscaling(snapshot: Snapshot) -> Iterator[Snapshot]:
    """It has all of a model's gradients, so each product is judged alone, and then the flag."""
    given = snapshot.before
    factor = {"scalar": given["inv_scale"].item()}
    before, after = ({"self": each["self"]} | factor for each in (given, snapshot.after))
    for at in range(len(given["self"])):
        yield _at_one_position(Snapshot(aten._foreach_mul_.Scalar, before, after, []), at)
    is_finite = all(gradient.isfinite().all() for gradient in given["self"])
    yield _with(snapshot, self=[torch.tensor([0.0 if is_finite else torch.inf])])


def _only(snapshot: Snapshot, *wanted: object) -> Snapshot:
    """Drops the results that the call did not ask for, or that its backward pass will not read."""
    pairs = zip(snapshot.results, wanted, strict=False)
    return replace(snapshot, results=[each if is_wanted else None for each, is_wanted in pairs])


def _with(snapshot: Snapshot, **changed: Any) -> Snapshot:
    return with_arguments(snapshot, lambda name, value: changed.get(name, value))


def _without_outs(snapshot: Snapshot) -> Snapshot:
    """Takes what the call wrote to its `out=` arguments for its results."""
    if not (outs := torch_private.out_names(snapshot.op)):
        return snapshot
    before, after = (
        {name: value for name, value in arguments.items() if name not in outs}
        for arguments in (snapshot.before, snapshot.after)
    )
    results = leaves_of([snapshot.after[name] for name in outs])
    return replace(snapshot, before=before, after=after, results=results)


def by_its_reference(snapshot: Snapshot) -> tuple[Snapshot, Outputs]:
    """Gives a call that holds only what its reference speaks of, and what that gives for it.

    Of several right forms it takes the nearest, which all of the result must then fit.
    """
    snapshot, forms = _without_outs(snapshot), []
    for reference in accelerators.references_of(snapshot.op, snapshot.before):
        before, after = (
            accelerators.needed_by(reference, arguments_of(snapshot.op, arguments))
            for arguments in (snapshot.before, snapshot.after)
        )
        call = replace(snapshot, before=before, after=after, reference=reference)
        try:
            theirs = on_the_cpu(call, in_float64=False)
        except RuntimeError as error:
            raise InvalidCall(in_brief(error)) from None
        if not theirs.keys() <= call.outputs.keys():
            raise Unjudgeable("the device leaves out a result that other backends give")
        results = [each if at in theirs else None for at, each in enumerate(call.results)]
        forms.append((replace(call, results=results), theirs))
    return forms[0] if len(forms) == 1 else min(forms, key=lambda form: _distance(*form))


def arguments_of(op: Op, given: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in the defaults, and leaves out what the op takes as `out=`."""
    outs = torch_private.out_names(op)
    return {n: value for n, value in custom_ops.with_defaults(op, given).items() if n not in outs}


def _distance(call: Snapshot, theirs: Outputs) -> float:
    (actual,), (right,) = call.outputs[0], theirs[0]
    if actual.shape != right.shape:
        return 0.0
    return float((actual.double() - right.double()).abs().nan_to_num(0, 0).sum())


def _renamed(snapshot: Snapshot, op: Op, names: Mapping[str, str], **more: Any) -> Snapshot:
    """Makes it a call of another op, and drops the arguments that this one lacks."""
    snapshot = _without_outs(snapshot)
    before, after = (
        {names.get(name, name): value for name, value in arguments.items()} | more
        for arguments in (snapshot.before, snapshot.after)
    )
    order = torch_private.required_names(op)
    before, after = ({name: each[name] for name in order} for each in (before, after))
    return replace(snapshot, op=op, before=before, after=after, results=snapshot.results[:3])


def _vendors_batch_norm(snapshot: Snapshot) -> Snapshot:
    names = {"exponential_average_factor": "momentum", "epsilon": "eps"}
    return _batch_norm(_renamed(snapshot, aten.native_batch_norm.default, names))


def _vendors_batch_norm_gradients(snapshot: Snapshot) -> Snapshot:
    names = {"grad_output": "grad_out", "save_var": "save_invstd", "epsilon": "eps"}
    op = aten.native_batch_norm_backward.default
    return _batch_norm_gradients(_renamed(snapshot, op, names, train=True, output_mask=[True] * 3))


def _batch_norm_in_mode(snapshot: Snapshot, *, training: bool) -> Snapshot:
    return _batch_norm(_renamed(snapshot, aten.native_batch_norm.default, {}, training=training))


def _gradients_after_an_update(snapshot: Snapshot) -> Snapshot:
    names = {"save_var": "save_invstd", "update": "train"}
    return _batch_norm_gradients(_renamed(snapshot, aten.native_batch_norm_backward.default, names))


def _batch_norm(snapshot: Snapshot) -> Snapshot:
    """Every backend saves the mean. Some save the variance, and others the inverse deviation."""
    return _norm(_only(snapshot, True, snapshot.before["training"], False))


def _dtype_of_statistics(snapshot: Snapshot) -> torch.dtype:
    """Gives the CPU's. Accelerators keep those of a 16-bit input in float32."""
    given = snapshot.before
    dtype: torch.dtype = tensors_in([given.get("weight"), given.get("bias"), given["input"]])[
        0
    ].dtype
    return dtype


def _norm(snapshot: Snapshot) -> Snapshot:
    dtype = _dtype_of_statistics(snapshot)
    result, *statistics = snapshot.results
    if any(each.itemsize < dtype.itemsize for each in tensors_in(statistics)):
        raise Unjudgeable("the device saves its statistics in a narrower dtype than the CPU does")
    return replace(snapshot, results=[result, *map_leaves(lambda each: each.to(dtype), statistics)])


def _norm_gradients(snapshot: Snapshot) -> Snapshot:
    dtype = _dtype_of_statistics(snapshot)
    return with_arguments(snapshot, lambda n, v: v.to(dtype) if n in ("mean", "rstd") else v)


def _batch_norm_gradients(snapshot: Snapshot) -> Snapshot:
    """The statistics are worked out again, so those that the device saved are judged by this."""
    given, dtype = snapshot.before, _dtype_of_statistics(snapshot)
    if not given["train"]:  # The running statistics are used instead.
        return _with(snapshot, save_mean=None, save_invstd=None)
    dims = [dim for dim in range(given["input"].ndim) if dim != 1]
    variance, mean = torch.var_mean(given["input"].double(), dims, correction=0)
    inverse = (variance + given["eps"]).rsqrt()
    if not snapshot.follows_its_forward:  # The script may have any statistics of its own.
        ours, mean, inverse = inverse, given["save_mean"], given["save_invstd"]
        if ours.shape != inverse.shape or (inverse / ours - 1).abs().median() > _SAME_STATISTIC:
            raise Unjudgeable("it is given other statistics than the CPU would have saved")
    return _with(snapshot, save_mean=mean.to(dtype), save_invstd=inverse.to(dtype))


def _class_loss(snapshot: Snapshot) -> Snapshot:
    """Only the gradient of a mean reads `total_weight`."""
    return _only(snapshot, True, snapshot.before["reduction"] == _MEAN)


def _log_sigmoid_gradient(snapshot: Snapshot) -> Snapshot:
    return _with(snapshot, buffer=aten.log_sigmoid_forward(snapshot.before["self"])[1])


def _ctc_gradient(snapshot: Snapshot) -> Snapshot:
    names = "log_probs", "targets", "input_lengths", "target_lengths", "blank"
    loss, log_alpha = aten._ctc_loss(*(snapshot.before[name] for name in names))
    return _with(snapshot, neg_log_likelihood=loss, log_alpha=log_alpha)


def _multilabel_gradient(snapshot: Snapshot) -> Snapshot:
    given = (snapshot.before[name] for name in ("self", "target", "reduction"))
    return _with(snapshot, is_target=aten.multilabel_margin_loss_forward(*given)[1])


def _bag_gradient(snapshot: Snapshot) -> Snapshot:
    """The CPU finds each index's bag again if it is given none."""
    given = snapshot.before
    indices, offsets = given["indices"], given["offsets"]
    is_counted = torch.cat([indices.new_zeros(1), indices != given.get("padding_idx", -1)]).cumsum(
        0
    )
    ends = torch.cat([offsets, offsets.new_tensor([len(indices)])])
    sizes = is_counted[ends].diff()[: len(given["grad"])].to(offsets.dtype)
    return _with(snapshot, offset2bag=offsets[:0], bag_size=sizes)


def _unique(snapshot: Snapshot) -> Snapshot:
    given = snapshot.before
    return _only(snapshot, True, given.get("return_inverse"), given.get("return_counts"))


def _softmax(snapshot: Snapshot) -> Snapshot:
    if not snapshot.before["half_to_float"]:
        return snapshot
    changed = {"self": snapshot.before["self"].float(), "half_to_float": False}
    return with_arguments(snapshot, changed.get)


_RESTATED: dict[str, Callable[[Snapshot], Snapshot]] = {
    "_batch_norm_no_update": partial(_batch_norm_in_mode, training=False),
    "_batch_norm_with_update": partial(_batch_norm_in_mode, training=True),
    "_native_batch_norm_legit_no_training": partial(_batch_norm_in_mode, training=False),
    "batch_norm_backward": _gradients_after_an_update,
    "cudnn_batch_norm": _vendors_batch_norm,
    "cudnn_batch_norm_backward": _vendors_batch_norm_gradients,
    "miopen_batch_norm": _vendors_batch_norm,
    "miopen_batch_norm_backward": _vendors_batch_norm_gradients,
    "_native_batch_norm_legit": _batch_norm,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_gradients,
    "native_group_norm": _norm,
    "native_group_norm_backward": _norm_gradients,
    "native_layer_norm": _norm,
    "native_layer_norm_backward": _norm_gradients,
    "_ctc_loss_backward": _ctc_gradient,
    "_embedding_bag_backward": _bag_gradient,
    "_embedding_bag_per_sample_weights_backward": _bag_gradient,
    "log_sigmoid_backward": _log_sigmoid_gradient,
    "multilabel_margin_loss_backward": _multilabel_gradient,
    "nll_loss2d_forward": _class_loss,
    "nll_loss_forward": _class_loss,
    "_log_softmax": _softmax,
    "_softmax": _softmax,
    **dict.fromkeys(("_unique", "_unique2", "unique_consecutive"), _unique),
    **dict.fromkeys(("unique_dim", "unique_dim_consecutive"), _unique),
}
