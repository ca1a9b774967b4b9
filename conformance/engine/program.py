"""Writes one variation of one call as lines of Python.

The engine runs these lines and a repro script prints them, so the two cannot drift apart.
"""

from dataclasses import dataclass, field

import torch

from conformance.devices import Adapter
from conformance.engine.call import Call
from conformance.engine.layouts import Layout, junk, lay_out
from conformance.engine.variations import WIDER, Variation
from conformance.oracles.expected import Expected


@dataclass
class Program:
    expression: str = ""  # The call itself.
    card: str = ""  # Where its result belongs.
    data: dict[str, torch.Tensor] = field(default_factory=dict)  # CPU tensors that it starts from.
    contexts: list[str] = field(default_factory=list)  # All the rest runs `with` these.
    setup: list[str] = field(default_factory=list)
    call: list[str] = field(default_factory=list)  # Binds `result`.
    read: str = "actual = result.cpu()"
    result_claims: list[str] = field(default_factory=list)  # Each raises `Mismatch` if untrue.
    bystander_claims: list[str] = field(default_factory=list)  # These hold before the call, too.


def write_program(
    call: Call, variation: Variation, expected: Expected | None, adapter: Adapter
) -> Program:
    """`expected` gives `out` its shape and dtype. It is None for an invalid call."""
    chosen = dict(variation)
    form, route, state = (
        chosen.get("form", "plain"),
        chosen.get("route", ""),
        chosen.get("state", ""),
    )
    other_index = (adapter.index + 1) % adapter.cards
    other = adapter.card(other_index)
    home, away = adapter.card(adapter.index), other
    if state.startswith("other_card"):
        home, away = away, home
    source = "cpu" if route.startswith("to_device") else home
    target = "cpu" if route.startswith("to_host") else away if route == "across_cards" else home

    program = Program(_expression(call, form, route, target), target)
    homes = {
        name: {"host": "cpu", "other card": away, None: source}[call.places.get(name)]
        for name in call.tensors
    }
    tensors = dict(call.tensors)
    if form.endswith("out") and expected:
        tensors["out"] = junk((0,) if form == "empty_out" else expected.shape, expected.dtype)
        homes["out"] = target
        program.result_claims.append(_claim("placement", "`result is out`", "result is out", True))
    buffers = {}
    for name, tensor in tensors.items():
        traits = [choice.value for choice in variation if choice.subject == name]
        buffers[name] = _place(program, name, lay_out(tensor, traits), homes[name])

    expression, names = program.expression, ", ".join(tensors)
    if "eager" not in adapter.features:
        expression = f"run(lambda {names}: {expression}, {names})"
    program.call.append(f"result = {expression}")
    program.result_claims.append(_claim("placement", "the device", "home_of(result)", target))
    if "read" in chosen and expected:
        program.read = f"actual = result.to({WIDER[expected.dtype]}).cpu()"

    module = f"torch.{adapter.type}"
    if state == "again":
        _repeat(program, adapter, compare=expected is not None and expected.is_unique)
    elif state == "deterministic":
        program.contexts.append("deterministic_mode()")
        _repeat(program, adapter, compare=True)
    elif state == "among_others":
        # Before: a cache that is keyed by address must notice new values in the same buffers.
        inputs = [(buffers[name], f"{name}_data") for name in call.tensors]
        program.setup += [
            *(f"{buffer}.copy_(torch.zeros_like({data}))" for buffer, data in inputs),
            expression,
            *(f"{buffer}.copy_({data})" for buffer, data in inputs),
        ]
        # After: a later call must not write to this one's result.
        zeros = ", ".join(f"torch.zeros_like({n}.cpu()).to({homes[n]!r})" for n in tensors)
        program.call.append(f"(lambda {names}: {expression})({zeros})")
    elif state == "other_card_current":
        program.contexts.append(f"{module}.device({other_index})")
    elif state == "side_stream":
        program.contexts.append(f"{module}.stream({module}.Stream())")
    if route.endswith("non_blocking"):
        busy_card = source if target == "cpu" else target
        wait = f"{module}.synchronize({busy_card!r})"
        program.call = [line for step in program.call for line in (step, wait)]
    if "current_card" in adapter.features:
        current = other_index if state == "other_card_current" else adapter.index
        claim = _claim("state changed", "the current card", f"{module}.current_device()", current)
        program.bystander_claims.append(claim)
    return program


def _claim(kind: str, what: str, expression: str, due: object) -> str:
    return f"assert_equal({kind!r}, {what!r}, {expression}, {due!r})"


def _expression(call: Call, form: str, route: str, target: str) -> str:
    if not route:
        return call.forms[form]
    queued = ", non_blocking=True" if route.endswith("non_blocking") else ""
    if form == "out":
        return f"out.copy_(input{queued})"
    return f"input.to({target!r}, {call.arguments['dtype']}{queued})"


def _place(program: Program, name: str, layout: Layout, card: str) -> str:
    """Adds the lines that make one argument and those that guard it. Returns its buffer's name."""
    data, buffer = f"{name}_data", f"{name}_buffer" if layout.view else name
    program.data[data] = layout.data
    program.setup.append(f"{buffer} = {data}.to({card!r}, copy=True)")
    if layout.view:
        program.setup.append(f"{name} = {buffer}.as_strided{layout.view}{layout.lazy}")
    claims = program.bystander_claims
    if name == "out":
        if layout.view:
            claims.append(f"assert_untouched('out', {buffer}, {data}, {layout.view}, written=True)")
        return buffer
    shape = layout.view[0] if layout.view else tuple(layout.data.shape)
    claims.append(_claim("input changed", f"the shape of `{name}`", f"tuple({name}.shape)", shape))
    view = f", {layout.view}" if layout.view else ""
    claims.append(f"assert_untouched({name!r}, {buffer}, {data}{view})")
    return buffer


def _repeat(program: Program, adapter: Adapter, compare: bool) -> None:
    program.call.insert(0, f"first = {program.expression}")
    if compare:
        alike = "same_values(first.cpu(), result.cpu())"
        program.result_claims.append(_claim("not repeatable", "`first == result`", alike, True))
    if "rng_state" in adapter.features:
        state = f"torch.{adapter.type}.get_rng_state()"
        program.setup.append(f"rng_state = {state}")
        kept = f"torch.equal({state}, rng_state)"
        program.bystander_claims.append(_claim("state changed", "`RNG is unchanged`", kept, True))
