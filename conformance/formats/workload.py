"""A workload file holds the distinct calls of a script, with none of its weights or data."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import force_setattr

from conformance.errors import SetupError
from conformance.files import MEBIBYTE, read_text, write_atomically

FORMAT = 2  # The first had no custom ops, and no `backward`.
SIZE_LIMIT = 16 * MEBIBYTE
MOST_CALLS = 50_000
MOST_MODULES = 20  # That are named for one call.

Size = Annotated[int, Meta(ge=0, le=2**40)]
Sizes = Annotated[tuple[Size, ...], Meta(max_length=16)]
Name = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]{1,100}\Z")]
OpName = Annotated[str, Meta(pattern=r"\A([A-Za-z0-9_]{1,100}::)?[A-Za-z0-9_.-]{1,100}\Z")]
Whole = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class _Data(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Constant(_Data, frozen=True, tag="constant"):
    """Names what JSON has no word for: a dtype, layout, memory format, device or infinity."""

    name: Name

    def __post_init__(self) -> None:
        force_setattr(self, "name", self.name.lower())


CARD = Constant("card")
HOST = Constant("host")


class Complex(_Data, frozen=True, tag="complex"):
    real: float | Constant
    imag: float | Constant


class Tensor(_Data, frozen=True, tag="tensor"):
    """Describes a tensor argument, without its values."""

    dtype: Name
    shape: Sizes
    strides: Sizes | None = None  # None for a contiguous tensor.
    offset: Size = 0
    range: tuple[Whole | float, Whole | float] | None = None  # Rounded outwards. None if unknown.
    fill: float | Constant | None = None  # Far outside the range, as in the -inf of a mask.
    place: Literal["card", "host"] = "card"

    def __post_init__(self) -> None:
        force_setattr(self, "dtype", self.dtype.lower())


Word = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_. -]{0,40}\Z")]  # Such as "tanh". Never a path.
Item = None | bool | Whole | float | Word | Constant | Complex | Tensor
Argument = Item | Annotated[tuple[Item, ...], Meta(max_length=10_000)]


class RecordedCall(_Data, frozen=True):
    """Describes one distinct call."""

    op: OpName  # An overload, such as ATen's "add.Tensor" or "acme::norm.default".
    arguments: dict[Name, Argument]
    count: Annotated[int, Meta(ge=1)] = 1  # How often the script made it.
    modules: Annotated[
        tuple[Annotated[str, Meta(max_length=500)], ...], Meta(max_length=MOST_MODULES)
    ] = ()
    backward: bool = False  # It stands for the call's backward pass, whatever ops that takes.

    def __post_init__(self) -> None:
        force_setattr(self, "op", self.op.removeprefix("aten::"))

    @property
    def namespace(self) -> str:
        return self.op.rpartition("::")[0] or "aten"

    @property
    def name(self) -> str:
        """Gives the name that all forms of its op share: "add" for "add_.Tensor"."""
        packet = self.op.partition(".")[0]
        return packet if packet.endswith("__") else packet.removesuffix("_")

    @property
    def tensors(self) -> list[Tensor]:
        lists = (each if isinstance(each, tuple) else (each,) for each in self.arguments.values())
        return [item for items in lists for item in items if isinstance(item, Tensor)]

    @property
    def dtype(self) -> str:
        """Gives the dtype that names its case. Indices and masks beside floats do not count."""
        asked = self.arguments.get("dtype")
        names = [tensor.dtype for tensor in self.tensors]
        names = names or [asked.name if isinstance(asked, Constant) else "default"]
        return next((name for name in names if "float" in name or "complex" in name), names[0])


class Workload(_Data, frozen=True):
    format: int
    name: Name  # Part of the id of each of its cases.
    calls: Annotated[list[RecordedCall], Meta(min_length=1, max_length=MOST_CALLS)]
    torch: Annotated[str, Meta(max_length=100)] = ""  # The version that recorded it.


def oldest_format_for(calls: list[RecordedCall]) -> int:
    """A vendor may have an earlier release than the customer, so a file asks for no more."""
    return 2 if any(call.backward or call.namespace != "aten" for call in calls) else 1


class _Versioned(msgspec.Struct):
    format: int


def read_workload(path: Path) -> Workload:
    text = read_text(path, SIZE_LIMIT)
    try:
        if not 1 <= (version := msgspec.json.decode(text, type=_Versioned).format) <= FORMAT:
            remedy = "Upgrade device-conformance." if version > FORMAT else "Record it again."
            raise SetupError(
                f"{path} has workload format {version}, and this version reads 1 to {FORMAT}. "
                + remedy
            )
        return msgspec.json.decode(text, type=Workload)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path} is not a valid workload: {error}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise SetupError(f"{path} is cut short, or is not JSON: {error}") from None


def write_workload(workload: Workload, path: Path) -> None:
    """Writes one call on each line, so that a person can read the file, and take a call out."""
    head = {"format": workload.format, "name": workload.name, "torch": workload.torch}
    calls = b",\n".join(map(msgspec.json.encode, workload.calls))
    text = msgspec.json.encode(head)[:-1] + b',"calls":[\n' + calls + b"\n]}\n"
    if len(workload.calls) > MOST_CALLS or len(text) > SIZE_LIMIT:
        raise SetupError(
            f"the script made {len(workload.calls):,} distinct calls. A workload holds at most "
            f"{MOST_CALLS:,}, in {SIZE_LIMIT // MEBIBYTE} MiB. Record fewer steps or shapes."
        )
    write_atomically(path, text)
