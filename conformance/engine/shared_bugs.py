"""PyTorch's bugs in the code above the kernels, which every device runs and none can fix.

Each is known by the call and its variation, and never by the wrong values, which may be garbage.
"""

from conformance.engine.trial import Trial
from conformance.variations.variation import Choice


def shared_bug_in(trial: Trial) -> str:
    """Describes the bug that this failed trial has met, or gives ""."""
    call = trial.call
    if not (call.runs_on_cpu and call.is_valid) or trial.seen.error:
        return ""
    name, program = getattr(call.function, "__name__", ""), trial.program
    if name in ("linear", "matmul", "linalg_matmul") and "out" in program.inputs:
        has_a_vector = any(each.ndim == 1 for each in list(call.program.values.values())[:2])
        if has_a_vector and program.inputs["out"].view:
            return "a product with a vector ignores the strides of `out`"
    is_negated = any(Choice(each, "neg") in trial.variation for each in call.expected.written)
    if is_negated and any("batch_norm" in op for op in call.expected.aten):
        return "batch norm does not update lazily negated statistics"
    return ""
