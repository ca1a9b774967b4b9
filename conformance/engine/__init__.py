"""Runs a test's checks on the device, judges each, and adds them up to a case."""
