"""Gives xdist's workers the turns of a budget, a few at a time and in order."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import pytest
from xdist.scheduler import LoadScheduling  # type: ignore[import-untyped]

from conformance.plugin.budget import Agenda
from conformance.plugin.messages import Turn

# A worker starts a case only when it knows the next, and a third spares it waiting for that.
_TURNS_AHEAD = 3


class BudgetScheduling(LoadScheduling):  # type: ignore[misc]
    """Replaces xdist's own scheduler, whose long stretches would not run the first cases first."""

    collection: list[str] | None

    def __init__(
        self, config: pytest.Config, log: Any, agenda: Agenda, tell: Callable[[Any, Turn], None]
    ) -> None:
        super().__init__(config, log)
        self._agenda, self._tell = agenda, tell
        self._turns: dict[Any, deque[Turn]] = defaultdict(deque)
        self._interrupted: list[Turn] = []  # The turn in which a worker last died.

    @property
    def tests_finished(self) -> bool:
        return self._agenda.is_over and bool(super().tests_finished)

    def schedule(self) -> None:
        if self.collection is None:
            if not self._check_nodes_have_same_collection():
                for node in self.nodes:
                    node.shutdown()
                return
            self.collection = next(iter(self.node2collection.values()))
        self._deal()

    def check_schedule(self, node: Any, duration: float = 0) -> None:
        self._deal()

    def mark_test_complete(self, node: Any, item_index: int, duration: float = 0) -> None:
        self._turns[node].popleft()
        super().mark_test_complete(node, item_index, duration)

    def remove_node(self, node: Any) -> str | None:
        del self.node2pending[node]
        turns = list(self._turns.pop(node, ()))
        if not (turns and self.collection):
            return None
        self._interrupted = turns[:1]
        self._agenda.take_back(turns[1:])
        return self.collection[turns[0].position]

    def mark_test_pending(self, item: str) -> None:
        self._agenda.take_back(self._interrupted)
        self._deal()

    def _deal(self) -> None:
        """Gives each turn to the worker that has the fewest."""
        nodes = [n for n in self.nodes if n in self.node2collection and not n.shutting_down]
        while nodes:
            node = min(nodes, key=lambda each: len(self._turns[each]))
            if len(self._turns[node]) >= _TURNS_AHEAD:
                return
            if (turn := self._agenda.next_turn()) is None:
                for node in nodes:
                    node.shutdown()
                return
            self._turns[node].append(turn)
            self.node2pending[node].append(turn.position)
            self._tell(node, turn)
            node.send_runtest_some([turn.position])
