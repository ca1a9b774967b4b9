"""Triggers of the faults in bucketize and searchsorted."""

import torch

from triggers.tools import NAN, RAISES, t

TRIGGERS = {
    "searchsorted-noncontig-out": (
        lambda: torch.searchsorted(t(range(10)), t(range(3, 8)), out=t([[0, 0]] * 5)[:, 0]),
        [3, 4, 5, 6, 7],
        [3, 5, 7, 0, 0],
    ),
    "inductor-bucketize-nan-first-bucket": (
        lambda: torch.bucketize(t([NAN, 3]), t([1.0, 2])),
        [2, 2],
        [0, 2],
    ),
    "searchsorted-sorter-out-of-range": (
        lambda: torch.searchsorted(t([1, 2, 3]), t([2]), sorter=t([0, 1, 2**22])),
        RAISES,
        [1],
    ),
    "flaggems-bucketize-noncontig-uninit": (
        lambda: torch.bucketize(t([[0, 1], [2, 3]]).T, t([1])).tolist() == [[0, 1], [0, 1]],
        True,
        False,
    ),
    "inductor-bucketize-compares-unsigned": (
        lambda: torch.bucketize(t([2, 5], torch.uint8), t([-10, -7, -7, -3], torch.int8)),
        [4, 4],
        [0, 0],
    ),
    "inductor-searchsorted-ignores-offset": (
        lambda: torch.searchsorted(t([0, 3, 7, 12])[1:], t([0, 4]), right=True),
        [0, 1],
        [1, 2],
    ),
    "inductor-search-ignores-last-stride": (
        lambda: torch.bucketize(t([3]), t(range(6))[::2]),
        [2],
        [3],
    ),
    "inductor-bucketize-number-rejected": (lambda: torch.bucketize(2, t([1, 3])), 1, RAISES),
    "riptable-searchsorted-stops-at-any-tie": (
        lambda: torch.searchsorted(t([134, 146, 146, 147]), t([134, 146, 147])),
        [0, 1, 3],
        [0, 2, 3],
    ),
    "tf-bucketize-boundaries-cast-to-input": (
        lambda: torch.bucketize(t(range(4), torch.int32), t([0.1, 1.1]), right=True),
        [0, 1, 2, 2],
        [1, 2, 2, 2],
    ),
    "numpy-digitize-int64-through-double": (
        lambda: [
            torch.bucketize(t(x), t([x - 1, x + 1]), right=True).item() for x in (2**52, 2**53)
        ],
        [1, 1],
        [1, 2],
    ),
    "mlx-searchsorted-empty-sequence-aborts": (
        lambda: torch.searchsorted(t([]), t([1.0, 2, 3])),
        [0, 0, 0],
        "SIGABRT",
    ),
    "tvm-bucketize-indices-take-input-dtype": (
        lambda: torch.bucketize(t([2.0]), t([1.0, 2])),
        [1],
        RAISES,
    ),
    "legal-bucketize-counts-boundaries": (
        lambda: torch.bucketize(t([2, 5]), t([1, 2, 3, 6, 4, 5])),
        [1, 3],
        [1, 4],
    ),
}
