"""Switches one vendor's stand-in packages and patches on, and off again without a trace."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from unittest import mock

_FOLDER = str(Path(__file__).parent)


class Layer:
    """`packages` lie in this folder, and are imported under the vendor's names."""

    def __init__(
        self, *packages: str, patches: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        self._packages, self._patches = packages, patches
        self._supplied: set[str] = set()
        self._put_away: dict[str, ModuleType] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Python asks this finder last, so it never shadows an installed package."""
        if name not in self._packages:
            return None
        self._supplied.add(name)
        return PathFinder.find_spec(name, [_FOLDER])

    @contextmanager
    def active(self) -> Iterator[None]:
        sys.meta_path.append(self)
        sys.modules.update(self._put_away)
        try:
            with self._patches():
                yield
        finally:
            sys.meta_path.remove(self)
            prefixes = tuple(f"{package}." for package in self._supplied)
            ours = [n for n in list(sys.modules) if n in self._supplied or n.startswith(prefixes)]
            self._put_away = {name: sys.modules.pop(name) for name in ours}


@contextmanager
def patched(owner: object, /, **attributes: object) -> Iterator[None]:
    """Set these attributes, whether or not they exist, inside the block."""
    with ExitStack() as stack:
        for name, value in attributes.items():
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        yield
