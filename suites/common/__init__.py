"""Holds what the suites beyond the default ones share. It has no tests."""
