"""The entries that are left out, and the samples that no device can be given as they are."""

from typing import Any

import torch

from conformance.suites.opinfo.database import Sample

_REASONS = {
    "its result is random: the random suite judges it by its distribution": """
        bernoulli cauchy exponential geometric log_normal multinomial normal normal.in_place
        normal.number_mean rand_like randint randint_like randn randn_like uniform""",
    "its result is a random approximation": "pca_lowrank svd_lowrank",
    "its samples are singular, so rounding decides their rank": "linalg.pinv.singular",
    "it takes or gives sparse tensors": "sparse.mm.reduce sparse.sampled_addmm to_sparse",
    "its samples read storage that lies outside them": "as_strided.partial_views",
    "it compiles CUDA source": """
        jiterator_2inputs_2outputs jiterator_4inputs_with_extra_args jiterator_binary
        jiterator_binary_return_by_ref jiterator_unary""",
    "the cast suite judges it, on every route": "to",
    "the histc suite judges it, on more inputs": "histc",
}
LEFT_OUT = {name: reason for reason, names in _REASONS.items() for name in names.split()}

# The gradient of a factor depends on the sign that the device chose for it.
NO_UNIQUE_GRADIENT = {"linalg.eig", "linalg.eigh", "linalg.eigvals", "linalg.qr", "linalg.svd"}
NO_UNIQUE_GRADIENT |= {"qr", "svd", "resize_", "resize_as_"}


def for_any_device(name: str, sample: Sample) -> Sample | None:
    args, kwargs = sample
    if (
        name == "nn.functional.triplet_margin_with_distance_loss"
    ):  # Its default can be written down.
        kwargs = {key: value for key, value in kwargs.items() if key != "distance_function"}
        sample = Sample(args, kwargs)
    if not all(map(_can_be_written_down, (*args, *kwargs.values()))):
        return None
    if name == "linalg.lstsq" and "gels" not in (kwargs.get("driver"), *map(str, args[2:])):
        return None  # The other drivers are the CPU's own.
    if name == "svd" and not kwargs.get("compute_uv", True):
        return None
    if kwargs.get("unsafe"):  # A variation's values may be ones that it would have to refuse.
        return Sample(args, {**kwargs, "unsafe": False})
    if name.startswith("nn.functional.fractional_max_pool") and "_random_samples" not in kwargs:
        dims = 3 if name.endswith("3d") else 2  # With its windows given, it is not random.
        planes = args[0].shape[:2] if args[0].ndim == dims + 2 else (1, args[0].shape[0])
        samples = torch.rand(*planes, dims).to(args[0].dtype).clamp(max=0.99)
        return Sample(args, {**kwargs, "_random_samples": samples})
    if name == "tensor_split" and torch.is_tensor(args[1]):  # It must stay on the CPU.
        return Sample((args[0], args[1].tolist(), *args[2:]), kwargs)
    return sample


def _can_be_written_down(value: Any) -> bool:
    """In a script that needs only torch."""
    if isinstance(value, list | tuple):
        return all(map(_can_be_written_down, value))
    if isinstance(value, torch.Tensor):
        is_dense = value.layout == torch.strided and not value.is_quantized
        return is_dense and value.is_cpu and value.ndim <= 64
    plain = int | float | complex | str | slice | torch.dtype | torch.memory_format | torch.layout
    return value is None or value is ... or isinstance(value, plain | torch.device)
