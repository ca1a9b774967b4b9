"""Repro scripts: each shows one failure with no harness."""
