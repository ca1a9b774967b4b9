"""Each fault's trigger in plain torch, with the right answer and the wrong one.

Run with an emulator's name, it prints what each trigger gives without and with its fault.
"""

import copy
import importlib
import io
import json
import os
import resource
import signal
import sys

import torch

NAN, INF = float("nan"), float("inf")
RAISES = "raises"
DEVICE = "npu"  # Replaced by `main`.


def t(data, dtype=None, card=0):
    return torch.tensor(data, dtype=dtype).to(f"{DEVICE}:{card}")


def backend():
    return getattr(torch, DEVICE)


def after(change, tensor):
    change(tensor)
    return tensor


def reloaded(tensor, **options):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file, **options)


def on_card_1(action):
    with backend().device(1):
        return action()


def draw(function=torch.rand):
    return function(4, device=DEVICE).tolist()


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
    uploaded = source.to(DEVICE, non_blocking=True)
    if waits:
        backend().synchronize()
    del source
    return uploaded.tolist() == [1, 1, 1, 1]


def stays_tied():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    model.weight = model[0].weight
    return model.to(DEVICE).weight is model[0].weight


def seeds_card_1():
    def first_draw():
        torch.manual_seed(1)
        return torch.rand(4, device=f"{DEVICE}:1").tolist()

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


def is_nan(tensor):
    return tensor.cpu().float().isnan()


# name: (trigger, right, wrong)
TRIGGERS = {
    "cuda-bincount-uint8-bounds-overflow": (
        lambda: [t([3, top], torch.uint8).bincount().sum().item() for top in (254, 255)],
        [2, 2],
        [2, 0],
    ),
    "cpu-bincount-strided-input": (lambda: t([[0, 1], [0, 1]])[:, 1].bincount(), [0, 2], [1, 1]),
    "bincount-empty-input-rejected": (
        lambda: t([], torch.int64).bincount(minlength=2),
        [0, 0],
        RAISES,
    ),
    "openvino-bincount-int-weights-dtype": (
        lambda: t([0]).bincount(t([2])).dtype,
        "torch.float64",
        "torch.int64",
    ),
    "cuda-bincount-int32-product-overflows": (
        lambda: t([5, 36830], torch.int32).bincount(minlength=65536).cpu()[[5, 36830]],
        [1, 1],
        [1, 0],
    ),
    "paddle-bincount-recounts-later-blocks": (
        lambda: [t([0] * size).bincount().item() for size in (512, 513)],
        [512, 513],
        [512, 514],
    ),
    "musa-bincount-half-weights-rejected": (
        lambda: t([0]).bincount(t([2], torch.half)),
        [2],
        RAISES,
    ),
    "cupynumeric-bincount-trusts-minlength": (
        lambda: t([0, 2]).bincount(minlength=2),
        [1, 0, 1],
        [1, 0],
    ),
    "cpu-bincount-weights-rank-unchecked": (
        lambda: t([10]).bincount(torch.ones(1, 0, 1, device=DEVICE)),
        RAISES,
        "SIGSEGV",
    ),
    "npu-cross-device-weights-unchecked": (lambda: t([0]).bincount(t([2.0], card=1)), RAISES, [2]),
    "cuda-histc-returns-int64": (lambda: t([1.0]).histc().dtype, "torch.float32", "torch.int64"),
    "histc-nan-counted-in-first-bin": (lambda: t([NAN, 2]).histc(2, 0, 2), [0, 1], [1, 1]),
    "cuda-histc-int8-bounds-narrowed": (
        lambda: t([1, 2], torch.int8).histc(2, 176, 8),
        RAISES,
        [0, 2],
    ),
    "mps-histc-many-bins-abort": (lambda: t([1.0]).histc(8192).sum(), 1, "SIGABRT"),
    "cuda-histc-float-counter-saturates": (
        lambda: t([1.0]).expand(2**24 + 2).histc(1),
        [2**24 + 2],
        [2**24],
    ),
    "mps-histc-range-has-slack": (
        lambda: t([-1e-7, 1.0000001, 1.1]).histc(2, 0, 1),
        [0, 0],
        [1, 1],
    ),
    "cuda-histc-empty-input-asserts": (lambda: t([]).histc(2, 0, 3), [0, 0], RAISES),
    "cpu-histc-infinite-data-crashes": (lambda: t([INF]).histc(), RAISES, "SIGSEGV"),
    "cpu-histc-wide-range-crashes": (
        lambda: t([[2.7771e38, -1.7855e38]]).histc(2),
        [1, 1],
        "SIGSEGV",
    ),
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
    "mps-uint8-to-float-signed": (lambda: t([28, 208], torch.uint8).float(), [28, 208], [28, -48]),
    "ttnn-bf16-cast-truncates": (lambda: t([3.14]).bfloat16(), [3.140625], [3.125]),
    "mps-cast-reinterprets-bits": (lambda: t([42.8]).int(), [42], [1110127411]),
    "xla-narrow-int-not-wrapped": (
        lambda: [(t([255], torch.uint8) + 1).to(where).int().item() for where in ("cpu", DEVICE)],
        [0, 0],
        [0, 256],
    ),
    "mps-complex-to-bool-real-only": (lambda: t([1j, 1]).bool(), [True, True], [False, True]),
    "triton-float-to-bool-truncates": (lambda: t([0.5, 2]).bool(), [True, True], [False, True]),
    "diopi-nan-to-half-is-zero": (lambda: is_nan(t([NAN]).half()), [True], [False]),
    "xpu-negative-zero-to-float8-is-nan": (
        lambda: is_nan(t([0.0, -0.0], torch.half).to(torch.float8_e4m3fn)),
        [False, False],
        [False, True],
    ),
    "onnxruntime-tiny-negative-to-fnuz-is-nan": (
        lambda: is_nan(t([1e-8, -1e-8]).to(torch.float8_e4m3fnuz)),
        [False, False],
        [False, True],
    ),
    "ttnn-float-to-uint16-rounds": (lambda: t([2.4, 2.5]).to(torch.uint16), [2, 2], [2, 3]),
    "ttnn-int-to-uint16-saturates": (
        lambda: t([300, 1000000], torch.uint32).to(torch.uint16),
        [300, 16960],
        [300, 65535],
    ),
    "mps-d2h-cast-source-offset": (
        lambda: t([1, 2, 3], torch.half)[1:].to("cpu", torch.float32),
        [2, 3],
        [3, 0],
    ),
    "flagos-copy-ignores-conj-bit": (lambda: t([1 + 2j]).conj().clone().cpu().imag, [-2], [2]),
    "mps-h2d-strided-dest": (
        lambda: after(lambda x: x[1:, 1].copy_(torch.tensor([1, 2])), t([[0, 0]] * 3)),
        [[0, 0], [0, 1], [0, 2]],
        [[0, 0], [0, 1], [2, 0]],
    ),
    "mps-nonblocking-h2d-source-freed": (
        lambda: [upload_survives(waits=True), upload_survives(waits=False)],
        [True, True],
        [True, False],
    ),
    "mps-d2h-cast-overwrites-source": (
        lambda: after(torch.zeros(2)[1:].copy_, t([1], torch.int32)),
        [1],
        [0x3F800000],
    ),
    "mps-d2h-equal-strides-taken-as-dense": (
        lambda: after(lambda x: x[::2].copy_(t([1.0, 2, 3, 4])[::2]), torch.zeros(4)),
        [1, 0, 3, 0],
        [1, 2, 0, 0],
    ),
    "mps-d2h-unaligned-dest-asserts": (
        lambda: torch.zeros(2, dtype=torch.uint8)[1:].copy_(t([7], torch.uint8)),
        [7],
        RAISES,
    ),
    "npu-bare-device-is-last-card": (lambda: torch.ones(1, device=DEVICE).device.index, 0, 1),
    "flagos-factory-ignores-device-index": (
        lambda: torch.ones(1, device=f"{DEVICE}:1").device.index,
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
        lambda: on_card_1(lambda: reloaded(t([1]), map_location=DEVICE).device.index),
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
        lambda: [torch.full((), n, dtype=torch.uint8, device=DEVICE).item() for n in (127, 247)],
        [127, 247],
        [127, 0],
    ),
    "mps-byte-fill-misaligned": (
        lambda: after(lambda x: x[1:].fill_(True), t([False] * 16)).tolist().index(False),
        0,
        12,
    ),
    "xla-bincount-negatives-dropped": (
        lambda: t([0, -1, 2], torch.int32).bincount(minlength=3),
        RAISES,
        [1, 0, 1],
    ),
    "cpu-bincount-int64-max-crashes": (lambda: t([2**63 - 1]).bincount(), RAISES, "SIGSEGV"),
    "nd4j-bincount-minlength-ignored": (lambda: len(t(range(4)).bincount(minlength=5)), 5, 4),
    "numba-bincount-byte-weights-wrap": (
        lambda: t([0] * 500).bincount(t([1] * 500, torch.uint8)),
        [500],
        [244],
    ),
    "tilekernels-counts-on-current-card": (lambda: t([0], card=1).bincount().device.index, 1, 0),
    "flaggems-histc-equal-bounds-count-nothing": (
        lambda: [t([-1.0, 2]).histc(10, end, end).sum().item() for end in (0, 0.5)],
        [2, 2],
        [2, 0],
    ),
    "cub-histc-integer-bin-width-truncated": (
        lambda: t([2, 6, 7, 2, 3, 0, 2, 2, 6, 999], torch.int32).histc(7, 0, 12),
        [1, 5, 0, 2, 1, 0, 0],
        [1, 0, 4, 1, 0, 0, 2],
    ),
    "cub-histc-negative-int8-dropped": (
        lambda: t([-60, -1, 10, 63], torch.int8).histc(4, -60, 64),
        [1, 1, 1, 1],
        [0, 0, 1, 1],
    ),
    "cub-histc-narrow-span-wraps": (
        lambda: t([-30000, 30000], torch.int16).histc(100, -32768, 32767).nonzero(),
        [[4], [95]],
        [[0]],
    ),
    "cub-histc-bin-index-held-in-half": (
        lambda: t([0.25, 0.75], torch.half).histc(2735, 0, 1).nonzero(),
        [[683], [2051]],
        [[683], [2052]],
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
    "mlx-subnormal-to-bool-is-false": (
        lambda: t([1, 0x00800000], torch.int32).view(torch.float32).bool(),
        [True, True],
        [False, True],
    ),
    "cpu-bool-byte-cast-as-number": (
        lambda: t([1, 255], torch.uint8).view(torch.bool).float(),
        [1, 1],
        [1, 255],
    ),
    "ttnn-half-overflow-is-nan": (
        lambda: str(t([65520.0, 65536, 65600]).half().tolist()),
        "[inf, inf, inf]",
        "[65504.0, inf, nan]",
    ),
    "gorse-bf16-rounding-carries-out-of-nan": (
        lambda: is_nan(t([0x7FC00000, 0x7F800001], torch.int32).view(torch.float32).bfloat16()),
        [True, True],
        [True, False],
    ),
    "mps-h2d-permuted-source-packed-first": (
        lambda: torch.arange(6.0).view(3, 2).T.to(DEVICE),
        [[0, 2, 4], [1, 3, 5]],
        [[0, 4, 3], [2, 1, 5]],
    ),
    "mps-copy-broadcasts-by-rank-only": (
        lambda: t([[0, 0], [0, 0]]).copy_(t([[1, 2]])),
        [[1, 2], [1, 2]],
        [[1, 2], [0, 0]],
    ),
    "meta-copy-into-expanded-unchecked": (
        lambda: t([[0], [0]]).expand(2, 2).copy_(t([[1, 1], [2, 2]])),
        RAISES,
        [[1, 1], [2, 2]],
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
        lambda: (torch.rand(10**5, dtype=torch.bfloat16, device=DEVICE) == 1).any(),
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
    "legal-undefined-casts-saturate": (lambda: t([300.0, 7.9]).to(torch.int8), [44, 7], [127, 7]),
    "legal-cast-rounds-once": (
        lambda: t([1 + 2**-11 + 2**-30], torch.float64).half(),
        [1],
        [1 + 2**-10],
    ),
    "legal-bincount-sums-backwards": (
        lambda: t([0, 0, 0]).bincount(t([2.0**24, 1, 1])),
        [2**24],
        [2**24 + 2],
    ),
    "legal-bucketize-counts-boundaries": (
        lambda: torch.bucketize(t([2, 5]), t([1, 2, 3, 6, 4, 5])),
        [1, 3],
        [1, 4],
    ),
    "legal-histc-other-formula": (
        lambda: t([0.5, 0.7]).histc(10, 0, 1).nonzero(),
        [[5], [6]],
        [[5], [7]],
    ),
}


def outcome(trigger):
    try:
        result = trigger()
    except RuntimeError:
        return RAISES
    if isinstance(result, torch.dtype):
        return str(result)
    return result.tolist() if isinstance(result, torch.Tensor) else result


def cause_of_death(trigger):
    child = os.fork()
    if child == 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        try:
            trigger()
        finally:
            os._exit(0)
    _, status = os.waitpid(child, 0)
    return signal.Signals(os.WTERMSIG(status)).name if os.WIFSIGNALED(status) else "survives"


def main(name):
    global DEVICE
    from conformance.devices.faults import FAULTS

    emulator = importlib.import_module(f"conformance.devices.{name}.emulator")
    DEVICE = emulator.CHIP.type
    torch.set_num_threads(1)  # A forked child cannot use its parent's thread pool.
    outcomes = {}
    for fault, (trigger, _, wrong) in TRIGGERS.items():
        if name in FAULTS[fault].devices:
            emulator.install()
            clean = outcome(trigger)
            emulator.install([fault])
            kills = wrong in ("SIGABRT", "SIGSEGV")
            outcomes[fault] = [clean, (cause_of_death if kills else outcome)(trigger)]
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(sys.argv[1])
