"""Tells where in a model each call is made: the module, the line of source and the step."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from conformance.devices import torch_private
from conformance.formats.results import Where

_MOST_NODES = 2**16  # In one autograd graph. Beyond this, a backward call may get a later module.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.modules: list[tuple[int, str]] = []  # The id and the path of each that is running.
        self.nodes_seen = torch_private.autograd_nodes_made()


class Locator:
    def __init__(self) -> None:
        self._thread = _Thread()
        self._paths = WeakIdKeyDictionary()
        self._steps = WeakIdKeyDictionary()  # How often a module was called from outside any other.
        self._step = 0
        # The module and the source that made each autograd node, by its number.
        self._origins = [("", "")] * _MOST_NODES
        self._distinct: dict[tuple[str, str], tuple[str, str]] = {}

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def _enter(self, module: torch.nn.Module, _: object) -> None:
        thread = self._thread
        # A checkpoint calls modules again in the backward pass, and that is no new step.
        if not thread.modules and torch_private.running_autograd_node() is None:
            self._begin_a_step(module)
        outer = thread.modules[-1][1] + "." if thread.modules else ""
        path = self._paths.get(module) or outer + type(module).__name__
        thread.modules.append((id(module), path))

    def _begin_a_step(self, module: torch.nn.Module) -> None:
        if module not in self._steps:
            for path, each in module.named_modules(prefix=type(module).__name__):
                self._paths.setdefault(each, path)
        self._step = self._steps[module] = self._steps.get(module, 0) + 1

    def _leave(self, module: torch.nn.Module, *_: object) -> None:
        modules = self._thread.modules
        if modules and modules[-1][0] == id(module):
            modules.pop()

    def locate(self) -> Where:
        thread = self._thread
        source, is_in_an_optimizer = _source()
        module = thread.modules[-1][1] if thread.modules else ""
        node = torch_private.running_autograd_node()
        if node is not None and not module:
            module, source = self._origins[node % _MOST_NODES]
        # Autograd has made the node of this call already, if it needs one.
        made = torch_private.autograd_nodes_made()
        for number in range(max(thread.nodes_seen, made - _MOST_NODES), made):
            origin = module, source
            self._origins[number % _MOST_NODES] = self._distinct.setdefault(origin, origin)
        thread.nodes_seen = made
        where = Where(module=module, source=source, step=self._step)
        if node is not None or module or is_in_an_optimizer:
            where.phase = "backward" if node is not None else "forward" if module else "optimizer"
        return where


def _source() -> tuple[str, bool]:
    """Finds the nearest line outside torch and the harness, and any optimizer on the way."""
    frame: FrameType | None = sys._getframe()
    is_in_an_optimizer = False
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in ("conformance", "torch"):
            return f"{_short_name(frame.f_code.co_filename)}:{frame.f_lineno}", is_in_an_optimizer
        is_in_an_optimizer |= module.startswith("torch.optim.")
        frame = frame.f_back
    return "", is_in_an_optimizer


@cache
def _short_name(filename: str) -> str:
    """Names a file from where it was imported, so that a report shows no one's home folder."""
    path = Path(filename).absolute()
    folders = [
        folder for entry in sys.path if path.is_relative_to(folder := Path(entry).absolute())
    ]
    return min((path.relative_to(each).as_posix() for each in folders), key=len, default=path.name)
