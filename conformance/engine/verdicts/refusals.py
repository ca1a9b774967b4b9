"""Tells a device that lacks something from one that gets it wrong."""

import re
from collections.abc import Hashable

import torch

from conformance.declarations import Declarations
from conformance.devices import Adapter
from conformance.dtypes import LIMITED_DTYPES, STANDARD_DTYPES, name_of
from conformance.engine.calls.call import Call
from conformance.engine.calls.variations import PLAIN
from conformance.engine.trials.trial import Trial
from conformance.engine.verdicts.blame import Blame
from conformance.engine.verdicts.ledger import Ledger
from conformance.errors import in_brief
from conformance.oracles.expected import InvalidCall, Unjudgeable

_OP = r"['\"`]?(\w+::|aten\.)[\w.]*\w['\"`]?"
_KERNEL = r"(lowering|kernel|implementation)"
_THERE = r"(implemented|supported|registered|found)"
# Nothing but the device may follow, since refusing only some inputs is a failure.
_NO_SUCH_OP = re.compile(
    rf"({_OP} (has no {_KERNEL}|(is )?not (currently |yet )?{_THERE})"
    rf"|(no {_KERNEL} ({_THERE} )?for( op| operator)?|unsupported op(erator)?:?) {_OP})"
    r"( (on|for|by) (the |this )?(\S+ )?(device|backend))?(\.( |$)|$)",
    re.IGNORECASE,
)


def says_an_op_is_missing(error: BaseException) -> bool:
    """As the dispatcher does, or in words: a backend with its own table has its own errors."""
    return isinstance(error, NotImplementedError) or bool(_NO_SUCH_OP.search(in_brief(error)))


def declared_excuse(declared: Declarations, op: str, dtypes: set[str], ledger: Ledger) -> str:
    """The vendor's reason for this refusal, or "". Notes that the declaration held."""
    for declaration in declared.unsupported:
        if declaration.covers(op, dtypes):
            ledger.declared.setdefault(declaration.key, True)
            return f"declared: {declaration.reason}"
    return ""


def dtypes_refused_with(error: BaseException, adapter: Adapter) -> set[str]:
    """Those that the device will not hold at all, and refuses with this very error."""
    refused = set()
    for dtype in STANDARD_DTYPES:
        try:
            torch.ones(2, dtype=dtype).to(adapter.card(adapter.index))
        except Exception as refusal:
            if in_brief(refusal) == in_brief(error):
                refused.add(name_of(dtype))
    return refused


class Refusals:
    """Of one case. A call is `unsupported` only if every call with its dtypes is refused."""

    def __init__(self, blame: Blame) -> None:
        self._blame, self._bench, self._ledger = blame, blame.bench, blame.ledger
        self._working: set[Hashable] = set()
        self._doubtful: dict[Hashable, list[Trial]] = {}  # Taken as refused, for now.

    def note_working(self, plain: Trial) -> None:
        __tracebackhide__ = True
        call = plain.call
        self._working.add(_kernel_of(call))
        for earlier in self._doubtful.pop(_kernel_of(call), ()):  # So only some inputs are refused.
            self._ledger.refused[_some_are_refused(call)] -= 1
            self._blame.record(earlier)
        for declaration in self._bench.adapter.declarations.unsupported:
            if declaration.covers(call.op.name, call.dtypes) and not plain.difference:
                self._ledger.declared[declaration.key] = False

    def is_refused(self, plain: Trial) -> bool:
        """Whether even the simplest call with these dtypes is refused. If so, records that."""
        call, trial = plain.call, plain
        if plain.kind != "unexpected error" or plain.poisoned:
            return False
        if call.op.function and _kernel_of(call) in self._working:
            return False
        try:
            trial = self._bench.attempt(call.simplest(), PLAIN)
        except (InvalidCall, Unjudgeable):  # No simpler call is known, so later ones will tell.
            if call.op.function is None:
                return False
        if trial.poisoned:
            self._blame.record(trial)
        if trial.error is None or trial.difference is None:
            return False
        if call.op.function:
            self._doubtful.setdefault(_kernel_of(call), []).append(plain)
        reason = f"{call.op.name} is refused for {', '.join(sorted(call.dtypes))}"
        self._ledger.refused[_some_are_refused(call)] += 1
        self._ledger.note("unsupported", f"{reason} ({in_brief(trial.error)})")
        self._ledger.excuses.append(self._excuse(trial))
        return True

    def _excuse(self, trial: Trial) -> str:
        call, declared = trial.call, self._bench.adapter.declarations
        dtypes = call.dtypes
        if call.op.function and trial.outcome:
            dtypes = dtypes | {name_of(part.dtype) for part in trial.outcome.on_device}
        if excuse := declared_excuse(declared, call.op.name, dtypes, self._ledger):
            return excuse
        if not dtypes.isdisjoint(map(name_of, LIMITED_DTYPES)):
            return "PyTorch's own support for this dtype is partial"
        if call.op.function:  # Its reference has run.
            return ""
        try:
            eval(call.forms["plain"], {"torch": torch, **call.tensors})
        except RuntimeError:
            return "the CPU refuses it too"
        return ""


def _kernel_of(call: Call) -> Hashable:
    return call.op.function, frozenset(call.dtypes)


def _some_are_refused(call: Call) -> str:
    return f"{call.op.name} is refused for some of the case's dtypes"
