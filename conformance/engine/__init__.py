"""Runs a call on the device, and judges what came back."""
