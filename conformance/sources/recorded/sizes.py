"""Makes a recorded call smaller, and finds which of its sizes and layouts a failure needs."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from conformance.formats.workload import RecordedCall, Tensor
from conformance.ops import terms
from conformance.ops.table import spec_of
from conformance.oracles.call import Outcome
from conformance.oracles.kernel.parts import size_along, splits_of
from conformance.sources.recorded.description import far_of, op_of
from conformance.sources.recorded.workloads import meta_arguments

_TILES = (2, 4, 8, 16, 32, 64)
_LARGEST_LIMIT = 128  # An upper limit is looked for up to this, or to twice the call's own size.
_ROWS = "the number of rows"
# Arguments that repeat a size of a tensor.
_SIZES = {"size", "shape", "normalized_shape", "input_size", "input_sizes", "num_weights", "C"}


Attempt = Callable[[RecordedCall], Outcome]


class Size(NamedTuple):
    """Dimensions that must change together, each as an argument's name and an index."""

    places: frozenset[tuple[str, int]]
    value: int


def is_rigid(call: RecordedCall) -> bool:
    """A custom op's integers may restate its tensors' sizes or strides, which it may then trust."""
    lists = (each if isinstance(each, tuple) else (each,) for each in call.arguments.values())
    has_a_number = any(type(item) is int and item > 0 for items in lists for item in items)
    return call.namespace != "aten" and has_a_number


def plainer_layouts(call: RecordedCall) -> Iterator[tuple[str, RecordedCall]]:
    """Takes each trait of a layout away in turn, and says in words what that trait is."""
    for name, tensor in () if is_rigid(call) else call.arguments.items():
        if isinstance(tensor, Tensor) and tensor.strides:
            yield f"`{name}` is not contiguous", _with(call, name, replace(tensor, strides=None))
        if isinstance(tensor, Tensor) and tensor.offset:
            far = f", which here is {tensor.offset:,} elements" if far_of(tensor) else ""
            yield (
                f"`{name}` has a storage offset{far}",
                _with(call, name, replace(tensor, offset=0)),
            )


def _with(call: RecordedCall, name: str, tensor: Tensor) -> RecordedCall:
    return replace(call, arguments=call.arguments | {name: tensor})


class SizeSearch:
    """Searches for the least value of one size at which a call still fails."""

    def __init__(self, size: Size) -> None:
        self._size = size
        self._passing = 0  # The largest value that was tried in vain.

    def __call__(self, call: RecordedCall) -> Iterator[RecordedCall]:
        """It is asked for another call only if the last one did not fail."""
        failing = _length(call, self._size)
        if failing == self._size.value:
            # Small calls are quick. If none fails and nor does the next lower, one value is all.
            for value in dict.fromkeys([*_growing(failing), failing - 1]):
                if value > self._passing:
                    yield resized(call, self._size, value)
                    self._passing = value
        while failing - self._passing > 1:
            middle = (failing + self._passing) // 2
            yield resized(call, self._size, middle)
            self._passing = middle


def conditions_of(call: RecordedCall, smallest: RecordedCall, attempt: Attempt) -> list[str]:
    """Lists what a failure needs, in words that follow "only", such as "for one row".

    Each is tried with the other sizes as they were, since a small call may pass by luck.
    """
    kept = dict(plainer_layouts(smallest))
    layouts = [(words, plainer) for words, plainer in plainer_layouts(call) if words in kept]
    found = [f"when {words}" for words, plainer in layouts if attempt(plainer) is Outcome.PASSES]
    for size in (*sizes_of(call), *_sizes_of_one(call)):
        at = cache(partial(_outcome_at, call, size, attempt))
        condition = _size_condition(size, _length(smallest, size), at) or _tile_condition(size, at)
        if condition:
            words = f"when {_name_of(size, call)} {condition}"
            found.append("for one row" if words == f"when {_ROWS} is 1" else words)
    return found


def _outcome_at(call: RecordedCall, size: Size, attempt: Attempt, value: int) -> Outcome:
    return Outcome.FAILS if value == size.value else attempt(resized(call, size, value))


def _size_condition(size: Size, guess: int, outcome_at: Callable[[int], Outcome]) -> str:
    """`guess` is the least value that failed once the other sizes were small too."""
    least, most = _least(size, guess, outcome_at), _most(size, outcome_at)
    if least > 1 and outcome_at(least + 1) is Outcome.PASSES:
        if least != size.value:
            return f"is one such as {least} or {size.value}"
        is_alone = outcome_at(2 * least) is not Outcome.FAILS
        return f"is {least}" if is_alone else f"is one such as {least} or {2 * least}"
    if most is None:
        return f"is at least {least}" if least > 1 else ""
    if least > 1:
        return f"is from {least} to {most}"
    return "is 1" if most == 1 else f"is at most {most}"


def _least(size: Size, guess: int, outcome_at: Callable[[int], Outcome]) -> int:
    """Finds a failing value just above one that passes, or gives 1 if there is none."""
    if outcome_at(guess) is Outcome.PASSES:  # It failed only together with other small sizes.
        return _last_failing(size.value, guess, outcome_at) or 1
    if guess == 1 or outcome_at(guess - 1) is Outcome.PASSES:
        return guess
    has_a_limit = outcome_at(1) is Outcome.PASSES
    return (has_a_limit and _last_failing(guess, 1, outcome_at)) or 1


def _most(size: Size, outcome_at: Callable[[int], Outcome]) -> int | None:
    """Finds the value above which the call passes, if there is one."""
    # An odd value leaves a part of any tile, so a bug in the last tile is not taken for a limit.
    far = max(2 * size.value, _LARGEST_LIMIT) + 1
    if outcome_at(far) is not Outcome.PASSES:
        return None
    most = _last_failing(size.value, far, outcome_at)
    beyond = (most + 2, 2 * most, 2 * most + 1) if most else ()
    return most if all(outcome_at(value) is Outcome.PASSES for value in beyond) else None


def _last_failing(failing: int, passing: int, outcome_at: Callable[[int], Outcome]) -> int | None:
    """Bisects for the failing value beside one that passes. It gives up at any other outcome."""
    # Most often the call's own value is the limit, and its neighbour settles that at once.
    middle = failing + (1 if passing > failing else -1)
    while abs(failing - passing) > 1:
        match outcome_at(middle):
            case Outcome.FAILS:
                failing = middle
            case Outcome.PASSES:
                passing = middle
            case _:
                return None
        middle = (failing + passing) // 2
    return failing


def _tile_condition(size: Size, outcome_at: Callable[[int], Outcome]) -> str:
    """A kernel that mishandles its last tile works if the size is a whole number of tiles."""

    def passes_rounded_up(tile: int) -> bool:
        rounded = math.ceil(size.value / tile) * tile
        return rounded != size.value and outcome_at(rounded) is Outcome.PASSES

    if size.value < _TILES[-1] // 2 or not passes_rounded_up(_TILES[-1]):
        return ""
    return f"is no multiple of {next(filter(passes_rounded_up, _TILES), _TILES[-1])}"


def _length(call: RecordedCall, size: Size) -> int:
    name, dim = min(size.places)
    return _dims_of(name, call.arguments[name])[dim]


def _growing(limit: int) -> Iterator[int]:
    yield from (size for size in (1, 2, 3) if size < limit)
    yield from (2**power for power in range(2, (limit - 1).bit_length()))


def _dims_of(name: str, argument: Any) -> tuple[int, ...]:
    """Gives the sizes that an argument holds. A list of tensors has those of its first."""
    items = argument if isinstance(argument, tuple) else (argument,)
    if items and isinstance(items[0], Tensor):
        return items[0].shape
    return items if all(type(item) is int for item in items) else ()


def sizes_of(call: RecordedCall) -> list[Size]:
    """Lists the op's independent dimensions first. Of the others, equal ones count as one."""
    if is_rigid(call):
        return []
    arguments = meta_arguments(call)
    dims = {name: _dims_of(name, value) for name, value in call.arguments.items()}
    sizes: list[Size] = []
    for split in splits_of(op_of(call), arguments):
        for dimension in split.dimensions:
            places = (
                (str(n), dim % len(dims[str(n)])) for n, dim in dimension.items() if n in dims
            )
            sizes.append(Size(frozenset(places), size_along(dimension, arguments)))
    taken = {place for size in sizes for place in size.places}
    equal: dict[int, set[tuple[str, int]]] = {}
    for name, value in call.arguments.items():
        is_tensor = isinstance(value[0] if isinstance(value, tuple) and value else value, Tensor)
        for dim, each in enumerate(dims[name] if is_tensor or name in _SIZES else ()):
            if each > 1 and (name, dim) not in taken:
                equal.setdefault(each, set()).add((name, dim))
    others = [Size(frozenset(equal[value]), value) for value in sorted(equal, reverse=True)]
    return [*dict.fromkeys(sizes), *others]


def _sizes_of_one(call: RecordedCall) -> list[Size]:
    """Lists the independent dimensions of size 1, such as the one row of a decoding step.

    Any tensor that has the size may be meant to grow with it. Where one is really broadcast, a
    larger call is valid all the same.
    """
    arguments, splitter = meta_arguments(call), spec_of(call.name).splits
    if splitter is None or not all(all(tensor.shape) for tensor in call.tensors):
        return []
    dims = {name: _dims_of(name, value) for name, value in call.arguments.items()}
    sizes = []
    for split in splitter({name: each for name, each in arguments.items() if name != "out"}):
        for dimension in split.dimensions:
            given = {str(n): dim for n, dim in dimension.items() if dims.get(str(n))}
            places = {(n, d % len(dims[n])) for n, d in given.items() if _has(dims[n], d)}
            if places and all(dims[name][dim] == 1 for name, dim in places):
                sizes.append(Size(frozenset(places), 1))
    return [*dict.fromkeys(sizes)]


def _has(shape: tuple[int, ...], dim: int) -> bool:
    return -len(shape) <= dim < len(shape)


def _name_of(size: Size, call: RecordedCall) -> str:
    names = [n for n, value in call.arguments.items() if isinstance(value, Tensor) and n != "out"]
    if spec_of(call.name).terms is terms.inner_size:
        rank = len(_dims_of(names[-2], call.arguments[names[-2]]))
        if (names[-2], rank - 1) in size.places:
            return "the inner size"
        if (names[-2], rank - 2) in size.places:
            return _ROWS
    name, dim = min(size.places, key=lambda place: (place[0] not in names, place))
    return f"size {dim} of `{name}`"


def resized(call: RecordedCall, size: Size, value: int) -> RecordedCall:
    def changed(name: str, argument: Any) -> Any:
        dims = {dim for each, dim in size.places if each == name}
        if not dims:
            return argument
        if isinstance(argument, Tensor):
            shape = tuple(value if dim in dims else old for dim, old in enumerate(argument.shape))
            return replace(argument, shape=shape, strides=_restrided(argument, shape))
        if not isinstance(argument, tuple):
            return value if type(argument) is int else argument
        if isinstance(argument[0], Tensor):
            return tuple(changed(name, item) for item in argument)
        return tuple(value if dim in dims else old for dim, old in enumerate(argument))

    return replace(call, arguments={n: changed(n, each) for n, each in call.arguments.items()})


def _restrided(tensor: Tensor, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Keeps its dimensions in the same order, expanded ones expanded, and a gap for each gap."""
    if tensor.strides is None:
        return None
    strides = [0] * len(shape)
    old_extent = new_extent = 1
    for stride, dim in sorted(
        (stride, -dim) for dim, stride in enumerate(tensor.strides) if stride
    ):
        strides[-dim] = new_extent * (2 if stride > old_extent else 1)
        old_extent, new_extent = stride * tensor.shape[-dim], strides[-dim] * shape[-dim]
    return tuple(strides)
