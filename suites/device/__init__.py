"""What it means to be a torch device: placement, copies, views, state and streams.

These tests assert for themselves. A repro script is their own source, so they keep to torch.
"""
