"""Makes an op of any function, with PyTorch's CPU or a given reference as its oracle."""

import inspect
import keyword
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch

from conformance.devices import torch_private
from conformance.engine.calls.ops import Arguments, Op
from conformance.engine.source import portable
from conformance.engine.source.interpreter import evaluate, new_scope
from conformance.engine.source.literals import literal
from conformance.oracles.expected import Outcome
from conformance.oracles.reference import by_reference

Function = Callable[..., Any]

_NAMESPACES = (
    "",
    "special",
    "linalg",
    "fft",
    "nn.functional",
    "masked",
    "signal.windows",
    "Tensor",
)
_USED_BY_TRIALS = "actual card earlier recast reference result results rng_state run"
_USED_BY_SCRIPTS = "complex high len low print reproduce slice tuple"
_USED_BY_LABELS = "form read route special state"
_TAKEN = {
    *f"{_USED_BY_TRIALS} {_USED_BY_SCRIPTS} {_USED_BY_LABELS}".split(),
    *vars(portable),
    *keyword.kwlist,
}


@dataclass(frozen=True)
class Request:
    """A call as a suite states it."""

    function: Function
    args: Sequence[Any]
    kwargs: Arguments
    reference: Function | None = None
    canonical: Function | None = None
    # To check gradients: the upstream gradient of each result, or None where it has none.
    upstream: Sequence[torch.Tensor | None] = ()


@dataclass
class _Spelling:
    """The source of a call's arguments, and the tensors that it names."""

    functions: Collection[str]
    tensors: dict[str, Any] = field(default_factory=dict)
    suffix: str = ""  # Follows each tensor's name.

    def of(self, name: str, value: Any) -> str:
        if name == "device":
            return "card"
        if isinstance(value, list | tuple):
            items = [self.of(f"{name}_{at}", item) for at, item in enumerate(value)]
            comma = "," * (len(items) == 1)
            return (
                f"[{', '.join(items)}]" if type(value) is list else f"({', '.join(items)}{comma})"
            )
        if not torch.is_tensor(getattr(value, "tensor", value)):
            return literal(value)
        name = _free(name, {*self.functions, *self.tensors})
        self.tensors[name] = value
        return name + self.suffix

    def arguments(self, request: Request) -> list[str]:
        names = _parameter_names(request.function, len(request.args))
        return [
            *map(self.of, names, request.args),
            *(f"{name}={self.of(name, value)}" for name, value in request.kwargs.items()),
        ]


def op_of(request: Request, name: str, operand_bits: Mapping[str, int]) -> tuple[Op, Arguments]:
    """The op, and its arguments: each tensor, in lists too, has a name of its own."""
    path = path_of(request.function)
    callee = path or _alias(request.function, ())
    scope = {} if path else {callee: request.function}
    canonical = ""
    if request.canonical:
        scope[alias := _alias(request.canonical, scope)] = request.canonical
        on_host = _Spelling(scope, suffix=".cpu()").arguments(request)
        canonical = f"{alias}(actual, {', '.join(on_host)})"
    spelling = _Spelling(scope)
    arguments = spelling.arguments(request)
    expression = f"{callee}({', '.join(arguments)})"
    on_cpu = f"reference({', '.join(arguments)})"
    forms, result_names = {"plain": expression}, []
    if request.upstream:
        leaves = [name for name, tensor in spelling.tensors.items() if tensor.requires_grad]
        names, upstream = ", ".join(leaves), spelling.of("grad", list(request.upstream))
        template = f"gradients(lambda {names}: {{}}, [{names}], {upstream})"
        forms["plain"], on_cpu = template.format(expression), template.format(on_cpu)
        result_names = [f"the gradient of `{leaf}`" for leaf in leaves]
    elif path:
        forms |= _other_forms(request, path, arguments)
    host = {**scope, "card": "cpu", "reference": request.reference or request.function}

    def oracle(recast: Mapping[torch.dtype, torch.dtype] = {}, **given: Any) -> Outcome:
        def to_canonical(actual: list[torch.Tensor], tensors: Arguments) -> Any:
            return evaluate(canonical, new_scope(host, tensors, {"actual": actual}))

        return by_reference(
            lambda tensors: _tensors_of(evaluate(on_cpu, new_scope(host, tensors))),
            {name: value for name, value in given.items() if torch.is_tensor(value)},
            canonical=to_canonical if canonical else None,
            operand_bits=operand_bits,
            recast=recast,
        )

    op = Op(
        name,
        oracle,
        forms=lambda given: forms,
        simplest=lambda given: {key: _first_element(value) for key, value in given.items()},
        scope=scope,
        function=request.function,
        runs_on_cpu=request.reference is None,
        canonical=canonical,
        result_names=result_names,
    )
    dtypes = {"dtype": dtype} if (dtype := request.kwargs.get("dtype")) else {}
    return op, spelling.tensors | dtypes


def _tensors_of(answer: Any) -> list[torch.Tensor]:
    def refuse(array: object) -> None:
        raise TypeError("it returned a numpy array, and must return tensors")

    return portable.results_in(torch_private.map_leaves(refuse, answer, np.ndarray))


def _first_element(value: Any) -> Any:
    return value[(slice(1),) * value.ndim] if torch.is_tensor(value) else value


def _other_forms(request: Request, path: str, arguments: list[str]) -> dict[str, str]:
    """Those that the function may have. One that the CPU does not take is never held against it."""
    namespace, _, name = path.rpartition(".")
    forms = {}
    if namespace in ("torch", "torch.Tensor") and request.args and arguments[0].isidentifier():
        methods = {"method": name if namespace == "torch" else "", "in_place": f"{name}_"}
        for form, method in methods.items():
            if torch.is_tensor(request.args[0]) and hasattr(torch.Tensor, method):
                forms[form] = f"{arguments[0]}.{method}({', '.join(arguments[1:])})"
    if namespace != "torch.Tensor" and "out" not in request.kwargs and _takes_out(request.function):
        forms["out"] = forms["empty_out"] = f"{path}({', '.join([*arguments, 'out=out'])})"
    return forms


@cache
def _takes_out(function: Function) -> bool:
    if inspect.isfunction(function):
        return "out" in inspect.signature(function).parameters
    return inspect.isbuiltin(function) and bool(torch_private.out_overloads(function.__name__))


def function_named(name: str) -> Function:
    """PyTorch's function of this name, as in "nn.functional.gelu", or else the tensor method."""
    function = _in_torch(name) or _in_torch(f"Tensor.{name}")
    if function is None:
        raise ValueError(f"torch has no function {name!r}")
    return function


def _in_torch(path: str) -> Function | None:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found if callable(found) else None


@cache
def path_of(function: Function) -> str:
    """How a script that imports torch spells this function, or "" if it is not torch's."""
    if type(function).__module__ == "torch._ops":
        return f"torch.ops.{function}" if str(function).startswith("aten.") else ""
    paths = (f"torch.{path}" for path in _likely_paths(function) if _in_torch(path) is function)
    return next(paths, None) or torch.overrides.resolve_name(function) or ""


def _likely_paths(function: Function) -> Iterator[str]:
    """`resolve_name` alone would call `torch.mm` by its alias `torch.spmm`."""
    name = getattr(function, "__name__", "")
    for namespace in _NAMESPACES:
        yield f"{namespace}.{name.removeprefix(f'{namespace}_')}".lstrip(".")


def _alias(function: Function, others: Collection[str]) -> str:
    name = getattr(function, "__name__", "")  # A `custom_op` has none.
    return _free(name if name.isidentifier() else "function", others)


def _free(name: str, others: Collection[str]) -> str:
    """With as many underscores as it takes to clash with no other name in a trial."""
    while name in _TAKEN or name in others or re.fullmatch(r".*_(data|buffer)|out_\d+", name):
        name += "_"
    return name


def _parameter_names(function: Function, count: int) -> list[str]:
    """Of the first `count` parameters. Built-in functions have none to show."""
    code = getattr(function, "__code__", None)
    declared = code.co_varnames[: code.co_argcount] if code else ("input",)
    names = (declared[at] if at < len(declared) else f"arg{at}" for at in range(count))
    return ["out_" if name == "out" else name for name in names]  # `out` is the keyword's.
