"""Runs one variation of a call on the device, and judges what comes back."""
