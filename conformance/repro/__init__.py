"""A repro script shows one failure with no harness."""
