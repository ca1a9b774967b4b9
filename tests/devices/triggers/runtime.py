"""Triggers of the faults in device semantics."""

import copy
import io

import torch

from triggers.tools import RAISES, after, backend, device, t


def reloaded(tensor, **options):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file, **options)


def on_card_1(action):
    with backend().device(1):
        return action()


def draw(function=torch.rand):
    return function(4, device=device()).tolist()


def seeded_draw():
    torch.manual_seed(999)
    return draw(torch.randn)


def resumes_its_stream():
    draw()
    state = backend().get_rng_state()
    expected = draw()
    backend().set_rng_state(state)
    return draw() == expected


def upload_survives(*, waits):
    source = torch.ones(4)
    uploaded = source.to(device(), non_blocking=True)
    if waits:
        backend().synchronize()
    del source
    return uploaded.tolist() == [1, 1, 1, 1]


def stays_tied():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    model.weight = model[0].weight
    return model.to(device()).weight is model[0].weight


def seeds_card_1():
    def first_draw():
        torch.manual_seed(1)
        return torch.rand(4, device=f"{device()}:1").tolist()

    return first_draw() == first_draw()


def copy_keeps_grad():
    leaf = t([1.0]).requires_grad_()
    leaf.grad = t([2.0])
    return copy.deepcopy(leaf).grad is not None


def view_of_replaced_data():
    base = t([0.0] * 4)
    view = base.view(2, 2)
    base.data = base.data + 1
    return view


TRIGGERS = {
    "mps-nonblocking-h2d-source-freed": (
        lambda: [upload_survives(waits=True), upload_survives(waits=False)],
        [True, True],
        [True, False],
    ),
    "npu-bare-device-is-last-card": (lambda: torch.ones(1, device=device()).device.index, 0, 1),
    "flagos-factory-ignores-device-index": (
        lambda: torch.ones(1, device=f"{device()}:1").device.index,
        1,
        0,
    ),
    "cuda-deepcopy-lands-on-device-0": (lambda: copy.deepcopy(t([1], card=1)).device.index, 1, 0),
    "mps-normal-same-every-call": (
        lambda: [draw(kind) == draw(kind) for kind in (torch.rand, torch.randn)],
        [False, False],
        [False, True],
    ),
    "mps-generator-set-state-loses-offset": (resumes_its_stream, True, False),
    "hpu-select-offset-doubled": (
        lambda: [t(range(10))[i].item() for i in (0, 3, 7)],
        [0, 3, 7],
        [0, 6, 0],
    ),
    "privateuse1-module-to-unties-weights": (stays_tied, True, False),
    "mps-manual-seed-ignored": (lambda: seeded_draw() == seeded_draw(), True, False),
    "cuda-load-bare-location-is-card-0": (
        lambda: on_card_1(lambda: reloaded(t([1]), map_location=device()).device.index),
        1,
        0,
    ),
    "xla-shallow-copy-lands-on-cpu": (lambda: copy.copy(t([1])).is_cpu, False, True),
    "save-drops-conj-bit": (lambda: reloaded(t([1 + 2j]).conj()).imag, [-2], [2]),
    "mps-cpu-scalar-offset-ignored": (lambda: t([1.0]) * torch.tensor([80.0, 3])[1], [3], [80]),
    "mps-zeroing-a-slice-overruns": (
        lambda: after(lambda x: x[1:2].zero_(), t([1, 1, 1])),
        [1, 0, 1],
        [1, 0, 0],
    ),
    "mps-full-uint8-above-127-is-zero": (
        lambda: [torch.full((), n, dtype=torch.uint8, device=device()).item() for n in (127, 247)],
        [127, 247],
        [127, 0],
    ),
    "mps-byte-fill-misaligned": (
        lambda: after(lambda x: x[1:].fill_(True), t([False] * 16)).tolist().index(False),
        0,
        12,
    ),
    "xpu-manual-seed-reaches-one-card": (seeds_card_1, True, False),
    "cuda-seed-above-int64-rejected": (
        lambda: torch.manual_seed(2**63).initial_seed(),
        2**63,
        RAISES,
    ),
    "mps-random-fill-skips-noncontig": (
        lambda: t([[0.0] * 3] * 2).T.uniform_(1, 2).count_nonzero(),
        6,
        0,
    ),
    "mps-half-uniform-reaches-upper-bound": (
        lambda: (torch.rand(10**5, dtype=torch.bfloat16, device=device()) == 1).any(),
        False,
        True,
    ),
    "deepcopy-drops-grad": (copy_keeps_grad, True, False),
    "mps-item-rejects-many-dims": (lambda: t([[3]]).item(), 3, RAISES),
    "xla-data-assignment-writes-old-views": (
        view_of_replaced_data,
        [[0, 0], [0, 0]],
        [[1, 1], [1, 1]],
    ),
}
