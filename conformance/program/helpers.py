"""Programs call these functions. Repro scripts hold their source, so they need only torch."""

import ctypes
import dataclasses
import functools
import importlib
import math
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map


class Mismatch(AssertionError):
    """The device differs from PyTorch. `kind` says in what."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


def same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Tells whether two CPU tensors are the same, but for the payloads of NaNs."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if not first.is_contiguous() and first.stride() == second.stride():
        # In the order of their memory, they need no copy.
        order = sorted(range(first.ndim), key=first.stride().__getitem__, reverse=True)
        first, second = first.permute(order), second.permute(order)
    first, second = dense_copy(first), dense_copy(second)
    return same_bytes(first, second) or not differences(first, second).any()


def same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compares dense tensors quickly, with no call that a backend's modes could break."""
    if not (first.is_cpu and second.is_cpu and first.data_ptr() and second.data_ptr()):
        return torch.equal(as_integers(first), as_integers(second))
    ours, theirs, size = first.data_ptr(), second.data_ptr(), first.nbytes
    for start in range(0, size, 2**16):  # Pieces of this size stay in the cache.
        length = min(size - start, 2**16)
        if ctypes.string_at(ours + start, length) != ctypes.string_at(theirs + start, length):
            return False
    return True


def dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Makes it contiguous, with no lazy bit. PyTorch can transpose float4 only as bytes."""
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    if tensor.dtype == getattr(torch, "float4_e2m1fn_x2", None):
        return tensor.view(torch.uint8).contiguous().view(tensor.dtype)
    return tensor.resolve_conj().resolve_neg().contiguous()


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """Views the bits of each number, whatever the strides."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(
        {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[real.itemsize]
    )


def differences(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Masks the numbers that have other bits, and are not both NaN."""
    if first.is_complex():
        return differences(torch.view_as_real(first), torch.view_as_real(second)).any(-1)
    if first.dtype == torch.bool:
        return (as_integers(first) != 0) != (as_integers(second) != 0)
    if first.dtype == getattr(torch, "float4_e2m1fn_x2", None):  # It has no NaN, and no casts.
        return as_integers(first) != as_integers(second)
    are_nan = first.float().isnan() & second.float().isnan()
    return (as_integers(first) != as_integers(second)) & ~are_nan


def leaves_of(value: Any) -> list[Any]:
    """Lists what a result holds, in any pytree, dataclass or module. Dicts go in order of keys."""
    if value is None or isinstance(value, (torch.Tensor, int, float, complex, str, torch.dtype)):
        return [value]
    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    if isinstance(value, Mapping):
        items = [value[key] for key in sorted(value, key=repr)]
    elif isinstance(value, list | tuple):
        items = list(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = [getattr(value, field.name) for field in dataclasses.fields(value)]
    else:
        items = tree_leaves(value)
        if len(items) == 1 and items[0] is value:
            return items
    return [leaf for item in items for leaf in leaves_of(item)]


def results_in(*values: Any) -> list[torch.Tensor]:
    """Lists the tensors that a call returned. A number becomes a CPU tensor."""
    found = []
    for value in values:
        for leaf in leaves_of(value):
            if isinstance(leaf, torch.Tensor):
                # Autograd may give a tensor of zeros that has no memory, which cannot be read.
                found.append(leaf.clone() if leaf._is_zerotensor() else leaf)
            elif isinstance(leaf, int | float | complex):
                dtype = {float: torch.float64, complex: torch.complex128}.get(type(leaf))
                found.append(torch.tensor(leaf, dtype=dtype, device="cpu"))
    return found


def same_results(first: Any, second: Any) -> bool:
    pairs = zip(results_in(first), results_in(second), strict=True)
    return all(same_values(one.cpu(), other.cpu()) for one, other in pairs)


def are_identical(first: Any, second: Any) -> bool:
    return list(map(id, results_in(first))) == list(map(id, results_in(second)))


def then_zeroed(function: Any, first: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Makes the call, and then overwrites its first tensor, which must have been read by then."""
    result = function(first, *args, **kwargs)
    first.zero_()
    return result


def gradients(function: Any, inputs: list[torch.Tensor], upstream: list[Any]) -> Any:
    """Finds each input's gradient, given that of each result, or None for one that has none."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return gradients_of_results(function(*leaves), leaves, upstream)


def gradients_of_results(results: Any, leaves: list[torch.Tensor], upstream: list[Any]) -> Any:
    """Finds each leaf's gradient, given that of each result, or None for one that has none."""
    pairs = zip(results_in(results), upstream, strict=True)
    outputs, given = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
    return torch.autograd.grad(outputs, leaves, given, materialize_grads=True)


def home_of(tensor: torch.Tensor) -> str:
    """A backend with one card may leave out its index. One case fails for that, and not all."""
    where = tensor.device
    return "cpu" if where.type == "cpu" else f"{where.type}:{where.index or 0}"


def assert_equal(kind: str, what: str, actual: object, expected: object) -> None:
    __tracebackhide__ = True
    if actual != expected:
        raise Mismatch(kind, f"{what} is {actual}, expected {expected}")


def assert_on(result: Any, card: str) -> None:
    tensors = [leaf for leaf in leaves_of(result) if isinstance(leaf, torch.Tensor)]
    for at, tensor in enumerate(tensors):
        what = f"the device of tensor {at} of the result" if len(tensors) > 1 else "the device"
        assert_equal("placement", what, home_of(tensor), card)


def assert_types(result: Any, *expected: tuple[torch.dtype, tuple[int, ...]]) -> None:
    """`result` holds tensors of these dtypes and shapes."""
    tensors = results_in(result)
    assert_equal("shape", "the number of results", len(tensors), len(expected))
    for tensor, (dtype, shape) in zip(tensors, expected, strict=True):
        assert_equal("dtype", "the dtype", tensor.dtype, dtype)
        assert_equal("shape", "the shape", tuple(tensor.shape), shape)


def assert_same(actual: torch.Tensor, expected: torch.Tensor, on: str | None = None) -> None:
    """`actual` has the dtype, shape and values of the CPU tensor, and lives `on` that card."""
    __tracebackhide__ = True
    if on is not None:
        assert_equal("placement", "the device", home_of(actual), on)
    assert_equal("dtype", "the dtype", actual.dtype, expected.dtype)
    assert_equal("shape", "the shape", tuple(actual.shape), tuple(expected.shape))
    found = actual.detach().cpu()
    assert_equal("dtype", "the dtype of its copy on the CPU", found.dtype, expected.dtype)
    assert_equal("shape", "the shape of its copy on the CPU", found.shape, expected.shape)
    if not same_values(found, expected):
        pairs = enumerate(zip(found.flatten().tolist(), expected.flatten().tolist(), strict=True))
        at, (new, wanted) = next((at, pair) for at, pair in pairs if repr(pair[0]) != repr(pair[1]))
        detail = f"element {at} is {new}, expected {wanted}\nactual: {found}\nexpected: {expected}"
        raise Mismatch("value", detail)


def assert_shape_kept(name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
    assert_equal("input changed", f"the shape of `{name}`", tuple(tensor.shape), shape)


def assert_untouched(
    name: str, buffer: torch.Tensor, before: torch.Tensor, view: Any = None, written: bool = False
) -> None:
    """The buffer that holds `name` at `view` is as it was, but for the view if that is written."""
    after = buffer.to("cpu", copy=written)
    if after.dtype != before.dtype:  # Some devices narrow what they are given.
        before = before.to(after.dtype)
    if written:
        once = tuple(slice(None if stride else 1) for stride in view[1])  # Of an expanded view.
        after.as_strided(*view)[once].copy_(before.as_strided(*view)[once])
    if same_values(after, before):
        return
    now, then = (t.as_strided(*view) if view else t for t in (after, before))
    if not same_values(now, then):
        raise Mismatch("input changed", f"`{name}` was {then} and is now {now}")
    changed = differences(after, before).nonzero().flatten()[:10].tolist()
    detail = f"elements {changed} of the buffer changed, which are not part of `{name}`"
    raise Mismatch("write out of bounds", detail)


def changed_by_a_write(target: str, tensors: dict[str, torch.Tensor]) -> list[str]:
    """Names the tensors that change with `target`. Some devices have no storage to compare."""
    with torch.inference_mode() if tensors[target].is_inference() else torch.no_grad():
        before = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        tensors[target].copy_((before[target] == 0).to(before[target].dtype))
        changed = [name for name, t in tensors.items() if not same_values(t.cpu(), before[name])]
        tensors[target].copy_(before[target])
    return [name for name in changed if name != target]


def assert_aliasing(tensors: dict[str, torch.Tensor], expected: dict[str, list[str]]) -> None:
    """A write to each tensor that `expected` names changes those that it lists, and no others."""
    for target, aliases in expected.items():
        changed = changed_by_a_write(target, tensors)
        for name in sorted(set(changed) ^ set(aliases)):
            fact = "changes" if name in changed else "does not change"
            rule = "must not share" if name in changed else "must share"
            detail = f"a write to {target} {fact} {name}, though the two {rule} memory"
            raise Mismatch("aliasing", detail)


@contextmanager
def rejected(what: str, *, is_too_large: bool = False) -> Iterator[None]:
    """The block must raise. The error's type and wording are free.

    To run out of memory counts only if the result `is_too_large` for any device.
    """
    __tracebackhide__ = True
    try:
        yield
    except Exception as error:
        if not (is_rejection(error) or (is_too_large and is_out_of_memory(error))):
            raise
        return
    raise Mismatch("missing error", f"{what} was accepted, expected an error")


def is_rejection(error: BaseException) -> bool:
    """Tells whether an error is a verdict on the call. A misspelt name or a full card is none."""
    return not (isinstance(error, NameError | ImportError) or is_out_of_memory(error))


def is_out_of_memory(error: BaseException) -> bool:
    """Only some backends raise torch's own class for it."""
    words = r"out of memory|can't allocate memory|_ALLOC_FAILED|OUT_OF_(DEVICE|HOST)_MEMORY"
    words += r"|RESOURCE_EXHAUSTED|Invalid buffer size|failed to allocate"
    is_in_words = isinstance(error, RuntimeError) and re.search(words, str(error), re.IGNORECASE)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(is_in_words)


def unchanged(tensor: torch.Tensor) -> torch.Tensor:
    """Stands for the call of a program that only copies a tensor to the device and back."""
    return tensor


def place_far(
    storage: torch.Tensor, card: str, skipped: int, parts: int, step: int
) -> torch.Tensor:
    """Makes a huge buffer, and copies each part of a storage into it, `step` elements apart."""
    length = len(storage) // parts
    buffer = torch.empty(skipped + step * (parts - 1) + length, dtype=storage.dtype, device=card)
    for at, part in enumerate(storage.split(length)):
        buffer.narrow(0, skipped + at * step, length).copy_(part)
    return buffer


def fetch_far(
    buffer: torch.Tensor, count: int, skipped: int, parts: int, step: int
) -> torch.Tensor:
    """Brings back the `count` elements that `place_far` has copied."""
    starts = (skipped + at * step for at in range(parts))
    return torch.cat([buffer.narrow(0, start, count // parts).cpu() for start in starts])


def repeated(tensor: torch.Tensor, dim: int, *counts: int) -> torch.Tensor:
    """Repeats a tensor along a dimension, by each count in turn, which is quicker than at once."""
    for count in counts:
        tensor = tensor.repeat([count if each == dim else 1 for each in range(tensor.ndim)])
    return tensor


def first_and_oddest(
    results: list[torch.Tensor], dims: tuple[int, ...], length: int, period: int
) -> tuple[list[torch.Tensor], int]:
    """Cuts results that should repeat down to their first period, and the one least like that.

    It also gives the row at which the latter starts.
    """
    pairs = list(zip(results, dims, strict=True))
    furthest, start = 0.0, 0
    for result, dim in pairs:
        assert_equal("shape", f"the length of dimension {dim}", result.shape[dim], length)
        bits = as_integers(result.resolve_conj().resolve_neg())
        if not torch.equal(*(bits.narrow(dim, start, length - period) for start in (0, period))):
            periods = result.unflatten(dim, (-1, period)).movedim(dim, 0)
            pieces = periods.split(2**14)  # All their distances at once could fill the memory.
            for at, piece in enumerate(pieces):
                if at == 0 or not same_values(piece, pieces[at - 1]):
                    distance, place = distances_from(periods[0], piece).max(0)
                    if distance > furthest:
                        furthest, start = float(distance), (at * 2**14 + int(place)) * period
    both = [torch.cat([t.narrow(dim, at, period) for at in (0, start)], dim) for t, dim in pairs]
    return both, start


def distances_from(first: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Gives the largest relative difference of each of the others. Other bits count a little."""
    wide = torch.complex128 if first.is_complex() else torch.float64
    sizes = first.to(wide).abs().nan_to_num(0, 0)
    errors = (others.to(wide) - first.to(wide)).abs() / (sizes + sizes.mean() + 1e-300)
    errors = (errors.nan_to_num(math.inf) + 1e-300).where(differences(others, first), 0)
    return errors.flatten(1).amax(1)


def dirty_freed_memory(card: str, poisoned: list[tuple[int, torch.dtype, Any]]) -> None:
    """Frees a block of each length, dtype and value, for the allocator to hand out next."""
    blocks = [torch.full((n,), value, dtype=dtype, device="cpu") for n, dtype, value in poisoned]
    blocks += [block.to(card, copy=True) for block in blocks]
    blocks.clear()


def transformed(
    transforms: tuple[str, ...], position: int, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Makes a call inside `torch.vmap`, `torch.func.vjp` or both, which follow one argument."""
    if not transforms:
        return function(*args, **kwargs)

    def call(tensor: torch.Tensor) -> Any:
        given = (*args[:position], tensor, *args[position + 1 :])
        return transformed(transforms[1:], position, function, *given, **kwargs)

    if transforms[0] == "grad":
        return torch.func.vjp(call, args[position])[0]
    twice = args[position].expand(2, *args[position].shape)
    return tree_map(lambda result: result[1], torch.vmap(call)(twice))


def call_in(mode: Any, function: Any) -> Any:
    with mode:
        return function()


def autocast_on(card: str, dtype: torch.dtype) -> Any:
    return torch.autocast(torch.device(card).type, dtype)


def rebuild_module(kind: type, state: dict[str, Any]) -> Any:
    """Makes a module with these attributes, parameters and children, as unpickling does."""
    module: Any = object.__new__(kind)
    torch.nn.Module.__init__(module)
    module.__setstate__({**vars(module), **state})
    return module


@functools.cache
def side_stream(module: Any, card: str) -> Any:
    """Keeps one for each card, since libraries such as cuBLAS keep a workspace for each stream."""
    return module.Stream()


def flush_subnormals(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    def flush(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.where(~(tensor.abs() < torch.finfo(tensor.dtype).tiny), 0)

    return [flush(tensor) if tensor.is_floating_point() else tensor for tensor in tensors]


@contextmanager
def deterministic_mode() -> Iterator[None]:
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def refuses_determinism(error: Exception) -> bool:
    """PyTorch lets any op refuse deterministic mode. cuBLAS has words of its own for that."""
    words = "does not have a deterministic implementation", "CUBLAS_WORKSPACE_CONFIG"
    return any(phrase in str(error) for phrase in words)


def assert_within(
    what: str,
    actual: torch.Tensor,
    low: torch.Tensor,
    high: torch.Tensor | None = None,
    or_nan: torch.Tensor | None = None,
    others: Any = (),
    beside_non_finite: torch.Tensor | None = None,
) -> None:
    """Each number of `actual` is within its bounds. A range that starts at NaN holds NaN alone.

    `others` holds further ranges, as three tensors: of their positions, starts and ends. A part of
    a complex number that `beside_non_finite` marks is free if the other part is not finite.
    """
    high = low if high is None else high
    print(f"{what}: {actual}")
    actual = actual.resolve_conj().resolve_neg().contiguous()
    actual = torch.view_as_real(actual) if actual.is_complex() else actual
    actual = actual.view(torch.uint8) if actual.dtype == torch.bool else actual
    values = actual.flatten().tolist()
    ranges = [[ends] for ends in zip(low.tolist(), high.tolist(), strict=True)]
    for at, least, most in zip(*(each.tolist() for each in others), strict=True):
        ranges[at].append((least, most))

    def holds(value: float, least: float, most: float) -> bool:
        if math.isnan(value):
            return math.isnan(least)
        signs = math.copysign(1, least), math.copysign(1, most)
        return least <= value <= most and math.copysign(1, value) in signs

    wrong = []
    for at, (value, right) in enumerate(zip(values, ranges, strict=True)):
        if or_nan is not None and or_nan[at]:
            right.append((math.nan, math.nan))
        is_free = beside_non_finite is not None and beside_non_finite[at]
        if is_free and not math.isfinite(values[at ^ 1]):
            continue
        if not any(holds(value, *ends) for ends in right):
            texts = dict.fromkeys(str(a) if repr(a) == repr(b) else f"{a} to {b}" for a, b in right)
            wrong.append(f"{what}[{at}] is {value}, expected {' or '.join(list(texts)[:5])}")
    if wrong:
        raise Mismatch("value", "\n".join([f"{len(wrong)} of {len(low)} are wrong", *wrong[:10]]))


def assert_mostly_within(
    complaint: str,
    actual: torch.Tensor,
    positions: torch.Tensor | slice,
    low: torch.Tensor,
    high: torch.Tensor,
    most_outside: int,
) -> None:
    """Rounding takes an element outside these narrower bounds less often than not."""
    sample = actual.flatten().double()[positions]
    outside = int(((sample < low) | (sample > high)).sum())
    if outside > most_outside:
        detail = f"{outside} of {len(sample)} sampled elements are {complaint}"
        raise Mismatch("value", f"{detail}. Rounding explains at most {most_outside}")


def made_up(
    count: int, dtype: torch.dtype, low: float, high: float, *, seed: int, fill: float | None = None
) -> torch.Tensor:
    """Draws numbers from `low` to `high`. If there is a `fill`, a quarter of them are that."""
    generator = torch.Generator().manual_seed(seed)
    if dtype == getattr(torch, "float4_e2m1fn_x2", None):  # Any byte is a valid pair.
        return torch.randint(256, (count,), generator=generator).byte().view(dtype)
    if dtype.is_floating_point or dtype.is_complex:
        drawn = torch.complex128 if dtype.is_complex else dtype if dtype.itemsize > 2 else None
        values = torch.empty(count, dtype=drawn or torch.float32)
        values.uniform_(low, high, generator=generator)
    else:
        values = torch.randint(int(low), int(high) + 1, (count,), generator=generator)
    if fill is not None:
        values.masked_fill_(torch.rand(count, generator=generator) < 0.25, fill)
    return values.to(dtype)


def made_up_signs(count: int, dtype: torch.dtype, share: float, *, seed: int) -> torch.Tensor:
    """Draws -1 or 1 for this share of the numbers. The others are 0."""
    drawn = torch.empty(count).uniform_(-1, 1, generator=torch.Generator().manual_seed(seed))
    return (drawn.sign() * (drawn.abs() <= share)).to(dtype)


def made_up_offsets(count: int, total: int, step: int, *, seed: int) -> torch.Tensor:
    """Draws where each of some groups ends: at a multiple of `step`, and the last at `total`."""
    generator = torch.Generator().manual_seed(seed)
    ends = torch.randint(total // step + 1, (count,), generator=generator).sort().values * step
    ends[-1:] = total
    return ends.int()


def saved_input(path: str, name: str) -> torch.Tensor:
    if not Path(path).exists():
        cannot_run(f"the inputs were saved in {path}, which is not there")
    tensor: torch.Tensor = torch.load(path, weights_only=True)[name]
    return tensor


def result_at(result: Any, position: int) -> torch.Tensor:
    """Picks one of the results of an ATen op. Those that are None count too."""
    return results_in(leaves_of(result)[position])[0]


def elements_at(tensor: torch.Tensor, indices: list[list[int]]) -> torch.Tensor:
    """Reads elements by their indices along each dimension. A complex number's parts are one."""
    tensor = tensor.cpu().resolve_conj()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor)[tuple(indices)]


def assert_points_to(
    values: torch.Tensor,
    indices: torch.Tensor,
    source: torch.Tensor,
    dim: int,
    merged: int,
    are_distinct: bool,
) -> None:
    """Each index leads to its value in `source`, whose last `merged` dimensions count as one."""
    found, values = pointed_to(indices, source, dim, merged).flatten(), values.cpu().flatten()
    if not ((found == values) | (found.isnan() & values.isnan())).all():
        raise Mismatch("value", "an index does not lead to the value that it was returned with")
    if are_distinct:
        assert_distinct(indices, dim)


def pointed_to(indices: torch.Tensor, source: torch.Tensor, dim: int, merged: int) -> torch.Tensor:
    indices, source = indices.cpu().flatten(-merged), source.cpu().flatten(-merged)
    demand((indices >= 0) & (indices < source.shape[dim]), "an index is out of range")
    return source.gather(dim, indices if indices.ndim == source.ndim else indices.unsqueeze(dim))


def assert_distinct(indices: torch.Tensor, dim: int) -> None:
    demand(indices.cpu().sort(dim).values.diff(dim=dim) != 0, "an index is returned twice")


def assert_in_windows(indices: torch.Tensor, name: str, arguments: dict[str, Any]) -> None:
    """Each index of a pooling op lies in its own window, whose ends the CPU finds on a ramp."""
    pool, dims = getattr(torch.ops.aten, name), 3 if "3d" in name else 2
    options = {n: v.cpu().float() if torch.is_tensor(v) else v for n, v in arguments.items()}
    shape = options.pop("self").shape
    sizes, steps = shape[-dims:], torch.tensor(options.get("dilation", 1)).expand(dims)
    for axis, places in enumerate(torch.unravel_index(indices.cpu(), sizes)):
        ramp = torch.arange(float(sizes[axis])).view(-1, *[1] * (dims - 1 - axis))
        ramp = ramp.expand(shape if "random_samples" in options else (1, *sizes)).contiguous()
        first, last = -pool(-ramp, **options)[0], pool(ramp, **options)[0]
        is_inside = (first <= places) & (places <= last) & ((places - first) % steps[axis] == 0)
        demand(is_inside, "an index lies outside its window")


def demand(holds: Any, complaint: str) -> None:
    """`holds` is a truth, or a tensor of them."""
    if not torch.as_tensor(holds).all():
        raise Mismatch("value", complaint)


def assert_obeys(rule: Any, results: list[Any], arguments: dict[str, Any]) -> None:
    """The results of a call, which are not unique, obey the rule of its op."""
    given = {n: v.detach().cpu() if torch.is_tensor(v) else v for n, v in arguments.items()}
    try:
        rule([each if each is None else each.detach().cpu() for each in results], given)
    except (RuntimeError, IndexError, ValueError) as error:  # As for a pivot that is out of range.
        if is_out_of_memory(error):
            raise
        raise Mismatch("value", "the results do not fit together, or with the input") from error


def unpack(packed: str, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    import base64
    import zlib

    data = bytearray(zlib.decompress(base64.b64decode(packed)))
    return torch.frombuffer(data, dtype=torch.uint8).clone().view(dtype).reshape(shape)


def cannot_run(remedy: str) -> NoReturn:
    print(f"NOT RUN: {remedy}")
    sys.exit(2)


def require_op(namespace: str, name: str, *files: str) -> None:
    """Unless the op is registered already, load these files, which registered it at first."""
    if not hasattr(getattr(torch.ops, namespace), name):
        for file in map(Path, files):
            if file.suffix == ".py" and file.exists():
                module = file.parent if file.stem == "__init__" else file
                sys.path.insert(0, str(module.parent))
                importlib.import_module(module.stem)
            elif file.exists():
                torch.ops.load_library(str(file))
    if not hasattr(getattr(torch.ops, namespace), name):
        cannot_run(f"import whatever registers torch.ops.{namespace}.{name}")
