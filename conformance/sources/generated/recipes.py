"""Lists the ops that programs are made of, in families. A recipe adds one of them to a drawing.

A recipe need not check its operand: the CPU rejects what does not fit, and another is drawn.
"""

from typing import Any

import torch
from torch.nn import functional

from conformance.program.data import Node, Operator, Ref
from conformance.sources.generated.data import Behaviour, Step
from conformance.sources.generated.drawing import Drawing, Recipe, call, name_of
from conformance.sources.generated.soundness import Unsound

MOVES, ARITHMETIC, ROUNDS = Behaviour.MOVES, Behaviour.ARITHMETIC, Behaviour.ROUNDS
HAS_A_KINK, JUMPS = Behaviour.HAS_A_KINK, Behaviour.JUMPS


def _require(is_met: object) -> None:
    if not is_met:
        raise Unsound("the op does not suit this operand")


def _require_floats(draw: Drawing, x: Ref) -> None:
    _require(draw.tensor(x).is_floating_point())


def _add_node(draw: Drawing, behaviour: Behaviour, node: Node, **facts: Any) -> Ref:
    return draw.add_step(Step(name_of(node), node, behaviour, **facts))


def _item(of: Any, index: Any) -> Node:
    return Node(Operator("[]"), (of, index))


# Pointwise ops.


def arithmetic(draw: Drawing, x: Ref) -> Ref:
    function = draw.one_of((torch.add, torch.sub, torch.mul))
    other = draw.operand_like(x)
    options = {"alpha": draw.scalar(x)} if function is not torch.mul and draw.chance(0.2) else {}
    return draw.add(ARITHMETIC, function, *draw.random.sample((x, other), 2), **options)


def with_a_scalar(draw: Drawing, x: Ref) -> Ref:
    function = draw.one_of((torch.add, torch.sub, torch.rsub, torch.mul, torch.div))
    if function is torch.div:
        return draw.add(ROUNDS, function, x, draw.scalar(x))
    return draw.add(ARITHMETIC, function, x, draw.scalar(x))


def scaled(draw: Drawing, x: Ref) -> Ref:
    return draw.add(ARITHMETIC, torch.mul, x, draw.scalar(x))


def smooth(draw: Drawing, x: Ref) -> Ref:
    _require_floats(draw, x)
    functions = (torch.sin, torch.cos, torch.tanh, torch.sigmoid, torch.exp, torch.atan)
    return draw.add(ROUNDS, draw.one_of((*functions, functional.gelu, functional.silu)), x)


def positive_domain(draw: Drawing, x: Ref) -> Ref:
    _require_floats(draw, x)
    positive = draw.positive(x)
    function = draw.one_of((torch.sqrt, torch.rsqrt, torch.log, torch.reciprocal, torch.div))
    first = [draw.operand_like(x)] if function is torch.div else []
    return _add_node(draw, ROUNDS, call(function, *first, positive), positive=positive.name)


def ternary(draw: Drawing, x: Ref) -> Ref:
    if draw.chance(0.5):
        others = draw.operand_like(x), draw.operand_like(x)
        return draw.add(ARITHMETIC, torch.addcmul, x, *others, value=draw.scalar(x))
    return draw.add(ROUNDS, torch.lerp, x, draw.operand_like(x), draw.scalar(x))


def power(draw: Drawing, x: Ref) -> Ref:
    if draw.chance(0.5):
        return draw.add(MOVES, torch.neg, x)
    return draw.add(ROUNDS, torch.pow, x, draw.one_of((2, 3)))


def kink(draw: Drawing, x: Ref) -> Ref:
    function = draw.one_of((torch.relu, torch.abs, torch.maximum, torch.minimum))
    other = [draw.operand_like(x)] if function in (torch.maximum, torch.minimum) else []
    return draw.add(HAS_A_KINK, function, x, *other)


def clamp(draw: Drawing, x: Ref) -> Ref:
    return draw.add(HAS_A_KINK, torch.clamp, x, **{draw.one_of(("min", "max")): draw.scalar(x)})


def _mask(draw: Drawing, x: Ref) -> Ref:
    if not draw.trace.is_exact(x.name) or draw.chance(0.3):
        return draw.input(draw.shape(x), torch.bool)
    other = draw.operand_like(x) if draw.chance(0.5) else draw.constant(x)
    return draw.add(JUMPS, draw.one_of((torch.lt, torch.ge, torch.eq, torch.ne)), x, other)


def choose(draw: Drawing, x: Ref) -> Ref:
    if draw.chance(0.5):
        return draw.add(MOVES, torch.where, _mask(draw, x), x, draw.operand_like(x))
    return draw.add(MOVES, torch.masked_fill, x, _mask(draw, x), draw.scalar(x))


def jump(draw: Drawing, x: Ref) -> Ref:
    if draw.chance(0.3):
        return _mask(draw, x)
    if draw.tensor(x).is_floating_point():
        return draw.add(JUMPS, draw.one_of((torch.floor, torch.round, torch.sign, torch.trunc)), x)
    signs = (1, -1) if draw.tensor(x).dtype.is_signed else (1,)
    divisor = draw.one_of((2, 3, 4, 7)) * draw.one_of(signs)
    if draw.chance(0.5):
        return draw.add(JUMPS, draw.one_of((torch.remainder, torch.fmod)), x, divisor)
    return draw.add(JUMPS, torch.div, x, divisor, rounding_mode=draw.one_of(("floor", "trunc")))


def bitwise(draw: Drawing, x: Ref) -> Ref:
    function = draw.one_of((torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor, None))
    if function is None:
        return draw.add(JUMPS, torch.bitwise_not, x)
    return draw.add(JUMPS, function, x, draw.operand_like(x))


def cast(draw: Drawing, x: Ref) -> Ref:
    dtype = draw.one_of((torch.float32, torch.float16, torch.int32, torch.int64, torch.bool))
    if dtype.is_floating_point:
        is_widening = dtype == torch.float32
        return draw.add(MOVES if is_widening else ROUNDS, "to", x, dtype)
    return draw.add(JUMPS, "to", x, dtype)


# Reductions.


def total(draw: Drawing, x: Ref) -> Ref:
    function = draw.one_of((torch.sum, torch.sum, torch.mean, torch.var, torch.logsumexp))
    behaviour = ARITHMETIC if function is torch.sum else ROUNDS
    if function is not torch.logsumexp and draw.chance(0.2):
        return draw.add(behaviour, function, x)
    return draw.add(behaviour, function, x, draw.dim(x), keepdim=draw.chance(0.6))


def extreme(draw: Drawing, x: Ref) -> Ref:
    function = draw.one_of((torch.amax, torch.amin, torch.argmax, torch.argmin))
    behaviour = HAS_A_KINK if function in (torch.amax, torch.amin) else JUMPS
    dim = None if behaviour is JUMPS and draw.chance(0.3) else draw.dim(x)
    return draw.add(behaviour, function, x, dim, keepdim=draw.chance(0.5))


def along_a_dim(draw: Drawing, x: Ref) -> Ref:
    function = draw.one_of((torch.cumsum, torch.softmax, torch.log_softmax))
    return draw.add(ARITHMETIC if function is torch.cumsum else ROUNDS, function, x, draw.dim(x))


def ordered(draw: Drawing, x: Ref) -> Ref:
    node = call(torch.sort, x, dim=draw.dim(x), descending=draw.chance(0.5), stable=True)
    return _add_node(draw, JUMPS, _item(node, draw.one_of((0, 1))))


# Ops that move elements to other places.


def rearranged(draw: Drawing, x: Ref) -> Ref:
    """Makes a new tensor of the same shape."""
    dim, shape = draw.dim(x), draw.shape(x)
    match draw.one_of(("flip", "flip", "roll", "select", "transpose")):
        case "flip":
            return draw.add(MOVES, torch.flip, x, (dim,))
        case "roll":
            return draw.add(MOVES, torch.roll, x, draw.one_of((1, -1, 2)), dim)
        case "select":
            index = draw.indices(shape[dim], (shape[dim],))
            return draw.add(MOVES, torch.index_select, x, dim, index)
    _require(len(shape) > 1 and shape[-1] == shape[-2])
    return draw.add(MOVES, torch.clone, draw.add(MOVES, torch.transpose, x, -1, -2))


def joined(draw: Drawing, x: Ref) -> Ref:
    parts = [x, *(draw.operand_like(x, may_broadcast=False) for _ in range(draw.one_of((1, 2))))]
    return draw.add(MOVES, draw.one_of((torch.cat, torch.cat, torch.stack)), parts, draw.dim(x))


def padded(draw: Drawing, x: Ref) -> Ref:
    ends = draw.one_of((0, 1, 2, -1)), draw.one_of((0, 1, 3))
    return draw.add(MOVES, functional.pad, x, ends, value=draw.scalar(x))


def gathered(draw: Drawing, x: Ref) -> Ref:
    dim, shape = draw.dim(x), draw.shape(x)
    match draw.one_of(("gather", "index", "triangle", "repeat")):
        case "gather":
            return draw.add(MOVES, torch.gather, x, dim, draw.indices(shape[dim], shape))
        case "index":
            return _add_node(draw, MOVES, _item(x, draw.indices(shape[0], (draw.length(),))))
        case "triangle":
            function = draw.one_of((torch.tril, torch.triu))
            return draw.add(MOVES, function, x, draw.one_of((-1, 0, 1)))
    return draw.add(MOVES, "repeat", x, *(draw.one_of((1, 2)) for _ in shape))


def scattered(draw: Drawing, x: Ref) -> Ref:
    dim, shape = draw.dim(x), draw.shape(x)
    if draw.chance(0.5):
        index, source = draw.indices(shape[dim], shape), draw.operand_like(x, may_broadcast=False)
        return draw.add(ARITHMETIC, torch.scatter_add, x, dim, index, source)
    start = draw.one_of(range(shape[dim]))
    source = draw.operand_like(draw.add(MOVES, torch.narrow, x, dim, 0, 1), may_broadcast=False)
    return draw.add(MOVES, torch.slice_scatter, x, source, dim, start, start + 1)


# Views.


def view(draw: Drawing, x: Ref) -> Ref:
    dim, shape = draw.dim(x), draw.shape(x)
    match draw.one_of(("slice", "slice", "select", "transpose", "reshape", "other")):
        case "slice":
            part = slice(draw.one_of((None, 1)), draw.one_of((None, -1)), draw.one_of((None, 2)))
            whole = [slice(None)] * (dim % len(shape))
            return _add_node(draw, MOVES, _item(x, (*whole, part) if whole else part))
        case "select":
            return draw.add(MOVES, torch.select, x, dim, draw.one_of((0, 1, -1)))
        case "transpose":
            return draw.add(MOVES, torch.transpose, x, dim, draw.dim(x))
        case "reshape":
            sizes = draw.one_of(((-1,), (2, -1), (-1, 2), (-1, shape[0])))
            node = call(draw.one_of(("view", "reshape")), x, sizes)
            return _add_node(draw, MOVES, node, needs_dense=True)
    function = draw.one_of((torch.unsqueeze, torch.diagonal, "expand"))
    arguments = {torch.unsqueeze: [dim], "expand": [2, *(-1 for _ in shape)]}.get(function, [])
    return draw.add(MOVES, function, x, *arguments)


def piece(draw: Drawing, x: Ref) -> Ref:
    function, dim = draw.one_of((torch.split, torch.split, torch.chunk, torch.unbind)), draw.dim(x)
    size = [] if function is torch.unbind else [draw.one_of((2, 3))]
    return _add_node(draw, MOVES, _item(call(function, x, *size, dim), draw.one_of((0, 1, -1))))


# Ops that change no value, and so invite a compiler to drop them.


def same_tensor(draw: Drawing, x: Ref) -> Ref:
    """PyTorch returns the operand itself, or a view of all of it."""
    dropout = draw.one_of((functional.dropout, functional.dropout, functional.alpha_dropout))
    node = draw.one_of(
        (
            call(dropout, x, 0.5, training=False),
            call(torch.squeeze, call(torch.unsqueeze, x, 0), 0),
            call("to", x, draw.tensor(x).dtype),
            call("contiguous", x),
            call("detach", x),
            call("view_as", x, x),
        )
    )
    return _add_node(draw, MOVES, node, needs_dense=name_of(node) == "contiguous")


def same_values(draw: Drawing, x: Ref) -> Ref:
    """PyTorch returns a new tensor."""
    dim = draw.dim(x)
    node = draw.one_of(
        (
            call(torch.clone, x),
            call(draw.one_of((torch.add, torch.sub)), x, 0),
            call(draw.one_of((torch.mul, torch.pow)), x, 1),
            call(torch.cat, [x], dim),
            call(functional.pad, x, (0, 0)),
            call(torch.roll, x, 0, dim),
            call("repeat", x, *(1 for _ in draw.shape(x))),
            call("to", x, draw.tensor(x).dtype, copy=True),
            call(torch.flip, call(torch.flip, x, (dim,)), (dim,)),
            call(torch.neg, call(torch.neg, x)),
            call(torch.slice_scatter, call(torch.zeros_like, x), x, dim),
            call(torch.add, x, call(torch.zeros_like, x)),
            call(torch.mul, call(torch.ones_like, x), x),
        )
    )
    return _add_node(draw, MOVES, node)


def filled(draw: Drawing, x: Ref) -> Ref:
    if draw.chance(0.5):
        return draw.add(MOVES, torch.full_like, x, draw.scalar(x))
    return draw.add(MOVES, draw.one_of((torch.zeros_like, torch.ones_like)), x)


def repeated(draw: Drawing, x: Ref) -> Ref:
    """Adds an earlier step once more."""
    step = draw.one_of([step for step in draw.program.steps if not step.target])
    return draw.add_step(step)


# Layers.


def product(draw: Drawing, x: Ref) -> Ref:
    _require_floats(draw, x)
    shape, dtype, width = draw.shape(x), draw.tensor(x).dtype, draw.length()
    _require(shape)
    if draw.chance(0.2):
        bias = [draw.input((width,), dtype)] if draw.chance(0.7) else []
        weight = draw.input((width, shape[-1]), dtype, scale=0.5)
        return draw.add(ARITHMETIC, functional.linear, x, weight, *bias)
    weight = draw.input((*shape[:-2], shape[-1], width), dtype, scale=0.5)
    if len(shape) == 1 or draw.chance(0.2):
        return draw.add(ARITHMETIC, torch.matmul, x, weight)
    bias_shape = draw.one_of(((width,), (shape[-2], width), (shape[-2], 1)))
    scales = {name: draw.scalar(x) for name in ("alpha", "beta") if draw.chance(0.6)}
    function = torch.addmm if len(shape) == 2 else torch.baddbmm
    return draw.add(ARITHMETIC, function, draw.input(bias_shape, dtype), x, weight, **scales)


def normalized(draw: Drawing, x: Ref) -> Ref:
    _require_floats(draw, x)
    shape, dtype = draw.shape(x), draw.tensor(x).dtype
    _require(shape and shape[-1] > 2)
    function = draw.one_of((functional.layer_norm, functional.rms_norm))
    weight = [draw.input(shape[-1:], dtype)] if draw.chance(0.5) else []
    return draw.add(ROUNDS, function, x, shape[-1:], *weight, eps=draw.float_parameter())


def activation(draw: Drawing, x: Ref) -> Ref:
    _require_floats(draw, x)
    function = draw.one_of((functional.elu, functional.leaky_relu, functional.softplus))
    return draw.add(ROUNDS, function, x, draw.float_parameter())


def windowed(draw: Drawing, x: Ref) -> Ref:
    _require_floats(draw, x)
    shape, dtype = draw.shape(x), draw.tensor(x).dtype
    _require(len(shape) in (2, 3) and dtype == torch.float32)  # The CPU's 16-bit ones have bugs.
    options = {"stride": draw.one_of((1, 2)), "padding": draw.one_of((0, 1))}
    size = draw.one_of((2, 3))
    match draw.one_of(("convolution", "convolution", "mean", "maximum")):
        case "convolution":
            channels = draw.one_of((1, 3, 4))
            weight = draw.input((channels, shape[-2], size), dtype, scale=0.5)
            bias = [draw.input((channels,), dtype)] if draw.chance(0.5) else []
            return draw.add(ARITHMETIC, functional.conv1d, x, weight, *bias, **options)
        case "mean":
            return draw.add(ROUNDS, functional.avg_pool1d, x, size, **options)
    return draw.add(HAS_A_KINK, functional.max_pool1d, x, size, **options)


def attention(draw: Drawing, x: Ref) -> Ref:
    """Writes attention out step by step, as compilers look for it."""
    _require_floats(draw, x)
    _require(len(draw.shape(x)) > 1)
    key, value = (draw.input(draw.shape(x), draw.tensor(x).dtype) for _ in range(2))
    scores = draw.add(ARITHMETIC, torch.matmul, x, draw.add(MOVES, torch.transpose, key, -2, -1))
    scaled = draw.add(ROUNDS, draw.one_of((torch.div, torch.mul)), scores, draw.one_of((0.5, 2, 3)))
    weights = draw.add(ROUNDS, torch.softmax, scaled, draw.one_of((-1, -1, -2)))
    return draw.add(ARITHMETIC, torch.matmul, weights, value)


# Writes.


def _source_for(draw: Drawing, target: Ref) -> Ref:
    """Often makes it of the target's own elements, which must be read before any is written."""
    if draw.chance(0.6):
        return rearranged(draw, target)
    return draw.operand_like(target)


def update(draw: Drawing, x: Ref) -> None:
    method = draw.one_of(("add_", "add_", "add_", "sub_", "mul_", "copy_"))
    draw.write(MOVES if method == "copy_" else ARITHMETIC, method, x, _source_for(draw, x))


def update_with_a_scalar(draw: Drawing, x: Ref) -> None:
    method = draw.one_of(("add_", "add_", "mul_", "fill_", "clamp_min_", "masked_fill_", "neg_"))
    mask = [_mask(draw, x)] if method == "masked_fill_" else []
    scalar = [] if method == "neg_" else [draw.scalar(x)]
    behaviours = {"add_": ARITHMETIC, "mul_": ARITHMETIC, "clamp_min_": HAS_A_KINK}
    draw.write(behaviours.get(method, MOVES), method, x, *mask, *scalar)


def update_in_a_list(draw: Drawing, x: Ref) -> None:
    function = draw.one_of((torch._foreach_add_, torch._foreach_add_, torch._foreach_mul_))
    source = _source_for(draw, x)
    _require(draw.shape(source) == draw.shape(x))
    _add_node(draw, ARITHMETIC, call(function, [x], [source]), target=x.name)


def update_by_index(draw: Drawing, x: Ref) -> None:
    shape, dtype = draw.shape(x), draw.tensor(x).dtype
    count = draw.one_of(range(1, shape[0] + 1) if shape else ())
    index = draw.indices(shape[0], (count,), are_distinct=True)
    method = draw.one_of(("index_put_", "index_copy_", "index_add_", "index_fill_"))
    if method == "index_fill_":
        draw.write(MOVES, method, x, 0, index, draw.constant(x))
        return
    where = [(index,)] if method == "index_put_" else [0, index]
    behaviour = ARITHMETIC if method == "index_add_" else MOVES
    draw.write(behaviour, method, x, *where, draw.input((count, *shape[1:]), dtype))


POINTWISE: tuple[Recipe, ...] = (
    *(arithmetic, arithmetic, with_a_scalar, with_a_scalar, smooth, positive_domain, ternary),
    *(power, kink, clamp, choose, jump, bitwise, cast),
)
REDUCTIONS: tuple[Recipe, ...] = (total, total, extreme, along_a_dim, ordered)
MOVEMENTS: tuple[Recipe, ...] = (rearranged, joined, padded, gathered, scattered)
VIEWS: tuple[Recipe, ...] = (view, view, piece)
IDENTITIES: tuple[Recipe, ...] = (same_tensor, same_tensor, same_values, same_values, filled)
LAYERS: tuple[Recipe, ...] = (*[product] * 5, normalized, windowed, attention)
WITH_SCALARS: tuple[Recipe, ...] = (
    *(with_a_scalar, scaled, choose, ternary, padded, filled, activation, activation),
    *(clamp, normalized) * 4,
)
WRITES: tuple[Recipe, ...] = (
    *(update, update, update, update_with_a_scalar),
    *(update_in_a_list, update_by_index, update_by_index),
)
