"""Finds the invalid calls that only a kernel can reject. On some stacks those abort or hang."""

from conformance.call import Call
from conformance.program.data import Place, Scope, make_inputs, run_nodes

_REASON = "--skip-unsafe-calls leaves out the invalid calls that only a kernel can reject"


def why_unsafe(call: Call) -> str:
    """Why the call is left out, or "" if it is rejected before any of its values is read.

    Meta tensors have sizes and dtypes and no values, so what they reject, the host does.
    """
    program = call.program
    if any(spec.place is not Place.CARD for spec in program.inputs.values()):
        return ""
    inputs = make_inputs(program.inputs, lambda storage: storage.to("meta"))
    scope: Scope = {**inputs, **dict.fromkeys(Place, "meta")}
    try:
        run_nodes(program.nodes, scope)
    except Exception as error:
        needs_values = isinstance(error, NotImplementedError) or "meta" in str(error).lower()
        return _REASON if needs_values else ""
    return _REASON
