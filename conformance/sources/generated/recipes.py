"""Lists the ops that programs are made of, by kind. A recipe adds one of them to a drawing.

A recipe need not check its operand: the CPU rejects what does not fit, and another is drawn.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from conformance.program.data import Node, Operator, Place, Ref
from conformance.sources.generated.data import Behaviour, Step
from conformance.sources.generated.drawing import Drawing, Recipe, call, name_of
from conformance.sources.generated.soundness import Unsound

MOVES, ARITHMETIC, ROUNDS = Behaviour.MOVES, Behaviour.ARITHMETIC, Behaviour.ROUNDS
HAS_A_KINK, JUMPS = Behaviour.HAS_A_KINK, Behaviour.JUMPS

Family = dict[str, Recipe]
OpRecipe = Callable[[Drawing, Ref, str], Ref]

POINTWISE: Family = {}
REDUCTIONS: Family = {}
MOVEMENTS: Family = {}
VIEWS: Family = {}
IDENTITIES: Family = {}
LAYERS: Family = {}
WRITES: Family = {}
KINDS = POINTWISE, REDUCTIONS, MOVEMENTS, VIEWS, IDENTITIES, LAYERS, WRITES


def _ops(family: Family, names: str) -> Callable[[OpRecipe], OpRecipe]:
    """Registers a recipe for each name. As an op, "sin|cos" is one, which draws either."""

    def register(function: OpRecipe) -> OpRecipe:
        def recipe(draw: Drawing, x: Ref, name: str) -> Ref:
            return function(draw, x, draw.one_of(name.split("|")))

        family.update({name: partial(recipe, name=name) for name in names.split()})
        return function

    return register


def _require(is_met: object) -> None:
    if not is_met:
        raise Unsound("the op does not suit this operand")


def _require_floats(draw: Drawing, x: Ref) -> None:
    _require(draw.tensor(x).is_floating_point())


def _function(op: str) -> Any:
    return getattr(torch, op, None) or getattr(functional, op)


def _add_node(draw: Drawing, behaviour: Behaviour, node: Node, **facts: Any) -> Ref:
    return draw.add_step(Step(name_of(node), node, behaviour, **facts))


def _item(of: Any, index: Any) -> Node:
    return Node(Operator("[]"), (of, index))


def _ramp(length: int) -> Node:
    """Compilers work out such indices when they compile, and may then drop the indexing."""
    return call(torch.arange, length, device=Place.CARD)


# Pointwise ops.


@_ops(POINTWISE, "add sub mul")
def _arithmetic(draw: Drawing, x: Ref, op: str) -> Ref:
    other = draw.operand_like(x)
    options = {"alpha": draw.scalar(x)} if op != "mul" and draw.chance(0.2) else {}
    return draw.add(ARITHMETIC, _function(op), *draw.random.sample((x, other), 2), **options)


@_ops(POINTWISE, "scalar_add|scalar_sub|scalar_rsub scalar_mul scalar_div")
def _with_a_scalar(draw: Drawing, x: Ref, op: str) -> Ref:
    behaviour = ROUNDS if op == "scalar_div" else ARITHMETIC
    return draw.add(behaviour, _function(op.removeprefix("scalar_")), x, draw.scalar(x))


@_ops(POINTWISE, "sin|cos|atan|erf tanh|sigmoid exp|expm1 gelu|silu")
def _smooth(draw: Drawing, x: Ref, op: str) -> Ref:
    _require_floats(draw, x)
    return draw.add(ROUNDS, _function(op), x)


@_ops(POINTWISE, "sqrt|rsqrt|reciprocal log|log1p div")
def _of_a_positive(draw: Drawing, x: Ref, op: str) -> Ref:
    _require_floats(draw, x)
    if op == "div" and draw.tensor(x).min() < 0.5:
        divisor = draw.positive(draw.operand_like(x))
        return _add_node(draw, ROUNDS, call(torch.div, x, divisor), positive=divisor.name)
    positive = draw.positive(x)
    first = [draw.operand_like(x)] if op == "div" else []
    return _add_node(draw, ROUNDS, call(_function(op), *first, positive), positive=positive.name)


@_ops(POINTWISE, "addcmul|lerp")
def _ternary(draw: Drawing, x: Ref, op: str) -> Ref:
    if op == "lerp":
        return draw.add(ROUNDS, torch.lerp, x, draw.operand_like(x), draw.scalar(x))
    others = draw.operand_like(x), draw.operand_like(x)
    return draw.add(ARITHMETIC, torch.addcmul, x, *others, value=draw.scalar(x))


@_ops(POINTWISE, "neg pow")
def _power(draw: Drawing, x: Ref, op: str) -> Ref:
    if op == "neg":
        return draw.add(MOVES, torch.neg, x)
    return draw.add(ROUNDS, torch.pow, x, draw.one_of((2, 3)))


@_ops(POINTWISE, "relu abs maximum|minimum clamp")
def _kink(draw: Drawing, x: Ref, op: str) -> Ref:
    if op == "clamp":
        bounds = draw.one_of((["min"], ["max"], ["min", "max"]))
        return draw.add(HAS_A_KINK, torch.clamp, x, **{name: draw.scalar(x) for name in bounds})
    other = [draw.operand_like(x)] if op in ("maximum", "minimum") else []
    return draw.add(HAS_A_KINK, _function(op), x, *other)


@_ops(POINTWISE, "elu|leaky_relu|softplus")
def _activation(draw: Drawing, x: Ref, op: str) -> Ref:
    _require_floats(draw, x)
    return draw.add(ROUNDS, getattr(functional, op), x, draw.float_parameter())


@_ops(POINTWISE, "lt|ge|eq|ne")
def _comparison(draw: Drawing, x: Ref, op: str) -> Ref:
    other = draw.operand_like(x) if draw.chance(0.5) else draw.constant(x)
    return draw.add(JUMPS, _function(op), x, other)


def _mask(draw: Drawing, x: Ref) -> Ref:
    if draw.tensor(x).dtype == torch.bool:
        return x
    if not draw.trace.is_exact(x.name) or draw.chance(0.3):
        return draw.input(draw.shape(x), torch.bool)
    return POINTWISE["lt|ge|eq|ne"](draw, x)


@_ops(POINTWISE, "where masked_fill")
def _choice(draw: Drawing, x: Ref, op: str) -> Ref:
    mask = _mask(draw, x)
    x = draw.input(draw.shape(x), draw.dtype) if mask == x else x
    if op == "where":
        return draw.add(MOVES, torch.where, mask, x, draw.operand_like(x))
    return draw.add(MOVES, torch.masked_fill, x, mask, draw.scalar(x))


@_ops(POINTWISE, "floor|round|sign|trunc")
def _rounding(draw: Drawing, x: Ref, op: str) -> Ref:
    return draw.add(JUMPS, _function(op), x)


@_ops(POINTWISE, "remainder|fmod floor_div|trunc_div")
def _whole_division(draw: Drawing, x: Ref, op: str) -> Ref:
    dtype = draw.tensor(x).dtype
    # A float's divisor is a power of two, so that a product by its reciprocal is exact too.
    sizes = (2, 4) if dtype.is_floating_point else (2, 3, 4, 7)
    divisor = draw.one_of(sizes) * draw.one_of((1, -1) if dtype.is_signed else (1,))
    if op.endswith("_div"):
        return draw.add(JUMPS, torch.div, x, divisor, rounding_mode=op.removesuffix("_div"))
    return draw.add(JUMPS, _function(op), x, divisor)


@_ops(POINTWISE, "bitwise_and|bitwise_or|bitwise_xor|bitwise_not")
def _bitwise(draw: Drawing, x: Ref, op: str) -> Ref:
    return draw.add(JUMPS, _function(op), x, *([] if "not" in op else [draw.operand_like(x)]))


@_ops(POINTWISE, "float32 float16|bfloat16 int32|int64 bool")
def _cast(draw: Drawing, x: Ref, op: str) -> Ref:
    dtype = getattr(torch, op)
    is_widening = dtype == torch.float32
    behaviour = MOVES if is_widening else ROUNDS if dtype.is_floating_point else JUMPS
    return draw.add(behaviour, "to", x, dtype)


@_ops(POINTWISE, "uint8 bitwise_left_shift|bitwise_right_shift")
def _of_an_integer(draw: Drawing, x: Ref, op: str) -> Ref:
    """A compiler that works in wider integers must still drop the high bits."""
    _require(not draw.tensor(x).is_floating_point())
    if op == "uint8":
        return draw.add(JUMPS, "to", x, torch.uint8)
    _require(op == "bitwise_right_shift" or draw.tensor(x).min() >= 0)
    return draw.add(JUMPS, _function(op), x, draw.one_of((1, 2, 3)))


# Reductions.


@_ops(REDUCTIONS, "sum mean var|std logsumexp")
def _total(draw: Drawing, x: Ref, op: str) -> Ref:
    behaviour = ARITHMETIC if op == "sum" else ROUNDS
    if op != "logsumexp" and draw.chance(0.15):
        return draw.add(behaviour, _function(op), x)
    result = draw.add(behaviour, _function(op), x, draw.dim(x), keepdim=draw.chance(0.6))
    _require(op != "std" or draw.tensor(result).min() > 0.125)  # A root has a pole at zero.
    return result


@_ops(REDUCTIONS, "amax|amin argmax|argmin any|all")
def _extreme(draw: Drawing, x: Ref, op: str) -> Ref:
    behaviour = HAS_A_KINK if op in ("amax", "amin") else JUMPS
    dim = None if op.startswith("arg") and draw.chance(0.3) else draw.dim(x)
    return draw.add(behaviour, _function(op), x, dim, keepdim=draw.chance(0.5))


@_ops(REDUCTIONS, "cumsum softmax|log_softmax")
def _along_a_dim(draw: Drawing, x: Ref, op: str) -> Ref:
    return draw.add(ARITHMETIC if op == "cumsum" else ROUNDS, _function(op), x, draw.dim(x))


@_ops(REDUCTIONS, "sort max|min")
def _ordered(draw: Drawing, x: Ref, op: str) -> Ref:
    """PyTorch settles the indices of each of these, even where values are tied."""
    options = {"descending": draw.chance(0.5), "stable": True} if op == "sort" else {}
    node = call(_function(op), x, dim=draw.dim(x), **options)
    return _add_node(draw, JUMPS, _item(node, draw.one_of((0, 1))))


# Ops that move elements to other places.


@_ops(MOVEMENTS, "flip roll index_select")
def _rearranged(draw: Drawing, x: Ref, op: str) -> Ref:
    """Makes a new tensor of the same shape."""
    dim, shape = draw.dim(x), draw.shape(x)
    if op == "flip":
        return draw.add(MOVES, torch.flip, x, (dim,))
    if op == "roll":
        return draw.add(MOVES, torch.roll, x, draw.one_of((1, -1, 2)), dim)
    return draw.add(MOVES, torch.index_select, x, dim, draw.indices(shape[dim], (shape[dim],)))


@_ops(MOVEMENTS, "cat stack")
def _joined(draw: Drawing, x: Ref, op: str) -> Ref:
    parts = [x, *(draw.operand_like(x, may_broadcast=False) for _ in range(draw.one_of((1, 2))))]
    return draw.add(MOVES, _function(op), draw.random.sample(parts, len(parts)), draw.dim(x))


@_ops(MOVEMENTS, "pad")
def _padded(draw: Drawing, x: Ref, op: str) -> Ref:
    ends = draw.one_of((0, 1, 2, -1)), draw.one_of((0, 1, 3))
    if draw.tensor(x).is_floating_point() and draw.chance(0.25):
        return draw.add(MOVES, functional.pad, x, ends, mode=draw.one_of(("reflect", "replicate")))
    return draw.add(MOVES, functional.pad, x, ends, value=draw.scalar(x))


@_ops(MOVEMENTS, "gather index tril|triu repeat|repeat_interleave")
def _gathered(draw: Drawing, x: Ref, op: str) -> Ref:
    dim, shape = draw.dim(x), draw.shape(x)
    match op:
        case "gather":
            return draw.add(MOVES, torch.gather, x, dim, draw.indices(shape[dim], shape))
        case "index":
            is_a_ramp = draw.chance(0.25)
            index = _ramp(shape[0]) if is_a_ramp else draw.indices(shape[0], (draw.length(),))
            return _add_node(draw, MOVES, _item(x, index))
        case "repeat":
            return draw.add(MOVES, op, x, *(draw.one_of((1, 2)) for _ in shape))
        case "repeat_interleave":
            return draw.add(MOVES, torch.repeat_interleave, x, 2, dim)
    return draw.add(MOVES, _function(op), x, draw.one_of((-1, 0, 1)))


@_ops(MOVEMENTS, "scatter_add|index_add slice_scatter|select_scatter")
def _scattered(draw: Drawing, x: Ref, op: str) -> Ref:
    dim, shape, dtype = draw.dim(x), draw.shape(x), draw.tensor(x).dtype
    if op.endswith("add"):
        index = draw.indices(shape[dim], shape if op == "scatter_add" else (shape[dim],))
        operands = draw.random.sample([x, draw.operand_like(x, may_broadcast=False)], 2)
        return draw.add(ARITHMETIC, _function(op), operands[0], dim, index, operands[1])
    start = draw.one_of(range(shape[dim]))
    if op == "select_scatter":
        source = draw.input(draw.tensor(x).select(dim, 0).shape, dtype)
        return draw.add(MOVES, torch.select_scatter, x, source, dim, start)
    source = draw.input(draw.tensor(x).narrow(dim, 0, 1).shape, dtype)
    return draw.add(MOVES, torch.slice_scatter, x, source, dim, start, start + 1)


# Views.


def _part(draw: Drawing, x: Ref) -> Any:
    part = slice(draw.one_of((None, 1)), draw.one_of((None, -1)), draw.one_of((None, 2)))
    whole = [slice(None)] * (draw.dim(x) % len(draw.shape(x)))
    return (*whole, part) if whole else part


@_ops(VIEWS, "slice select transpose|permute view|reshape unsqueeze expand diagonal|unfold")
def _view(draw: Drawing, x: Ref, op: str) -> Ref:
    shape = draw.shape(x)
    if op in ("view", "reshape"):
        sizes = draw.one_of(((-1,), (2, -1), (-1, 2), (-1, *shape[:1])))
        return _add_node(draw, MOVES, call(op, x, sizes), needs_dense=True)
    if op == "slice":
        return _add_node(draw, MOVES, _item(x, _part(draw, x)))
    arguments: dict[str, Callable[[], list[Any]]] = {
        "select": lambda: [draw.dim(x), draw.one_of((0, 1, -1))],
        "transpose": lambda: [draw.dim(x), draw.dim(x)],
        "permute": lambda: [draw.random.sample(range(len(shape)), len(shape))],
        "unsqueeze": lambda: [draw.one_of(range(len(shape) + 1))],
        "expand": lambda: [2, *(3 if size == 1 else -1 for size in shape)],
        "diagonal": lambda: [draw.one_of((0, 1))],
        "unfold": lambda: [draw.dim(x), 2, draw.one_of((1, 2))],
    }
    return draw.add(MOVES, getattr(torch, op, op), x, *arguments[op]())


@_ops(VIEWS, "split|chunk unbind")
def _piece(draw: Drawing, x: Ref, op: str) -> Ref:
    size = [] if op == "unbind" else [draw.one_of((2, 3))]
    node = call(_function(op), x, *size, draw.dim(x))
    return _add_node(draw, MOVES, _item(node, draw.one_of((0, 1, -1))))


# Ops that change no value, and so invite a compiler to drop them.


@_ops(IDENTITIES, "dropout alpha_dropout|squeeze|view_as same_dtype|contiguous detach")
def _same_tensor(draw: Drawing, x: Ref, op: str) -> Ref:
    """PyTorch returns the operand itself, or a view of all of it."""
    nodes = {
        "dropout": call(functional.dropout, x, 0.3, training=False),
        "alpha_dropout": call(functional.alpha_dropout, x, 0.3, training=False),
        "squeeze": call(torch.squeeze, call(torch.unsqueeze, x, 0), 0),
        "view_as": call("view_as", x, x),
        "same_dtype": call("to", x, draw.tensor(x).dtype),
    }
    return _add_node(draw, MOVES, nodes.get(op, call(op, x)), needs_dense=op == "contiguous")


@_ops(
    IDENTITIES,
    """clone|copy add_0|sub_0|add_zeros mul_1|pow_1|mul_ones cat_one|pad_0|roll_0|repeat_1
    flip_twice|neg_twice|scatter_all""",
)
def _same_values(draw: Drawing, x: Ref, op: str) -> Ref:
    """PyTorch returns a new tensor."""
    dim, zeros = draw.dim(x) if draw.shape(x) else 0, call(torch.zeros_like, x)
    nodes = {
        "clone": call(torch.clone, x),
        "copy": call("to", x, draw.tensor(x).dtype, copy=True),
        "add_0": call(torch.add, x, 0),
        "sub_0": call(torch.sub, x, 0),
        "add_zeros": call(torch.add, x, zeros),
        "mul_1": call(torch.mul, x, 1),
        "pow_1": call(torch.pow, x, 1),
        "mul_ones": call(torch.mul, call(torch.ones_like, x), x),
        "cat_one": call(torch.cat, [x], dim),
        "pad_0": call(functional.pad, x, (0, 0)),
        "roll_0": call(torch.roll, x, 0, dim),
        "repeat_1": call("repeat", x, [1] * len(draw.shape(x))),
        "flip_twice": call(torch.flip, call(torch.flip, x, (dim,)), (dim,)),
        "neg_twice": call(torch.neg, call(torch.neg, x)),
        "scatter_all": call(torch.slice_scatter, zeros, x, dim),
    }
    return _add_node(draw, MOVES, nodes[op])


@_ops(IDENTITIES, "full_like|zeros_like|ones_like")
def _filled(draw: Drawing, x: Ref, op: str) -> Ref:
    return draw.add(MOVES, _function(op), x, *([draw.scalar(x)] if op == "full_like" else []))


@_ops(IDENTITIES, "full|arange|tensor")
def _constant(draw: Drawing, x: Ref, op: str) -> Ref:
    """Leaves the operand aside, so that the next op gets a value that a compiler knows."""
    return draw.constant_like(x, op)


def repeated(draw: Drawing, x: Ref) -> Ref:
    """Adds an earlier step once more."""
    step = draw.one_of([step for step in draw.program.steps if not step.target])
    return draw.add_step(step)


# Layers.


@_ops(LAYERS, "linear matmul addmm")
def _product(draw: Drawing, x: Ref, op: str) -> Ref:
    _require_floats(draw, x)
    shape, dtype, width = draw.shape(x), draw.tensor(x).dtype, draw.length()
    _require(shape)
    if op == "linear":
        bias = [draw.input((width,), dtype)] if draw.chance(0.7) else []
        weight = draw.input((width, shape[-1]), dtype, scale=0.5)
        return draw.add(ARITHMETIC, functional.linear, x, weight, *bias)
    weight = draw.input((*shape[:-2], shape[-1], width), dtype, scale=0.5)
    if op == "matmul":
        return draw.add(ARITHMETIC, torch.matmul, x, weight)
    _require(len(shape) > 1)
    bias_shape = draw.one_of(((width,), (shape[-2], width), (shape[-2], 1)))
    scales = {name: draw.scalar(x) for name in ("alpha", "beta") if draw.chance(0.6)}
    function = torch.addmm if len(shape) == 2 else torch.baddbmm
    return draw.add(ARITHMETIC, function, draw.input(bias_shape, dtype), x, weight, **scales)


@_ops(LAYERS, "layer_norm|rms_norm batch_norm")
def _normalized(draw: Drawing, x: Ref, op: str) -> Ref:
    _require_floats(draw, x)
    shape, dtype = draw.shape(x), draw.tensor(x).dtype
    if op == "batch_norm":  # As in evaluation, where compilers fold it into its neighbours.
        _require(len(shape) > 1)
        mean, variance = (call("new_full", x, shape[1:2], value) for value in (0.5, 2.0))
        affine = [draw.input(shape[1:2], dtype) for _ in range(draw.one_of((0, 2)))]
        return draw.add(ROUNDS, functional.batch_norm, x, mean, variance, *affine)
    _require(shape and shape[-1] > 2)
    weight = [draw.input(shape[-1:], dtype)] if draw.chance(0.5) else []
    eps = draw.float_parameter()
    return draw.add(ROUNDS, getattr(functional, op), x, shape[-1:], *weight, eps=eps)


@_ops(LAYERS, "conv avg_pool max_pool interpolate")
def _windowed(draw: Drawing, x: Ref, op: str) -> Ref:
    shape, dtype = draw.shape(x), draw.tensor(x).dtype
    _require(len(shape) in (2, 3, 4) and dtype == torch.float32)  # The CPU's 16-bit ones have bugs.
    if op == "interpolate":
        return draw.add(MOVES, functional.interpolate, x, scale_factor=2.0)
    count = draw.one_of({2: (1,), 3: (1, 2), 4: (2,)}[len(shape)])
    function, size = getattr(functional, f"{op}{count}d"), draw.one_of((2, 3))
    options = {"stride": draw.one_of((1, 2)), "padding": draw.one_of((0, 1))}
    if op != "conv":
        behaviour = ROUNDS if op == "avg_pool" else HAS_A_KINK
        return draw.add(behaviour, function, x, size, **options, ceil_mode=draw.chance(0.3))
    channels = draw.one_of((1, 3, 4))
    weight = draw.input((channels, shape[-1 - count], *[size] * count), dtype, scale=0.5)
    bias = [draw.input((channels,), dtype)] if draw.chance(0.5) else []
    return draw.add(ARITHMETIC, function, x, weight, *bias, **options)


@_ops(LAYERS, "attention")
def _attention(draw: Drawing, x: Ref, op: str) -> Ref:
    """Writes attention out step by step, as compilers look for it."""
    _require_floats(draw, x)
    _require(len(draw.shape(x)) > 1)
    key, value = (draw.input(draw.shape(x), draw.tensor(x).dtype) for _ in range(2))
    scores = draw.add(ARITHMETIC, torch.matmul, x, draw.add(MOVES, torch.transpose, key, -2, -1))
    scaled = draw.add(ROUNDS, draw.one_of((torch.div, torch.mul)), scores, draw.one_of((0.5, 2, 3)))
    weights = draw.add(ROUNDS, torch.softmax, scaled, draw.one_of((-1, -1, -2)))
    return draw.add(ARITHMETIC, torch.matmul, weights, value)


# Writes.


def _of_its_own(draw: Drawing, target: Ref, how: str) -> Ref:
    """Makes a source of the target's own elements, which must be read before any is written."""
    shape = draw.shape(target)
    if how != "transpose":
        return MOVEMENTS[how](draw, target)
    _require(len(shape) > 1 and shape[-1] == shape[-2])
    return draw.add(MOVES, torch.clone, draw.add(MOVES, torch.transpose, target, -1, -2))


@_ops(WRITES, "add_|sub_ mul_|addcmul_ copy_")
def _update(draw: Drawing, x: Ref, op: str) -> Ref:
    """The value is the target, or now and then what is written to a new input."""
    target, source = x, draw.operand_like(x)
    if draw.chance(0.25):
        target, source = draw.input(draw.shape(x), draw.tensor(x).dtype), x
    if op == "addcmul_":
        return draw.write(ARITHMETIC, op, target, source, source, value=draw.scalar(x))
    return draw.write(MOVES if op == "copy_" else ARITHMETIC, op, target, source)


@_ops(WRITES, "add_own_flip add_own_roll|add_own_index_select|add_own_transpose")
def _update_with_its_own(draw: Drawing, x: Ref, op: str) -> Ref:
    return draw.write(ARITHMETIC, "add_", x, _of_its_own(draw, x, op.removeprefix("add_own_")))


@_ops(WRITES, "copy_own")
def _copy_of_its_own(draw: Drawing, x: Ref, op: str) -> Ref:
    how = draw.one_of(("flip", "roll", "index_select", "transpose"))
    return draw.write(MOVES, "copy_", x, _of_its_own(draw, x, how))


@_ops(WRITES, "scalar_add_|scalar_mul_ fill_|zero_ clamp_min_|relu_|neg_ masked_fill_")
def _update_with_a_scalar(draw: Drawing, x: Ref, op: str) -> Ref:
    method = op.removeprefix("scalar_")
    mask = [_mask(draw, x)] if method == "masked_fill_" else []
    scalar = [] if method in ("neg_", "relu_", "zero_") else [draw.scalar(x)]
    behaviour = (
        ARITHMETIC if method != op else HAS_A_KINK if op in ("clamp_min_", "relu_") else MOVES
    )
    return draw.write(behaviour, method, x, *mask, *scalar)


@_ops(WRITES, "_foreach_add_|_foreach_mul_")
def _update_in_a_list(draw: Drawing, x: Ref, op: str) -> Ref:
    how = draw.one_of(("flip", "flip", "roll", "transpose", None))
    source = _of_its_own(draw, x, how) if how else draw.operand_like(x, may_broadcast=False)
    return _add_node(draw, ARITHMETIC, call(_function(op), [x], [source]), target=x.name)


@_ops(WRITES, "index_put_ index_copy_|index_add_|index_fill_")
def _update_by_index(draw: Drawing, x: Ref, op: str) -> Ref:
    shape, dtype = draw.shape(x), draw.tensor(x).dtype
    count = draw.one_of(range(1, shape[0] + 1) if shape else ())
    index = draw.indices(shape[0], (count,), are_distinct=True)
    if op == "index_fill_":
        return draw.write(MOVES, op, x, 0, index, draw.constant(x))
    where = [(index,)] if op == "index_put_" else [0, index]
    behaviour = ARITHMETIC if op == "index_add_" else MOVES
    return draw.write(behaviour, op, x, *where, draw.input((count, *shape[1:]), dtype))


@_ops(WRITES, "set_part|set_other_rows set_each_row")
def _assignment(draw: Drawing, x: Ref, op: str) -> Ref:
    """Its source is made of the target."""
    if op == "set_other_rows":
        _require(draw.shape(x))
        length = draw.shape(x)[0]
        read, written = (draw.indices(length, (length,), are_distinct=True) for _ in range(2))
        source = POINTWISE["scalar_mul"](draw, _add_node(draw, MOVES, _item(x, read)))
        return draw.write(MOVES, "__setitem__", x, written, source)
    source = POINTWISE["scalar_mul"](draw, x)
    if op == "set_each_row":
        _require(draw.shape(x))
        return draw.write(MOVES, "__setitem__", x, _ramp(draw.shape(x)[0]), source)
    part = _part(draw, x)
    return draw.write(MOVES, "__setitem__", x, part, _item(source, part))
