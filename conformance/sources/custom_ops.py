"""Draws the arguments of a vendor's op from its schema and from their declared shapes."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from conformance.devices.torch_private import Parameter
from conformance.errors import unknown
from conformance.inputs import random_tensor

Arguments = dict[str, Any]  # By name, in the order of the schema.
BATCH = "..."

_DIMENSION = re.compile(r"(\d*)([A-Za-z_]\w*)?")  # As "n", "3" or "2n".
# For a parameter that is not declared, besides its default. With 0.5, an ignored `eps` shows.
_VALUES_BY_TYPE: dict[str, list[Any]] = {"bool": [False, True], "float": [0.5], "number": [0.5]}
_MOST_ELEMENTS = 2**20


class Sizes(NamedTuple):
    batch: tuple[int, ...]  # What "..." stands for.
    named: Mapping[str, int]


class Shape:
    """Parses a declared shape, such as "... n"."""

    def __init__(self, text: str) -> None:
        self._dimensions = text.split()
        for each in self._dimensions:
            if each != BATCH and not _DIMENSION.fullmatch(each):
                raise ValueError(
                    f'bad dimension {each!r} in {text!r}. Write "n", "2n", "3" or "..."'
                )

    @property
    def names(self) -> list[str]:
        names = (each.lstrip("0123456789") for each in self._dimensions)
        return list(filter(None, names))

    def at(self, sizes: Sizes) -> tuple[int, ...]:
        shape: list[int] = []
        for each in self._dimensions:
            if match := _DIMENSION.fullmatch(each):
                shape.append(int(match[1] or 1) * (sizes.named[match[2]] if match[2] else 1))
            else:
                shape += sizes.batch
        return tuple(shape)


# Makes an argument of which a shape does not say enough, given the named sizes and the dtype.
Maker = Callable[[Mapping[str, Any], torch.dtype], Any]


class Signature:
    """Holds the choices for each of an op's parameters. The first is that of the usual call."""

    def __init__(self, parameters: list[Parameter], declared: Mapping[str, Any]) -> None:
        self.parameters = parameters
        names = [parameter.name for parameter in parameters]
        if strange := [name for name in declared if name not in names]:
            raise ValueError(str(unknown("parameter", strange[0], names)))
        self._choices = {each.name: _choices(each, declared) for each in parameters}
        self._shapes = [c for each in self._choices.values() for c in each if isinstance(c, Shape)]
        if not self._shapes:
            raise ValueError('declare the shape of a tensor, as in {"x": "... n"}')

    @property
    def dimensions(self) -> list[str]:
        """Lists the names in its shapes. "..." is one of them."""
        return list(dict.fromkeys(name for shape in self._shapes for name in shape.names))

    def fits(self, sizes: Sizes) -> bool:
        return all(math.prod(shape.at(sizes)) <= _MOST_ELEMENTS for shape in self._shapes)

    def variants(self) -> Iterator[dict[str, Any]]:
        """Yields the usual choices, and then each other choice of one parameter."""
        yield {}
        for name, choices in self._choices.items():
            yield from ({name: choice} for choice in choices[1:])

    def draw(
        self,
        sizes: Sizes,
        dtype: torch.dtype,
        variant: Mapping[str, Any] | None = None,
        span: tuple[float, float] = (-2, 2),
    ) -> Arguments:
        """`span` is the range of the first tensor's values."""
        arguments: Arguments = {}
        for name, choices in self._choices.items():
            choice = (variant or {}).get(name, choices[0])
            if isinstance(choice, Shape):
                is_first = not any(map(torch.is_tensor, arguments.values()))
                choice = random_tensor(choice.at(sizes), dtype, *(span if is_first else (-2, 2)))
            elif callable(choice):
                choice = choice({BATCH: sizes.batch, **sizes.named}, dtype)
            arguments[name] = choice
        return arguments


def _choices(parameter: Parameter, declared: Mapping[str, Any]) -> list[Any]:
    name, is_optional = parameter.name, parameter.type.startswith("Optional[")
    kind = parameter.type.removeprefix("Optional[").removesuffix("]" if is_optional else "")
    if name not in declared:
        choices = [*parameter.defaults, *_VALUES_BY_TYPE.get(kind, [])]
        choices += [None] if is_optional else []
        if not choices:
            raise ValueError(f"`{name}` has no default. Declare its shape, or list its values")
        return [each for at, each in enumerate(choices) if each not in choices[:at]]
    given = declared[name]
    choices = list(given) if isinstance(given, list) else [given]
    if not choices:
        raise ValueError(f"`{name}` has an empty list of values")
    if kind == "Tensor":
        choices = [Shape(each) if isinstance(each, str) else each for each in choices]
        choices += [None] if is_optional and not isinstance(given, list) else []
    return choices
