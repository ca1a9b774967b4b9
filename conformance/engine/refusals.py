"""Tells a device that lacks something from one that gets it wrong, and finds what excuses that."""

import re
from collections.abc import Hashable, Set
from dataclasses import replace

import torch

from conformance import opinfo
from conformance.call import Call
from conformance.devices import Adapter
from conformance.dtypes import FLOAT8_DTYPES, LIMITED_DTYPES, is_inexact, name_of
from conformance.engine.check_results import Explanation, Notes, Refused
from conformance.engine.executors import Phase
from conformance.engine.explanation import failure_of
from conformance.engine.localization import kernels_of_trial
from conformance.engine.trial import Trial, TrialRunner
from conformance.errors import CUT, in_brief
from conformance.oracles.expected import Expected
from conformance.oracles.reference import ReferenceOracle
from conformance.program import helpers
from conformance.repro.scripts import ScriptWriter
from conformance.variations.variation import PLAIN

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
    opening = in_brief(error).partition(f" {CUT}")[0]
    return isinstance(error, NotImplementedError) or bool(_NO_SUCH_OP.search(opening))


def refusal(
    adapter: Adapter, op: str, dtypes: Set[str], reason: str, *, or_else: str = ""
) -> Refused:
    """With the vendor's excuse for this op and these dtypes, if there is one."""
    for declaration in adapter.declarations.unsupported:
        if declaration.covers(op, dtypes):
            notes = Notes(declared={declaration.key: True})
            return Refused(reason=reason, excuse=f"declared: {declaration.reason}", notes=notes)
    return Refused(reason=reason, excuse=or_else)


class Refusals:
    """Decides, for one case, which errors are refusals.

    An error is a refusal only if every call of that function with those dtypes is refused. To
    refuse only some inputs is a failure.
    """

    def __init__(self, runner: TrialRunner, scripts: ScriptWriter) -> None:
        self._runner, self._adapter, self._scripts = runner, runner.adapter, scripts
        self._explanations: dict[Hashable, Explanation] = {}
        self._working: set[Hashable] = set()
        # Only a core op's simplest call is known to stand for all. Any other refusal stays in
        # doubt until the case ends, since a later call with the same dtypes may work.
        self._in_doubt: dict[Hashable, list[tuple[Trial, Refused]]] = {}

    @property
    def in_doubt(self) -> list[Refused]:
        return [refused for held in self._in_doubt.values() for _, refused in held]

    def of_plain(self, plain: Trial) -> Refused | None:
        """The refusal that a plain trial shows, if it does."""
        if not _is_clean_error(plain):
            return None
        if (expected := self.if_expected(plain)) or plain.seen.is_poisoned:
            return expected  # A queued launch can leave a device poisoned, even by a refusal.
        if not plain.call.is_core and _kernel_of(plain.call) in self._working:
            return None
        simplest = self._runner.try_to_run(plain.call.simplest(), PLAIN)
        if simplest is None and not plain.call.is_core:
            simplest = plain
        if simplest is None or not _is_clean_error(simplest) or simplest.seen.is_poisoned:
            return None
        refused = self._refusal(simplest, or_else=self._excuse_by_pytorch(simplest))
        return refused.explained_by(lambda: self.explain(simplest))

    def hold_in_doubt(self, plain: Trial, refused: Refused) -> None:
        self._in_doubt.setdefault(_kernel_of(plain.call), []).append((plain, refused))

    def note_working(self, call: Call) -> list[Trial]:
        """Returns the earlier trials that this shows to be failures, and no refusals."""
        self._working.add(_kernel_of(call))
        return [trial for trial, _ in self._in_doubt.pop(_kernel_of(call), ())]

    def if_expected(self, trial: Trial) -> Refused | None:
        """A refusal that the vendor declares or PyTorch lists, even if simpler calls work.

        A device may hold a dtype that it lacks, or return early for an empty tensor.
        """
        if not (_is_clean_error(trial) and trial.call.is_valid):
            return None
        refused = self._refusal(trial)
        if not refused.excuse:
            refused = replace(refused, excuse=self._excuse_by_opinfo(trial.call))
        return refused if refused.excuse else None

    def of_copy(self, control: Trial) -> Refused | None:
        """The refusal that a failed control shows: of a whole dtype, or of views."""
        error = control.seen.error
        if error is None or not _is_clean_error(control):
            return None
        if control.seen.phase is not Phase.VIEW:
            return None if control.variation else self.of_plain(control)
        reason = f"a view is refused ({in_brief(error)})"
        refused = refusal(self._adapter, "as_strided", control.call.dtypes, reason)
        if not (refused.excuse or says_an_op_is_missing(error)):
            return None
        return refused.explained_by(lambda: self.explain(control))

    def declared_but_working(self, plain: Trial) -> list[str]:
        """The declarations of what is unsupported that this trial proves untrue."""
        call = plain.call
        if plain.has_failed or not call.expected.needs_a_kernel:
            return []
        return [
            d.key for d in self._adapter.declarations.unsupported if d.covers(call.op, call.dtypes)
        ]

    def explain(self, trial: Trial) -> Explanation:
        """Once for each function and its dtypes, since all such calls are refused alike."""
        key = _kernel_of(trial.call)
        if key not in self._explanations:
            failure = failure_of(trial, self._runner.executor, trial, None, is_flaky=False)
            failure.kernels = kernels_of_trial(trial, self._runner)
            self._explanations[key] = self._scripts.of_trial(failure, trial)
        return self._explanations[key]

    def _refusal(self, trial: Trial, or_else: str = "") -> Refused:
        assert trial.seen.error
        call, dtypes = trial.call, ", ".join(sorted(trial.call.dtypes))
        reason = f"{call.op} is refused for {dtypes} ({in_brief(trial.seen.error)})"
        return refusal(self._adapter, call.op, _all_dtypes(trial), reason, or_else=or_else)

    def _excuse_by_pytorch(self, trial: Trial) -> str:
        call, dtypes = trial.call, _all_dtypes(trial)
        limited = set(map(name_of, LIMITED_DTYPES + FLOAT8_DTYPES))
        if not dtypes.isdisjoint(limited.difference(self._adapter.declarations.float8)):
            return "PyTorch's own support for this dtype is partial"
        if call.is_core and not ReferenceOracle().accepts(call.program):
            return "the CPU refuses it too"
        return ""

    def _excuse_by_opinfo(self, call: Call) -> str:
        backend = self._adapter.pytorch_backend
        if not backend or not (call.is_core or call.runs_on_cpu):
            return ""
        if opinfo.says_unsupported(
            backend, call.op, _main_dtype(call), for_gradients=call.is_gradient
        ):
            return f"PyTorch lists no such kernel for {backend}"
        return ""


def _is_clean_error(trial: Trial) -> bool:
    error = trial.seen.error
    return trial.has_failed and error is not None and helpers.is_rejection(error)


def _main_dtype(call: Call) -> torch.dtype:
    """The one by which OpInfo lists the call. Indices and masks beside floats do not count."""
    dtypes = [values.dtype for values in call.program.values.values()]
    dtypes = dtypes or [part.dtype for part in call.expected.parts]  # Of a factory.
    return next(filter(is_inexact, dtypes), dtypes[0])


def _kernel_of(call: Call) -> Hashable:
    return call.function_key, call.dtypes


def _all_dtypes(trial: Trial) -> frozenset[str]:
    """A device that lacks a dtype cannot return it either."""
    expected = trial.judgement.expected
    results = expected.on_device if isinstance(expected, Expected) else ()
    return trial.call.dtypes | {name_of(part.dtype) for part in results}
