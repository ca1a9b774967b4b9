"""Acts when a script imports a module, so that the audit need not import it first.

A script may set variables, such as `CUDA_VISIBLE_DEVICES`, that a library reads as it is imported.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], object]) -> Callable[[], None]:
    """Calls `action` once the module is imported, which may be now. Returns what cancels that."""
    finder = _Finder(name, action)
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, finder)
    return finder.cancel


class _Finder:
    """Lets the other finders find the module, and follows their loader with the action."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action = name, action
        self._is_searching = self._is_cancelled = False

    def cancel(self) -> None:
        self._is_cancelled = True
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._on_import)  # type: ignore[assignment]
        return spec

    def _on_import(self) -> None:
        if not self._is_cancelled:
            self.cancel()
            self._action()


class _Loader:
    def __init__(self, loader: Any, then: Callable[[], None]) -> None:
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then()
