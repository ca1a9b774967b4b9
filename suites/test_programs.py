"""Short generated programs, which show what goes wrong between ops and between calls."""

import pytest
import torch

from conformance.api import Device

PROGRAMS_IN_A_CASE = 4
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
ANY = (*FLOATS, torch.int32, torch.uint8)

# For each theme: its dtypes, how many cases the first of them has at the standard level, and how
# many at the exhaustive level. The plans below bring ops together, so most themes need few.
THEMES = {
    "chains": (ANY, 4, 120),
    "diamonds": (ANY, 8, 80),
    "layers": (FLOATS, 8, 160),
    "identities": ((torch.float32, torch.int32), 4, 200),
    "views": ((torch.float32, torch.float16, torch.int32), 8, 120),
    "updates": ((torch.float32, torch.int32), 8, 320),
    "exchanges": ((torch.float32,), 12, 120),
    "long": ((torch.float32, torch.int32), 12, 120),
    "ones": ((torch.float32, torch.int32), 12, 120),
    "overlaps": ((torch.float32, torch.int32), 8, 80),
    "gradients": (FLOATS, 16, 160),
    "scalars": ((torch.float32, torch.int32), 14, 140),
    "shapes": ((torch.float32, torch.int32), 8, 80),
    "repeats": ((torch.float32,), 10, 100),
    "aliases": ((torch.float32,), 4, 40),
    "modes": ((torch.float32,), 6, 60),
    "autocast": ((torch.float32,), 2, 20),
}
# For each plan and direction: how many cases share its programs, and their level.
PLANS = {
    ("pairs", "forward"): (64, "standard"),
    ("writes-on-inputs", "forward"): (24, "standard"),
    ("triples", "forward"): (24, "standard"),
    ("triples", "backward"): (24, "standard"),
    ("pairs", "backward"): (64, "exhaustive"),
    ("pairs-on-inputs", "forward"): (256, "exhaustive"),
    ("pairs-on-inputs", "backward"): (256, "exhaustive"),
}


def batches() -> list[object]:
    """Other dtypes get a quarter of the first one's cases."""
    cases: list[object] = []
    for theme, (dtypes, *counts) in THEMES.items():
        for dtype in dtypes:
            count, most = (each if dtype == dtypes[0] else each // 4 for each in counts)
            for batch in range(most):
                is_first = (dtype, batch) == (dtypes[0], 0)
                level = "smoke" if is_first else "standard" if batch < count else "exhaustive"
                cases.append(pytest.param(theme, dtype, batch, marks=pytest.mark.level(level)))
    return cases


@pytest.mark.parametrize(("theme", "dtype", "batch"), batches())
def test_generated(device: Device, theme: str, dtype: torch.dtype, batch: int) -> None:
    """`batch` is part of the case's id, and so gives it a seed of its own."""
    device.check_programs(theme, dtype, PROGRAMS_IN_A_CASE)


@pytest.mark.parametrize(
    ("plan", "direction", "part"),
    [
        pytest.param(*key, part, marks=pytest.mark.level(level))
        for key, (parts, level) in PLANS.items()
        for part in range(parts)
    ],
)
def test_planned(device: Device, plan: str, direction: str, part: int) -> None:
    parts, _ = PLANS[plan, direction]
    device.check_planned_programs(plan, part, parts, backward=direction == "backward")
