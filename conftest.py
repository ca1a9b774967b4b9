"""Makes `pytest --device=NAME` work in a checkout that has not been installed."""

import sys
from importlib.metadata import entry_points
from pathlib import Path

if not entry_points(group="pytest11", name="conformance-entry"):
    sys.path.insert(0, root := str(Path(__file__).parent))
    __import__("conformance").__path__.append(root)  # Where its sibling folders are.
    pytest_plugins = ["conformance.plugin"]
