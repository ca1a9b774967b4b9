"""Python imports this as it starts. It joins the audit, and then makes way for any other."""

import importlib
import os
import sys
from pathlib import Path


def _start() -> None:
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    this_module = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)
        _join()


def _join() -> None:
    try:
        startup = importlib.import_module("conformance.audit.startup")
    except (ImportError, SyntaxError):
        return  # This Python lacks the harness. The audit notices if it loads torch.
    startup.join(dict(os.environ))


if __name__ == "sitecustomize":
    _start()
