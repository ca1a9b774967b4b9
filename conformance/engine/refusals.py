"""Tells a device that lacks something from one that gets it wrong."""

import torch

from conformance.declarations import Declarations
from conformance.devices import Adapter
from conformance.dtypes import STANDARD_DTYPES, name_of
from conformance.engine.ledger import Ledger
from conformance.engine.trial import one_line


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
            if one_line(refusal) == one_line(error):
                refused.add(name_of(dtype))
    return refused
