"""Finds the adapter for a `--device` argument."""

import importlib
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, get_args

import torch

from conformance.devices import probe, torch_private
from conformance.devices.adapter import Adapter, Feature
from conformance.devices.eager import EagerAdapter, open_backend
from conformance.errors import SetupError, in_brief, unknown

_EMULATED = ("npu", "cuda", "ipu")
_BUILT_IN = (*_EMULATED, "cpu", "mps", "rocm", "xpu")

State = Literal["real", "emulated", "unavailable"]


@dataclass(frozen=True)
class Availability:
    """What `--device=name` would give on this machine."""

    name: str
    state: State
    why: str


def device_names() -> list[str]:
    """The built-in devices, registered adapters, and any other backend that torch has loaded."""
    accelerator = probe.attempt(lambda: torch.accelerator.current_accelerator())
    loaded = [accelerator and accelerator.type, _foreign_backend()]
    return list(
        dict.fromkeys([*_BUILT_IN, *(each.name for each in _plugins()), *filter(None, loaded)])
    )


def open_device(
    spec: str, *, emulate: str = "auto", imports: Sequence[str] = (), faults: Sequence[str] = ()
) -> Adapter:
    """Ready the device NAME[:INDEX], and make that card current. Raises `SetupError`."""
    return load_device(spec, emulate=emulate, imports=imports, faults=faults, folder=Path.cwd())(
        None
    )


def load_device(
    spec: str, *, emulate: str, imports: Sequence[str], faults: Sequence[str], folder: Path
) -> Callable[[int | None], Adapter]:
    """Imports what the device needs, which may lie in `folder`, and touches no card.

    The function that it returns opens a card: with None, the one that `spec` names.
    """
    name, named_index = _parse(spec)
    loaded = [_load(target, folder) for target in imports]
    given = next((each for each in loaded if each.adapter and each.adapter.name == name), None)
    is_given = given is not None and emulate != "always"
    emulated, why = (False, "--device-import gave it") if is_given else _decide(name, emulate)
    if faults and not emulated:
        remedy = "--emulate=always" if name in _EMULATED else "--device=npu or --device=cuda"
        raise SetupError(f"--fault needs an emulator, and this {name} is real. Use {remedy}.")

    def open_card(chosen: int | None) -> Adapter:
        index = named_index if chosen is None else chosen
        preamble = [each.source for each in loaded]
        if emulated:
            adapter: Adapter = _emulator(name).open_emulated(index, faults)
        elif given and given.adapter:
            if named_index != given.adapter.index:
                raise SetupError(
                    f"{given.target} gave card {given.adapter.index}, and not {index}."
                )
            adapter = _checked(given.adapter, given.target, named_index)
            if "eager" not in adapter.features and not adapter.setup_source:
                preamble[loaded.index(given)] = given.source_with_run
        else:
            adapter = _open_real(name, index)
        adapter.why = adapter.why or why
        packages = [target.partition(":")[0].partition(".")[0] for target in imports]
        adapter.versions = probe.versions(*packages) | adapter.versions
        adapter.setup_source = "\n".join([*preamble, adapter.setup_source]).strip()
        return adapter

    return open_card


def survey() -> list[Availability]:
    """The state of each device. It installs no emulator."""
    return [_availability(name) for name in device_names()]


def _availability(name: str) -> Availability:
    try:
        emulated, why = _decide(name, "auto")
        if emulated:
            _emulator(name).check_available()
        else:
            adapter = _open_real(name, 0)
            emulated, why = adapter.emulated, adapter.why or why
    except SetupError as error:
        return Availability(name, "unavailable", str(error))
    return Availability(name, "emulated" if emulated else "real", why)


def _parse(spec: str) -> tuple[str, int]:
    name, colon, index = spec.partition(":")
    if colon and not re.fullmatch("[0-9]+", index):
        raise SetupError(f"bad card index in {spec!r}. Write NAME or NAME:INDEX, as in npu:1.")
    return name, int(index or 0)


@dataclass(frozen=True)
class _Loaded:
    """What one `--device-import` did."""

    target: str
    imports: list[str]  # This and `call` do the same in a repro script.
    call: str
    adapter: Adapter | None  # If its function returned one.

    @property
    def source(self) -> str:
        return "\n".join([*self.imports, self.call]).strip()

    @property
    def source_with_run(self) -> str:
        return "\n".join([*self.imports, f"run = {self.call}.run"])


def _load(target: str, folder: Path) -> _Loaded:
    """Import MODULE, which may be a file in the folder, and call its FUNC if it has one."""
    module, _, function = target.partition(":")
    imports = [f"import {module}"]
    if module.isidentifier() and (folder / f"{module}.py").is_file():
        sys.path.append(str(folder))
        imports.insert(0, f"import sys\nsys.path.append({str(folder)!r})")
    try:
        loaded = importlib.import_module(module)
        returned = attrgetter(function)(loaded)() if function else None
    except Exception as error:
        raise SetupError(
            f"--device-import={target} failed ({in_brief(error)}). "
            "Give MODULE or MODULE:FUNC, installed or in the current folder."
        ) from error
    call = f"{module}.{function}()" if function else ""
    return _Loaded(target, imports, call, returned if isinstance(returned, Adapter) else None)


def _decide(name: str, emulate: str) -> tuple[bool, str]:
    """Whether to emulate, and why."""
    if name not in device_names() and probe.attempt(lambda: torch.device(name)) is None:
        error = unknown("device", name, device_names())
        raise SetupError(f"{error} Load any other backend with --device-import=MODULE[:FUNC].")
    if emulate == "always":
        if name not in _EMULATED:
            raise SetupError(
                f"{name} has no emulator: only {', '.join(_EMULATED)} do. Drop --emulate=always."
            )
        return True, "--emulate=always was given"
    if plugin := _plugin(name):
        return False, f"its adapter is registered by {plugin.module}"
    if not _is_built_in(name):
        return False, "torch knows this device type"
    installed, why = _vendor(name).find_stack()
    if not installed and name not in _EMULATED:
        raise SetupError(f"there is no {name} here: {why}. Install a torch that is built for it.")
    if not installed and emulate == "never":
        remedy = "Use" if name == "ipu" else "Install the vendor's software, or use"
        raise SetupError(f"there is no real {name}: {why}. {remedy} --emulate=auto to emulate it.")
    return not installed, why


def _open_real(name: str, index: int) -> Adapter:
    if plugin := _plugin(name):
        return _open_plugin(plugin, index)
    if _is_built_in(name):
        adapter: Adapter = _vendor(name).open_real(index)
        return adapter
    if name == "meta":
        raise SetupError("meta tensors hold no values to check. Choose a device that computes.")
    return open_backend(EagerAdapter, name, index)


def _open_plugin(plugin: EntryPoint, index: int) -> Adapter:
    try:
        adapter = plugin.load()(index)
        if not isinstance(adapter, Adapter):
            raise TypeError(f"it returned {type(adapter).__name__}, not an Adapter")
        torch.device(adapter.type)  # Raises unless torch knows it.
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(
            f"the adapter {plugin.value} failed ({in_brief(error)}). "
            "Repair or uninstall the package that registers it."
        ) from error
    return _checked(adapter, plugin.value, index)


def _checked(adapter: Adapter, origin: str, index: int) -> Adapter:
    """An adapter that is not the harness's own."""
    probe.require_card(adapter.name, index, adapter.cards)
    if "eager" not in adapter.features and type(adapter).run is Adapter.run:
        raise SetupError(f"the adapter {origin} needs the feature `eager`, or its own `run`.")
    for feature in adapter.features.difference(get_args(Feature)):
        raise unknown(f"feature of the adapter {origin}:", feature, get_args(Feature))
    return adapter


def _is_built_in(name: str) -> bool:
    """A backend that only shares a vendor's name gets none of that vendor's declarations."""
    if name == _foreign_backend():
        return name in _BUILT_IN and bool(_vendor(name).find_stack()[0])
    return name in _BUILT_IN


def _foreign_backend() -> str | None:
    """The custom backend that torch has loaded, unless it is one of the emulators."""
    name = torch_private.custom_backend_name()
    origin = getattr(getattr(torch, name or "", None), "__name__", "")
    return None if origin.startswith(f"{__package__}.") else name


@cache
def _plugins() -> tuple[EntryPoint, ...]:
    return tuple(entry_points(group="conformance.devices"))


def _plugin(name: str) -> EntryPoint | None:
    found = {entry.value: entry for entry in _plugins() if entry.name == name}
    if len(found) > 1:
        raise SetupError(f"{name} is registered by {' and '.join(sorted(found))}. Uninstall one.")
    return next(iter(found.values()), None)


def _vendor(name: str) -> Any:
    """The module with `find_stack` and `open_real`."""
    return importlib.import_module(
        f".{name}.real" if name in _EMULATED else f".{name}", __package__
    )


def _emulator(name: str) -> Any:
    """The module with `check_available` and `open_emulated`. A real run never imports it."""
    return importlib.import_module(f".{name}.emulator", __package__)
