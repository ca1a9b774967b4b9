"""Tells a device that lacks something from one that gets it wrong."""

import re

import torch

from conformance.declarations import Declarations
from conformance.devices import Adapter
from conformance.dtypes import STANDARD_DTYPES, name_of
from conformance.engine.ledger import Ledger
from conformance.errors import in_brief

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
            ledger.declared.setdefault(f"unsupported: {declaration.name}", True)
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
