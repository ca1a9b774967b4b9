from pathlib import Path

import pytest

from conformance.formats.migration import migrate_results
from conformance.formats.results import DEFAULT_SUITES, Case, DeviceInfo, Results, Run


@pytest.fixture(scope="session")
def samples():
    return Path(__file__).parents[1] / "samples"


@pytest.fixture(scope="session")
def results_of():
    """Makes results from `{id: status}`. A value may also be a dict of the case's fields."""

    def make(cases, device=None, **run):
        made = []
        for case_id, fields in cases.items():
            fields = {"status": fields} if isinstance(fields, str) else fields
            suite = case_id.partition("/")[0]
            made.append(Case(id=case_id, suite=suite, **{"op": suite, **fields}))
        results = Results(
            device=DeviceInfo(**{"name": "npu", "emulated": False, **(device or {})}),
            run=Run(**{"suites": list(DEFAULT_SUITES), "selected": len(made), **run}),
            cases=made,
        )
        return migrate_results(results)

    return make


@pytest.fixture
def baseline(tmp_path):
    return tmp_path / "baseline.toml"


@pytest.fixture
def write_baseline(baseline):
    def write(entries):
        baseline.write_text(
            f'device = "npu"\nemulated = false\nlevel = "standard"\nseed = 0\n{entries}'
        )
        return baseline

    return write
