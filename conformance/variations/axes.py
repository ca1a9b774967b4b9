"""Lists the axes, and applies their choices. Those of forms, layouts and state are defined here."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar, cast

import torch

from conformance.declarations import MICROSCALING_DTYPES
from conformance.devices import Adapter
from conformance.devices.precision import switched
from conformance.errors import Gap, Unjudgeable
from conformance.ops.table import spec_of
from conformance.oracles.call import Call
from conformance.oracles.reference import ReferenceOracle, has_a_recurrent_layer
from conformance.program import helpers
from conformance.program.building import OUT
from conformance.program.data import (
    RESULT,
    InTorch,
    Method,
    Node,
    Place,
    Program,
    Ref,
    names_in,
    substituted,
)
from conformance.program.graphs import GraphLimits
from conformance.variations import reuse
from conformance.variations.axis import NO_VALID_CALL, Axis, Context, out_names
from conformance.variations.dirt import DirtAxis
from conformance.variations.layouts import TRAITS, VIEWS, broadcastable, destination, lay_out
from conformance.variations.modes import ModeAxis, TransformAxis
from conformance.variations.neighbours import AfterwardsAxis, OperandAxis
from conformance.variations.scale import FarAxis, SizeAxis, StretchAxis
from conformance.variations.special import SpecialValuesAxis
from conformance.variations.variation import (
    AS_GIVEN,
    IN_PLACE,
    WIDENED,
    Choice,
    Variation,
    combined,
    named_choices,
)


class FormAxis(Axis):
    """The call is spelled in another way: as a method, in place, or with `out=`."""

    subject = "form"
    needs = ()
    phrases: ClassVar = {
        "out": "the result is written to an existing tensor",
        "empty_out": "`out` must be resized",
        "in_place": "it is done in place",
    }
    _WRITING = frozenset(phrases)  # The forms that write their result to an existing tensor.

    def choices(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        for form in call.forms:
            if form not in self._WRITING or self.can_write(call, form, adapter):
                yield Choice(self.subject, form)

    def choices_if_invalid(self, call: Call) -> Iterable[Choice]:
        return (Choice(self.subject, form) for form in call.forms if form not in self._WRITING)

    @staticmethod
    def can_write(call: Call, form: str, adapter: Adapter) -> bool:
        """Tells whether the call has this form, in which its result goes to an existing tensor."""
        if form not in call.forms or call.expected.written:
            return False
        if form != "in_place":
            return "eager" in adapter.features  # A compiler does not see `out=`, only a copy.
        if not adapter.is_eager_or_has("graph_in_place"):
            return False
        first = next(iter(call.program.values.values()))
        results = [(part.shape, part.dtype) for part in call.expected.parts]
        return results == [(first.shape, first.dtype)]

    def apply(self, program: Program, choice: Choice, context: Context) -> Program:
        call = context.call
        if choice not in call.memo:
            spelled = self._spelled(program, choice, call)
            # An exact oracle knows its op's forms. For any other op, the CPU says what is valid.
            is_valid = not (call.is_valid and call.oracle.is_the_cpu) or call.oracle.accepts(
                spelled
            )
            call.memo[choice] = spelled if is_valid else None
        if call.memo[choice] is None:
            raise Unjudgeable(NO_VALID_CALL, Gap.HARMLESS)
        return cast(Program, call.memo[choice])

    def _spelled(self, program: Program, choice: Choice, call: Call) -> Program:
        program = program.with_call(call.forms[choice.value])
        if choice.value not in self._WRITING:
            return program
        if choice == IN_PLACE:
            names = [next(iter(program.inputs))]
        else:
            parts = call.expected.parts[: call.expected.returned]
            names = out_names(len(parts))
            outs = {}
            for name, part in zip(names, parts, strict=True):
                shape = (0,) if choice.value == "empty_out" else part.shape
                outs[name] = destination(name, shape, part.dtype, frozenset())
            program = program.with_inputs(outs)
        holder = Ref(names[0]) if len(names) == 1 else tuple(map(Ref, names))
        if len(names) != 1:
            program = program._replace(nodes=substituted(program.nodes, {OUT.name: holder}))
        is_it = Node(helpers.are_identical, (Ref(RESULT), holder))
        what = f"`result is {names[0] if choice == IN_PLACE else OUT.name}`"
        return _asserting(program._replace(written=tuple(names)), "placement", what, is_it)

    def describe(self, choice: Choice) -> str:
        return self.phrases.get(choice.value, f"it is spelled in the `{choice.value}` form")


def _asserting(
    program: Program, kind: str, what: str, actual: Node, value: object = True
) -> Program:
    assertion = Node(helpers.assert_equal, (kind, what, actual, value))
    return program._replace(assertions=(*program.assertions, assertion))


class LayoutAxis(Axis):
    """One tensor is a view of a larger buffer. Its choices are named after that tensor."""

    subject = ""
    needs = ("eager", "graph_layouts")
    _MOST_TENSORS = 6  # Of a longer list, the first five and the last stand for the rest.

    def choices(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        expected = call.expected
        never_expanded = set(expected.written)  # Its elements would overlap.
        if call.is_gradient and "as_strided" in expected.aten:
            never_expanded.update(call.program.inputs)  # Overlapping elements share a gradient.
        for choice in self._of_inputs(call):
            if not (choice.value == "expanded" and choice.subject in never_expanded):
                yield choice
        if FormAxis.can_write(call, "out", adapter) and not call.spec.reads_storage:
            outs = [(part.shape, part.dtype) for part in expected.parts[: expected.returned]]
            for trait in self._traits_for(call, outs):
                if trait != "expanded":
                    yield Choice(OUT.name, trait)

    def choices_if_invalid(self, call: Call) -> Iterable[Choice]:
        # Expanding could drop the value that makes the call invalid.
        return (c for c in self._of_inputs(call) if c.value != "expanded" and c.subject != OUT.name)

    def _of_inputs(self, call: Call) -> Iterable[Choice]:
        inputs = call.program.inputs
        if call.spec.reads_storage or any(spec.view for spec in inputs.values()):
            return
        names = list(inputs)
        del names[self._MOST_TENSORS - 1 : -1]
        for name in names:
            values = inputs[name].values
            for trait in self._traits_for(call, [(tuple(values.shape), values.dtype)]):
                yield Choice(name, trait)

    @staticmethod
    def _traits_for(call: Call, tensors: list[tuple[tuple[int, ...], torch.dtype]]) -> list[str]:
        # The CPU's `copy_` negates after it casts, so only a copy in one dtype is settled.
        may_cast = (call.spec.is_transfer or not call.oracle.is_exact) and len(call.dtypes) > 1
        # A function may hand its arguments on to an op that takes only some strides.
        inside = call.expected.aten if call.is_valid else ()
        is_fussy = any(spec.needs_its_strides for spec in (call.spec, *map(spec_of, inside)))
        return [
            name
            for name, trait in TRAITS.items()
            if name not in VIEWS
            and all(trait.fits(*tensor) for tensor in tensors)
            and not (name == "neg" and may_cast)
            and (name == "offset" or not is_fussy)
        ]

    def changes_values(self, choice: Choice) -> bool:
        return TRAITS[choice.value].kind == "expanded"

    def change_values(self, call: Call, choice: Choice, adapter: Adapter) -> Call:
        values = broadcastable(call.program.inputs[choice.subject].values, TRAITS[choice.value].dim)
        return call.with_program(call.program.with_values({choice.subject: values}))

    def apply(self, program: Program, choice: Choice, context: Context) -> Program:
        name, call = choice.subject, context.call
        traits = frozenset([each.value for each in context.variation if each.subject == name])
        if name not in call.program.inputs:
            names = out_names(call.expected.returned) if name == OUT.name else [name]
            outs = {n: program.inputs[n].values for n in names}
            laid_out = {n: destination(n, tuple(t.shape), t.dtype, traits) for n, t in outs.items()}
            return program.with_inputs(laid_out)
        if name in program.written and any(TRAITS[each].kind == "expanded" for each in traits):
            raise Unjudgeable(NO_VALID_CALL, Gap.HARMLESS)
        is_custom = not (call.oracle.is_exact or call.oracle.is_the_cpu)
        if is_custom and name in program.written and traits & {"conj", "neg"}:
            raise Unjudgeable(
                "PyTorch cannot give a custom op a lazy view to write to", Gap.HARMLESS
            )
        if (name, traits) not in call.memo:
            spec = program.inputs[name]
            call.memo[name, traits] = lay_out(spec.values, traits)._replace(place=spec.place)
        return program.with_inputs({name: call.memo[name, traits]})

    def describe(self, choice: Choice) -> str:
        return f"`{choice.subject}` {TRAITS[choice.value].phrase}"


class GivenLayoutAxis(Axis):
    """The tensors have the strides, offsets and shared memory that the test gave them."""

    subject = "layout"
    needs = ("eager", "graph_layouts")
    phrases: ClassVar = {"as_given": "the tensors have the strides and aliasing that the test gave"}

    def choices(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        return [AS_GIVEN] if call.given_layouts else []

    def changes_values(self, choice: Choice) -> bool:
        return True

    def change_values(self, call: Call, choice: Choice, adapter: Adapter) -> Call:
        """A write to one tensor shows in its aliases. Otherwise the result is the plain one."""
        storages = {id(spec.storage) for spec in call.given_layouts.values()}
        if call.expected.written and len(storages) < len(call.given_layouts):
            return call.as_given()
        return call

    def apply(self, program: Program, choice: Choice, context: Context) -> Program:
        program = program.with_inputs(context.call.given_layouts)
        return program._replace(needs_fresh_inputs=True)


class RouteAxis(Axis):
    """A cast also moves its tensor: to the device, from it, or to another card."""

    subject = "route"
    phrases: ClassVar = {
        "to_device": "the copy goes from the host to the device",
        "to_host": "the copy goes from the device to the host",
        "across_cards": "the copy goes from one card to another",
        "to_device_non_blocking": "the copy to the device is non-blocking",
        "to_host_non_blocking": "the copy to the host is non-blocking",
    }
    _ENDS: ClassVar = {
        "to_device": (Place.HOST, Place.CARD),
        "to_host": (Place.CARD, Place.HOST),
        "across_cards": (Place.CARD, Place.OTHER_CARD),
    }

    def choices(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        if not (call.spec.is_transfer and "own_memory" in adapter.features):
            return []
        routes = ["to_device", "to_host"]
        if adapter.cards > 1:
            routes.append("across_cards")
        if {"non_blocking", "synchronize"} <= adapter.features:
            routes += ["to_device_non_blocking", "to_host_non_blocking"]
        return [Choice(self.subject, route) for route in routes]

    def apply(self, program: Program, choice: Choice, context: Context) -> Program:
        route = choice.value.removesuffix("_non_blocking")
        source, target = self._ENDS[route]
        options = {} if route == choice.value else {"non_blocking": True}
        input, dtype = context.call.program.call.args
        if OUT.name in program.inputs:
            nodes = [Node(Method("copy_"), (OUT, input), options, RESULT)]
        else:
            nodes = [Node(Method("to"), (input, target, dtype), options, RESULT)]
        if options:
            # With one card there is none to name, and `torch.mps.synchronize` takes none.
            card = (Place.CARD,) if context.adapter.cards > 1 else ()
            nodes.append(Node(InTorch(f"{context.adapter.type}.synchronize"), card))
        inputs = {
            name: spec._replace(place=target if name == OUT.name else source)
            for name, spec in program.inputs.items()
        }
        return program._replace(inputs=inputs, nodes=tuple(nodes), result_place=target)


class StateAxis(Axis):
    """The call meets another state: earlier calls, deterministic mode, a card or a stream."""

    subject = "state"
    phrases: ClassVar = {
        "again": "the call is repeated",
        "among_others": "calls on other values come before and after it",
        "deterministic": "deterministic mode is on",
        "other_card": "the tensors are not on the current card",
        "other_card_current": "another card is current and holds the tensors",
        "side_stream": "the current stream is not the default one",
    }

    def choices(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        can_repeat = not (call.expected.written or call.expected.draws)
        has_two_cards = adapter.cards > 1
        is_possible = {
            "again": can_repeat,
            "among_others": can_repeat and call.expected.takes_any_values,
            # That mode fills new memory, which PyTorch cannot do for these dtypes.
            "deterministic": can_repeat and call.dtypes.isdisjoint(MICROSCALING_DTYPES),
            "other_card": has_two_cards,
            "other_card_current": has_two_cards and "current_card" in adapter.features,
            "side_stream": "streams" in adapter.features,
        }
        return [Choice(self.subject, state) for state in is_possible if is_possible[state]]

    def apply(self, program: Program, choice: Choice, context: Context) -> Program:
        module = context.adapter.type
        match choice.value:
            case "again":
                return _repeated(program, context, must_agree=context.call.expected.is_unique)
            case "among_others":
                return _among_others(program, context.call)
            case "deterministic":
                program = _repeated(program, context, must_agree=True)
                mode = Node(helpers.deterministic_mode)
            case "other_card":
                return program._replace(swaps_cards=True, current_card=Place.OTHER_CARD)
            case "other_card_current":
                program = program._replace(swaps_cards=True)
                mode = Node(InTorch(f"{module}.device"), (context.adapter.other_index,))
            case _:
                stream = Node(helpers.side_stream, (InTorch(module), Place.CARD))
                mode = Node(InTorch(f"{module}.stream"), (stream,))
        return program._replace(modes=(mode,), needs_fresh_inputs=True)


def _renamed(nodes: tuple[Node, ...], result: str) -> tuple[Node, ...]:
    return tuple(replace(node, name=result) if node.name == RESULT else node for node in nodes)


def _repeated(program: Program, context: Context, *, must_agree: bool) -> Program:
    program = program._replace(nodes=(*_renamed(program.nodes, "earlier"), *program.nodes))
    if must_agree:
        agree = Node(helpers.same_results, (Ref("earlier"), Ref(RESULT)))
        program = _asserting(program, "not repeatable", "`earlier == result`", agree)
    if "rng_state" in context.adapter.features:
        state = Node(InTorch(f"{context.adapter.type}.get_rng_state"))
        program = program._replace(nodes=(replace(state, name="rng_state"), *program.nodes))
        is_kept = Node(torch.equal, (state, Ref("rng_state")))
        program = _asserting(program, "state changed", "`RNG is unchanged`", is_kept)
    return program


def _among_others(program: Program, call: Call) -> Program:
    """Before, a cache that is keyed by address must notice new values in the same buffers.

    After, a later call must not write to this one's result.
    """
    if call.expected.has_dynamic_shape and any(program.inputs[n].view for n in program.written):
        raise Unjudgeable(
            "a call on other values would resize `out`, and so change its layout", Gap.HARMLESS
        )
    if _among_others not in call.memo:
        call.memo[_among_others] = _inputs_that_may_be_zero(call)
    zeroed = call.memo[_among_others]
    storages = {Ref(program.storage_name(name)): program.inputs[name].storage for name in zeroed}
    clear = [Node(Method("copy_"), (ref, torch.zeros_like(data))) for ref, data in storages.items()]
    restore = [Node(Method("copy_"), (ref, data)) for ref, data in storages.items()]
    others = {}
    for name, spec in program.inputs.items():
        values = torch.zeros_like(spec.values) if name in zeroed else spec.values
        others[name] = Node(Method("to"), (values.contiguous(), spec.place), {"copy": True})
        if call.spec.needs_its_strides and spec.view:
            data = torch.zeros_like(spec.storage) if name in zeroed else spec.storage
            storage = Node(Method("to"), (data, spec.place), {"copy": True})
            others[name] = Node(Method("as_strided"), (storage, *spec.view))
    unnamed = _renamed(program.nodes, "")
    nodes = (*clear, *unnamed, *restore, *program.nodes, *substituted(unnamed, others))
    return program._replace(nodes=nodes, needs_fresh_inputs=True)


def _inputs_that_may_be_zero(call: Call) -> list[str]:
    """Names all, if the CPU accepts that, and else the floats: integers may be sizes or pivots."""
    tensors = call.program.values
    floats = [name for name, tensor in tensors.items() if tensor.is_floating_point()]
    for names in (list(tensors), floats) if floats else (list(tensors),):
        zeros = {name: torch.zeros_like(tensors[name]) for name in names}
        if call.oracle.accepts(call.program.with_values(zeros)):
            return names
    raise Unjudgeable(
        "the CPU accepts no call with zeros, to make before and after this one", Gap.HARMLESS
    )


class IncomingAxis(Axis):
    """Only some results get a gradient, so the backward kernel is given None for the others."""

    subject = "incoming"
    needs = ()
    phrases: ClassVar = {
        "first": "only the first result has an incoming gradient",
        "others": "the first result has no incoming gradient",
    }

    def choices(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        has_several = call.is_gradient and len(names_in(call.program.call.args[2])) > 1
        return [Choice(self.subject, name) for name in self.phrases if has_several]

    def changes_values(self, choice: Choice) -> bool:
        return True

    def change_values(self, call: Call, choice: Choice, adapter: Adapter) -> Call:
        node = call.program.call
        first, *others = names_in(node.args[2])
        dropped = others if choice.value == "first" else [first] if others else []
        upstream = substituted(node.args[2], dict.fromkeys(dropped))
        return call.with_program(
            call.program.with_call(replace(node, args=(*node.args[:2], upstream)))
        )


class ReadAxis(Axis):
    """A narrow result is widened on the device, which shows bits that a plain download drops."""

    subject = "read"
    phrases: ClassVar = {"widened": "the result is widened on the device before it is read"}
    _WIDER: ClassVar = {
        **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16), torch.int32),
        **dict.fromkeys((torch.float16, torch.bfloat16), torch.float32),
    }

    def choices(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        parts = call.expected.parts
        return [WIDENED] if len(parts) == 1 and parts[0].dtype in self._WIDER else []

    def apply(self, program: Program, choice: Choice, context: Context) -> Program:
        return program._replace(read_as=self._WIDER[context.call.expected.parts[0].dtype])


class ReuseAxis(Axis):
    """The compiled function has been called before, and must have kept nothing of that."""

    subject = "reuse"
    needs = ("graph_reuse",)
    phrases: ClassVar = {
        "other_values": "the compiled function is called on other values before and after",
        "other_shapes": "the compiled function has been called with other shapes",
        "other_scalars": "its floats are arguments, and it has been called with others",
    }

    def choices(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        if call.spec.needs_its_strides:  # The other calls would have contiguous tensors.
            return []
        is_possible = {
            "other_values": call.program.inputs and call.expected.takes_any_values,
            "other_shapes": reuse.can_be_shortened(call.program),
            "other_scalars": "graph_arguments" in adapter.features
            and reuse.floats_of(call.program),
        }
        return [Choice(self.subject, name) for name in is_possible if is_possible[name]]

    def apply(self, program: Program, choice: Choice, context: Context) -> Program:
        call, limits = context.call, graph_limits(context.adapter)
        if choice.value == "other_values":
            values = call.program.values
            zeros = {
                name: torch.zeros_like(values[name]) for name in _inputs_that_may_be_zero(call)
            }
            return reuse.between_other_values(program, values | zeros, limits)
        if choice.value == "other_shapes":
            others = reuse.shortened(call.program)
            varied = reuse.after_other_tensors(program, [each.values for each in others], limits)
        else:
            others = reuse.with_other_floats(call.program)
            varied = reuse.after_other_floats(program, limits)
        if not all(map(call.oracle.accepts, others)):
            raise Unjudgeable(NO_VALID_CALL, Gap.HARMLESS)
        return varied


class PrecisionAxis(Axis):
    """A switch such as TF32 is on, so the device may cut float32 operands short."""

    subject = "precision"
    phrases: ClassVar = {
        "matmul": "reduced precision, such as TF32, is allowed for matrix products",
        "convolution": "reduced precision, such as TF32, is allowed for convolutions",
    }

    def choices(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        # The bounds allow for the switches in float32 alone, and cuBLAS applies them to complex64.
        if call.oracle.is_exact or "float32" not in call.dtypes or "complex64" in call.dtypes:
            return []
        kind_of = {name: spec_of(name).precision_switch for name in call.expected.aten}
        if any("linalg" in name and not kind for name, kind in kind_of.items()):
            return []  # A factorization may use products inside, at a loss that nothing bounds.
        kinds = set(kind_of.values())
        if "matmul" in kinds and has_a_recurrent_layer(call.program):
            kinds.add("convolution")
        return [Choice(self.subject, kind) for kind in adapter.precision_switches if kind in kinds]

    def changes_values(self, choice: Choice) -> bool:
        return True

    def change_values(self, call: Call, choice: Choice, adapter: Adapter) -> Call:
        assert isinstance(call.oracle, ReferenceOracle)
        with switched(*self._setting(choice, adapter)):
            bits = adapter.operand_bits()
        return replace(call, oracle=replace(call.oracle, operand_bits=bits))

    def apply(self, program: Program, choice: Choice, context: Context) -> Program:
        mode = Node(switched, self._setting(choice, context.adapter))
        return program._replace(modes=(*program.modes, mode))

    @staticmethod
    def _setting(choice: Choice, adapter: Adapter) -> tuple[str, bool | str, bool | str]:
        switch = adapter.precision_switches[choice.value]
        return switch.path, switch.on, switch.read()


def graph_limits(adapter: Adapter) -> GraphLimits:
    return GraphLimits(
        writes_inputs=adapter.is_eager_or_has("graph_in_place"),
        takes_modules=adapter.is_eager_or_has("graph_arguments"),
    )


# The order is that in which choices are offered to the planner, and applied.
AXES: tuple[Axis, ...] = (
    SizeAxis(),
    TransformAxis(),
    FormAxis(),
    IncomingAxis(),
    SpecialValuesAxis(),
    LayoutAxis(),
    GivenLayoutAxis(),
    StretchAxis(),
    FarAxis(),
    RouteAxis(),
    DirtAxis(),
    StateAxis(),
    ModeAxis(),
    ReadAxis(),
    ReuseAxis(),
    OperandAxis(),
    AfterwardsAxis(),
    PrecisionAxis(),
)
_BY_SUBJECT = {axis.subject: axis for axis in AXES}

# Each call with other values holds its own bounds, which can be large. Pairs reuse only a few.
_MOST_CALLS_KEPT = 5


def axis_of(choice: Choice) -> Axis:
    return _BY_SUBJECT[LayoutAxis.subject if choice.is_layout else choice.subject]


def choices_for(call: Call, adapter: Adapter) -> tuple[Choice, ...]:
    """Lists every single change that this call allows on this device."""
    choices: list[Choice] = []
    for axis in AXES:
        if not axis.needs or adapter.features.intersection(axis.needs):
            choices += (
                axis.choices(call, adapter) if call.is_valid else axis.choices_if_invalid(call)
            )
    return tuple(choice for choice in choices if call.allows(*choice))


def extremes_for(call: Call, adapter: Adapter) -> list[Choice]:
    """Lists the choices that cost too much for every case, and so have cases of their own."""
    axes = (axis for axis in AXES if not axis.needs or adapter.features.intersection(axis.needs))
    choices = (choice for axis in axes for choice in axis.extremes(call, adapter))
    return [choice for choice in choices if call.allows(*choice)]


def is_offered(call: Call, variation: Variation, adapter: Adapter) -> bool:
    """Tells whether some planner could choose this variation for this call."""
    choices = choices_for(call, adapter)
    unusual = variation.difference(choices, with_views(call, choices))
    return not unusual or (call.is_valid and unusual.issubset(extremes_for(call, adapter)))


def milder_than(variation: Variation, call: Call, adapter: Adapter) -> Iterator[Variation]:
    milder = (
        combined(each, *(variation - {choice}))
        for choice in sorted(variation)
        for each in axis_of(choice).milder(choice)
    )
    return (each for each in milder if is_offered(call, each, adapter))


def with_views(call: Call, choices: Iterable[Choice]) -> list[Choice]:
    """Adds views of one dimension for each tensor that has a layout among these choices.

    If the call has several results, each `out` gets layouts of its own.
    """
    offered = dict.fromkeys(choices)
    tensors: dict[str, Any] = {
        name: values
        for name, values in call.program.values.items()
        if Choice(name, "offset") in offered
    }
    found = [choice for choice in offered if not choice.is_of_an_out]
    if Choice(OUT.name, "offset") in offered:
        outs = dict(zip(out_names(call.expected.returned), call.expected.parts, strict=False))
        found += [
            Choice(name, each.value) for name in outs for each in offered if each.is_of_an_out
        ]
        tensors |= outs
    for name, tensor in tensors.items():
        for view, trait in VIEWS.items():
            is_allowed = trait.kind != "expanded" or Choice(name, "expanded") in offered
            if is_allowed and trait.fits(tensor.shape, tensor.dtype):
                found.append(Choice(name, view))
    return found


def vary(call: Call, variation: Variation, adapter: Adapter) -> tuple[Call, Program]:
    """Gives the call whose result a variation must match, and the program for the device."""
    steps = _in_order(variation)
    if changing := tuple([choice for axis, choice in steps if axis.changes_values(choice)]):
        call = _with_other_values(call, changing, adapter)
    program = call.program
    if call.is_valid and (written := call.expected.written):
        program = program._replace(written=written, outputs=(*program.outputs, *map(Ref, written)))
    context = Context(call, variation, adapter)
    for axis, choice in steps:
        program = axis.apply(program, choice, context)
    return call, program


@lru_cache(maxsize=4096)  # More than the variations of the widest call.
def _in_order(variation: Variation) -> tuple[tuple[Axis, Choice], ...]:
    steps = ((axis_of(choice), choice) for choice in sorted(variation))
    return tuple(sorted(steps, key=lambda step: AXES.index(step[0])))


def _with_other_values(call: Call, choices: tuple[Choice, ...], adapter: Adapter) -> Call:
    kept: dict[tuple[Choice, ...], Call] = call.memo.setdefault(_with_other_values, {})
    if choices not in kept:
        if len(kept) == _MOST_CALLS_KEPT:
            del kept[next(iter(kept))]
        changed = call
        for choice in choices:
            changed = axis_of(choice).change_values(changed, choice, adapter)
        if changed is call:
            return call
        kept[choices] = changed
    return kept[choices]


def diagnosis_of(variation: Variation) -> str:
    """Puts in words a variation that fails where every simpler one passes."""
    if not variation:
        return "fails in the plainest form, with contiguous tensors"
    choices = named_choices(variation)
    phrases = [axis_of(choice).describe(choice) for choice in choices]
    if len(choices) > 1:
        return f"passes without any one of these; fails when {' and '.join(phrases)}"
    passes = "when contiguous" if choices[0].is_layout else "in the plainest form"
    return f"passes {passes}; fails when {phrases[0]}"
