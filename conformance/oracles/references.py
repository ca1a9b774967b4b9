"""Keeps the references that vendors register for their custom ops and Triton kernels."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

from conformance.devices import Adapter, torch_private
from conformance.errors import NO_REFERENCE, Gap, Unjudgeable

Reference = Callable[..., Any]

_NAME = re.compile(r"\w+::\w+(\.\w+)?")
_TF32_BITS = 11
_REFERENCES: dict[str, Reference] = {}


def register_reference(op: Any, function: Reference) -> None:
    """Says what a custom op or a Triton kernel should give.

    `op` is the op or the kernel, or its name, such as "acme::rms_norm" or "triton::add_kernel".
    `function` takes its arguments in their order, on the CPU, and returns and writes as it does.
    """
    key = key_of(op)
    if not key:
        raise TypeError(
            f"{op!r} is no custom op and no Triton kernel. Give `torch.ops.NAMESPACE.NAME`, "
            'a `@triton.jit` function, or a name such as "acme::rms_norm"'
        )
    if not _NAME.fullmatch(key):
        raise ValueError(f'{key!r} is no name of an op. Write it as "namespace::name"')
    if key.startswith("aten::"):
        raise ValueError(f"{key} is PyTorch's own op, so PyTorch says what it should give")
    if not callable(function):
        raise TypeError(f"the reference of {key} must be a function, and is {function!r}")
    if key_of(function).partition(".")[0] == key.partition(".")[0]:
        raise ValueError(f"{key} cannot be its own reference")
    if overloads := torch_private.overloads_of(op):
        _check_parameters(key, function, overloads)
    _REFERENCES[_definition_of(op) or key] = function


def reference_for(op: Any) -> Reference | None:
    """Takes all that `register_reference` does. An overload's own reference comes first."""
    key = key_of(op)
    if len(overloads := torch_private.overloads_of(op)) == 1:
        key = key_of(overloads[0])
    keys = _definition_of(op), key, key.partition(".")[0]
    return next(filter(None, map(_REFERENCES.get, keys)), None)


def has_references() -> bool:
    return bool(_REFERENCES)


def operand_bits_of_triton(adapter: Adapter) -> dict[str, int]:
    """On NVIDIA's cards, Triton's `dot` uses TF32 by default, whatever torch's switches say."""
    usual = {"matmul": _TF32_BITS} if adapter.pytorch_backend == "cuda" else {}
    return usual | adapter.operand_bits()


def key_of(op: Any) -> str:
    """Gives "namespace::name", and an overload's name after a dot. It is "" for anything else."""
    if isinstance(op, str):
        return op
    if name := torch_private.qualified_name(op):
        return name
    return f"triton::{function.__name__}" if (function := _triton_function(op)) else ""


def _definition_of(op: Any) -> str:
    """Says where a Triton kernel is defined, since two modules may each have a `_fwd_kernel`."""
    code = getattr(_triton_function(op), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""


def _triton_function(op: Any) -> Callable[..., Any] | None:
    if not any(kind.__module__.startswith("triton.") for kind in type(op).__mro__):
        return None
    while hasattr(op, "fn"):  # Autotuners and heuristics hold a kernel, which holds a function.
        op = op.fn
    return op if inspect.isfunction(op) else None


def missing_reference(name: str, parameters: Iterable[str], why: str = "") -> Unjudgeable:
    """Words the reason so that a report can show the lines that register a reference."""
    reason = f"{NO_REFERENCE} {name}({', '.join(parameters)})"
    return Unjudgeable(f"{reason}, and {why}" if why else reason, Gap.INCONCLUSIVE)


def parameter_names(op: torch_private.Op) -> list[str]:
    """Lists them as a function would, with a star before those that go by keyword."""
    parameters = torch_private.parameters_of(op)
    keywords = [each.name for each in parameters if each.is_keyword_only]
    positional = [each.name for each in parameters if not each.is_keyword_only]
    return [*positional, "*", *keywords] if keywords else positional


def _check_parameters(key: str, function: Reference, overloads: list[torch_private.Op]) -> None:
    try:
        signature = inspect.signature(function)
    except ValueError:  # A function that is written in C may have none.
        return
    for overload in overloads:
        args, kwargs = torch_private.by_position(overload, torch_private.required_names(overload))
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            continue
        return
    wanted = ", ".join(parameter_names(overloads[0]))
    raise TypeError(f"the reference of {key} must take ({wanted}), and takes {signature}")
