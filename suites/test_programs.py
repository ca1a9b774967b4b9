"""Short generated programs, which show what goes wrong between ops and between calls."""

import pytest
import torch

from conformance.api import Device

PROGRAMS_IN_A_CASE = 4
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
ANY = (*FLOATS, torch.int32, torch.uint8)

# For each theme: its dtypes, and how many cases the first of them has at the standard level.
THEMES = {
    "chains": (ANY, 12),
    "diamonds": (ANY, 8),
    "layers": (FLOATS, 16),
    "identities": ((torch.float32, torch.int32), 20),
    "views": ((torch.float32, torch.float16, torch.int32), 12),
    "updates": ((torch.float32, torch.int32), 32),
    "overlaps": ((torch.float32, torch.int32), 8),
    "gradients": (FLOATS, 16),
    "scalars": ((torch.float32, torch.int32), 14),
    "shapes": ((torch.float32, torch.int32), 8),
    "repeats": ((torch.float32,), 10),
}


def batches() -> list[object]:
    """Other dtypes get a quarter of the first one's cases. The exhaustive level has ten times."""
    cases: list[object] = []
    for theme, (dtypes, most) in THEMES.items():
        for dtype in dtypes:
            count = most if dtype == dtypes[0] else most // 4
            for batch in range(count * 10):
                is_first = (dtype, batch) == (dtypes[0], 0)
                level = "smoke" if is_first else "standard" if batch < count else "exhaustive"
                cases.append(pytest.param(theme, dtype, batch, marks=pytest.mark.level(level)))
    return cases


@pytest.mark.parametrize(("theme", "dtype", "batch"), batches())
def test_generated(device: Device, theme: str, dtype: torch.dtype, batch: int) -> None:
    """`batch` is part of the case's id, and so gives it a seed of its own."""
    device.check_programs(theme, dtype, PROGRAMS_IN_A_CASE)
