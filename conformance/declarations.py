"""What a vendor says about a device, as data: what it lacks, and how it knowingly differs."""

from typing import Annotated, Literal

import msgspec

Reason = Annotated[str, msgspec.Meta(pattern=r"\S")]

# `conformance.oracles.deviations` states what each one means, and holds the device to it.
DeviationName = Literal[
    "float64-cast-gives-float32",
    "narrows-64-bit-types",
    "saturates-float-overflow",
    "flushes-subnormals",
    "bincount-length-is-minlength",
    "bincount-keeps-weights-dtype",
    "histc-out-takes-any-dtype",
]
Float8Name = Literal["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]


class _Declared(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    reason: Reason


class _Scoped(_Declared, frozen=True, kw_only=True):
    ops: tuple[str, ...] = ()  # Empty means every op. Casts and copies are "to".
    dtypes: tuple[str, ...] = ()  # Empty means every dtype.

    def covers(self, op: str, dtypes: set[str]) -> bool:
        """Whether this speaks of a call of `op` that involves these dtypes."""
        return (not self.ops or op in self.ops) and (
            not self.dtypes or not dtypes.isdisjoint(self.dtypes)
        )

    @property
    def name(self) -> str:
        return f"{', '.join(self.ops) or 'any op'} on {', '.join(self.dtypes) or 'any dtype'}"


class Unsupported(_Scoped, frozen=True, kw_only=True):
    """Calls that the device refuses with a clean error."""


class Tolerance(_Scoped, frozen=True, kw_only=True):
    """Float results may lie this many units in the last place outside the derived bound."""

    ulp: Annotated[int, msgspec.Meta(ge=1, le=2**20)]


class Deviation(_Declared, frozen=True, kw_only=True):
    """A known difference from PyTorch."""

    name: DeviationName


class Declarations(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Everything declared about one device. Adding two of them joins their lists."""

    float8: tuple[Float8Name, ...] = ()  # The cast suite covers only those named here.
    unsupported: tuple[Unsupported, ...] = ()
    deviations: tuple[Deviation, ...] = ()
    tolerances: tuple[Tolerance, ...] = ()

    def __add__(self, other: "Declarations") -> "Declarations":
        fields = self.__struct_fields__
        return Declarations(**{name: getattr(self, name) + getattr(other, name) for name in fields})
