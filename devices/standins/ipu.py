"""PopART leaves torch alone, so the IPU's layer is one package."""

from conformance.devices.standins.layer import Layer

LAYER = Layer("popart")
