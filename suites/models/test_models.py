"""Each workload in this folder holds one model's inference and training step, in two dtypes."""

from pathlib import Path

import pytest

from conformance.api import Device, workload_cases

FILES = sorted(Path(__file__).parent.glob("*.json"))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    metafunc.parametrize(("model", "op", "dtype"), list(workload_cases(metafunc.config, *FILES)))


@pytest.mark.level("standard", smoke={"model": ["vit"], "dtype": ["float32"]})
def test_calls(
    device: Device, pytestconfig: pytest.Config, model: str, op: str, dtype: str
) -> None:
    if not (
        device.has("eager") or device.has("graph_layouts", "graph_in_place", "graph_arguments")
    ):
        pytest.skip("needs the feature `eager`, or graphs that take layouts, writes and arguments")
    device.check_recorded(workload_cases(pytestconfig, *FILES)[model, op, dtype])
