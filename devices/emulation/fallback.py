"""Runs an op that has no kernel of its own with the CPU's kernel, on the card's memory."""

from contextlib import nullcontext
from typing import Any

import torch

from conformance.devices import torch_private
from conformance.devices.emulation import cards, chips, memory, rng
from conformance.devices.torch_private import Op, map_leaves, name_of, tensors_in

_TAKE_CPU_SCALARS = {"fill", "masked_fill", "index_fill", "where", "lerp", "floor_divide"}
_TAKE_CPU_INDICES = {"index", "index_put", "_index_put_impl"}

# The CPU's kernels of these go wrong (docs/findings.md), and the emulator must not.
_NEED_CONTIGUOUS = {"avg_pool3d", "gelu", "linalg_lu", "lu_unpack", "narrow_copy", "tril", "triu"}
_NEED_CONTIGUOUS |= {"median", "nanmedian", "native_group_norm", "native_group_norm_backward"}
_NEED_CONTIGUOUS |= {"batch_norm_backward", "native_batch_norm_backward"}
_NEED_CONTIGUOUS |= {"linalg_lu_solve", "linalg_solve_triangular", "baddbmm", "nansum"}
_NEED_CONTIGUOUS |= {"_cummax_helper", "_cummin_helper", "cummax", "cummin"}
_MISREAD_AN_EXPANDED_INDEX = {"gather", "scatter_add", "scatter_reduce"}
_ANTIALIASED = {"_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa"}
NEED_FLOAT32 = {"erf", "linspace", "_adaptive_avg_pool3d", "adaptive_avg_pool3d", "baddbmm"}
NEED_FLOAT32 |= {"_convolution", "convolution", "convolution_backward"}
NEED_FLOAT32 |= {"addmv", "linalg_matrix_exp", "native_layer_norm_backward"}
NEED_FLOAT32 |= {"grid_sampler_2d", "grid_sampler_3d", "_fused_sgd"}
NEED_FLOAT32 |= {"grid_sampler_2d_backward", "grid_sampler_3d_backward"}

calls = 0  # So that an adapter can tell whether an op came here.


def run(op: Op, *args: Any, **kwargs: Any) -> Any:
    global calls
    calls += 1
    if op is torch.ops.aten._efficientzerotensor.default:  # The CPU's has no memory to adopt.
        op = torch.ops.aten.zeros.default
    card = find_card(op, args, kwargs)
    dtypes = [tensor.dtype for tensor in tensors_in(args)]
    chips.installed.require(name_of(op), *dtypes)
    if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
        raise RuntimeError(f"Expected a '{chips.installed.type}' generator but found 'cpu'")
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    with rng.drawing(card, name_of(op)) if is_random else nullcontext():
        return _Call(op, card, _wrap_numbers(op, args), kwargs).run()


def find_card(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """The card that the call runs on. Raises if its tensors are not all there."""
    name = name_of(op)
    tensors = tensors_in([*args, *kwargs.values()])
    if all(tensor.is_cpu for tensor in tensors):
        return cards.index_of(kwargs.get("device"))
    if torch.Tag.pointwise in op.tags or name in _TAKE_CPU_SCALARS:
        tensors = [tensor for tensor in tensors if not (tensor.is_cpu and tensor.dim() == 0)]
    elif name in _TAKE_CPU_INDICES:
        tensors = [args[0], *(tensor for tensor in tensors if not tensor.is_cpu)]
    return cards.common(name, *tensors, *written(op, args, kwargs))


def _wrap_numbers(op: Op, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The 2 of `x % 2` arrives as a number, where the CPU's kernel wants a tensor."""
    positions = torch_private.positions_that_refuse_numbers(op)

    def wrap(number: complex) -> torch.Tensor:
        dtype = torch.result_type(tensors_in(args)[0], number)
        if type(number) is int and not (dtype.is_floating_point or dtype.is_complex):
            return torch.tensor(number, device=memory.CPU).to(dtype)  # It wraps, as in `x & 2**31`.
        return torch.tensor(number, dtype=dtype, device=memory.CPU)

    return tuple(
        wrap(value) if position in positions and isinstance(value, int | float | complex) else value
        for position, value in enumerate(args)
    )


def written(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    given = torch_private.by_name(op, args, kwargs)
    return tensors_in(
        [value for name, value in given.items() if name in torch_private.written_names(op)]
    )


def _resized_as_a_row(
    op: Op,
    image: torch.Tensor,
    size: list[int],
    align_corners: bool,
    scale_down: float | None = None,
    scale_across: float | None = None,
) -> Any:
    """The CPU resizes an image to one column wrongly, and its transpose to one row rightly."""
    return op.overloadpacket.default(image.mT, size[::-1], align_corners, scale_across, scale_down)


def _within_int64(input: torch.Tensor, scales: torch.Tensor, axis: int) -> torch.Tensor:
    """The CPU casts each level to int64 before it clamps, so a huge one goes to the wrong end."""
    if not 0 <= axis < input.ndim or scales.shape != (input.shape[axis],):
        return input  # The kernel will say what is wrong.
    limits = (scales.abs().double() * 2.0**40).view(-1, *[1] * (input.ndim - axis - 1))
    largest = limits.clamp(max=torch.finfo(input.dtype).max).to(input.dtype)
    return input.clamp(-largest, largest)


class _Call:
    """One call, with a CPU stand-in for each of its device tensors."""

    def __init__(self, op: Op, card: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.card, self.args, self.kwargs = op, card, args, kwargs
        self.written = written(op, args, kwargs)
        self.stand_ins: dict[int, torch.Tensor] = {}
        needs_float32 = name_of(op) in NEED_FLOAT32
        tensors = tensors_in([*args, *self.written]) if needs_float32 else []
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        # Float32 parameters beside a 16-bit input choose a kernel that is right already.
        is_mixed = any(each.dtype != floats[0].dtype and each.numel() for each in floats)
        self.widened = floats if floats and floats[0].itemsize == 2 and not is_mixed else []
        # Shared as on the card, so that the CPU's overlap checks see the same aliasing.
        self.storages: dict[int, torch.UntypedStorage] = {}

    def run(self) -> Any:
        try:
            result = self.on_cpu(detached=self.to_detach())
        except RuntimeError as error:
            if "not resizable" not in str(error):
                raise
            result = self.on_cpu(detached=self.written)
        for tensor in self.written:
            self.write_back(tensor)
        return map_leaves(self.to_card, result)

    def to_detach(self) -> list[torch.Tensor]:
        """The CPU cannot grow a card's memory, so outputs that may grow are among these."""
        detached = [tensor for tensor in self.written if tensor.numel() == 0]
        if name_of(self.op) in _NEED_CONTIGUOUS:
            for tensor in self.written:
                memory.refuse_self_overlap(tensor)
            detached += [t for t in tensors_in([*self.args, *self.written]) if not t.is_cpu]
        if name_of(self.op) in _MISREAD_AN_EXPANDED_INDEX and 0 in self.args[2].stride():
            detached += [] if self.args[2].is_cpu else [self.args[2]]
        return detached

    def on_cpu(self, detached: list[torch.Tensor]) -> Any:
        """The kernel gets contiguous copies of the `detached` tensors."""
        self.stand_ins = {
            id(tensor): memory.on_host(tensor).clone(memory_format=torch.contiguous_format)
            for tensor in detached
        }
        self.stand_ins |= {
            id(t): memory.on_host(t).to(torch.float32, memory_format=torch.contiguous_format)
            for t in self.widened
        }
        kwargs = {name: map_leaves(self.to_host, value) for name, value in self.kwargs.items()}
        if "device" in kwargs:
            kwargs["device"] = memory.CPU
        args = map_leaves(self.to_host, self.args)
        if name_of(self.op) == "fake_quantize_per_channel_affine_cachemask":
            args = (_within_int64(args[0], args[1], args[3]), *args[1:])
        result = self.op(*args, **kwargs)
        if name_of(self.op) in _ANTIALIASED and result.shape[-1] == 1:
            result.copy_(_resized_as_a_row(self.op, *args).mT)
        return result

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu:
            return tensor
        if id(tensor) not in self.stand_ins:
            storage = tensor.untyped_storage()
            alias = torch_private.host_storage(storage)
            shared = self.storages.setdefault(storage.data_ptr(), alias)
            self.stand_ins[id(tensor)] = memory.on_host(tensor, shared)
        return self.stand_ins[id(tensor)]

    def write_back(self, tensor: torch.Tensor) -> None:
        stand_in = self.stand_ins[id(tensor)]
        if stand_in.shape != tensor.shape:
            memory.resize(tensor, stand_in.shape)
            if memory.is_dense(stand_in):
                tensor.as_strided_(stand_in.shape, stand_in.stride())
        # A kernel may also give its `out` other strides or a conjugate bit, in the same memory.
        ours, theirs = ((t.data_ptr(), t.stride(), t.is_conj()) for t in (tensor, stand_in))
        if ours != theirs:
            memory.write(tensor, memory.read(stand_in).copy())

    def to_card(self, result: torch.Tensor) -> torch.Tensor:
        for tensor in self.written:
            if self.stand_ins[id(tensor)] is result:
                return tensor
        result = result.to(self.widened[0].dtype) if self.widened else result
        tensor = memory.adopt(torch.empty_like(result, device=memory.CPU), self.card)
        memory.write(tensor, memory.read(result))
        return tensor
