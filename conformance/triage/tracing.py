"""Makes a call once more to watch its ATen kernels. That changes no verdict.

It shows where each kernel runs. For a failure, each is judged on the inputs that it really got, as
in an audit. So `kron` is traced to `mul`, and a gradient to its backward kernel.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from traceback import walk_tb
from typing import Any, NamedTuple

import pytest
import torch

from conformance.devices import Adapter, torch_private
from conformance.devices.torch_private import Op, full_name_of, python_overrides, tensors_in
from conformance.engine.executors import Phase
from conformance.engine.judge import judge
from conformance.engine.live import downloaded, live_call, observe
from conformance.engine.trial import Trial, TrialRunner
from conformance.errors import in_brief
from conformance.formats.results import Execution, least_native
from conformance.ops.table import spec_for
from conformance.oracles.call import Call, Diagnosis
from conformance.oracles.kernel.conventions import is_bookkeeping, why_not_judged
from conformance.program.data import Program, run_nodes
from conformance.program.helpers import changed_by_a_write
from conformance.variations.variation import PLAIN

# Judging a kernel costs about as much as a check. These keep a failing model from taking minutes.
_MOST_KERNELS_JUDGED = 300
_MOST_ELEMENTS_JUDGED = 2**22
# The modules whose Python functions call the ATen op of their own name.
_WRAPPERS_OF_ATEN_OPS = ("torch", "torch._tensor", "torch.functional", "torch.nn.functional")
# Nearly every generic kernel calls these, so their presence in a failing call says nothing.
_COPIES = {"clone", "copy", "_copy_from", "_copy_from_and_resize", "_to_copy"}
_ORIGINS = {
    Phase.UPLOAD: "The error came before the call, as an input was copied to the device",
    Phase.VIEW: "The error came before the call, as a view of an input was made",
    Phase.DOWNLOAD: "The call itself returned. The error came as its results were read",
}


class Blame(NamedTuple):
    """Holds what a `Failure` says of kernels. At most one of the two has any."""

    kernels: list[str]
    suspects: list[str]


def blame_of_trial(trial: Trial, runner: TrialRunner, diagnosis: Diagnosis) -> Blame:
    """Names the kernel at fault in a failed trial. If none is seen to be, all that could be."""
    if (kernel := _only_kernel(trial.call)) and not _is_made_of_others(trial, runner):
        return Blame([kernel], [])
    if diagnosis.part:
        alone = runner.try_to_run(diagnosis.part, trial.variation)
        trial = alone if alone and alone.has_failed else trial
    # No kernel can be told from the rest of its graph, and a compiler may take even one op apart.
    if "eager" not in runner.adapter.features:
        # An audit has run the graph's kernels eagerly too, and found them right.
        has_suspects = trial.call.is_valid and not trial.call.is_of_a_model
        return Blame([], sorted(trial.call.expected.aten) if has_suspects else [])
    return _traced_blame(trial, runner) if _can_trace(runner) else Blame([], [])


def _is_made_of_others(trial: Trial, runner: TrialRunner) -> bool:
    """Tells whether the device has no kernel for a call's one op, so that PyTorch calls others."""
    call = trial.call
    name = call.oracle.kernel(call.program)
    is_of_aten = name.count(".") <= 1 and "::" not in name  # A custom op's has its namespace too.
    op = torch_private.overload_named(name) if is_of_aten else None
    if not (op and _can_trace(runner) and _kernel_of_pytorch(op, runner.adapter)):
        return False
    return bool(set(_trace(trial.program, runner, judges=False).computing) - {_only_kernel(call)})


def _kernel_of_pytorch(op: Op, adapter: Adapter) -> Callable[..., Any] | None:
    """Finds the kernel that makes an op of others, if the device has none of its own."""
    generic = torch_private.generic_kernel(op, adapter.type)
    return generic or torch_private.composite_kernel(op, adapter.type)


def _traced_blame(trial: Trial, runner: TrialRunner) -> Blame:
    error = trial.seen.error
    tracer = _trace(trial.program, runner, judges=False)
    is_alone = len(tracer.names) == 1 and not _involves_a_write(trial)
    # A lone kernel needs no judging, and the CPU may crash on those of an invalid call.
    if not is_alone and trial.call.is_valid and not runner.is_poisoned:
        tracer = _trace(trial.program, runner, judges=True)
    if any(blame := tracer.blame(error)):
        return blame
    if error and trial.seen.phase not in (Phase.DOWNLOAD, Phase.BOOKKEEPING):
        return Blame([], [])  # No kernel raised it, and it says nothing of those that ran before.
    names = list(dict.fromkeys(tracer.computing or tracer.names))
    return Blame(names, []) if is_alone else Blame([], names)


def _involves_a_write(trial: Trial) -> bool:
    """Tells whether it failed in the aliasing check, whose own `copy_` may be what is wrong."""
    error = trial.seen.error
    frames = walk_tb(error.__traceback__) if error else ()
    is_raised_there = any(frame.f_code is changed_by_a_write.__code__ for frame, _ in frames)
    return is_raised_there or trial.kind == "aliasing"


def origin_of_error(trial: Trial) -> str:
    """Says which step raised, if it was not the call that the failure shows."""
    if not trial.seen.error:
        return ""
    if _involves_a_write(trial):
        return (
            "The call itself returned. The error came in the aliasing check, "
            "which writes to each result with `copy_`"
        )
    return _ORIGINS.get(trial.seen.phase, "")


def _only_kernel(call: Call) -> str:
    return torch_private.shared_name(call.oracle.kernel(call.program).partition(".")[0])


def _trace(program: Program, runner: TrialRunner, *, judges: bool) -> "_Tracer":
    tracer = _Tracer(runner.adapter, judges=judges)
    with (
        suppress(Exception),
        runner.executor.ready_for(program) as scope,
        torch_private.Intercept(tracer),
    ):
        run_nodes(program.nodes, scope)
    with runner.executor.on_device():
        runner.is_poisoned = not runner.adapter.is_healthy()
    return tracer


def blame_of_test(rerun: Callable[[], object], error: BaseException, runner: TrialRunner) -> Blame:
    """Does the same for a test that used the device directly, but never lists all its kernels."""
    if not _can_trace(runner):
        return Blame([], [])
    tracer = _Tracer(runner.adapter)
    endings = Exception, pytest.fail.Exception, pytest.skip.Exception
    with suppress(*endings), torch_private.Intercept(tracer):
        rerun()
    return tracer.blame(error)


def _can_trace(runner: TrialRunner) -> bool:
    return runner.traces_kernels and "eager" in runner.adapter.features and not runner.is_poisoned


class _Tracer:
    """Handles a dispatch mode's calls, and judges each kernel until one is wrong."""

    def __init__(self, adapter: Adapter, *, judges: bool = True) -> None:
        self._adapter = adapter
        self._judgements_left = _MOST_KERNELS_JUDGED if judges else 0
        self._wrong: list[str] = []  # The first wrong kernel, or the parts of a generic one.
        self._raised: dict[str, str] = {}  # The innermost kernel that gave each error.
        self.computing: list[str] = []  # In order, without views, allocations and copies.
        self.names: dict[
            str, None
        ] = {}  # Of every kernel, but for those that allocate for another.

    def blame(self, error: BaseException | None) -> Blame:
        """Tracing can trigger errors of its own, so only the one that was seen before counts."""
        raising = self._raised.get(in_brief(error), "") if error else ""
        names = self._wrong or ([raising] if raising else [])
        return Blame(names, []) if len(names) == 1 else Blame([], names)

    def __call__(self, op: Op, /, *args: Any, **kwargs: Any) -> Any:
        tensors, device_type = tensors_in([*args, *kwargs.values()]), self._adapter.type
        has_an_operand_there = any(tensor.device.type == device_type for tensor in tensors)
        is_made_there = getattr(kwargs.get("device"), "type", "") == device_type
        if is_bookkeeping(op) or not (has_an_operand_there or is_made_there):
            return op(*args, **kwargs)
        name = full_name_of(op)
        only_allocates = spec_for(op).is_uninitialised
        if not (only_allocates and self.names):
            self.names[name] = None
        if not (only_allocates or torch_private.is_view(op) or name in _COPIES):
            self.computing.append(name)
        try:
            with self._judging(op, torch_private.by_name(op, args, kwargs)) as results:
                if not has_an_operand_there:
                    results.append(torch_private.as_a_first_call(op, *args, **kwargs))
                else:
                    results.append(self._kernel(op, tensors)(*args, **kwargs))
        except Exception as error:
            self._raised.setdefault(in_brief(error), name)
            if torch_private.running_autograd_node() is None:
                raise
            # On a backend that is written in Python, a mode's error aborts the process if it passes
            # through autograd. A result of no valid type makes torch raise from C++ instead.
            return error
        return results[0]

    def _kernel(self, op: Op, tensors: list[torch.Tensor]) -> Callable[..., Any]:
        """If the device makes the op of others, they are traced too, and so are judged first."""
        is_whole = (
            torch_private.is_view(op)
            or op.namespace != "aten"
            or any(map(torch_private.takes_ops_itself, tensors))
            or self._adapter.type in ("lazy", "xla")  # Their factories crash inside such a kernel.
        )
        kernel = None if is_whole else _kernel_of_pytorch(op, self._adapter)
        return partial(self._traced, kernel) if kernel else op

    def _traced(self, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with torch_private.Intercept(self):
            return kernel(*args, **kwargs)

    @contextmanager
    def _judging(self, op: Op, arguments: dict[str, Any]) -> Iterator[list[Any]]:
        """The block makes the call, and puts its result in the list."""
        results: list[Any] = []
        before, start = self._inputs(op, arguments), len(self.computing)
        yield results
        # After a wrong kernel the inputs may be anything, such as indices that crash the CPU.
        if before is None or self._wrong:
            return
        with torch_private.usual_dispatch(), suppress(Exception):
            try:
                call = live_call(op, arguments, before, self._adapter)
                seen = observe(call, arguments, results[0], self._adapter)
            except RuntimeError as error:  # An asynchronous device raises only now.
                self._raised.setdefault(in_brief(error), full_name_of(op))
                return
            with python_overrides(enabled=False):
                if judge(call, PLAIN, seen, self._adapter.declarations).difference:
                    # A generic kernel that only hands the work on is PyTorch's, and not at fault.
                    self._wrong = list(dict.fromkeys(self.computing[start:])) or [full_name_of(op)]

    def _inputs(self, op: Op, arguments: dict[str, Any]) -> dict[str, Any] | None:
        """Copies the inputs to the CPU, or gives None if the call is not to be judged."""
        size = sum(tensor.numel() for tensor in tensors_in(list(arguments.values())))
        if self._wrong or not self._judgements_left or size > _MOST_ELEMENTS_JUDGED:
            return None
        with torch_private.usual_dispatch(), suppress(Exception):
            if not (why_not_judged(op, self._adapter.type) or spec_for(op).is_uninitialised):
                self._judgements_left -= 1
                torch_private.run_pending_graph(self._adapter.type)
                return downloaded(arguments)
        return None


def ops_reached(plain: Trial, runner: TrialRunner, watched: set[Hashable]) -> dict[str, Execution]:
    """Says where each op of a call that has worked ran. Calls like those `watched` add nothing."""
    call = plain.call
    if kernel := _only_kernel(call):
        return {kernel: plain.seen.execution}
    if "eager" not in runner.adapter.features:
        return dict.fromkeys(() if call.is_of_a_model else call.expected.aten, plain.seen.execution)
    key = call.function_key, call.expected.aten
    if key in watched or runner.is_poisoned:
        return {}
    watched.add(key)
    # A gradient's kernels are not those that the function is made of.
    function = None if call.is_gradient else call.function
    with suppress(Exception), runner.executor.ready_for(call.program) as scope:
        return executions_in(lambda: run_nodes(call.program.nodes, scope), function, runner.adapter)
    return dict.fromkeys(call.expected.aten, "unknown")  # Its own checks show the broken copy.


def executions_in(
    call: Callable[[], object], function: object, adapter: Adapter
) -> dict[str, Execution]:
    """Makes the call once more, to watch it. Watching may change it, so that run is not judged."""
    seen: dict[str, Execution] = {}

    def watched(op: torch_private.Op, *args: Any, **kwargs: Any) -> Any:
        with adapter.watch(str(op).removeprefix("aten.")) as watch:
            result = op(*args, **kwargs)
        name = torch_private.full_name_of(op)
        seen[name] = least_native([watch.execution, seen.get(name, "native")])
        return result

    with suppress(Exception), torch_private.Intercept(watched):
        call()
    # A composite op is taken apart before it can be watched.
    if seen and (name := _aten_name(function)):
        seen.setdefault(name, least_native(seen.values()))
    return seen


def _aten_name(function: object) -> str:
    """Names a function that is an ATen op. `torch.masked.softmax` only shares the name of one."""
    name = torch_private.shared_name(getattr(function, "__name__", ""))
    is_python = inspect.isfunction(function) and function.__module__ not in _WRAPPERS_OF_ATEN_OPS
    if is_python or torch_private.custom_op_name(function):
        return ""
    return name if name.isidentifier() and hasattr(torch.ops.aten, name) else ""
