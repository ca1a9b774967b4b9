"""Adapters: each says what a device is, and how to run a call on it."""

from conformance.devices.adapter import Adapter, CannotCompile, Feature, Watch
from conformance.devices.registry import open_device, survey

__all__ = ["Adapter", "CannotCompile", "Feature", "Watch", "open_device", "survey"]
