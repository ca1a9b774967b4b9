"""The gate: whether anything got worse, given a run's results and a baseline."""

from conformance.gate.baseline import Baseline, Entry, load_baseline
from conformance.gate.conclusion import conclude
from conformance.gate.expectations import Expectations
from conformance.gate.judgement import Policy, judge

__all__ = ["Baseline", "Entry", "Expectations", "Policy", "conclude", "judge", "load_baseline"]
