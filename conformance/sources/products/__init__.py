"""Makes the call of a `Product`. It shrinks by being drawn again, so its scales always fit."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from conformance.devices import torch_private
from conformance.ops.table import spec_of
from conformance.oracles.call import Attempt, Budget, Call, Diagnosis, Outcome, Stage
from conformance.oracles.quantized import QuantizedOracle, answers_of, packing
from conformance.oracles.quantized.answers import Backend
from conformance.oracles.quantized.products import recipe_names
from conformance.program.building import ProgramBuilder
from conformance.program.data import RESULT, Node, Program, Ref, differentiated, given_layouts
from conformance.sources.products.arguments import Arguments, Product, offset
from conformance.torchapi.dtypes import name_of

_PACKED = Ref("packed")
_TILE = 128
_MOST_LISTED = 16  # Of the sizes of groups, in a diagnosis.
_SIZE_NAMES = {
    "rows": "the number of rows",
    "inner": "the inner size",
    "columns": "the number of columns",
}
_VALUES = {
    "random": "the values are not small whole numbers",
    "positive": "all values are positive",
    "extreme": "the values span the dtype's range",
    "nan": "a value is NaN",
}


@dataclass(frozen=True, eq=False, kw_only=True)
class ProductCall(Call):
    budget = Budget(attempts=200, seconds=10, rounds=2)

    product: Product
    backend: Backend
    recipes: frozenset[str]

    @cached_property
    def dtypes(self) -> frozenset[str]:
        """A device may lack a recipe or a result's dtype, just as it may lack a factor's."""
        held = [values.dtype for values in self.program.values.values()]
        return self.recipes.union(map(name_of, filter(None, [*held, self.product.out_dtype])))

    def simplest(self) -> Call:
        """Makes one of whole tiles, so that to refuse only ragged sizes counts as a failure."""
        sizes: dict[str, Any] = dict.fromkeys(_SIZE_NAMES, _TILE)
        groups = (_TILE, _TILE) if self.product.groups else ()
        return self._like(replace(self.product, **sizes, groups=groups, spare=0, values="exact"))

    def stages(self) -> list[Stage]:
        changes = [_plainer, _with_smaller_groups, *(partial(_shorter, n) for n in _SIZE_NAMES)]
        return [partial(self._changed, change) for change in changes]

    def diagnose(self, smallest: "ProductCall", attempt: Attempt) -> Diagnosis:
        product = smallest.product

        def passes(other: Product) -> bool:
            return attempt(self._like(other)) is Outcome.PASSES

        needs = [words for words, other in _traits(product) if passes(other)]
        shape = " x ".join(map(str, product.sizes.values()))
        text = f"it fails for rows x inner x columns = {shape}"
        if product.groups and product.cut != "batch":
            text += f", with {_groups_in_words(product)} along `{product.cut}`"
        for name, words in _SIZE_NAMES.items():
            size = product.sizes[name] - product.steps[name]
            if size > 0 and not _is_cut(product, name):
                shorter = _resized(product, name, size)
                if shorter.sizes[name] == size and passes(shorter):
                    text += f", and passes if {words} is {size}"
        return Diagnosis(f"only when {' and '.join(needs)}; {text}" if needs else text)

    def _changed(self, change: Any, call: "ProductCall") -> Iterable[Call]:
        return map(self._like, change(call.product))

    def _like(self, product: Product) -> Call:
        return product_call(product, self.backend)


class _Unvaried(ProductCall):
    """It is made only once."""

    is_varied = False


def _groups_in_words(product: Product) -> str:
    sizes = product.group_sizes
    if len(sizes) > _MOST_LISTED:
        return f"{len(sizes)} groups of up to {max(sizes)}"
    return f"groups of {sizes}"


def _traits(product: Product) -> Iterator[tuple[str, Product]]:
    """Takes each trait away in turn, and says in words what that trait is."""
    for option in product.options:
        others = tuple(each for each in product.options if each != option)
        yield f"`{option}` is given", replace(product, options=others)
    if product.layout != "usual":
        yield f"the factors are {product.layout}", replace(product, layout="usual")
    if product.values != "exact":
        yield _VALUES[product.values], replace(product, values="exact")
    if product.is_offset:
        yield "the tensors have storage offsets", replace(product, is_offset=False)
    left, right = product.magnitudes
    if left != "usual":
        yield f"the left scales are {left}", replace(product, magnitudes=("usual", right))
    if right != "usual":
        yield f"the right scales are {right}", replace(product, magnitudes=(left, "usual"))
    if product.spare:
        yield "a part lies after the last group", replace(product, spare=0)
    if 0 in product.groups:
        yield "a group is empty", replace(product, groups=tuple(n or 1 for n in product.groups))


def _plainer(product: Product) -> Iterator[Product]:
    return (other for _, other in _traits(product))


def _with_smaller_groups(product: Product) -> Iterator[Product]:
    groups, half = product.groups, len(product.groups) // 2
    fewer = [groups[:half], groups[half:], *(groups[:at] + groups[at + 1 :] for at in range(8))]
    fewer += [groups[: -(half >> shift)] for shift in range(1, half.bit_length())]
    smaller = [tuple(min(size, 1) for size in groups)]
    smaller += [tuple(size - (size >> shift) for size in groups) for shift in range(1, 5)]
    for other in dict.fromkeys([*fewer, *smaller]):
        if any(other) and other != groups:
            yield replace(product, groups=other)


def _is_cut(product: Product, name: str) -> bool:
    return bool(product.groups) and product.cut == name


def _resized(product: Product, name: str, size: Any) -> Product:
    return replace(product, **{name: size})


def _shorter(name: str, product: Product) -> Iterator[Product]:
    step, size = product.steps[name], product.sizes[name]
    count = 0 if _is_cut(product, name) else size // step
    cuts = (count - (count >> shift) for shift in range(1, count.bit_length()))
    for shorter in dict.fromkeys([1, *cuts]) if count > 1 else ():
        other = _resized(product, name, shorter * step)
        if other.sizes[name] < size:
            yield other


def product_call(product: Product, backend: Backend) -> ProductCall:
    name, drawing, builder = product.op, Arguments(product), ProgramBuilder()
    if name in packing.PACKERS and backend.name == "cpu":  # It has a pair of ops of its own.
        name = f"{name}_for_cpu"
    function, op = getattr(torch, name), getattr(torch.ops.aten, name).default
    given, nodes = drawing.by_name(), []
    (answer,) = answers_of(op, given, backend)
    recipes = frozenset(recipe_names(dict.fromkeys(torch_private.required_names(op)) | given))
    if packer := packing.PACKERS.get(name):
        given["mat2"] = packing.packer_input(given["mat2"], packer, backend.name)
    if product.is_offset:
        given = {n: offset(each) for n, each in given.items()}
    if packer:
        weights = builder.argument("weights", given.pop("mat2"))
        nodes.append(Node(getattr(torch, packer), (weights, product.tiles), name=_PACKED.name))
    named = {n: builder.argument("mat1" if n == "self" else n, each) for n, each in given.items()}
    named.setdefault("mat2", _PACKED)
    required = torch_private.required_names(op)
    args = tuple(named.pop(each) for each in required if required[each])
    program = Program(builder.inputs, (*nodes, Node(function, args, named, RESULT)))
    if product.gradients:
        drawn = drawing.upstream(answer.shape)
        upstream = builder.argument("grad", offset(drawn) if product.is_offset else drawn)
        program = differentiated(program, ["mat1", "mat2"], [upstream])
    program = program.with_inputs(given_layouts(program))
    # What lies past the last group is uninitialised, so two runs need not agree.
    kind = ProductCall if product.is_varied and not product.spare else _Unvaried
    known = product.op, function, spec_of(name), program, QuantizedOracle(op, backend)
    return kind(*known, product=product, backend=backend, recipes=recipes)
