"""Reads a vendor's list of switched-off PyTorch tests, and maps each name to an op and a dtype."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from conformance.declarations import DTYPES
from conformance.errors import SetupError
from conformance.files import MEBIBYTE, read_text
from conformance.gate.skips import Skip

SIZE_LIMIT = 16 * MEBIBYTE  # torch_npu's list of 32,000 tests has 3 MiB.

# What torch_npu's tags "910A" and "A2" tell apart.
_FIRST_ASCEND_CHIPS = ("*910A*", "*910P*")
_COMMENT = re.compile(r"(?:^|\s)(?:#|//)(.*)|#(.*)")
# A test's name, which is not that of its file, module or folder. Its class may follow.
_NAME = re.compile(
    r"(?<![\w*])(test_[\w*]+)(?![\w*]|\.\w|/|\\)(?:\s*\((?:\w+\.)*Test[\w.]*\))?", re.I
)
_PUNCTUATION = " \t,;:|-\"'[]"
_TORCH_DEVICES = {"cpu", "cuda", "hpu", "lazy", "meta", "mps", "mtia", "npu", "xla", "xpu"}
# What PyTorch's tests of modules and of ops on lists put after the op.
_OPTIONS = re.compile(r"(_(fastpath|slowpath|inplace|outplace|train_mode|eval_mode))+$", re.I)
# After one of these, a known name is only the end of another op's, as in `special_new_log`.
_NAMESPACE = re.compile(
    r"(^|_)(refs|nn|special|linalg|masked|fft|sparse|signal|foreach|ops)(_|$)", re.I
)
# Ops whose names are ordinary words too, as in `test_GroupNorm_empty` and `test_div_rounding_mode`.
_ORDINARY_WORDS = {
    *("bfloat16", "bool", "complex", "double", "float", "half", "int", "long"),
    *("all", "any", "cat", "contiguous", "empty", "full", "max", "mean", "min", "mode", "neg"),
    *("nonzero", "ones", "scalar_tensor", "slice", "sum", "to", "trace", "view", "zeros"),
}
# So those count only after the start of a template that PyTorch fills in with every op.
_FOR_EVERY_OP = re.compile(
    "batch_vs|compare_cpu|comprehensive|conj_view|contig_|correctness|dim_|dispatch_|dtypes|errors"
    "|fake|fn_|forward_mode|inplace_|meta_|multiple_devices|neg_conj_view|neg_view|non_contig"
    "|noncontiguous_|numpy_ref|out_|output_match|quick|ref_|reference_|type_promotion|variant_",
    re.IGNORECASE,
)


class ListedTest(NamedTuple):
    name: str
    reason: str = ""
    tags: tuple[str, ...] = ()  # As torch_npu has them.
    problem: str = ""  # Why it is no test that is switched off, if it is none.


class Unmapped(Exception):
    """A name says nothing about an op of this device. The message is the reason."""


def read_skip_list(path: Path) -> list[ListedTest]:
    """Reads torch_npu's JSON object, or any text with a name to a line."""
    lines = read_text(path, SIZE_LIMIT).split("\n")
    # Comments and Markdown's fences are blanked, so that an error gives the right line.
    lines = ["" if line.lstrip().startswith(("#", "//", "```")) else line for line in lines]
    text = "\n".join(lines)
    if not text.lstrip().startswith("{"):
        return [test for line in lines for test in _parse_line(line)]
    try:
        listed = json.loads(text)
    except json.JSONDecodeError as error:
        raise SetupError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from None
    except (RecursionError, ValueError) as error:
        raise SetupError(f"{path}: not valid JSON: {error}") from None
    return [_parse_json_entry(key, value) for key, value in listed.items()]


def _parse_line(line: str) -> Iterator[ListedTest]:
    """The reason is whatever follows the names, or else the columns before them."""
    text, *comments = _COMMENT.split(line, maxsplit=1)
    names, found = [], _NAME.search(text)
    columns = re.split("[,;\t]", text[: found.start()])[:-1] if found else []
    while found:
        names.append(found[1])
        text = text[found.end() :].lstrip(_PUNCTUATION)
        found = _NAME.match(text)
    if names:
        reason = " ".join(filter(None, [text.rstrip(" \t,;\"'"), *comments]))
        reason = reason or ",".join(columns).strip(_PUNCTUATION)
        yield from (ListedTest(name, " ".join(reason.split())) for name in names)
    elif text.strip(_PUNCTUATION):
        yield ListedTest(text.strip(), problem="it holds no name that starts with test_")


def _parse_json_entry(key: str, value: object) -> ListedTest:
    if not (found := _NAME.search(key)):
        return ListedTest(key, problem="it holds no name that starts with test_")
    match value:
        case [str(reason), list(tags), *_]:
            return ListedTest(found[1], reason.strip(), tuple(map(str, tags)))
        case dict():  # torch_npu's second file has a reason under each category.
            reasons = (f"{category}: {text}".strip(": ") for category, text in value.items())
            return ListedTest(found[1], "; ".join(reasons))
        case str():
            return ListedTest(found[1], value.strip())
    return ListedTest(found[1], problem="its value is not [reason, [tags]]")


class NameMapper:
    """Takes apart names of the form `test_<template>_<op>_<device>_<dtype>`."""

    def __init__(self, ops: Mapping[str, str], device: str) -> None:
        """`ops` has the op that cases name, for each of its names in PyTorch's test databases."""
        self._ops = {name.replace(".", "_"): op for name, op in ops.items()}
        # Where two differ only in case, as `t` and `T` do, the one in lower case comes last.
        self._ops_in_any_case = {name.lower(): self._ops[name] for name in sorted(self._ops)}
        devices = [device, "privateuse1", *(["cuda"] if device == "rocm" else [])]
        own = "|".join(re.escape(name).replace(r"\-", "_") for name in devices)
        others = "|".join(sorted(_TORCH_DEVICES))
        dtype = "|".join(DTYPES)
        self._parts = re.compile(
            rf"test_(?P<stem>\w+?)(_(?P<device>{own})|_(?P<other>{others}))?"
            rf"(_(?P<dtype>{dtype})(_({dtype}))*|_\*)?",
            re.IGNORECASE,
        )

    def skip_for(self, test: ListedTest) -> Skip:
        """Raises `Unmapped`."""
        if test.problem:
            raise Unmapped(test.problem)
        if not (parts := self._parts.fullmatch(test.name)):
            raise Unmapped("a pattern is understood only in place of the dtype")
        if parts["other"]:
            raise Unmapped(f"it is a test of another device, {parts['other'].lower()}")
        template, op = self._split(_OPTIONS.sub("", parts["stem"]))
        if not op or _NAMESPACE.search(template):
            raise Unmapped("it names no op that the suites test")
        is_a_word = op in _ORDINARY_WORDS and not _FOR_EVERY_OP.match(template)
        if template and (is_a_word or parts.end("stem") == len(test.name)):  # It has no device.
            raise Unmapped("it may end in the name of an op by chance")
        tags = set(test.tags)
        return Skip(
            op=op,
            dtype=(parts["dtype"] or "").lower(),
            reason=test.reason,
            chips=_FIRST_ASCEND_CHIPS if tags == {"910A"} else (),
            except_chips=_FIRST_ASCEND_CHIPS if tags == {"A2"} else (),
            tests=(test.name,),
        )

    def _split(self, stem: str) -> tuple[str, str]:
        """Finds the template, and the op with the longest name: `index_add` is no test of `add`."""
        for start in (0, *(underscore.end() for underscore in re.finditer("_", stem))):
            name = stem[start:]
            if op := self._ops.get(name) or self._ops_in_any_case.get(name.lower()):
                return stem[:start], op
        return stem, ""


def joined(skips: Iterable[Skip]) -> list[Skip]:
    """Makes one skip for each op, dtype and set of chips, with all of their tests and reasons."""
    groups: dict[tuple[object, ...], list[Skip]] = {}
    for skip in skips:
        groups.setdefault(skip.scope, []).append(skip)
    return list(map(_join, groups.values()))


def _join(skips: list[Skip]) -> Skip:
    reason = skips[0].reason
    for other in dict.fromkeys(skip.reason for skip in skips):
        if f"; {other}; " not in f"; {reason}; ":  # So that a second import changes nothing.
            reason = "; ".join(filter(None, [reason, other]))
    tests = dict.fromkeys(name for skip in skips for name in skip.tests)
    return replace(skips[0], reason=reason, tests=tuple(tests))
