"""Adapters: each says what a device is, and how to run a call on it."""

from conformance.devices.adapter import Adapter, Feature, Watch
from conformance.devices.registry import Availability, device_names, open_device, survey

__all__ = ["Adapter", "Availability", "Feature", "Watch", "device_names", "open_device", "survey"]
