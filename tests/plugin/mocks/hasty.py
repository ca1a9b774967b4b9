"""A pytest plugin that puts the budget's clock a day ahead once `use_up_the_time` is called."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

from conformance.plugin import budget

_FLAG = Path(os.environ["MOCK_STATE"], "late")
budget.time = SimpleNamespace(monotonic=lambda: time.monotonic() + 86_400 * _FLAG.exists())


def use_up_the_time():
    _FLAG.touch()
