"""Tells where in a model each call is made: the module, the line of source and the step."""

import sys
import threading
from collections import Counter
from functools import cache
from pathlib import Path
from types import FrameType

import torch
from torch.utils.weak import WeakIdKeyDictionary

from conformance.devices import following_private, torch_private
from conformance.formats.results import Where

_MOST_NODES = 2**16  # In one autograd graph. Beyond this, a backward call may get a later module.
_MOST_ALIKE = 256  # A script may make a module anew for each call, and those are no layers.
_LIBRARIES = ("conformance", "torch", "triton")
_NOTE = "module path"  # No variable has this name.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.nodes_seen = torch_private.autograd_nodes_made()


class Locator:
    """It reads the stack. A hook on modules would show in the graphs of `torch.compile`."""

    def __init__(self) -> None:
        self._thread = _Thread()
        self._paths = WeakIdKeyDictionary()
        self._steps = WeakIdKeyDictionary()  # How often a module was called from outside any other.
        self._step = 0
        self._names = Counter[str]()
        # The module and the source that made each autograd node, by its number.
        self._origins = [("", "")] * _MOST_NODES
        self._distinct: dict[tuple[str, str], tuple[str, str]] = {}

    def _module_running_in(self, frame: FrameType | None) -> str:
        while frame and frame.f_code is not following_private.MODULE_CALL:
            frame = frame.f_back
        if frame is None:
            return ""
        # The path is noted among the frame's variables, so that each call counts as one step.
        variables = frame.f_locals
        if variables.get(_NOTE, (None,))[0] is not self:
            module, outer = variables["self"], self._module_running_in(frame.f_back)
            variables[_NOTE] = self, self._path_of(module, outer)
        path: str = variables[_NOTE][1]
        return path

    def _path_of(self, module: torch.nn.Module, outer: str) -> str:
        # A compiler has made these, and the user knows neither.
        if isinstance(module, torch.fx.GraphModule) or type(module).__name__ == "OptimizedModule":
            return outer
        # A checkpoint calls modules again in the backward pass, and that is no new step.
        if not outer and torch_private.running_autograd_node() is None:
            self._step = self._steps[module] = self._steps.get(module, 0) + 1
        if module not in self._paths:
            name = f"{outer}.{type(module).__name__}".lstrip(".")
            # Modules of one class that lie in a plain list are still layers of their own.
            self._names[name] += 1
            name += f"#{self._names[name]}" if 1 < self._names[name] <= _MOST_ALIKE else ""
            for path, each in module.named_modules(prefix=name):
                self._paths.setdefault(each, path.replace("._orig_mod", ""))
        return str(self._paths[module])

    def locate(self) -> Where:
        thread = self._thread
        source, is_in_an_optimizer = _source()
        module = self._module_running_in(sys._getframe())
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
    """Finds the nearest line outside torch, Triton and the harness, and any optimizer."""
    frame: FrameType | None = sys._getframe()
    is_in_an_optimizer = False
    while frame:
        is_passed_over, is_an_optimizers = _kind_of(frame.f_globals.get("__name__"))
        # The code of a graph is generated, and has such a name.
        if not (is_passed_over or frame.f_code.co_filename.startswith("<eval_with_key>")):
            return f"{_short_name(frame.f_code.co_filename)}:{frame.f_lineno}", is_in_an_optimizer
        is_in_an_optimizer |= is_an_optimizers
        frame = frame.f_back
    return "", is_in_an_optimizer


@cache
def _kind_of(module: object) -> tuple[bool, bool]:
    """Tells whether a Python module is no user's, and whether it is of torch's optimizers."""
    name = str(module)
    is_generated = module is None  # Such code runs in a scope of its own, with no name.
    return is_generated or name.partition(".")[0] in _LIBRARIES, name.startswith("torch.optim.")


@cache
def _short_name(filename: str) -> str:
    """Names a file from where it was imported, so that a report shows no one's home folder."""
    path = Path(filename).absolute()
    folders = [
        folder for entry in sys.path if path.is_relative_to(folder := Path(entry).absolute())
    ]
    return min((path.relative_to(each).as_posix() for each in folders), key=len, default=path.name)
