"""Gives a vendor's serving kernel the cases of a ready-made contract."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import pytest
import torch

from conformance.cases.device import Device
from conformance.errors import SetupError, unknown
from conformance.formats.results import Level
from conformance.program.data import Function
from conformance.sources.contracts import CONTRACTS, planning
from conformance.sources.contracts.kernel import Kernel

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def kernel_tests(
    contract: str,
    function: Function,
    *,
    dtypes: Sequence[torch.dtype] = _DTYPES,
    takes: Mapping[str, Collection[Any]] | None = None,
) -> Callable[..., None]:
    """Makes a parametrized test, to be given a name that starts with `test_`.

    `function` calls the kernel, and has the contract's signature. `takes` lists, for some of the
    contract's traits, all the values that the kernel is meant for, as in `{"dim": [64, 128]}`.
    """
    __tracebackhide__ = True
    if not isinstance(contract, str):
        raise SetupError(f"the contract's name comes first, as in {next(iter(CONTRACTS))!r}")
    if contract not in CONTRACTS:
        raise unknown("contract", contract, CONTRACTS)
    if not (isinstance(dtypes, list | tuple) and dtypes and all(d in _DTYPES for d in dtypes)):
        raise SetupError(f"`dtypes` must list some of {_DTYPES}, and is {dtypes!r}")
    if not isinstance(takes, Mapping | None):
        raise SetupError(f'`takes` must be a dict, such as {{"dim": [64, 128]}}, and is {takes!r}')
    kernel = Kernel(CONTRACTS[contract], function, takes or {})
    planning.confirm_some_call_is_taken(kernel)
    narrowest = min(dtypes, key=lambda dtype: dtype.itemsize)
    cases = [
        pytest.param(aspect, dtype, marks=pytest.mark.level(_level(aspect, dtype == dtypes[0])))
        for aspect in planning.aspects_of(kernel.contract)
        for dtype in ([narrowest] if aspect == planning.FAR else dict.fromkeys(dtypes))
    ]

    @pytest.mark.op(contract)
    @pytest.mark.parametrize(("aspect", "dtype"), cases)
    def test(device: Device, aspect: str, dtype: torch.dtype) -> None:
        __tracebackhide__ = True
        device.check_kernel(kernel, aspect, dtype)

    return test


def _level(aspect: str, is_the_first_dtype: bool) -> Level:
    if aspect == planning.MORE:
        return "exhaustive"
    is_quick = is_the_first_dtype and aspect not in (planning.LARGE, planning.FAR)
    return "smoke" if is_quick else "standard"
