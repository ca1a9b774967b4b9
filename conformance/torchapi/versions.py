"""Checks at the start of a run that torch and numpy are there, in versions that work."""

from importlib import import_module

from packaging.version import Version

from conformance.errors import SetupError

OLDEST_TORCH, NEWEST_TORCH = "2.7.1", "2.14.1"
OLDEST_NUMPY = "1.26"


def check_versions() -> str:
    """Raises `SetupError` for what cannot work. Returns a warning for what has not been tried."""
    try:
        torch, numpy = (str(import_module(name).__version__) for name in ("torch", "numpy"))
    except ModuleNotFoundError as error:
        raise SetupError(
            f"{error.name} is not installed here. Install the harness where your device's torch is."
        ) from None
    except RuntimeError as error:  # A backend that torch loads by itself has failed.
        cause = str(error.__cause__ or error).partition("\n")[0].rstrip(".")
        raise SetupError(
            f"`import torch` failed ({cause}). {error}" if error.__cause__ else cause
        ) from None
    supported = f"torch {OLDEST_TORCH} to {NEWEST_TORCH}"
    if _release(torch) < _release(OLDEST_TORCH):
        raise SetupError(f"torch {torch} is too old: the harness supports {supported}.")
    if _release(numpy) < _release(OLDEST_NUMPY):
        raise SetupError(f"numpy {numpy} is too old: the harness needs {OLDEST_NUMPY} or later.")
    if _release(torch) > _release(NEWEST_TORCH):
        return f"torch {torch} has not been tried: the harness supports {supported}."
    return ""


def _release(version: str) -> Version:
    """A build from source, such as 2.9.0a0+git1234, counts as the release that it leads to."""
    return Version(Version(version.partition("+")[0]).base_version)
