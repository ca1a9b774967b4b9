"""Holds what the harness knows of the installed torch: its dtypes, its versions and its OpInfo."""
