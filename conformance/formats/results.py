"""Defines the model of `results.json`, and puts a failure into words.

It holds all that the gate and the reports know about a run.
"""

from collections import Counter
from collections.abc import Iterable
from operator import attrgetter
from typing import Annotated, ClassVar, Literal, get_args

import msgspec

from conformance.declarations import Declarations

FORMAT = 1

Status = Literal[
    "crash",
    "timeout",
    "error",  # The test or the harness went wrong, which is no verdict on the device.
    "fail",
    "flaky",
    "unjudged",  # Work that the case was meant to judge went unjudged, which blames no kernel.
    "deviation",
    "pass",
    "unsupported",
    "skipped",
]
# How well a case works that has no failure, best first.
Standing = Literal["passed", "deviated", "partly_refused"]
Level = Literal["smoke", "standard", "exhaustive"]
Ulp = Annotated[float, msgspec.Meta(ge=0)]
Execution = Literal["native", "fallback", "unknown"]
Kind = Literal[
    "value",
    "dtype",
    "shape",
    "placement",
    "missing error",
    "unexpected error",
    "input changed",
    "write out of bounds",
    "state changed",
    "not repeatable",
    "assertion",
    "broken copy",
    "aliasing",
    "cannot compile",
]
Category = Literal[  # Why a gate fails, in the order that reports show.
    "incomplete",
    "nothing judged",
    "error",
    "broken copy",
    "new failure",
    "changed outcome",
    "changed kind",
    "new variation",
    "worse failure",
    "failure in a new case",
    "undeclared unsupported",
    "unjudged",
    "stopped working",
    "unexpected pass",
    "vanished",
    "became skipped",
    "fallback",
    "no reason",
]

STATUSES: tuple[Status, ...] = get_args(Status)  # Worst first.
FAILING: tuple[Status, ...] = ("crash", "timeout", "fail", "flaky")
LEVELS: tuple[Level, ...] = get_args(Level)  # Each includes those before it.
CATEGORIES: tuple[Category, ...] = get_args(Category)
LENIENCY = "a vendor's assertion is lenient"  # A topic of `Case.observed`, and a warning.
SAMPLED_OUT = "an audit samples later calls, unless it is given --every-call"  # In `unchecked`.
PARTLY_JUDGED = "calls that are judged in part"  # A topic of `Case.observed`.
OPTIONS_LEFT_OUT = "its function does not name"  # This and the next are such topics, of a kernel.
ONLY_TAKES = "it is declared to take only"
STILL_GOING = "the run was killed, or is still going"  # In `Run.incomplete`.
MISSING_SPELLING = "the device lacks the spelling "  # How the reason for such a refusal begins.
MODEL_SUITES = ("audit", "models", "workload")
DEFAULT_SUITES = ("bincount", "bucketize", "cast", "device", "histc")
_WRONG_SHOWN = 5  # Elements. The HTML report shows the whole stretch around them.


def least_native(executions: Iterable[Execution]) -> Execution:
    ranked: tuple[Execution, ...] = ("fallback", "unknown", "native")
    return min(executions, key=ranked.index, default="unknown")


class Element(msgspec.Struct, array_like=True, gc=False):
    """Holds one element of a result. Values are text, since JSON has no NaN or 64-bit integers."""

    position: list[int]
    actual: str
    low: str  # The acceptable range. `low == high` where one value is right.
    high: str
    wrong: bool


class Where(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Says where a model made a call."""

    module: str = ""  # Its path, as in "GPT2Model.h.0.mlp.c_proj".
    source: str = ""  # The nearest line outside torch, as in "train.py:31".
    phase: Literal["", "forward", "backward", "optimizer"] = ""
    step: int = 0  # How many times the outermost module had been called, this time included.
    call: int = 0  # Its number among all of its process's calls on the device, from 1.
    process: str = ""  # As "rank 1" or "child process 4711". It is empty for the script's own.


class Failure(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Describes the first failure of a case, shrunk where it could be."""

    kind: Kind | None = None  # None for a crash or a timeout.
    call: str = ""  # As Python source: "torch.bincount(input, minlength=3)".
    arguments: dict[str, str] = {}  # Each tensor in the call: "int64[3] = [1, 2, 2]".
    detail: str = ""
    diagnosis: str = ""  # "passes when contiguous; fails when `input` is strided"
    dtype: str = ""  # Of the elements.
    elements: list[Element] = []  # A stretch of the result that holds the first wrong element.
    where: Where | None = None  # For a call of an audit or a workload.
    kernels: list[str] = []  # The kernel that was seen to go wrong in the call, if one was.
    suspects: list[str] = []  # Otherwise, the kernels of the call that could have.
    is_between_ops: bool = False  # It takes several ops or calls, each of which passes alone.
    signal: str = ""  # This and the next two describe a dead or hung worker.
    stack: str = ""
    stderr: str = ""


class FailingVariation(msgspec.Struct, kw_only=True, gc=False):
    """Names one of the smallest variations in which a case fails."""

    name: str
    kinds: list[Kind]
    since: str = ""  # In results from before 0.3.0: the release that first had this variation.


class Severity(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Says how badly a case went wrong."""

    checks: float = 0.0  # The share of its checks that failed.
    elements: float = 0.0  # The share of elements that were wrong, on average over those checks.
    error: int | None = None  # The relative error's power of ten: -4 for 0.01%, and at most 0.
    refused: int = 0  # How many calls the device refused with no excuse.


class Accuracy(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Says how far one op's results of one dtype lay from the exact ones, in ulp."""

    MOST: ClassVar[float] = 1e18  # No figure is larger. Such a result has no right digit.

    op: str
    dtype: str
    is_gradient: bool = False
    worst: Ulp
    typical: Ulp  # The median.
    bound: Ulp  # How far off the worst element was allowed to be.
    samples: Annotated[int, msgspec.Meta(ge=0)]  # The elements that the median was taken of.


class Case(msgspec.Struct, kw_only=True, gc=False):
    """Records what happened to one pytest item, whatever the baseline expected."""

    id: str
    suite: str
    op: str
    status: Status
    checks: int = 0  # Device calls that were judged.
    message: str = ""  # One line: what went wrong, or why it was skipped or unsupported.
    repro: str | None = None  # Relative to the report folder.
    level: Level = "smoke"  # The lowest level that runs this case.
    params: dict[str, str] = {}  # Cast cases have `source` and `target`, most others `dtype`.
    seconds: float = 0.0
    aten_ops: dict[str, Execution] = {}  # Those that its judged calls reached, and where each ran.
    failure: Failure | None = None
    kinds: list[Kind] = []  # Every kind of mismatch that was seen, sorted.
    variations: list[str] = []  # The smallest failing ones, sorted: "plain", "input=strided".
    failing: list[FailingVariation] = []  # The same variations, each with its own kinds.
    severity: Severity | None = None  # None unless a check failed, or only some were refused.
    is_property: bool = False  # Hypothesis draws its inputs.
    counterexample: str = ""  # A failing property case's arguments, to replay whatever the seed.
    excuse: str = ""  # Why `unsupported` passes the gate. Empty if nothing excuses it.
    refused: dict[str, int] = {}  # Valid calls that the device refused, by its error.
    unchecked: dict[str, int] = {}  # Checks that could not be made, by reason.
    # Those among them that had a right answer. PyTorch leaves the others open, or has no such call.
    unjudged: dict[str, int] = {}
    free_elements: int = 0  # In checks that passed: how many elements could have held any value.
    declared: dict[str, bool] = {}  # Declarations that spoke of this case, and whether each held.
    observed: dict[str, str] = {}  # What the device did where PyTorch leaves it free, by topic.
    warnings: list[str] = []  # For the gate to pass on, as of a script that may not run.
    calls: int = 0  # In an audit: how many calls the script made, judged or not.
    modules: list[str] = []  # In an audit or a workload: some of the modules that call the op.
    selected_by: list[str] = []  # The options that asked for it by name: "--op=add", "--case=ID".
    accuracy: list[Accuracy] = []  # Of its float results that rounding has a part in.
    seed: int | None = None  # Set if it passed at the run's seed, and a budget's later one failed.
    standing: Standing | None = None  # With `seed`: how well it worked at the run's own.
    further_seeds: int = 0  # A budget saw it pass at this many seeds in a row after the run's.

    @property
    def unjudged_checks(self) -> int:
        return sum(self.unjudged.values())

    @property
    def open_checks(self) -> int:
        """Counts the checks that PyTorch leaves open, or that were no valid call on this device."""
        not_made = sum(count for why, count in self.unchecked.items() if why != SAMPLED_OUT)
        return max(not_made - self.unjudged_checks, 0)

    @property
    def fallbacks(self) -> list[str]:
        return [name for name, execution in self.aten_ops.items() if execution == "fallback"]

    @property
    def has_verdict(self) -> bool:
        """Tells whether it shows anything, good or bad, about the results that the device gives."""
        if self.status in ("unsupported", "unjudged"):
            return self.checks > 0
        return self.status not in ("skipped", "error")

    @property
    def is_failure(self) -> bool:
        """Tells whether the device went wrong, or refused a call with no excuse."""
        return self.status in FAILING or (self.status == "unsupported" and not self.excuse)

    @property
    def is_of_a_contract(self) -> bool:
        """Tells whether `kernel_tests` made it. Its op is then a contract, and no ATen op."""
        return self.params.keys() == {"aspect", "dtype"} and self.aten_ops.keys() <= {self.op}

    @property
    def blames_a_copy(self) -> bool:
        """Tells whether only copies to and from the device failed, and not the case's op."""
        return self.status == "fail" and self.kinds == ["broken copy"]


class DeviceInfo(msgspec.Struct, kw_only=True):
    """Describes what ran the cases."""

    name: str
    emulated: bool
    why: str = ""  # Why it is real or emulated.
    chip: str = ""
    cards: int = 1
    versions: dict[str, str] = {}  # Of torch, the vendor's package and the driver.
    features: list[str] = []
    faults: list[str] = []  # Switched on in an emulator.
    declarations: Declarations = Declarations()


class AtenOps(msgspec.Struct, kw_only=True):
    """Lists the ATen ops of the torch that ran, by name."""

    core: list[str] = []
    other: list[str] = []
    left_out: dict[str, str] = {}  # Those that no suite can judge, with the reason.

    @property
    def names(self) -> set[str]:
        return {*self.core, *self.other}


class Budget(msgspec.Struct, kw_only=True):
    """Records what `--budget` made of a run."""

    seconds: float
    left_out: dict[str, list[str]] = {}  # The ids of the cases that it had no time for, by op.
    repeats: int = 0  # How many times a case ran again with a new seed, in the time that remained.

    @property
    def ids_left_out(self) -> set[str]:
        return {case_id for ids in self.left_out.values() for case_id in ids}

    @property
    def name(self) -> str:
        """Gives it as the option takes it, as in "10m"."""
        for unit, seconds in ("h", 3600), ("m", 60):
            if self.seconds % seconds == 0:
                return f"{self.seconds / seconds:g}{unit}"
        return f"{self.seconds:g}s"


class Run(msgspec.Struct, kw_only=True):
    """Records how the cases were chosen, and whether all of them ran."""

    harness: str = ""  # Its version.
    started: str = ""  # ISO 8601, UTC.
    seconds: float = 0.0
    level: Level = "standard"
    seed: int = 0
    suites: list[str] = []  # Installed suites that were asked for. Empty when paths were given.
    filters: list[str] = []  # Whatever else narrowed the run: "-k cast", "--op=histc", a path.
    shard: tuple[int, int] | None = None  # I of N.
    selected: int = 0  # How many cases were to run. Those that a budget left out do not count.
    incomplete: str = ""  # Why the run did not finish. Empty if it did.
    superseded: str = ""  # When a later run into the same folder failed to start, in ISO 8601.
    build_id: str = ""  # The user's name for what was tested. All shards of a run share it.
    rerun: list[str] = []  # Options of `pytest` that, with `--case=ID`, run a case as it ran here.
    audit: str = ""  # What was audited, if this is an audit: a script's name, or "a block".
    # False if its release did not tell unjudged checks from those that PyTorch leaves open.
    counts_unjudged: bool = True
    all_aten_ops: AtenOps | None = None  # For a run that goes beyond the default suites.
    budget: Budget | None = None
    processes: dict[str, int] = {}  # Of an audit: how many calls each one made on the device.

    @property
    def is_shard(self) -> bool:
        return self.shard is not None and self.shard[1] > 1

    @property
    def why_partial(self) -> str:
        """Says what narrowed the run to less than the default suites, or "" if nothing did."""
        if self.shard and self.is_shard:
            return "shard {}/{}".format(*self.shard)
        if self.filters:
            return " ".join(self.filters)
        if self.budget and self.budget.left_out:
            return f"--budget={self.budget.name}"
        missing = [suite for suite in DEFAULT_SUITES if suite not in self.suites]
        if not self.suites or not missing:
            return ""
        if len(self.suites) < len(DEFAULT_SUITES):
            return f"only {', '.join(self.suites)}"
        return f"without {', '.join(missing)}"


class Finding(msgspec.Struct, kw_only=True):
    """Gives one reason why the gate fails."""

    category: Category
    case: str = ""  # Its id. Empty for a finding about the run or the baseline.
    reason: str
    others: list[str] = []  # Further cases with the same cause, such as one broken copy.

    @property
    def cases(self) -> list[str]:
        return [self.case, *self.others]


class Known(msgspec.Struct, kw_only=True):
    """Lists the cases of this run that one baseline entry accounts for."""

    cases: list[str]
    reason: str = ""
    link: str = ""


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    """Holds the rules that a vendor may add to the gate."""

    require_reasons: bool = False
    forbid_fallback: bool = False


class Gate(msgspec.Struct, kw_only=True):
    """Holds the verdict on a run, with all that a report needs from the baseline."""

    passed: bool
    findings: list[Finding] = []  # By category, then by case.
    warnings: list[str] = []
    known: list[Known] = []
    entries_without_reason: int = 0  # In the baseline.
    score: float | None = None  # From 0 to 1. None for a partial or incomplete run.
    update: str = ""  # What `--update-baseline` did.

    @property
    def unjudged(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.category == "unjudged"]

    @property
    def is_inconclusive(self) -> bool:
        """Tells whether the gate fails only because work went unjudged."""
        categories = {finding.category for finding in self.findings}
        return categories - {"nothing judged"} == {"unjudged"}


class Culprit(msgspec.Struct, kw_only=True):
    """Names an ATen kernel that explains failures. No case has two culprits."""

    op: str
    cases: list[str]  # Those that a fix should clear. The first is its simplest failure.
    symptom: str = ""  # "wrong values when a tensor is not contiguous"
    error: str = ""  # The device's error, if most of the cases end in one.
    new: int = 0  # How many of the cases the baseline does not account for.
    is_confirmed: bool = False  # Some failure points to it alone. Otherwise it is the best guess.
    guessed: list[str] = []  # Those of the cases for which it is only the best guess.


class Results(msgspec.Struct, kw_only=True):
    """Holds one run, or the merged shards of one."""

    format: int = FORMAT
    device: DeviceInfo
    run: Run = msgspec.field(default_factory=Run)
    cases: list[Case]
    summary: dict[Status, int] = {}  # Always counted from `cases`.
    gate: Gate | None = None  # None until the run is judged.
    culprits: list[Culprit] = []  # Likeliest first. Ranked when the report is written.

    def __post_init__(self) -> None:
        self.summary = dict.fromkeys(STATUSES, 0) | Counter(map(attrgetter("status"), self.cases))

    @property
    def why_incomplete(self) -> str:
        """Says why these are not the results of a whole, current run, or "" if they are."""
        if self.run.superseded:
            return f"superseded by a run that failed to start at {self.run.superseded}"
        if self.run.incomplete:
            return self.run.incomplete
        if len(self.cases) < self.run.selected:
            return f"only {len(self.cases)} of {self.run.selected} cases ran"
        return ""


def acceptable(element: Element) -> str:
    return element.low if element.low == element.high else f"{element.low} to {element.high}"


def location(where: Where) -> str:
    """Puts a place into words, as in "in Net.fc (backward), at train.py:31, step 2"."""
    module = f"in {where.module}" if where.module else ""
    if where.phase in ("backward", "optimizer"):
        module = f"{module} ({where.phase})" if module else f"in the {where.phase} step"
    step = f"step {where.step:,}" if where.step else ""
    source, process = where.source and f"at {where.source}", where.process and f"in {where.process}"
    return ", ".join(filter(None, [module, source, step, process]))


def in_words(failure: Failure, *, wrong_shown: int = _WRONG_SHOWN) -> str:
    wrong = [element for element in failure.elements if element.wrong][:wrong_shown]
    lines = [
        failure.call,
        *(f"  {name}: {value}" for name, value in failure.arguments.items()),
        location(failure.where) if failure.where else "",
        f"{failure.kind}: {failure.detail}" if failure.kind else failure.detail,
        *(f"  result{e.position} is {e.actual}, expected {acceptable(e)}" for e in wrong[1:]),
        failure.diagnosis,
    ]
    return "\n".join(filter(None, lines))


def describe_latest_call(call: Failure, where: Where) -> str:
    """Describes the latest call of a script that ended early."""
    name, shapes = call.call.partition("(")[0], ", ".join(call.arguments.values())
    return f"Its latest call was {name}({shapes}) {location(where)}".strip()
