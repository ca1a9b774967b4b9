"""Judges a sample of the collectives. The ranks first show each other their inputs, over gloo."""

import io
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from msgspec.structs import replace

from conformance.audit.ledger import CAPTURED, Entry, Ledger
from conformance.audit.live_call import LEFT_OUT, on_the_cpu, reading, unjudged
from conformance.audit.sampling import Schedule
from conformance.devices import following_private
from conformance.devices.torch_private import Op, full_name_of, name_of, tensors_in
from conformance.engine.executors import Executor, Observation, Output
from conformance.engine.live import download
from conformance.engine.trial import NotChecked, Trial, TrialRunner
from conformance.errors import Gap, Unjudgeable
from conformance.formats.results import Failure
from conformance.formats.workload import RecordedCall
from conformance.program.data import Program
from conformance.sources.collectives import (
    COLLECTIVES,
    Collective,
    Round,
    Tensors,
    collective_call,
    to_send,
)
from conformance.sources.recorded.description import call_in_words, describe_tensor, is_dense
from conformance.variations.variation import PLAIN

_MOST_BYTES = 2**32  # Of all ranks' inputs together, since each rank holds them all.
_STRETCH = 2**20  # Elements that are bounded at a time.
_NO_VALUES = {
    "barrier",
    "monitored_barrier",
    "wait_tensor",
    "check_for_nan",
    "_wrap_tensor_autograd",
}
_NOTHING_TO_JUDGE = NotChecked("it gives this rank no values of its own", gap=Gap.HARMLESS)
_NO_GLOO = "the ranks could not show each other a collective's inputs over gloo"
_groups_made = Counter[str]()  # A store keeps the addresses that an earlier group has left in it.


class _Mirror:
    """Stands beside one process group. Its gloo group is unknown to `torch.distributed`."""

    def __init__(self, group: Any, timeout: float) -> None:
        self.rank, self.size, self._timeout = group.rank(), group.size(), timedelta(seconds=timeout)
        # Each rank makes the same calls on a group in the same order, so all pick the same sample.
        self.schedules: dict[Hashable, Schedule] = defaultdict(Schedule)
        self._name, self._is_broken = group.group_name, False
        with suppress(KeyError, ValueError):  # It was made by hand, and has only its name.
            self._name += f"/{dist.get_process_group_ranks(group)[0]}"

    @cached_property
    def _gloo(self) -> Any:
        _groups_made[self._name] += 1
        prefix = f"conformance/{self._name}/{_groups_made[self._name]}"
        store = dist.PrefixStore(prefix, following_private.default_store())
        store.set(f"here/{self.rank}", "")
        try:
            store.wait([f"here/{rank}" for rank in range(self.size)], self._timeout)
        except RuntimeError:
            store.set("gone", "")  # So that a rank that comes later does not wait in its turn.
            raise
        if store.check(["gone"]):
            raise RuntimeError("another rank has stopped waiting")
        return dist.ProcessGroupGloo(store, self.rank, self.size, self._timeout)

    def share(self, own: Tensors | None) -> list[Tensors]:
        """Gives each rank's tensors. Every rank raises `Unjudgeable` if one has None to show."""
        if self.size == 1 and own is not None:
            return [own]
        if self._is_broken:
            raise Unjudgeable(_NO_GLOO)
        data = io.BytesIO()
        if own is not None:
            torch.save(own, data)
        lengths = list(map(int, self._gather(torch.tensor([data.tell()]))))
        if not all(lengths):
            raise Unjudgeable("a rank could not read a collective's inputs")
        if max(lengths) * self.size > _MOST_BYTES:
            raise Unjudgeable(f"a collective's inputs exceed {_MOST_BYTES // 2**30} GiB in all")
        padded = bytearray(data.getvalue().ljust(max(lengths), b"\0"))
        gathered = self._gather(torch.frombuffer(padded, dtype=torch.uint8))
        files = (
            io.BytesIO(each[:n].numpy().data) for each, n in zip(gathered, lengths, strict=True)
        )
        return [torch.load(file, weights_only=True) for file in files]

    def _gather(self, tensor: torch.Tensor) -> Tensors:
        gathered = [torch.empty_like(tensor) for _ in range(self.size)]
        try:
            self._gloo.allgather([gathered], [tensor]).wait()
        except (RuntimeError, AttributeError, ValueError):  # As when a rank is not audited.
            self._is_broken = True
            raise Unjudgeable(_NO_GLOO) from None
        return gathered


class _CannotRepeat(Executor):
    def run(self, program: Program, **_: Any) -> Observation:
        raise Unjudgeable("one rank cannot make a collective call alone")


class CollectiveAuditor:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._mirrors: WeakKeyDictionary[Any, _Mirror] = WeakKeyDictionary()

    @cached_property
    def _runner(self) -> TrialRunner:
        return TrialRunner(_CannotRepeat(self._ledger.adapter))

    def on_call(self, op: Op, arguments: dict[str, Any], make_the_call: Callable[[], Any]) -> Any:
        ledger, name = self._ledger, full_name_of(op)
        recorded = _described(name, arguments)
        words = replace(call_in_words(recorded), call=f"{name}({', '.join(recorded.arguments)})")
        entry = Entry(*ledger.open_case(name, words, dtype=recorded.dtype), ledger.locate())
        ledger.begin(entry, "waiting")
        try:
            try:
                before = self._before(op, arguments)
            except Unjudgeable as reason:
                before = unjudged(reason)
            if isinstance(before, NotChecked):
                ledger.record(entry, before)
                return make_the_call()
            result = make_the_call()
            # All ranks have come this far, so to wait for an asynchronous call is safe.
            with ledger.hidden():
                following_private.wait_for_collective(op, result)
            collective = COLLECTIVES[name]
            outputs = tensors_in(arguments[collective.outputs] if collective.outputs else result)
            self._judge(entry, name, before, outputs, replace(words, where=entry.where))
            return result
        finally:
            ledger.end()

    def _before(self, op: Op, arguments: dict[str, Any]) -> Round | NotChecked:
        """Gathers the ranks' inputs, if the call is to be judged."""
        ledger = self._ledger
        if name_of(op) in _NO_VALUES:
            return _NOTHING_TO_JUDGE
        group = following_private.process_group_of(
            arguments.get("process_group", arguments.get("group_name"))
        )
        with suppress(ValueError):
            if group and dist.get_backend(group) == "fake":
                return NotChecked("its process group is a fake one", gap=Gap.HARMLESS)
        if (collective := COLLECTIVES.get(full_name_of(op))) is None:
            raise Unjudgeable(
                "this collective cannot be repeated over gloo, as a send or a receive cannot"
            )
        if ledger.is_capturing():
            return CAPTURED
        if group not in self._mirrors:
            self._mirrors[group] = _Mirror(group, ledger.job.settings.call_timeout)
        mirror, inputs = self._mirrors[group], tensors_in(arguments[collective.inputs])
        sizes = [(each.dtype, each.numel()) for each in inputs] if collective.is_even else []
        schedule = mirror.schedules[op, _reduction_in(arguments), tuple(sizes)]
        if not schedule.is_due_now(is_needed=ledger.job.every_call):
            return LEFT_OUT
        with ledger.hidden():
            own = _read(collective, arguments, mirror.size)
            with on_the_cpu():
                return Round(mirror.share(own), mirror.rank, arguments)

    def _judge(
        self, entry: Entry, name: str, each: Round, outputs: Tensors, words: Failure
    ) -> None:
        with self._ledger.judging(entry, self._runner) as checker:
            trial = None
            for trial in self._trials(name, each, outputs, words):
                if trial.has_failed:
                    break
            checker.conclude(trial) if trial else checker.record(_NOTHING_TO_JUDGE)

    def _trials(self, name: str, each: Round, outputs: Tensors, words: Failure) -> Iterator[Trial]:
        reduction = _reduction_in(each.arguments)
        try:
            all_terms = COLLECTIVES[name].terms(each)
        except (RuntimeError, ValueError, IndexError):
            raise Unjudgeable("the ranks gave a collective tensors that do not fit") from None
        for terms, output in zip(all_terms, outputs, strict=False):
            if len({(term.dtype, term.numel()) for term in terms}) > 1:
                raise Unjudgeable("the ranks gave a collective tensors that do not fit")
            with reading():
                actual = download(output).flatten()
            for start in range(0, max(terms[0].numel(), len(actual)), _STRETCH):
                stretch = slice(start, start + _STRETCH)
                call = collective_call(
                    name, reduction, [t.flatten()[stretch] for t in terms], words
                )
                part = actual[stretch]
                seen = Observation([Output(part.dtype, tuple(part.shape), part, part)])
                yield self._runner.judged(call, PLAIN, call.program, seen)


def _described(name: str, arguments: dict[str, Any]) -> RecordedCall:
    """Describes its tensors. The rest is the business of `torch.distributed`."""
    tensors = {key: list(filter(is_dense, tensors_in(value))) for key, value in arguments.items()}
    return RecordedCall(
        name,
        {
            key: tuple(describe_tensor(each, has_a_host=False) for each in found)
            for key, found in tensors.items()
            if found
        },
    )


def _read(collective: Collective, arguments: dict[str, Any], ranks: int) -> Tensors | None:
    with suppress(Exception), reading():  # The other ranks are waiting, and must be told.
        tensors = to_send(collective, arguments, ranks)
        if all(map(is_dense, tensors)):
            return [download(each).contiguous() for each in tensors]
    return None


def _reduction_in(arguments: Mapping[str, Any]) -> str:
    given = arguments.get("reduce_op", "")
    if isinstance(given, str):
        return given.lower()
    if not hasattr(given, "op"):
        raise Unjudgeable(f"torch {torch.__version__} does not tell how a collective reduces")
    return str(dist.ReduceOp.RedOpType(given.op()).name).lower()
