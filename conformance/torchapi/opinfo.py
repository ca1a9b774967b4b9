"""Loads the installed torch's test databases. Only this and the suites use that private API."""

import importlib
import sys
import warnings
from functools import cache
from itertools import chain
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from hypothesis import settings

from conformance.declarations import short_name
from conformance.devices import torch_private
from conformance.formats.results import AtenOps

_COMPILER_UTILITIES = "torch._inductor.utils"
# These releases take only the list `GPU_TYPES` from that module, which `make versions` shows.
_NEED_ONLY_A_LIST = ((2, 12), (2, 13), (2, 14))

# Core ATen ops that no suite can judge.
_NO_KERNEL = "it reads a tensor's sizes, and no device has a kernel for it"
_LEFT_OUT = dict.fromkeys(
    ("sym_is_contiguous", "sym_numel", "sym_size", "sym_storage_offset", "sym_stride"), _NO_KERNEL
)


def database() -> list[Any]:
    """Loads OpInfo's entries, one for each op. Importing them takes seconds."""
    return list(_imported("common_methods_invocations").op_db)


def foreach_database() -> dict[str, list[Any]]:
    """Loads the entries of the `_foreach_*` ops, by family."""
    module = _imported("common_methods_invocations")
    families = ("unary", "binary", "pointwise", "reduce", "other")
    return {family: getattr(module, f"foreach_{family}_op_db") for family in families}


def optimizer_database() -> list[Any]:
    return list(_imported("common_optimizers").optim_db)


def module_database() -> list[Any]:
    return list(_imported("common_modules").module_db)


@cache
def ops_that_autocast() -> set[str]:
    """Names the ops on the cast lists for CUDA, which every build of torch has."""
    return set(map(torch_private.name_of, torch_private.overloads_with_a_kernel("AutocastCUDA")))


@cache
def _imported(name: str) -> ModuleType:
    profile = settings.get_current_profile_name()
    # The emulated cuda's stand-ins claim a card, about which PyTorch's tests would ask too much.
    is_available = torch.cuda.is_available if torch.backends.cuda.is_built() else lambda: False
    with (
        warnings.catch_warnings(),
        torch.random.fork_rng([]),
        mock.patch("torch.cuda.is_available", is_available),
    ):
        warnings.simplefilter("ignore")
        # With a GPU, those tests ask the compiler whether Triton works on it.
        has_a_gpu = torch.cuda.is_available() or torch.xpu.is_available()
        if tuple(map(int, torch.__version__.split(".")[:2])) in _NEED_ONLY_A_LIST and not has_a_gpu:
            _import_without_the_compiler("torch.testing._internal.common_device_type")
        module = importlib.import_module(f"torch.testing._internal.{name}")
    # The import replaces Hypothesis's settings, and freezes the flags of `torch.backends`.
    settings.load_profile(profile)
    torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True
    return module


def _import_without_the_compiler(module: str) -> None:
    """It would load all of `torch.compile` for one list, which only skips PyTorch's own tests."""
    stand_in = ModuleType(_COMPILER_UTILITIES)
    vars(stand_in)["GPU_TYPES"] = []
    if sys.modules.setdefault(_COMPILER_UTILITIES, stand_in) is stand_in:
        try:
            importlib.import_module(module)
        finally:
            del sys.modules[_COMPILER_UTILITIES]


def says_unsupported(backend: str, op: str, dtype: torch.dtype, *, for_gradients: bool) -> bool:
    """Tells whether PyTorch lists this op, and a variant of it lacks the dtype on this backend."""
    every = chain(database(), *foreach_database().values())
    entries = [entry for entry in every if short_name(entry.name) == short_name(op)]
    if backend == "rocm":  # It has one list for the op and its gradient.
        return bool(entries) and not all(dtype in entry.dtypesIfROCM for entry in entries)
    listed = (
        entry.supported_backward_dtypes(backend)
        if for_gradients
        else entry.supported_dtypes(backend)
        for entry in entries
    )
    return bool(entries) and not all(dtype in dtypes for dtypes in listed)


def aten_ops() -> AtenOps:
    """Lists every op of the installed torch. All overloads of a name, in place too, are one op."""
    is_core: dict[str, bool] = {}
    for op in torch_private.aten_overloads():
        name = torch_private.name_of(op)
        is_core[name] = is_core.get(name, False) or torch.Tag.core in op.tags
    return AtenOps(
        core=sorted(name for name in is_core if is_core[name]),
        other=sorted(name for name in is_core if not is_core[name]),
        left_out={name: reason for name, reason in _LEFT_OUT.items() if name in is_core},
    )
