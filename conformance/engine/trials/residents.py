"""Keeps a call's inputs on the device from one variation to the next, to save transfers."""

from collections.abc import Hashable
from typing import Any

from conformance.engine.source.interpreter import execute, new_scope
from conformance.engine.trials.program import Input, Program


class Residents:
    """Each input goes up once, and comes back once at the end to show that it is unchanged."""

    def __init__(self) -> None:
        self._held: dict[Hashable, tuple[Input, dict[str, Any]]] = {}

    def lend(self, program: Program, scope: dict[str, Any]) -> set[str]:
        """Binds those that it holds. Returns the lines that the trial can now leave out."""
        spared = set()
        for each in program.inputs:
            spared.update(each.claims)
            if held := self._held.get(each.key):
                scope.update(held[1])
                spared.update(each.setup)
        return spared

    def keep(self, program: Program, scope: dict[str, Any]) -> None:
        for each in program.inputs:
            if each.key not in self._held:
                self._held[each.key] = each, {name: scope[name] for name in each.names}

    def are_intact(self) -> bool:
        held, self._held = self._held, {}
        try:
            for each, bound in held.values():
                execute(each.claims, new_scope(bound))
        except Exception:
            return False
        return True
