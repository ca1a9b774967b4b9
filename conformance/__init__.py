"""Learn exactly where a PyTorch backend differs from PyTorch.

Suites import `conformance.api`, and adapters `conformance.devices`. This module stays empty,
because every pytest run in the environment imports it.
"""

__version__ = "0.3.0"
