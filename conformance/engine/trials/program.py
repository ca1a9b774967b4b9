"""Writes one variation of one call as lines of Python.

The engine runs these lines and a repro script prints them, so the two cannot drift apart.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from conformance.devices import Adapter
from conformance.engine.calls.call import Call
from conformance.engine.calls.layouts import Layout, destination
from conformance.engine.calls.variations import WIDER, Variation
from conformance.oracles.expected import Outcome


class Input(NamedTuple):
    """The part of a program that makes and guards a tensor which the call only reads."""

    key: Hashable  # The same in each variation that has this very tensor.
    names: tuple[str, ...]
    setup: list[str]
    claims: list[str]


class Placed(NamedTuple):
    buffer: str  # The name of what was uploaded, of which the argument may be a view.
    card: str


@dataclass
class Program:
    expression: str = ""  # The call itself.
    card: str = ""  # Where its result belongs.
    data: dict[str, torch.Tensor] = field(default_factory=dict)  # CPU tensors that it starts from.
    placed: dict[str, Placed] = field(default_factory=dict)  # Each argument, and each `out`.
    contexts: list[str] = field(default_factory=list)  # All the rest runs `with` these.
    setup: list[str] = field(default_factory=list)
    call: list[str] = field(default_factory=list)  # Binds `result`, and its tensors to `results`.
    read: str = "actual = [tensor.cpu() for tensor in results]"
    result_claims: list[str] = field(default_factory=list)  # Each raises `Mismatch` if untrue.
    bystander_claims: list[str] = field(default_factory=list)  # These hold before the call, too.
    written: list[str] = field(default_factory=list)  # The arguments that the call may change.
    inputs: list[Input] = field(default_factory=list)  # Those that another trial could share.


def write_program(
    call: Call, variation: Variation, outcome: Outcome | None, adapter: Adapter
) -> Program:
    """`outcome` gives `out` its shape and dtype. It is None for an invalid call."""
    chosen = dict(variation)
    form, route = chosen.get("form", "plain"), chosen.get("route", "")
    state = chosen.get("state", "")
    home, away = adapter.card(adapter.index), adapter.card(adapter.other_index)
    if state.startswith("other_card"):
        home, away = away, home
    source = "cpu" if route.startswith("to_device") else home
    target = "cpu" if route.startswith("to_host") else away if route == "across_cards" else home

    program = Program(_expression(call, form, route, target), target)
    if "=card" in program.expression:
        program.setup.append(f"card = {home!r}")
    written = list(outcome.written if outcome else ())
    holder = next(iter(call.tensors)) if form == "in_place" else "out"
    program.written = [*written, holder]
    cards = {None: source, "host": "cpu", "other card": away}
    for name in call.tensors:
        layout = call.laid_out(name, _traits(variation, name))
        card = cards[call.places.get(name)]
        _place(program, name, layout, card, is_written=name in program.written)
    if form.endswith("out") and outcome:
        _place_outs(program, outcome, _traits(variation, "out"), is_empty=form == "empty_out")
    if form.endswith(("out", "in_place")) and outcome:
        is_it = f"are_identical(result, {holder})"
        program.result_claims.append(_claim("placement", f"`result is {holder}`", is_it, True))
    program.result_claims.append(f"assert_on(result, {target!r})")

    if "eager" in adapter.features:
        program.call = [f"result = {program.expression}"]
    else:  # A graph has to return what it writes to.
        returned = f"({', '.join([program.expression, *written])})" if written else None
        names, written = ", ".join(call.tensors), []
        program.call = [f"result = run(lambda {names}: {returned or program.expression}, {names})"]
    _enter_state(program, state, call, outcome, adapter)
    if route.endswith("non_blocking"):
        wait = f"torch.{adapter.type}.synchronize({source if target == 'cpu' else target!r})"
        program.call = [line for step in program.call for line in (step, wait)]
    program.call.append(f"results = results_in({', '.join(['result', *written])})")
    if "read" in chosen and outcome:
        program.read = f"actual = [results[0].to({WIDER[outcome.parts[0].dtype]}).cpu()]"
    return program


def _enter_state(
    program: Program, state: str, call: Call, outcome: Outcome | None, adapter: Adapter
) -> None:
    module, current = f"torch.{adapter.type}", adapter.index
    if state == "again":
        _repeat(program, adapter, compare=outcome is not None and outcome.is_unique)
    elif state == "deterministic":
        program.contexts.append("deterministic_mode()")
        _repeat(program, adapter, compare=True)
    elif state == "among_others":
        _surround(program, call)
    elif state == "other_card_current":
        current = adapter.other_index
        program.contexts.append(f"{module}.device({current})")
    elif state == "side_stream":
        program.contexts.append(f"{module}.stream({module}.Stream())")
    if program.contexts or state == "among_others":
        program.inputs.clear()
    if "current_card" in adapter.features:
        claim = _claim("state changed", "the current card", f"{module}.current_device()", current)
        program.bystander_claims.append(claim)


def _traits(variation: Variation, name: str) -> frozenset[str]:
    return frozenset([choice.value for choice in variation if choice.subject == name])


def _claim(kind: str, what: str, expression: str, due: object) -> str:
    return f"assert_equal({kind!r}, {what!r}, {expression}, {due!r})"


def _expression(call: Call, form: str, route: str, target: str) -> str:
    if not route:
        return call.forms[form]
    queued = ", non_blocking=True" if route.endswith("non_blocking") else ""
    if form == "out":
        return f"out.copy_(input{queued})"
    return f"input.to({target!r}, {call.arguments['dtype']}{queued})"


def _place(program: Program, name: str, layout: Layout, card: str, *, is_written: bool) -> None:
    """Adds the lines that make one argument and those that guard it."""
    data, buffer = f"{name}_data", f"{name}_buffer" if layout.view else name
    program.data[data] = layout.data
    setup, view = [f"{buffer} = {data}.to({card!r}, copy=True)"], ""
    if layout.view:
        view = f", {layout.view}"
        setup.append(f"{name} = {buffer}.as_strided{layout.view}{layout.lazy}")
    if is_written:
        claims = [f"assert_untouched({name!r}, {buffer}, {data}{view}, written=True)"] * bool(view)
    else:
        shape = layout.view[0] if layout.view else tuple(layout.data.shape)
        claims = [
            _claim("input changed", f"the shape of `{name}`", f"tuple({name}.shape)", shape),
            f"assert_untouched({name!r}, {buffer}, {data}{view})",
        ]
        program.inputs.append(Input((layout, card), (name, buffer, data), setup, claims))
    program.setup += setup
    program.bystander_claims += claims
    program.placed[name] = Placed(buffer, card)


def _place_outs(
    program: Program, outcome: Outcome, traits: frozenset[str], *, is_empty: bool
) -> None:
    parts = outcome.parts[: outcome.returned]
    names = [f"out_{at}" for at in range(len(parts))] if len(parts) != 1 else ["out"]
    for name, part in zip(names, parts, strict=True):
        layout = destination((0,) if is_empty else part.shape, part.dtype, traits)
        _place(program, name, layout, program.card, is_written=True)
    if len(parts) != 1:
        program.setup.append(f"out = ({', '.join(names)})")


def _repeat(program: Program, adapter: Adapter, compare: bool) -> None:
    program.call.insert(0, f"earlier = {program.expression}")
    if compare:
        alike = "same_results(earlier, result)"
        program.result_claims.append(_claim("not repeatable", "`earlier == result`", alike, True))
    if "rng_state" in adapter.features:
        state = f"torch.{adapter.type}.get_rng_state()"
        program.setup.append(f"rng_state = {state}")
        kept = f"torch.equal({state}, rng_state)"
        program.bystander_claims.append(_claim("state changed", "`RNG is unchanged`", kept, True))


def _surround(program: Program, call: Call) -> None:
    # Before: a cache that is keyed by address must notice new values in the same buffers.
    buffers = {name: program.placed[name].buffer for name in call.tensors}
    program.setup += [
        *(f"{buffer}.copy_(torch.zeros_like({name}_data))" for name, buffer in buffers.items()),
        program.expression,
        *(f"{buffer}.copy_({name}_data)" for name, buffer in buffers.items()),
    ]
    # After: a later call must not write to this one's result.
    zeros = {
        name: f"torch.zeros_like({name}.cpu()).to({placed.card!r})"
        for name, placed in program.placed.items()
    }
    if len(outs := [name for name in zeros if name not in buffers]) > 1:
        zeros["out"] = f"({', '.join(map(zeros.pop, outs))})"
    program.call.append(
        f"(lambda {', '.join(zeros)}: {program.expression})({', '.join(zeros.values())})"
    )
