"""The seed from which a drawn example's variations are chosen.

A baseline's counterexample must meet the variations that it failed in, so the seed of a call may
never change. It has its own frozen spelling of the call, which leaves the renderer free to change.
"""

import re
import zlib
from typing import Any

from conformance.dtypes import raw_bytes
from conformance.program.data import InTorch, Method, Node, Place, Program, Ref, Subprogram
from conformance.program.literals import literal
from conformance.program.naming import path_of, short_name_of


def seed_of_example(program: Program) -> int:
    data = b"".join(raw_bytes(spec.values).tobytes() for spec in program.inputs.values())
    return zlib.crc32(_spelled(program.call).encode() + data)


def _spelled(value: Any) -> str:
    match value:
        case Ref(name) | InTorch(name):
            return name
        case Place():
            return "card"
        case Subprogram(parameters, nodes):
            return f"lambda {', '.join(parameters)}: {_spelled(nodes[-1])}"
        case Node(function, args, kwargs):
            words = [*map(_spelled, args), *(f"{k}={_spelled(v)}" for k, v in kwargs.items())]
            if isinstance(function, Method):
                return f"{words[0]}.{function.name}({', '.join(words[1:])})"
            return f"{_spelled(function)}({', '.join(words)})"
        case _ if callable(value):
            return path_of(value) or short_name_of(value)
        case set() | frozenset():  # Its order would differ from one process to the next.
            return repr(sorted(map(_spelled, value)))
    return re.sub(r" at 0x[0-9a-f]+>$", ">", literal(value, _spelled))  # An address would too.
