"""The helpers that Ascend's test files import."""
