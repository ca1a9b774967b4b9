"""The standard level of `lowp` must give kernels the sizes, scales and offsets of a real model."""

import json
from collections import defaultdict
from itertools import product as combinations
from types import SimpleNamespace

import pytest

# Each kernel hands all of its tensors to `card_of`.
WATCHER = """
import json
from conformance.devices.emulation import quantized

card_of, operands = quantized.card_of, quantized.operands

def note(*fact):
    with open(PATH, "a") as file:
        print(json.dumps(fact), file=file)

def watched_card_of(op, *arguments):
    tensors = quantized.tensors_in(arguments)
    name = op if op != "_scaled_mm" or len(tensors) == 6 else "fewer options"
    for at, tensor in enumerate(tensors):
        note(name, f"offset {at}", tensor.storage_offset() * tensor.itemsize)
    left, right = tensors[0], tensors[min(1, len(tensors) - 1)]
    note(name, "rows", left.shape[-2])
    note(name, "inner", left.shape[-1])
    note(name, "right", right.shape[0] * (8 if right.ndim == 4 else 1))
    note(name, "columns", right.shape[-1])
    note(name, "padding", left.stride(-2) - left.shape[-1])
    return card_of(op, *arguments)

def watched_operands(matrices, scales):
    values = quantized.floats(scales.tensors[0])
    note(str(scales.tensors[0].dtype), "huge", float(values.max()))
    note(str(scales.tensors[0].dtype), "tiny", 1 / float(values[values > 0].min()))
    return operands(matrices, scales)

quantized.card_of, quantized.operands = watched_card_of, watched_operands
"""
GROUPS = "op=_scaled_grouped_mm,recipe=per-row,cut=rows"
OPTIONS = "bias+use_fast_accum+scale_result"
CASES = [
    f"scaled_serving_options[op=_scaled_mm,recipe=per-tensor,options={OPTIONS},result=e4m3fn]",
    "scaled_far_scales[op=_scaled_mm_v2,recipe=nvfp4]",
    "scaled_far_scales[op=_scaled_mm_v2,recipe=mxfp8]",
    f"scaled_group_serving_sizes[{GROUPS}]",
    f"scaled_group_slices[{GROUPS}]",
    "int8_serving_weights[dtype=bfloat16]",
    "int4_serving_weights[dtype=bfloat16,group_size=32,tiles=2]",
]
LARGE = {"rows": 2000, "inner": 14336, "columns": 4096}
WEIGHTS = {"rows": 2000, "inner": 14336, "right": 4096, "offset 0": 16, "offset 2": 16}
OFFSETS = {f"offset {at}": 16 for at in range(5)}
LEAST = {
    "_scaled_mm": {**LARGE, **OFFSETS, "offset 5": 16},
    "_scaled_grouped_mm": {**LARGE, **OFFSETS, "right": 257, "padding": 16},
    "_weight_int8pack_mm": {**WEIGHTS, "offset 1": 16},
    "_weight_int4pack_mm": WEIGHTS,
    "_convert_weight_to_int4pack": {"offset 0": 16},
    "torch.float32": {"tiny": 2.0**90, "huge": 2.0**90},
    "torch.float8_e8m0fnu": {"tiny": 2.0**90, "huge": 2.0**90},
    "torch.float8_e4m3fn": {"tiny": 2**9, "huge": 448},
}


def test_the_kernels_receive_serving_sizes_far_scales_and_offsets(project):
    log = project.root / "seen.jsonl"
    project.write("watcher.py", f"PATH = {str(log)!r}{WATCHER}")
    ran = project.pytest(
        "--device=npu",
        "--emulate=always",
        "--device-import=watcher",
        "--report-dir=conformance-report",
        "--suite=lowp",
        *(f"--case=lowp/{case}" for case in CASES),
    )
    assert list(ran.statuses.values()) == ["pass"] * len(CASES), ran.output
    most = defaultdict(int)
    for subject, what, value in map(json.loads, log.read_text().splitlines()):
        most[subject, what] = max(most[subject, what], value)
    assert [(s, w) for s in LEAST for w, least in LEAST[s].items() if most[s, w] < least] == []


@pytest.mark.filterwarnings("ignore::pytest.PytestUnknownMarkWarning")
def test_each_recipe_and_option_is_given_each_size():
    # The suites' marks are registered only in a run on a device.
    from conformance.suites.lowp import test_grouped, test_scaled

    made = []
    device = SimpleNamespace(check_product=made.append)
    for pair in test_scaled.pairs():
        test_scaled.test_scaled_serving_sizes(device, *pair)
        for choice in test_scaled.option_choices(*pair):
            test_scaled.test_scaled_serving_options(device, *pair, *choice)
    for case in test_grouped.SCALED_CASES:
        test_grouped.test_scaled_group_serving_sizes(device, *case.values)
    reached = defaultdict(set)
    for each in made:
        for option in each.options or [None]:
            large = {name for name in LARGE if each.sizes[name] >= LARGE[name]}
            reached[each.op, each.recipe, each.cut, option] |= large
    assert [(k, name) for k, name in combinations(reached, LARGE) if name not in reached[k]] == []
