"""Defines the harness's own errors, and puts any error into words."""

import difflib
import re
from collections.abc import Iterable
from enum import Enum, auto

CUT = "[...]"  # Stands wherever a part of an error is left out.
NO_REFERENCE = "no reference is registered for"  # The op and its parameters follow.
_LONGEST_LINE, _LONGEST_ERROR = 300, 3000  # In characters.
_RAISED_INSIDE = re.compile(r"[\w.]*(Error|Exception): ")

_OP = r"['\"`]?(\w+::|aten\.)[\w.]*\w['\"`]?"
_KERNEL = r"(lowering|kernel|implementation)"
_THERE = r"(implemented|supported|registered|found)"
# Nothing but the device may follow, since refusing only some inputs is a failure.
_NO_SUCH_OP = re.compile(
    rf"({_OP} (has no {_KERNEL}|(is )?not (currently |yet )?{_THERE})"
    rf"|(no {_KERNEL} ({_THERE} )?for( op| operator)?|unsupported op(erator)?:?) {_OP})"
    r"( (on|for|by) (the |this )?(\S+ )?(device|backend))?(\.( |$)|$)",
    re.IGNORECASE,
)
_FAULT_OF_A_CARD = re.compile(
    r"illegal (memory access|instruction|address)|misaligned address|device-side assert"
    r"|launch fail|memory access fault|aicore (error|exception)",
    re.IGNORECASE,
)


class SetupError(Exception):
    """Reports bad input or a missing prerequisite, as one short message with exit status 4."""


def unknown(what: str, name: str, known: Iterable[str]) -> SetupError:
    """Makes the error for a name that is not among `known`, with the nearest match if any."""
    names = sorted(set(known))
    longer = [each for each in names if name and each.startswith(name.lower())]
    near = difflib.get_close_matches(name.lower(), longer or names, n=1, cutoff=0.5 * (not longer))
    guess = f" Did you mean {near[0]!r}?" if near else ""
    choices = f" Choose from: {', '.join(names)}." if 0 < len(names) <= 15 else ""
    return SetupError(f"unknown {what} {name!r}.{guess}{choices}")


def in_full(error: BaseException) -> str:
    """Gives an error's type and text. A very long one keeps its start and its end."""
    text, rest, _ = str(error).strip().partition(". This could be because")
    if rest:  # The dispatcher goes on to list every backend.
        text += f" {CUT}"
    if len(text) > _LONGEST_ERROR:
        text = f"{text[: _LONGEST_ERROR // 2]}\n{CUT}\n{text[-_LONGEST_ERROR // 2 :]}"
    return f"{type(error).__name__}: {text}".removesuffix(": ")


def in_brief(error: BaseException) -> str:
    return abridged(in_full(error))


def abridged(error: str) -> str:
    """Gives one line of an error's text, with a sign if there is more.

    An interpreter such as TorchScript's gives a traceback, and only then the real error.
    """
    line, *others = error.strip().split("\n")
    inner = next(filter(_RAISED_INSIDE.match, reversed(others)), "")
    if inner:
        ending = "" if inner == others[-1] and len(inner) <= _LONGEST_LINE else f" {CUT}"
        return f"{line[:_LONGEST_LINE]} {CUT} {inner[:_LONGEST_LINE]}{ending}"
    return f"{line[:_LONGEST_LINE]} {CUT}" if others or len(line) > _LONGEST_LINE else line


def without_numbers(text: str) -> str:
    """Puts `#` for each number, since it may be a tensor's element. Names keep a few digits."""
    return re.sub(r"0x[0-9a-fA-F]+|(?<![\w.])\d[\d.]*(e[-+]?\d+)?|\d{4,}", "#", text)


class InvalidCall(ValueError):
    """The call has no result: a device must raise."""


class TooLarge(InvalidCall):
    """Its result would fit in no memory, so to run out of memory is one way to reject it."""


class Gap(Enum):
    """Says what it means for a run that a check was not made."""

    # Nothing is lost. PyTorch leaves the result open, or there is no such call on this device.
    HARMLESS = auto()
    # The harness has met a limit of its own. Such checks are counted, and an op must have others.
    COUNTED = auto()
    # A wrong device could hide behind it, so the case cannot pass.
    INCONCLUSIVE = auto()


class Unjudgeable(Exception):
    """The check cannot be made, and the device is not at fault. The message says why."""

    def __init__(self, reason: str, gap: Gap = Gap.COUNTED) -> None:
        super().__init__(reason)
        self.gap = gap


def says_an_op_is_missing(error: BaseException) -> bool:
    """Tells by the error's type or its words, since a backend may have errors of its own."""
    opening = in_brief(error).partition(f" {CUT}")[0]
    return isinstance(error, NotImplementedError) or bool(_NO_SUCH_OP.search(opening))


def is_a_crash(error: BaseException) -> bool:
    """Tells whether a kernel went wrong on its way, and did not just decline the call."""
    is_a_slip = isinstance(error, IndexError | ArithmeticError)
    return is_a_slip or bool(_FAULT_OF_A_CARD.search(str(error)))
