"""Holds what a vendor says about a device: what it lacks, and how it knowingly differs."""

import re
from collections.abc import Set
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec
from msgspec.structs import force_setattr

from conformance.errors import unknown
from conformance.files.toml import TomlFile

Reason = Annotated[str, msgspec.Meta(pattern=r"\S")]

# `conformance.oracles.deviations` states what each one means, and holds the device to it.
DeviationName = Literal[
    "float64-cast-gives-float32",
    "narrows-64-bit-types",
    "saturates-float-overflow",
    "flushes-subnormals",
    "scans-in-16-bits",
    "bincount-length-is-minlength",
    "bincount-keeps-weights-dtype",
    "histc-out-takes-any-dtype",
    "needs-static-shapes",
]
# What autocast does to an op's float arguments.
CastPolicy = Literal["lower-precision", "float32", "widest", "none", "forbidden", "by-parts"]
Float8Name = Literal["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
MICROSCALING_DTYPES = ("float8_e8m0fnu", "float4_e2m1fn_x2")
# A declaration names these ways to scale a product among its dtypes.
RECIPES = (
    *("per-tensor", "per-row", "1x128", "128x128", "mxfp8", "mxfp4", "nvfp4"),
    *("swizzled", "unswizzled"),
)
SCALED_PRODUCTS = ("_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
    *get_args(Float8Name),
    *MICROSCALING_DTYPES,
)
UNSUPPORTED = "unsupported: "
_ALIASES = {  # Torch's own.
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "chalf": "complex32",
    "cfloat": "complex64",
    "cdouble": "complex128",
}


class _Declared(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    reason: Reason


class _Scoped(_Declared, frozen=True, kw_only=True):
    ops: tuple[str, ...] = ()  # Empty means every op. Casts and copies are "to".
    dtypes: tuple[str, ...] = ()  # Empty means every dtype.

    def __post_init__(self) -> None:
        force_setattr(self, "ops", tuple(map(_op, self.ops)))
        force_setattr(
            self, "dtypes", tuple(n if n in RECIPES else dtype_named(n) for n in self.dtypes)
        )

    def covers(self, op: str, dtypes: Set[str]) -> bool:
        """Tells whether this speaks of a call of `op` that involves these dtypes."""
        return (not self.ops or short_name(op) in map(short_name, self.ops)) and (
            not self.dtypes or not dtypes.isdisjoint(self.dtypes)
        )

    @property
    def name(self) -> str:
        return f"{', '.join(self.ops) or 'any op'} on {', '.join(self.dtypes) or 'any dtype'}"


class Unsupported(_Scoped, frozen=True, kw_only=True):
    """Declares calls that the device refuses with a clean error."""

    except_ops: tuple[str, ...] = ()  # These do take the dtypes.

    def covers(self, op: str, dtypes: Set[str]) -> bool:
        is_excepted = short_name(op) in (short_name(_op(each)) for each in self.except_ops)
        return not is_excepted and super().covers(op, dtypes)

    @property
    def key(self) -> str:
        """Gives its key in `Case.declared`."""
        return f"{UNSUPPORTED}{self.name}"


class Tolerance(_Scoped, frozen=True, kw_only=True):
    """Float results may lie this many units in the last place outside the derived bound."""

    ulp: Annotated[int, msgspec.Meta(ge=1, le=2**20)]


class Deviation(_Declared, frozen=True, kw_only=True):
    """Declares a known difference from PyTorch."""

    name: DeviationName


class Autocast(_Declared, frozen=True, kw_only=True):
    """Declares ops that the backend's autocast treats otherwise than PyTorch's cast lists do."""

    ops: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    policy: CastPolicy

    def __post_init__(self) -> None:
        force_setattr(self, "ops", tuple(map(_op, self.ops)))

    @property
    def name(self) -> str:
        return f"autocast policy {self.policy} for {', '.join(self.ops)}"


class Declarations(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Holds everything declared about one device. Adding two of them joins their lists."""

    float8: tuple[Float8Name, ...] = ()  # It promises these. Others are covered if it takes them.
    unsupported: tuple[Unsupported, ...] = ()
    deviations: tuple[Deviation, ...] = ()
    tolerances: tuple[Tolerance, ...] = ()
    autocast: tuple[Autocast, ...] = ()

    def autocast_of(self, op: str) -> Autocast | None:
        """Finds the last that names the op, so that a vendor's file overrides its adapter."""
        naming = [each for each in self.autocast if short_name(op) in map(short_name, each.ops)]
        return naming[-1] if naming else None

    def __add__(self, other: "Declarations") -> "Declarations":
        fields = self.__struct_fields__
        return Declarations(**{name: getattr(self, name) + getattr(other, name) for name in fields})


def load_declarations(path: Path) -> Declarations:
    file = TomlFile.read(path)
    return file.convert(file.parse(), Declarations)


@cache
def short_name(op: str) -> str:
    """Gives the name that OpInfo and ATen share: "gelu", "linalg_det", "uniform" for `uniform_`."""
    name = op.removeprefix("nn.functional.").replace(".", "_").strip("_")
    return "to" if name in ("cast", "copy", "to_copy") else name


@cache
def _op(spelling: str) -> str:
    return re.sub(r"^(torch\.)?((ops\.)?aten(::|\.))?", "", spelling.strip())


def dtype_named(spelling: str, key: str = "dtypes") -> str:
    name = spelling.strip().lower().removeprefix("torch.")
    if name not in DTYPES and name not in _ALIASES:
        raise ValueError(f"`{key}`: {unknown('dtype', spelling, DTYPES)}")
    return _ALIASES.get(name, name)
