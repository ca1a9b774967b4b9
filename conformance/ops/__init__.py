"""Holds all that the harness knows about each op. `table.py` has one row for each."""
