"""Triage decides who is to blame for a failed trial: nobody, a missing op, a copy, or the op."""

from collections.abc import Hashable, Set
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import torch

from conformance.declarations import MICROSCALING_DTYPES
from conformance.devices import Adapter, CannotCompile
from conformance.engine.executors import Phase
from conformance.engine.trial import (
    CheckResult,
    Explanation,
    Extent,
    Failed,
    NotChecked,
    Notes,
    Refused,
    Trial,
    TrialRunner,
)
from conformance.errors import Gap, is_a_crash, says_an_op_is_missing
from conformance.formats.results import MISSING_SPELLING, Kind
from conformance.oracles.call import Call
from conformance.oracles.expected import Expected
from conformance.oracles.reference import ReferenceOracle
from conformance.program import helpers
from conformance.program.data import Method
from conformance.program.helpers import is_out_of_memory
from conformance.program.printing import spelling_of
from conformance.torchapi import opinfo
from conformance.torchapi.dtypes import FLOAT8_DTYPES, LIMITED_DTYPES, is_inexact, name_of
from conformance.triage import controls
from conformance.triage.explanation import Explainer
from conformance.variations.axes import milder_than
from conformance.variations.axis import NO_VALID_CALL
from conformance.variations.variation import Choice, Variation, label, simpler_than

Trials = dict[Variation, Trial | None]  # Of one call. None stands for one that did not fail.

# With two, a fault that strikes every other call is still seen to pass once.
_REPEATS = 2
_REALLY_LARGE = 2**30  # Bytes. Only so large a call is excused if the device has no room for it.
_STRETCHED = 2**24  # Bytes. A kernel's workspace for a tensor this long may be many times as large.


class _Sort(NamedTuple):
    """Holds what decides which of a case's failures it shows."""

    is_flaky: bool
    is_of_a_copy: bool
    is_plain: bool


class Triage:
    """Turns the failed trials of one case into results."""

    def __init__(self, runner: TrialRunner, refusals: "Refusals", explainer: Explainer) -> None:
        self._runner, self._refusals, self._explainer = runner, refusals, explainer
        self._steady: set[tuple[str, Kind | None]] = set()  # Variations, and how each has failed.
        self._explained: set[_Sort] = set()

    def classify(self, call: Call, trial: Trial, earlier: Trials) -> CheckResult:
        """Decides who is to blame for one variation of a call. `earlier` holds its others."""
        if trial.seen.error and is_out_of_memory(trial.seen.error):
            return _out_of_memory_in(trial)
        if refused := self._refusals.expected_refusal(trial):
            return refused
        if controls.is_no_valid_call(trial):
            return NotChecked(NO_VALID_CALL, gap=Gap.HARMLESS)
        if controls.does_not_repeat_on_the_cpu(trial):
            return NotChecked("the CPU's own result does not repeat when the call is stretched")
        if controls.lacks_a_neighbour(self._runner, trial):
            return NotChecked("the compiler lacks an op that a variation puts around the call")
        trial = self._simplest_like(call, trial, earlier)
        if refused := self._refusals.refused_spelling(call, trial):
            return refused
        name = label(trial.variation)
        if (name, trial.kind) in self._steady:
            return failed(trial, name, trial.kinds)
        if control := controls.CopyControls(self._runner, trial).first_failure():
            return self._refusals.refused_copy(control) or self._blame(control, control_of=trial)
        if self._runner.adapter.name != "cpu" and (bug := shared_bug_in(trial)):
            return NotChecked(
                f"PyTorch's own bug, which no device can fix: {bug}", gap=Gap.HARMLESS
            )
        return self._blame(trial)

    def _simplest_like(self, call: Call, trial: Trial, earlier: Trials) -> Trial:
        """Finds the trial with the fewest of this one's choices that fails in the same way."""
        earlier[trial.variation] = trial
        milder = milder_than(trial.variation, call, self._runner.adapter)
        for variation in chain(simpler_than(trial.variation), milder):
            if variation not in earlier:
                earlier[variation] = self._runner.try_to_run(call, variation)
            simpler = earlier[variation]
            if simpler and simpler.has_failed and simpler.fails_like(trial):
                return simpler
        return trial

    def _blame(self, trial: Trial, control_of: Trial | None = None) -> Failed:
        """Reports a failure of the device, which may have shown in the control of another trial."""
        name, kinds = label(trial.variation), trial.kinds
        if control_of:
            name = "copy=view" if controls.has_a_layout(trial.variation) else "copy=transfer"
            kinds = frozenset(["broken copy"])
        is_flaky = self._passes_when_repeated(trial)
        if is_flaky:
            kinds = frozenset(["not repeatable"])
        elif not control_of:
            self._steady.add((name, trial.kind))

        # A case shows one failure. This could be that one only if it is the first of its sort.
        explanation = None
        sort = _Sort(is_flaky, is_of_a_copy=bool(control_of), is_plain=name == "plain")
        if sort not in self._explained:
            self._explained |= {sort, sort._replace(is_plain=False)}
            explanation = self._explainer.explain(trial, control_of, is_flaky=is_flaky)
        return replace(failed(trial, name, kinds, explanation), is_flaky=is_flaky)

    def _passes_when_repeated(self, trial: Trial) -> bool:
        for _ in range(_REPEATS):
            again = self._runner.try_to_run(trial.call, trial.variation)
            if again and not again.has_failed:
                return True
        return False


def failed(
    trial: Trial, variation: str, kinds: frozenset[Kind], explanation: Explanation | None = None
) -> Failed:
    assert trial.difference
    return Failed(
        variation=variation,
        kinds=kinds,
        share_wrong=trial.difference.share_wrong,
        relative_error=trial.difference.relative_error,
        explanation=explanation,
    )


def out_of_memory(size: int = 0) -> NotChecked:
    """`size` is that of the call's tensors, in bytes, if it is known.

    Another process may hold the card's memory, so it blames no kernel even for a small call.
    """
    if size >= _REALLY_LARGE:
        return NotChecked("the device ran out of memory for a call of 1 GiB or more", Extent.CALL)
    return NotChecked("the device ran out of memory", Extent.CALL, Gap.INCONCLUSIVE)


def _out_of_memory_in(trial: Trial) -> NotChecked:
    if not trial.call.is_valid:  # It may ask for more memory than there is.
        return NotChecked("the device ran out of memory for an invalid call", Extent.CALL)
    if trial.program.swaps_cards:  # Another worker or user may have filled it.
        return NotChecked("the second card ran out of memory")
    if trial.program.large_bytes >= _STRETCHED:
        return NotChecked("the device ran out of memory for a stretched or a far tensor")
    return out_of_memory(trial.call.size)


def shared_bug_in(trial: Trial) -> str:
    """Describes a bug of PyTorch above the kernels that this failed trial has met, or gives "".

    Each is known by the call and its variation, and never by its values, which may be garbage.
    """
    call = trial.call
    # Tracing goes through the same code as a call does, and may raise where that is silent.
    has_raised = trial.seen.error is not None and trial.kind != "cannot compile"
    if not (call.oracle.is_the_cpu and call.is_valid) or has_raised:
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


def refusal(
    adapter: Adapter, op: str, dtypes: Set[str], reason: str, *, or_else: str = ""
) -> Refused:
    """Makes a refusal, with the vendor's excuse for this op and these dtypes if there is one."""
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

    def __init__(self, runner: TrialRunner, explainer: Explainer) -> None:
        self._runner, self._adapter, self._explainer = runner, runner.adapter, explainer
        self._explanations: dict[Hashable, Explanation] = {}
        self._working: set[Hashable] = set()
        self._lacks_spelling: dict[tuple[str, frozenset[str]], bool] = {}
        # Only an exact oracle's simplest call is known to stand for all. Any other refusal stays in
        # doubt until the case ends, since a later call with the same dtypes may work.
        self._in_doubt: dict[Hashable, list[tuple[Trial | None, Refused]]] = {}

    @property
    def in_doubt(self) -> list[Refused]:
        return [refused for held in self._in_doubt.values() for _, refused in held]

    def refusal_in(self, plain: Trial) -> Refused | None:
        """Finds the refusal that a plain trial shows, if it does."""
        if not _is_clean_error(plain):
            return None
        if (expected := self.expected_refusal(plain)) or plain.seen.is_poisoned:
            return expected  # A queued launch can leave a device poisoned, even by a refusal.
        if plain.seen.phase is Phase.VIEW:
            return self._refused_view(plain)
        if ops_alone := plain.call.ops_alone():
            return self._refused_op(plain, ops_alone)
        is_exact = plain.call.oracle.is_exact
        if not is_exact and _kernel_of(plain.call) in self._working:
            return None
        simplest = self._runner.try_to_run(plain.call.simplest()) or (None if is_exact else plain)
        if simplest is None or not _is_clean_error(simplest) or simplest.seen.is_poisoned:
            return None
        refused = self._refusal(simplest, or_else=self._excuse_by_pytorch(simplest))
        return refused.explained_by(lambda: self.explain(simplest))

    def _refused_view(self, trial: Trial) -> Refused | None:
        assert trial.seen.error
        reason = f"a view is refused ({trial.error_in_brief})"
        refused = refusal(self._adapter, "as_strided", trial.call.dtypes, reason)
        if not (refused.excuse or says_an_op_is_missing(trial.seen.error)):
            return None
        return refused.explained_by(lambda: self.explain(trial))

    def _refused_op(self, program: Trial, ops_alone: list[Call]) -> Refused | None:
        """Each try costs a compilation, so only an op that the device may be lacking gets one."""
        error = program.seen.error
        assert error
        is_missing = says_an_op_is_missing(error) or isinstance(error, CannotCompile)
        for call in ops_alone:
            if is_missing or refusal(self._adapter, call.op, call.dtypes, "").excuse:
                alone = self._runner.try_to_run(call)
                if alone and type(alone.seen.error) is type(error):
                    return self.refusal_in(alone)
        return None

    def hold_in_doubt(self, plain: Trial, refused: Refused) -> None:
        held = self._in_doubt.setdefault(_kernel_of(plain.call), [])
        # A model's trials hold large tensors, and one is enough to show a failure.
        held.append((None if held and plain.call.is_of_a_model else plain, refused))

    def note_working(self, call: Call) -> list[Trial]:
        """Returns the earlier trials that this shows to be failures, and no refusals."""
        self._working.add(_kernel_of(call))
        return [trial for trial, _ in self._in_doubt.pop(_kernel_of(call), ()) if trial]

    def expected_refusal(self, trial: Trial) -> Refused | None:
        """Finds a refusal that the vendor declares or PyTorch lists, even if simpler calls work.

        A device may hold a dtype that it lacks, or return early for an empty tensor.
        """
        if not (_is_clean_error(trial) and trial.call.is_valid):
            return None
        refused = self._refusal(trial)
        if not refused.excuse:
            refused = replace(refused, excuse=self._excuse_by_opinfo(trial.call))
        return refused if refused.excuse else None

    def refused_copy(self, control: Trial) -> Refused | None:
        """Finds the refusal that a failed control shows: of a whole dtype, or of views."""
        if control.seen.phase is Phase.VIEW and _is_clean_error(control):
            return self._refused_view(control)
        return None if control.variation else self.refusal_in(control)

    def refused_spelling(self, call: Call, trial: Trial) -> Refused | None:
        """Tells a spelling that a compiler lacks, such as `torch._cast_Half`, from a failure.

        `trial` is the simplest variation of `call` that fails in its way. An eager device gets the
        same kernel from each spelling.
        """
        is_only_respelled = [choice.subject for choice in trial.variation] == ["form"]
        if "eager" in self._adapter.features or not is_only_respelled or trial.program.written:
            return None
        if not (_is_clean_error(trial) and call.is_valid):
            return None
        function = trial.program.call.function
        name = f"Tensor.{function.name}" if isinstance(function, Method) else spelling_of(function)
        if (name, call.dtypes) not in self._lacks_spelling:
            simplest = self._runner.try_to_run(call.simplest(), trial.variation)
            self._lacks_spelling[name, call.dtypes] = bool(simplest and simplest.seen.error)
        if not self._lacks_spelling[name, call.dtypes]:
            return None
        reason = f"{MISSING_SPELLING}{name} ({trial.error_in_brief})"
        refused = refusal(self._adapter, name.rpartition(".")[2], call.dtypes, reason)
        return refused.explained_by(lambda: self.explain(trial))

    def declared_but_working(self, plain: Trial) -> list[str]:
        """Lists the declarations of what is unsupported that this trial proves untrue."""
        call = plain.call
        if plain.has_failed or not call.expected.needs_a_kernel:
            return []
        return [
            d.key for d in self._adapter.declarations.unsupported if d.covers(call.op, call.dtypes)
        ]

    def explain(self, trial: Trial) -> Explanation:
        """Explains once for each function and its dtypes, as all such calls are refused alike."""
        key = _kernel_of(trial.call)
        if key not in self._explanations:
            self._explanations[key] = self._explainer.explain_as_it_is(trial)
        return self._explanations[key]

    def _refusal(self, trial: Trial, or_else: str = "") -> Refused:
        call, dtypes = trial.call, ", ".join(sorted(trial.call.dtypes))
        reason = f"{call.op} is refused for {dtypes} ({trial.error_in_brief})"
        return refusal(self._adapter, call.op, _all_dtypes(trial), reason, or_else=or_else)

    def _excuse_by_pytorch(self, trial: Trial) -> str:
        call, dtypes = trial.call, _all_dtypes(trial)
        if call.is_of_a_model or (trial.seen.error and is_a_crash(trial.seen.error)):
            return ""
        limited = {*map(name_of, LIMITED_DTYPES + FLOAT8_DTYPES), *MICROSCALING_DTYPES}
        if not dtypes.isdisjoint(limited.difference(self._adapter.declarations.float8)):
            return "PyTorch's own support for this dtype is partial"
        if call.oracle.is_exact and not ReferenceOracle().accepts(call.program):
            return "the CPU refuses it too"
        return ""

    def _excuse_by_opinfo(self, call: Call) -> str:
        backend = self._adapter.pytorch_backend
        if not backend or not (call.oracle.is_exact or call.oracle.is_the_cpu):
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
    """Finds the dtype by which OpInfo lists the call. Indices and masks do not count."""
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
