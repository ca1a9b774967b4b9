"""Says which kinds of check each template of PyTorch's own tests makes."""

import re
from typing import Literal

from conformance.declarations import short_name

Subject = Literal[
    "values",  # What a valid call gives in its plain form.
    "layouts",
    "lazy views",  # Inputs that are lazily conjugated or negated.
    "out",
    "forms",  # The call as a method, or in place.
    "errors",  # That an invalid call raises.
    "refusals",
    "gradients",
]

# The first pattern that matches the start of a name decides. Templates that test another part of
# PyTorch, such as TorchScript, fake and meta tensors, or vmap, match none or stand for nothing.
_TEMPLATES: dict[str, tuple[Subject, ...]] = {
    r"\w*(jit|fake|meta|nnc|vmap|sparse)|out_requires_grad_error|forward_ad_composite": (),
    r"out": ("out",),
    r"noncontiguous_samples|non_contig\w*|contig_\w+|memory_format|batch_vs_slicing": ("layouts",),
    r"(neg_)?conj_view|neg_view": ("lazy views",),
    r"variant_consistency_eager|check_inplace": ("forms",),
    r"errors|dim_(offbounds|multi_duplicate|ndim_limit)": ("errors",),
    r"dtypes": ("refusals",),
    r"(fn_|inplace_|method_)?grad(grad)?|fn_fwgrad_bwgrad|(inplace_)?forward_mode_ad"
    r"|output_grad_match|autodiff": ("gradients",),
    r"cpu_gpu_parity": ("values", "gradients"),
    r"compare_cpu|reference|ref|numpy_refs?|output_match|complex_half_reference_testing"
    r"|non_standard_bool_values|type_promotion|promotes_int_to_float|result_dtype|float_domains"
    r"|scalar_support|dim|parity|(foreach|fused)_matches_forloop|forloop_goes_right_direction"
    r"|forward(?!_ad_)": ("values",),
}


def subjects_of(test: str, op: str) -> tuple[Subject, ...]:
    """Return the kinds of check that this test of the op makes. An unknown template makes none."""
    name = test.lower().removeprefix("test_")
    own_names = {op.replace(".", "_").lower(), short_name(op).lower()}
    # An op's name may hold any word, so the patterns see only what comes before it.
    template = min((name.partition(f"_{own}_")[0] for own in own_names), key=len)
    for pattern, subjects in _TEMPLATES.items():
        if re.match(f"({pattern})_", f"{template}_"):
            return subjects
    is_the_ops_own = any(f"{name}_".startswith(f"{own}_") for own in own_names)
    return ("values",) if is_the_ops_own else ()
