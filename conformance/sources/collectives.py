"""Knows what each collective op does with the ranks' tensors, and makes a call of one result."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from msgspec import structs

from conformance.devices.torch_private import tensors_in
from conformance.formats.results import Failure
from conformance.ops.spec import OpSpec
from conformance.oracles.call import Attempt, Call, Diagnosis, Stage
from conformance.oracles.collective import CollectiveOracle
from conformance.program.data import RESULT, Node, Program, TensorSpec

Tensors = list[torch.Tensor]


class Round(NamedTuple):
    """Holds one call of a collective, as one rank sees it."""

    sent: list[Tensors]  # What each rank gave it, on the CPU.
    rank: int
    arguments: Mapping[str, Any]

    @property
    def root(self) -> int:
        return int(self.arguments.get("root_rank", self.arguments.get("src", 0)))

    @property
    def columns(self) -> list[Tensors]:
        """For each position in the list of inputs, it has every rank's tensor."""
        return [list(column) for column in zip(*self.sent, strict=True)]


class Collective(NamedTuple):
    """Says which arguments a collective reads and writes, and what it must write."""

    inputs: str
    outputs: str  # With "", its outputs are what it returns.
    terms: Callable[[Round], list[Tensors]]  # For each output: what is reduced to it, or moved.
    is_even: bool = True  # Every rank gives tensors of the same sizes.


def _reduced(each: Round) -> list[Tensors]:
    return each.columns


def _reduced_at_the_root(each: Round) -> list[Tensors]:
    return each.columns if each.rank == each.root else []


def _broadcast(each: Round) -> list[Tensors]:
    return [[tensor] for tensor in each.sent[each.root]]


def _joined(each: Round) -> list[Tensors]:
    return [[torch.cat([tensor.flatten() for tensor in column])] for column in each.columns]


def _listed(each: Round) -> list[Tensors]:
    return [[tensor] for column in each.columns for tensor in column]


def _listed_by_rank(each: Round) -> list[Tensors]:
    return [[tensor] for tensors in each.sent for tensor in tensors]


def _listed_at_the_root(each: Round) -> list[Tensors]:
    return _listed(each) if each.rank == each.root else []


def _scattered(each: Round) -> list[Tensors]:
    return [[each.sent[each.root][each.rank]]]


def _reduced_share(each: Round) -> list[Tensors]:
    size = len(each.sent)
    return [[t.reshape(size, t.numel() // size)[each.rank] for t in c] for c in each.columns]


def _reduced_item(each: Round) -> list[Tensors]:
    return [each.columns[each.rank]]


def _swapped(each: Round) -> list[Tensors]:
    return [[tensors[each.rank]] for tensors in each.sent]


def _swapped_and_joined(each: Round) -> list[Tensors]:
    shares = [tensors[each.rank] for tensors in each.sent]
    return [[torch.cat(shares, each.arguments.get("gather_dim", 0))]]


_FUNCTIONAL = {
    "all_gather_into_tensor": Collective("input", "", _joined),
    "all_gather_into_tensor_coalesced": Collective("inputs", "", _joined),
    "all_gather_into_tensor_out": Collective("input", "", _joined),
    "all_reduce": Collective("input", "", _reduced),
    "all_reduce_coalesced": Collective("inputs", "", _reduced),
    "all_to_all_single": Collective("input", "", _swapped_and_joined, is_even=False),
    "broadcast": Collective("input", "", _broadcast),
    "reduce_scatter_tensor": Collective("input", "", _reduced_share),
    "reduce_scatter_tensor_coalesced": Collective("inputs", "", _reduced_share),
    "reduce_scatter_tensor_out": Collective("input", "", _reduced_share),
}
_C10D = {
    "_allgather_base": Collective("input_tensor", "output_tensor", _joined),
    "_reduce_scatter_base": Collective("input_tensor", "output_tensor", _reduced_share),
    "allgather": Collective("input_tensors", "output_tensors", _listed, is_even=False),
    "allgather_coalesced": Collective("input_list", "output_lists", _listed_by_rank),
    "allgather_into_tensor_coalesced": Collective("inputs", "outputs", _joined),
    "allreduce": Collective("tensors", "tensors", _reduced),
    "allreduce_coalesced": Collective("tensors", "tensors", _reduced),
    "alltoall": Collective("input_tensors", "output_tensors", _swapped, is_even=False),
    "alltoall_base": Collective("input", "output", _swapped_and_joined, is_even=False),
    "broadcast": Collective("tensors", "tensors", _broadcast),
    "gather": Collective("input_tensors", "output_tensors", _listed_at_the_root),
    "reduce": Collective("tensors", "tensors", _reduced_at_the_root),
    "reduce_scatter": Collective("input_tensors", "output_tensors", _reduced_item),
    "reduce_scatter_tensor_coalesced": Collective("inputs", "outputs", _reduced_share),
    "scatter": Collective("input_tensors", "output_tensors", _scattered, is_even=False),
}
COLLECTIVES = {
    **{f"c10d::{name}": each for name, each in _C10D.items()},
    **{f"_c10d_functional::{name}": each for name, each in _FUNCTIONAL.items()},
    "_dtensor::shard_dim_alltoall": Collective("input", "", _swapped_and_joined, is_even=False),
}


def to_send(collective: Collective, arguments: Mapping[str, Any], ranks: int) -> Tensors:
    """Gives a rank's inputs. One tensor that goes to all ranks in shares is cut into those."""
    tensors = tensors_in(arguments[collective.inputs])
    if collective.terms is not _swapped_and_joined:
        return tensors
    if sizes := arguments.get("input_split_sizes"):
        return list(tensors[0].split(list(sizes)))
    return list(tensors[0].tensor_split(ranks, arguments.get("shard_dim", 0)))


@dataclass(frozen=True, eq=False, kw_only=True)
class CollectiveCall(Call):
    """Stands for a stretch of one result. No rank can make such a call again alone."""

    is_varied = False
    is_of_a_model = True
    is_private = True

    words: Failure

    def describe(self) -> Failure:
        return structs.replace(self.words)

    def round_trips(self, results: list[torch.Tensor]) -> Iterator[Call | None]:
        return iter(())

    def stages(self) -> list[Stage]:
        return [lambda _: ()]

    def diagnose(self, smallest: Call, attempt: Attempt) -> Diagnosis:
        return Diagnosis("it differs from what the ranks' own inputs give, as gathered over gloo")


def collective_call(name: str, reduction: str, terms: Tensors, words: Failure) -> CollectiveCall:
    inputs = {f"rank_{rank}": TensorSpec(term, term) for rank, term in enumerate(terms)}
    program = Program(inputs, (Node(name, name=RESULT),))
    oracle = CollectiveOracle(name, reduction)
    return CollectiveCall(name, str, OpSpec(), program, oracle, words=words)
