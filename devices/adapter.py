"""The one interface behind which every device stands."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, get_args

import torch

from conformance.declarations import Declarations
from conformance.devices import precision
from conformance.formats.results import DeviceInfo, Execution

Feature = Literal[
    "eager",  # Tensors live on the device. Without it the adapter is a graph adapter.
    "own_memory",  # Its tensors are not CPU tensors, so mixing the two is an error.
    "current_card",  # torch.<type>.current_device, set_device and device
    "named_method",  # Tensor.<type>() and Module.<type>()
    "synchronize",  # torch.<type>.synchronize
    "rng_state",  # torch.<type>.manual_seed, get_rng_state and set_rng_state
    "generators",  # torch.Generator(device)
    "streams",  # torch.<type>.Stream, stream and current_stream
    "events",  # torch.<type>.Event
    "pinned_memory",
    "non_blocking",  # Copies with non_blocking=True, both ways.
    "compiles",  # It is torch.compile, so what falls back runs in eager mode, not on the CPU.
    # The rest say what a graph adapter's `run` can do, besides taking contiguous tensors.
    "graph_gradients",  # Autograd can differentiate its results.
    "graph_layouts",  # It takes tensors of any strides and offsets.
    "graph_in_place",  # Writes reach the caller's tensors, and results alias as in eager mode.
    "graph_reuse",  # It takes one function again, with other values and other shapes.
    "graph_arguments",  # It takes arguments that are no tensors: numbers, lists and modules.
    "graph_packing",  # Compiling is slow, so independent calls should share a graph.
]
GRAPH_FEATURES = frozenset[Feature](f for f in get_args(Feature) if f.startswith("graph_"))

_Kernel = tuple[Callable[[Any], Any], int]  # A function, and what it multiplies its argument by.
_KERNELS: tuple[_Kernel, ...] = (lambda x: x + x, 2), (torch.neg, -1)
_COPY: _Kernel = (lambda x: x), 1
_PROBE_NUMBERS = itertools.cycle(range(1, 128))  # Even bfloat16 holds each, and its double.


class CannotCompile(RuntimeError):
    """A graph adapter raises this if its compiler gives no code for a function."""


@dataclass
class Watch:
    """Where a call ran. Filled in when `Adapter.watch` or `Adapter.watch_graph` exits."""

    execution: Execution = "unknown"
    is_idle: bool = False  # No graph ran, and nothing ran in its place.


@dataclass(kw_only=True)
class Adapter:
    """Says what a device is, what it supports, how it deviates, and how to run a call on it."""

    name: str  # As `--device` takes it.
    type: str  # The torch device type of its tensors. "cpu" for a graph adapter.
    index: int = 0  # The card under test.
    cards: int = 1
    emulated: bool = False
    why: str = ""  # Why it is real or emulated.
    chip: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    features: frozenset[Feature] = frozenset({"eager", "own_memory"})
    declarations: Declarations = field(default_factory=Declarations)
    faults: tuple[str, ...] = ()
    # Python that readies the device in a repro script, after `import torch`. A graph adapter's
    # also defines `run`, to do what its method of that name does.
    setup_source: str = ""
    # "cuda", "rocm", "xpu" or "mps", if PyTorch lists each op's dtypes for this device.
    pytorch_backend: str = ""
    other_card_problem: str = ""  # Why the second card cannot be used just now, if it cannot.
    # The switches such as TF32, by the ops that they speak of: "matmul" or "convolution".
    precision_switches: dict[str, precision.PrecisionSwitch] = field(
        default_factory=lambda: {"matmul": precision.MATMUL}
    )
    # The switches that a script may turn on, and no variation does. These may also speak of
    # "recurrent" layers, and of the "float16 sums" inside a matrix product.
    unvaried_switches: dict[str, precision.PrecisionSwitch] = field(default_factory=dict)

    @property
    def module(self) -> Any:
        """`torch.npu` or its like, or None."""
        return getattr(torch, self.type, None)

    @property
    def other_index(self) -> int:
        """The card that cases use when they need a second one."""
        return (self.index + 1) % self.cards

    def operand_bits(self) -> dict[str, int]:
        """Returns the precision that each switch allows, such as TF32, if that switch is on."""
        switches = [*self.precision_switches.items(), *self.unvaried_switches.items()]
        return {kind: bits for kind, switch in switches if (bits := switch.operand_bits())}

    def _unvaried_switches_on(self) -> list[precision.PrecisionSwitch]:
        """Lists only those that are on, since an older torch may lack the others."""
        return [switch for switch in self.unvaried_switches.values() if switch.operand_bits()]

    def use_full_precision(self) -> None:
        """Turn each precision switch off, since the room that it needs would hide small faults."""
        precision.clear_inherited_precision()
        # The first also rules the CPU, which gives the expected results.
        for switch in (precision.MATMUL, *self.precision_switches.values()):
            precision.set_switch(switch.path, switch.off)
        for switch in self._unvaried_switches_on():
            precision.set_switch(switch.path, switch.off)

    def script_setup(self) -> str:
        """Return the Python that readies the device, with its switches as they are now."""
        switches = [*self.precision_switches.values(), *self._unvaried_switches_on()]
        lines = dict.fromkeys(switch.source() for switch in switches)
        return "\n".join([self.setup_source, *lines]).strip()

    def is_eager_or_has(self, *features: Feature) -> bool:
        """An eager device can do all that the graph features promise."""
        return "eager" in self.features or self.features.issuperset(features)

    def card(self, index: int) -> str:
        """How torch spells one card."""
        return "cpu" if self.type == "cpu" else f"{self.type}:{index}"

    def run(self, function: Callable[..., Any], *tensors: torch.Tensor) -> Any:
        """For graph adapters: compile `function` and run it, with CPU tensors in and out."""
        raise NotImplementedError(f"{self.name} is an eager device, and compiles no graphs")

    def synchronize(self) -> None:
        """Wait for queued work, and raise any error that it left."""
        if "synchronize" in self.features:
            self.module.synchronize()

    def is_healthy(self) -> bool:
        """Whether the device still works.

        A device-side assert can poison it for good. After a failed launch, some stacks go on
        copying and drop every kernel, so this runs one, whose answer is new each time.
        """
        if not self._probe_kernels:
            return self._gives(*_COPY)
        return any(self._gives(*kernel) for kernel in self._probe_kernels)

    @cached_property
    def _probe_kernels(self) -> list[_Kernel]:
        """Those that work on the fresh device. A young backend may have none of them."""
        return [kernel for kernel in _KERNELS if self._gives(*kernel)]

    def _gives(self, kernel: Callable[[Any], Any], factor: int) -> bool:
        number = float(next(_PROBE_NUMBERS))
        try:
            self.synchronize()
            answer = kernel(torch.tensor([number]).to(self.card(self.index)))
            return bool(answer.cpu().tolist() == [factor * number])
        except Exception:
            return False

    def free_memory(self) -> int | None:
        """Bytes free on the card under test, or None if that cannot be known."""
        return None

    def release_memory(self) -> None:
        """Has the allocator give back what it keeps, for the other workers on the card."""
        with suppress(Exception):  # Not every backend has the function, or still works.
            self.module.empty_cache()

    @contextmanager
    def watch(self, aten_op: str) -> Iterator[Watch]:
        """Tell whether the call inside, of "histc" or "searchsorted.Tensor", say, ran natively."""
        yield Watch()

    @contextmanager
    def watch_graph(self) -> Iterator[Watch]:
        """For graph adapters: tell whether each `run` inside was compiled, or ran eagerly."""
        yield Watch()


def describe(adapter: Adapter) -> DeviceInfo:
    """As the results name it."""
    return DeviceInfo(
        name=adapter.name,
        emulated=adapter.emulated,
        why=adapter.why,
        chip=adapter.chip,
        cards=adapter.cards,
        versions={name: str(version) for name, version in adapter.versions.items()},
        features=sorted(adapter.features),
        faults=list(adapter.faults),
        declarations=adapter.declarations,
    )
