from pathlib import Path

import pytest

from conformance.reports import read_results


@pytest.fixture
def sample_path():
    return Path(__file__).parents[1] / "samples" / "results-1.json"


@pytest.fixture
def sample(sample_path):
    """An emulated run that passed its gate, with two known failures and a case not to be run."""
    return read_results(sample_path)
