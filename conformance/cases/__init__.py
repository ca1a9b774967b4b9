"""Runs the checks of one case, from the `device` fixture to the case's status."""
