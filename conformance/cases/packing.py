"""Saves compilations: calls wait, and then their trials run many to a graph.

A trial that passes in a pack counts. Any other is run again alone, and judged as ever.
"""

import copy
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from conformance.cases.checker import Checker
from conformance.engine.executors import GraphExecutor, InputCache, Observation
from conformance.engine.judge import judge
from conformance.engine.trial import Trial
from conformance.errors import InvalidCall, Unjudgeable
from conformance.oracles.call import Call
from conformance.program.data import Program
from conformance.program.graphs import packed
from conformance.triage.triage import failed
from conformance.variations.axes import graph_limits
from conformance.variations.variation import PLAIN, Variation

# A larger pack saves more compilations, and wastes more time when one of its calls raises.
_MOST_IN_A_PACK = 16
_MOST_BYTES = 2**20  # Of one call's inputs. A larger call spends its time running.


class _Member(NamedTuple):
    asked: Call
    variation: Variation
    call: Call  # With the values that the variation gives it.
    program: Program


class PackingChecker(Checker):
    """Checks calls on a graph device that has the feature `graph_packing`."""

    @cached_property
    def _waiting(self) -> list[Call]:
        return []

    @cached_property
    def _passed(self) -> dict[tuple[Call, Variation], Trial]:
        """Trials that a pack has made already."""
        return {}

    def check_soon(self, call: Call) -> None:
        __tracebackhide__ = True
        if call.program.nbytes > _MOST_BYTES:
            self.check(call)
            return
        # The test goes on, and may change its tensors. One deep copy keeps what they share.
        call = call.with_program(call.program._replace(inputs=copy.deepcopy(call.program.inputs)))
        call.expected  # noqa: B018  (An invalid call must raise now, while the test can catch it.)
        self._waiting.append(call)
        if len(self._waiting) == _MOST_IN_A_PACK:
            self.finish()

    def finish(self) -> None:
        __tracebackhide__ = True
        calls = list(self._waiting)
        self._waiting.clear()
        self._run_in_packs((call, PLAIN) for call in calls)
        planned = []
        for call in calls:
            cache = self._new_cache(call)
            plain, variations = self._check_plain(call, cache)
            if plain and variations is not None:
                planned.append((call, plain, variations, cache))
        self._run_in_packs(
            (call, variation)
            for call, plain, variations, _ in planned
            if not plain.has_failed and plain.seen.execution != "fallback"
            for variation in dict.fromkeys(variations)
        )
        for call, plain, variations, cache in planned:
            self._check_variations(call, plain, variations, cache)
        self._passed.clear()

    def _run(self, call: Call, variation: Variation, cache: InputCache | None) -> Trial:
        return self._passed.get((call, variation)) or super()._run(call, variation, cache)

    def _run_in_packs(self, wanted: Iterable[tuple[Call, Variation]]) -> None:
        __tracebackhide__ = True
        members = []
        for call, variation in wanted:
            with suppress(Unjudgeable, InvalidCall):  # Its own check will say so.
                members.append(_Member(call, variation, *self.runner.varied(call, variation)))
        members = list(filter(self._gains_by_packing, members))
        for is_gradient in (False, True):
            alike = [member for member in members if member.call.is_gradient == is_gradient]
            for start in range(0, len(alike), _MOST_IN_A_PACK):
                if len(pack := alike[start : start + _MOST_IN_A_PACK]) > 1:
                    self._run_pack(pack)

    def _gains_by_packing(self, member: _Member) -> bool:
        executor, program = self.runner.executor, member.program
        assert isinstance(executor, GraphExecutor)
        # That a pack ran compiled would prove nothing of a call that has no op.
        has_an_op = member.call.expected.needs_a_kernel and bool(program.inputs)
        can_write = graph_limits(executor.adapter).writes_inputs or not program.written
        is_one_call = not (program.definitions or program.modes)
        return has_an_op and can_write and is_one_call and not executor.has_compiled(program)

    def _run_pack(self, members: Sequence[_Member]) -> None:
        __tracebackhide__ = True
        if self.runner.is_poisoned:
            return
        adapter, first = self.runner.adapter, members[0]
        pack = packed([member.program for member in members], graph_limits(adapter))
        seen = self.runner.observe(first.call, first.variation, pack.program)
        if seen.is_idle or seen.execution == "fallback":
            return
        wrong = []
        for member, outputs, part in zip(members, pack.outputs, _parts(seen, members), strict=True):
            judgement = judge(member.call, member.variation, part, adapter.declarations)
            program = pack.program._replace(outputs=outputs)
            trial = Trial(member.call, member.variation, program, part, judgement)
            if trial.has_failed or seen.error:
                wrong.append((member, trial))
            else:
                self._passed[member.asked, member.variation] = trial
        self._look_into(wrong)

    def _look_into(self, wrong: list[tuple[_Member, Trial]]) -> None:
        """One call that fails alone is enough to explain all that went wrong in its pack."""
        __tracebackhide__ = True
        for member, _ in wrong:
            alone = self.runner.try_to_run(member.asked, member.variation)
            if alone is None or alone.has_failed or alone.seen.error:
                return
            self._passed[member.asked, member.variation] = alone
        if trial := next((trial for _, trial in wrong if trial.has_failed), None):
            diagnosis = "passes alone; fails in one graph with the other calls of its script"
            explanation = self._explainer.explain_as_it_is(trial, diagnosis)
            self.record(failed(trial, "graph=shared", trial.kinds, explanation))


def _parts(seen: Observation, members: Sequence[_Member]) -> Iterable[Observation]:
    """Yields what each member gave. An error or a broken assertion is that of them all."""
    start = 0
    for member in members:
        stop = start + len(member.call.expected.on_device)
        yield replace(seen, outputs=seen.outputs[start : None if member is members[-1] else stop])
        start = stop
