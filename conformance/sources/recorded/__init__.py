"""Makes the calls of a model: those that a workload describes, and those that an audit meets."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from msgspec.structs import replace as changed

from conformance.devices import Adapter, torch_private
from conformance.errors import InvalidCall, SetupError, Unjudgeable
from conformance.files import write_atomically
from conformance.formats.results import Failure, Where
from conformance.formats.workload import HOST, Constant, RecordedCall, Tensor
from conformance.oracles.call import Attempt, Budget, Call, Diagnosis, Outcome, Stage
from conformance.oracles.expected import Difference
from conformance.program import helpers
from conformance.program.data import Far, Node, TensorSpec, View
from conformance.sources.recorded import quantized, sizes
from conformance.sources.recorded.description import (
    LAUNCHES,
    brief,
    call_in_words,
    describe_tensor,
    is_dense,
    is_far,
    map_tensors,
    small_offset,
    with_ranges,
)
from conformance.sources.recorded.making import with_made_up_values, with_valid_ranges
from conformance.sources.recorded.workloads import (
    confirm_a_custom_op_may_run,
    meta_arguments,
    outline_of,
)

_SEEDS = 3  # Sets of made-up values that are tried, before a script's own are said to be needed.
_MOST_COPIES_TRIED = 8  # An op on lists has hundreds of tensors.
_Search = Callable[[RecordedCall], Iterator[RecordedCall]]
_Model = TypeVar("_Model", bound="ModelCall")


class Origin(NamedTuple):
    """Holds what a model's call needs to know of the run that makes it."""

    adapter: Adapter
    seed: int
    where: Where | None = None
    inputs_file: Path | None = None  # A script's own inputs go there, if a failure needs them.
    wants_exact_values: bool = False  # For a low-precision product.


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelCall(Call):
    """Makes one ATen call at its real size, with made-up values."""

    is_varied = False
    is_of_a_model = True
    budget = Budget(attempts=1000, seconds=60, rounds=1)  # An audited script waits meanwhile.

    recorded: RecordedCall
    origin: Origin

    @classmethod
    def of(cls: type[_Model], call: Call, recorded: RecordedCall, origin: Origin) -> _Model:
        given = call.op, call.function, call.spec, call.program, call.oracle
        return cls(*given, recorded=recorded, origin=origin)

    @cached_property
    def dtypes(self) -> frozenset[str]:
        names = {tensor.dtype for tensor in self.recorded.tensors} or {self.recorded.dtype}
        asked = map(self.recorded.arguments.get, ("dtype", "out_dtype"))
        names |= {each.name for each in asked if isinstance(each, Constant)}
        if quantized.is_a_product(self.recorded):
            with suppress(InvalidCall, Unjudgeable):
                names |= quantized.recipes_of(self.recorded, meta_arguments(self.recorded))
        return frozenset(names)

    @property
    def size(self) -> int:
        with suppress(InvalidCall, Unjudgeable):
            return outline_of(self.recorded).size
        return self.program.nbytes

    def describe(self) -> Failure:
        return call_in_words(self.recorded, self.origin.where)

    def simplest(self) -> Call | None:
        # A backend may refuse a smaller quantized product for its sizes or its strides alone.
        if sizes.is_rigid(self.recorded) or quantized.is_a_product(self.recorded):
            return self._made_up(self.recorded)
        simplest = map_tensors(self.recorded, lambda t: Tensor(t.dtype, t.shape, place=t.place))
        for size in sizes.sizes_of(simplest):
            with suppress(InvalidCall):
                outline_of(smaller := sizes.resized(simplest, size, 1))
                simplest = smaller
        return self._made_up(simplest)

    def with_exact_values(self) -> Call | None:
        """Makes a low-precision product again, with values that have one right answer.

        On real values, a narrow accumulator may be off by as much as a plain bug is.
        """
        if not quantized.can_be_exact(self.recorded):
            return None
        return self._made_up(self.recorded, self.origin._replace(wants_exact_values=True))

    def stand_ins(self, difference: Difference) -> Iterator[Call | None]:
        """Offers the wrong position of a list alone, and made-up values for private ones."""
        candidates = [self.recorded] if self.is_private else []
        if (at := difference.item) is not None:
            given = self.recorded.arguments
            lists = {n: each[at : at + 1] for n, each in given.items() if isinstance(each, tuple)}
            candidates.insert(0, changed(self.recorded, arguments=given | lists))
        for seed, candidate in product(range(_SEEDS), candidates):
            yield self._made_up(candidate, self.origin._replace(seed=self.origin.seed + seed))

    def round_trips(self, results: list[torch.Tensor]) -> Iterator[Call | None]:
        has_a_host = self.origin.adapter.type != "cpu"
        given = [describe_tensor(each, has_a_host=has_a_host) for each in filter(is_dense, results)]
        on_the_card = (each for each in (*given, *self.recorded.tensors) if each.place == "card")
        layouts = dict.fromkeys(changed(each, range=None, fill=None) for each in on_the_card)
        for tensor in list(layouts)[:_MOST_COPIES_TRIED]:
            yield self._made_up(RecordedCall("_to_copy.default", {"self": tensor, "device": HOST}))

    def stages(self) -> list[Stage]:
        def plainer(call: RecordedCall) -> Iterator[RecordedCall]:
            return (each for _, each in sizes.plainer_layouts(call))

        searches: list[_Search] = [plainer, *map(sizes.SizeSearch, sizes.sizes_of(self.recorded))]
        return [partial(self._smaller, search) for search in searches]

    def diagnose(self, smallest: "ModelCall", attempt: Attempt) -> Diagnosis:
        conditions = []
        if not self.expected.draws:
            conditions = sizes.conditions_of(
                self.recorded, smallest.recorded, lambda call: attempt(self._made_up(call))
            )
        only_when = f"only {' and '.join(conditions)}; " if conditions else ""
        return Diagnosis(f"{only_when}it fails as {brief(smallest.recorded)}, with made-up values")

    def _smaller(self, search: _Search, call: "ModelCall") -> Iterable[Call | None]:
        # A smaller call of a random op would pass or fail by chance.
        return () if self.expected.draws else map(self._made_up, search(call.recorded))

    def _made_up(self, recorded: RecordedCall, origin: Origin | None = None) -> Call | None:
        return try_to_make_up(recorded, origin or self.origin)


@dataclass(frozen=True, eq=False, kw_only=True)
class OwnCall(ModelCall):
    """Holds one ATen call of an audited script, with the script's own values."""

    is_private = True

    def as_on_the_device(self, tensors: list[torch.Tensor]) -> "OwnCall":
        """Gives its inputs the strides, offsets and aliasing of these, for it to be made again."""
        inputs = laid_out_as(self.program.inputs, tensors)
        for name, spec in inputs.items():
            loading = Node(helpers.saved_input, (str(self.origin.inputs_file), name))
            inputs[name] = spec._replace(maker=loading)
        recorded = with_ranges(self.recorded, list(self.program.values.values()))
        return replace(self, program=self.program.with_inputs(inputs), recorded=recorded)

    def stages(self) -> list[Stage]:
        return [lambda _: ()]  # Made-up values have passed, and a smaller call would need those.

    def diagnose(self, smallest: ModelCall, attempt: Attempt) -> Diagnosis:
        if self.recorded.namespace == LAUNCHES:  # No script could load the kernel.
            return Diagnosis("a Triton launch is not made smaller, and gets no repro script")
        needs = "only the script's own values trigger it, and made-up ones pass"
        if attempt(self._made_up(self.recorded)) is not Outcome.PASSES:
            needs = "it could not be repeated with made-up values, so it needs the script's own"
        if (path := self.origin.inputs_file) is None:
            return Diagnosis(f"{needs}. To save them with a script, give --save-inputs")
        data = io.BytesIO()
        torch.save({name: spec.storage for name, spec in self.program.inputs.items()}, data)
        try:
            write_atomically(path, data.getvalue())
        except SetupError as error:  # A full disk must not cost the failure too.
            return Diagnosis(f"{needs}. They are not saved: {error}")
        text = f"{needs}. They are saved in {path.parent.name}/{path.name}"
        return Diagnosis(text, has_saved_inputs=True)


def laid_out_as(
    inputs: Mapping[str, TensorSpec], tensors: list[torch.Tensor]
) -> dict[str, TensorSpec]:
    """Gives the inputs the strides, the offsets and the aliasing of these tensors."""
    groups: list[dict[str, torch.Tensor]] = []
    for name, tensor in zip(inputs, tensors, strict=True):
        if tensor.shape == inputs[name].values.shape:  # Or the call has resized it.
            if (group := next((each for each in groups if _aliases(tensor, each)), None)) is None:
                groups.append(group := {})
            group[name] = tensor
    laid_out = dict(inputs)
    for group in groups:
        laid_out |= _in_one_storage(group, inputs)
    return laid_out


def _aliases(tensor: torch.Tensor, group: Mapping[str, torch.Tensor]) -> bool:
    other = next(iter(group.values()))
    return tensor.dtype == other.dtype and torch_private.share_memory(tensor, other)


def _in_one_storage(
    tensors: Mapping[str, torch.Tensor], inputs: Mapping[str, TensorSpec]
) -> dict[str, TensorSpec]:
    """Lays the inputs out as the tensors are. Only a far one keeps the memory before it."""
    views = {name: View.of(tensor) for name, tensor in tensors.items()}
    least = min(view.offset for view in views.values())
    skipped = least - small_offset(least)
    span = max(view.span for view in views.values()) - skipped
    storage, laid_out = torch.zeros(span, dtype=inputs[min(tensors)].values.dtype), {}
    for name, view in views.items():
        spec = inputs[name]
        spec = spec.laid_out_like(
            tensors[name], storage, view._replace(offset=view.offset - skipped)
        )
        once = tuple(slice(None if stride else 1) for stride in view.strides)  # Of an expanded one.
        spec.view_of(storage)[once].copy_(spec.values[once])
        is_kept = is_far(least, storage.itemsize)
        laid_out[name] = spec._replace(far=Far(skipped)) if is_kept else spec
    return laid_out


def made_up_call(recorded: RecordedCall, origin: Origin) -> ModelCall:
    """Raises `InvalidCall` if PyTorch rejects it, and `Unjudgeable` if it can get no values."""
    if recorded.namespace != "aten":
        confirm_a_custom_op_may_run(recorded, origin.adapter.type)
    elif torch_private.overload_named(recorded.op) is None:
        raise Unjudgeable(f"torch {torch.__version__} has no such op")
    with_valid_ranges(recorded)  # A meta kernel may reject what a real one has taken.
    is_exact = origin.wants_exact_values and quantized.can_be_exact(recorded)
    resized = outline_of(recorded).resized
    call = with_made_up_values(recorded, origin.adapter, origin.seed, resized, is_exact=is_exact)
    return ModelCall.of(call, recorded, origin)


def try_to_make_up(recorded: RecordedCall, origin: Origin) -> ModelCall | None:
    try:
        return made_up_call(recorded, origin)
    except (InvalidCall, Unjudgeable):
        return None
