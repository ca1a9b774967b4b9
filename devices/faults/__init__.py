"""Known bugs, and legal differences, that can be switched on in an emulator."""

from conformance.devices.faults.fault import FAULTS, Fault, choose, switch_on

__all__ = ["FAULTS", "Fault", "choose", "switch_on"]
