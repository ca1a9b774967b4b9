"""The gate decides whether anything got worse, given a run's results and a baseline."""

from conformance.gate.baseline import Baseline, Entry, load_baseline
from conformance.gate.evaluation import evaluate_run
from conformance.gate.matching import BaselineIndex
from conformance.gate.update import finalize

__all__ = [
    "Baseline",
    "BaselineIndex",
    "Entry",
    "evaluate_run",
    "finalize",
    "load_baseline",
]
