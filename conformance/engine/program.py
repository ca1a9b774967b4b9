"""Writes one variation of one call as lines of Python.

The engine runs these lines and a repro script prints them, so the two cannot drift apart.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from conformance.devices import Adapter
from conformance.engine.call import Call
from conformance.engine.layouts import Layout, destination
from conformance.engine.variations import WIDER, Variation
from conformance.oracles.expected import Outcome


class Input(NamedTuple):
    """The part of a program that makes and guards a tensor which the call only reads."""

    key: Hashable  # The same in each variation that has this very tensor.
    names: tuple[str, ...]
    setup: list[str]
    claims: list[str]


@dataclass
class Program:
    expression: str = ""  # The call itself.
    card: str = ""  # Where its result belongs.
    data: dict[str, torch.Tensor] = field(default_factory=dict)  # CPU tensors that it starts from.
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
    program.written = changes = [*written, *list(call.tensors)[: form == "in_place"], "out"]
    homes, buffers = {}, {}
    for name in call.tensors:
        homes[name] = {"host": "cpu", "other card": away, None: source}[call.places.get(name)]
        layout = call.laid_out(name, _traits(variation, name))
        buffers[name] = _place(program, name, layout, homes[name], is_written=name in changes)
    if form.endswith("out") and outcome:
        _place_outs(program, outcome, _traits(variation, "out"), is_empty=form == "empty_out")
    if form.endswith(("out", "in_place")) and outcome:
        holder = changes[-2] if form == "in_place" else "out"
        is_it = f"are_identical(result, {holder})"
        program.result_claims.append(_claim("placement", f"`result is {holder}`", is_it, True))

    expression, names = program.expression, ", ".join(call.tensors)
    if "eager" in adapter.features:
        program.call = [f"result = {expression}"]
    else:
        expression = f"({', '.join([expression, *written])})" if written else expression
        program.call, written = [f"result = run(lambda {names}: {expression}, {names})"], []
    program.result_claims.append(f"assert_on(result, {target!r})")
    if "read" in chosen and outcome:
        program.read = f"actual = [results[0].to({WIDER[outcome.parts[0].dtype]}).cpu()]"

    module = f"torch.{adapter.type}"
    if state == "again":
        is_unique = outcome is not None and outcome.is_unique
        _repeat(program, adapter, compare=is_unique)
    elif state == "deterministic":
        program.contexts.append("deterministic_mode()")
        _repeat(program, adapter, compare=True)
    elif state == "among_others":
        _surround(program, buffers, homes)
    elif state == "other_card_current":
        program.contexts.append(f"{module}.device({adapter.other_index})")
    elif state == "side_stream":
        program.contexts.append(f"{module}.stream({module}.Stream())")
    if program.contexts or state == "among_others":
        program.inputs.clear()
    if route.endswith("non_blocking"):
        wait = f"{module}.synchronize({source if target == 'cpu' else target!r})"
        program.call = [line for step in program.call for line in (step, wait)]
    program.call.append(f"results = results_in({', '.join(['result', *written])})")
    if "current_card" in adapter.features:
        current = adapter.other_index if state == "other_card_current" else adapter.index
        claim = _claim("state changed", "the current card", f"{module}.current_device()", current)
        program.bystander_claims.append(claim)
    return program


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


def _place(program: Program, name: str, layout: Layout, card: str, *, is_written: bool) -> str:
    """Adds the lines that make one argument and those that guard it. Returns its buffer's name."""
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
    return buffer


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


def _surround(program: Program, buffers: dict[str, str], homes: dict[str, str]) -> None:
    # Before: a cache that is keyed by address must notice new values in the same buffers.
    program.setup += [
        *(f"{buffer}.copy_(torch.zeros_like({name}_data))" for name, buffer in buffers.items()),
        program.expression,
        *(f"{buffer}.copy_({name}_data)" for name, buffer in buffers.items()),
    ]
    # After: a later call must not write to this one's result.
    outs = [name.removesuffix("_data") for name in program.data][len(homes) :]
    zeros = {
        name: f"torch.zeros_like({name}.cpu()).to({homes.get(name, program.card)!r})"
        for name in (*homes, *outs)
    }
    if len(outs) > 1:
        zeros["out"] = f"({', '.join(map(zeros.pop, outs))})"
    program.call.append(
        f"(lambda {', '.join(zeros)}: {program.expression})({', '.join(zeros.values())})"
    )
