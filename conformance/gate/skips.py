"""A skip stands for PyTorch tests that a vendor switched off. This finds what each covers."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Literal

import msgspec
from msgspec.structs import force_setattr

from conformance.declarations import DTYPES, dtype_named, short_name
from conformance.formats.results import MISSING_SPELLING, Case, DeviceInfo, Kind, Results, Run
from conformance.gate.patterns import matcher, stem

Subject = Literal[
    "values",  # What a valid call gives in its plain form.
    "layouts",
    "lazy views",  # Inputs that are lazily conjugated or negated.
    "out",
    "forms",  # The call as a method, or in place.
    "errors",  # That an invalid call raises.
    "refusals",
    "gradients",
]

# The first pattern that matches the start of a name decides. Templates that test another part of
# PyTorch, such as TorchScript, fake and meta tensors, or vmap, match none or stand for nothing.
_TEMPLATES: dict[str, tuple[Subject, ...]] = {
    r"\w*(jit|fake|meta|nnc|vmap|sparse)|out_requires_grad_error|forward_ad_composite": (),
    r"out": ("out",),
    r"noncontiguous_samples|non_contig\w*|contig_\w+|memory_format|batch_vs_slicing": ("layouts",),
    r"(neg_)?conj_view|neg_view": ("lazy views",),
    r"variant_consistency_eager|check_inplace": ("forms",),
    r"errors|dim_(offbounds|multi_duplicate|ndim_limit)": ("errors",),
    r"dtypes": ("refusals",),
    r"(fn_|inplace_|method_)?grad(grad)?|fn_fwgrad_bwgrad|(inplace_)?forward_mode_ad"
    r"|output_grad_match|autodiff": ("gradients",),
    r"cpu_gpu_parity": ("values", "gradients"),
    r"compare_cpu|reference|ref|numpy_refs?|output_match|complex_half_reference_testing"
    r"|non_standard_bool_values|type_promotion|promotes_int_to_float|result_dtype|float_domains"
    r"|scalar_support|dim|parity|(foreach|fused)_matches_forloop|forloop_goes_right_direction"
    r"|forward(?!_ad_)": ("values",),
}
# What a test that compares results would notice. It would miss a stray write, for example.
_WRONG_RESULTS: set[Kind] = {
    *("value", "dtype", "shape", "unexpected error"),
    *("assertion", "not repeatable", "cannot compile"),
}
# The choices of a variation that each kind of check makes.
_CHOICES: dict[Subject, str] = {
    "values": r"special=\w+|read=widened",
    "layouts": r"layout=as_given|\w+=(strided|transposed|padded|channels_last|offset|unaligned"
    r"|expanded|(sliced|stepped|expanded|innermost)_\d)",
    "lazy views": r"\w+=(conj|neg)",
    "out": r"form=(empty_)?out|out(_\d+)?=\w+",
    "forms": r"form=(method|in_place)",
}
_TEST_OF_GRADIENTS = re.compile("gradient|derivative|forward_mode|jacobian")
_CALL_FOR_GRADIENTS = re.compile(r"\bgradients?\b|autograd\.grad|\.backward\(")
_TEST_OF_ERRORS = re.compile("/(rejects_|invalid_calls|index_out_of_range|out_of_another_dtype)")
_TEST_OF_A_BAD_OUT = re.compile("(/|/rejects_)out_(of_another|on_the)")


class Skip(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, dict=True):
    """Lets an op fail the kinds of check that the vendor had switched off in PyTorch's tests."""

    op: Annotated[str, msgspec.Meta(pattern=r"\S")]
    dtype: str = ""  # Empty is every dtype.
    reason: str = ""
    link: str = ""
    chips: tuple[str, ...] = ()  # Patterns. Empty is every chip.
    except_chips: tuple[str, ...] = ()
    tests: tuple[str, ...] = ()  # The names that it was imported from.
    covers: tuple[Subject, ...] = ()  # Kinds of check beyond those that its tests make.

    def __post_init__(self) -> None:
        if self.dtype:
            force_setattr(self, "dtype", dtype_named(self.dtype, key="dtype"))

    @property
    def name(self) -> str:
        return f"{self.op} for {self.dtype or 'any dtype'}"

    @cached_property
    def subjects(self) -> set[Subject]:
        """Returns the kinds of check that it covers. If it names none, it hides no wrong result."""
        if not (self.tests or self.covers):
            return {"refusals"}
        return {*self.covers, *(each for test in self.tests for each in subjects_of(test, self.op))}

    @property
    def scope(self) -> tuple[object, ...]:
        return self.op, self.dtype, self.chips, self.except_chips

    def applies_to(self, device: DeviceInfo) -> bool:
        def is_among(patterns: tuple[str, ...]) -> bool:
            return any(matcher(each.lower())(device.chip.lower()) for each in patterns)

        return (not self.chips or is_among(self.chips)) and not is_among(self.except_chips)


def subjects_of(test: str, op: str) -> tuple[Subject, ...]:
    """Returns the kinds of check that this test of the op makes. An unknown template makes none."""
    name = test.lower().removeprefix("test_")
    own_names = {op.replace(".", "_").lower(), short_name(op).lower()}
    # An op's name may hold any word, so the patterns see only what comes before it.
    template = min((name.partition(f"_{own}_")[0] for own in own_names), key=len)
    for pattern, subjects in _TEMPLATES.items():
        if re.match(f"({pattern})_", f"{template}_"):
            return subjects
    is_the_ops_own = any(f"{name}_".startswith(f"{own}_") for own in own_names)
    return ("values",) if is_the_ops_own else ()


class SkipIndex:
    """Holds the skips that apply to one device."""

    def __init__(self, skips: Iterable[Skip], device: DeviceInfo) -> None:
        self._by_op: dict[str, list[Skip]] = defaultdict(list)
        for skip in sorted(skips, key=lambda each: not each.dtype):
            if skip.applies_to(device):
                self._by_op[short_name(skip.op)].append(skip)

    def about(self, case: Case) -> list[Skip]:
        """Returns the skips of the case's op: those for its dtype, then those for every dtype."""
        skips = self._by_op.get(short_name(case.op), []) if self._by_op else []
        return [skip for skip in skips if not skip.dtype or skip.dtype in _dtypes_of(case)]

    def covering(self, case: Case) -> Skip | None:
        """Returns a skip for a failing case, if the skips together cover each way that it fails."""
        if not (case.is_failure and (skips := self.about(case))):
            return None
        covering = [
            next((skip for skip in skips if not subjects.isdisjoint(skip.subjects)), None)
            for subjects in _checks_that_would_fail(case)
        ]
        return covering[0] if all(covering) else None

    def needless(self, results: Results) -> dict[Skip, int]:
        """Returns those whose cases all work in this run, each with the number of its cases."""
        return {
            skip: len(cases)
            for skip, cases in self._cases_by_skip(results).items()
            if skip.subjects and all(case.status in ("pass", "deviation") for case in cases)
        }

    def superseded(self, results: Results) -> set[Skip]:
        """Returns those whose place the entries of an update from this run can take."""
        if not _runs_pytorchs_samples(results.run):
            return set()
        return {
            skip
            for skip, cases in self._cases_by_skip(results).items()
            if not any(case.status in ("error", "unjudged") for case in cases)
        }

    def _cases_by_skip(self, results: Results) -> dict[Skip, list[Case]]:
        run = results.run  # The cases that it lacks may fail.
        if results.why_incomplete or run.is_shard or (run.budget and run.budget.left_out):
            return {}
        tried: dict[Skip, list[Case]] = defaultdict(list)
        for case in results.cases:
            if case.status != "skipped":
                for skip in self.about(case):
                    tried[skip].append(case)
        return tried


def _runs_pytorchs_samples(run: Run) -> bool:
    """Tells whether it puts each op that it runs through the samples of PyTorch's own tests."""
    is_whole = all(each.startswith("--op=") for each in run.filters)
    return is_whole and "opinfo" in run.suites and run.level != "smoke"


def _checks_that_would_fail(case: Case) -> list[set[Subject]]:
    """Returns, for each way in which the case fails, the kinds of check that would show it."""
    plain = _subjects_of_a_plain_call(case)
    if case.status == "unsupported":
        is_of_a_form = case.message.startswith(MISSING_SPELLING)
        return [{"refusals", "forms"} if is_of_a_form else {"refusals", *plain}]
    ways = [(each.name, kind) for each in case.failing for kind in each.kinds]
    ways = ways or [(name, kind) for name in case.variations or ["plain"] for kind in case.kinds]
    if not ways:  # A crash or a hang does not tell its variation.
        return [{"errors"} if _TEST_OF_ERRORS.search(stem(case.id)) else plain]

    found: list[set[Subject]] = []
    for variation, kind in ways:
        subjects = set() if kind == "broken copy" else _subjects_of_choices(variation)
        # What is wrong in the plain call may show in another variation of some other call.
        is_plain = "values" in subjects or ("plain", kind) in ways or plain == {"gradients"}
        subjects.discard("values")
        if kind == "missing error":
            subjects |= {"errors", "out"} if _TEST_OF_A_BAD_OUT.search(case.id) else {"errors"}
        elif is_plain and kind in _WRONG_RESULTS:
            subjects |= plain
        found.append(subjects)
    return found


def _subjects_of_a_plain_call(case: Case) -> set[Subject]:
    call, kernels = (case.failure.call, case.failure.kernels) if case.failure else ("", [])
    if not (_TEST_OF_GRADIENTS.search(stem(case.id)) or _CALL_FOR_GRADIENTS.search(call)):
        return {"values"}
    # A wrong forward kernel makes the gradients wrong too.
    is_forward = list(map(short_name, kernels)) == [short_name(case.op)]
    return {"gradients", "values"} if is_forward else {"gradients"}


def _subjects_of_choices(variation: str) -> set[Subject]:
    """A case lists its smallest failing variations, so the failure needs each of the choices."""
    choices = variation.split("+")
    found = {
        subject
        for subject, pattern in _CHOICES.items()
        if any(re.fullmatch(pattern, choice) for choice in choices)
    }
    has_only_values = all(re.fullmatch(_CHOICES["values"], choice) for choice in choices)
    return found if has_only_values else found - {"values"}


def _dtypes_of(case: Case) -> set[str]:
    """Finds the dtypes among its parameters, or if it has none, those of the call that failed."""
    named = set(case.params.values()).intersection(DTYPES)
    if named or not case.failure:
        return named
    arguments = {text.partition("[")[0] for text in case.failure.arguments.values()}
    return arguments or {case.failure.dtype}
